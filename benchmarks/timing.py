"""The one clock that every contender is timed by."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

BATCH_SECONDS = 0.02
# In a launch this long, the way to the device and back is about a hundredth.
LONG_SECONDS = 0.015


class Measurement(NamedTuple):
    seconds: float  # Of one step.
    error: float | None = None  # Relative, against float32, on sampled rows.


Measure = Callable[[], Measurement]


def scaled(measure: Measure, factor: float) -> Measure:
    def measure_scaled() -> Measurement:
        seconds, error = measure()
        return Measurement(seconds * factor, error)

    return measure_scaled


def seconds_per_call(
    launch: Callable[[], object], wait: Callable[[], object], batch_seconds: float = BATCH_SECONDS
) -> float:
    """From the median of several batches of launches.

    A batch also holds the first launch's way to the device and the last one's way back, which are
    much longer in JAX than in PyTorch. Taking away the time of a lone launch removes both.
    """

    def batch(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return time.perf_counter() - start

    batch(1)
    # XLA builds its CUDA graph in the second call, which can then take ten times as long.
    lones = [batch(1)]
    if lones[0] > 1:
        return lones[0]
    lones += [batch(1), batch(1)]
    launches = max(2, round(batch_seconds / min(lones)))
    if min(lones) > LONG_SECONDS:
        return statistics.median([*lones[1:], batch(1)])
    # The shortest, as a slow one would make the result too low.
    lone = min(*lones, batch(1))
    return (statistics.median(batch(launches + 1) for _ in range(3)) - lone) / launches
