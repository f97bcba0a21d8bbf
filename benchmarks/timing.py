"""The one clock that every contender is timed by."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

BATCH_SECONDS = 0.02


class Measurement(NamedTuple):
    seconds: float  # Of one step.
    error: float | None = None  # Relative, against float32, on sampled rows.


Measure = Callable[[], Measurement]


def scaled(measure: Measure, factor: float) -> Measure:
    def measure_scaled() -> Measurement:
        seconds, error = measure()
        return Measurement(seconds * factor, error)

    return measure_scaled


def seconds_per_call(launch: Callable[[], object], wait: Callable[[], object]) -> float:
    """The median over batches of launches, each long enough to hide the `wait` that ends it."""

    def batch(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return (time.perf_counter() - start) / launches

    batch(1)
    estimate = batch(1)
    if estimate > 1:
        return estimate
    launches = max(1, int(BATCH_SECONDS / estimate))
    return statistics.median(batch(launches) for _ in range(5 if estimate < 0.1 else 3))
