"""One Markdown table of times, ratios and their geometric means."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.cases import USUAL_SKEW, Cell, Work
from benchmarks.timing import Measurement
from benchmarks.workers import Contender

Results = Mapping[str, Measurement | str]


class Ceilings(NamedTuple):
    machine: str
    bytes_per_second: float
    flops_per_second: float | None
    launch_seconds: float

    def floor(self, work: Work) -> float:
        reading = work.bytes / self.bytes_per_second + self.launch_seconds
        return max(reading, work.flops / self.flops_per_second if self.flops_per_second else 0)

    def __str__(self) -> str:
        rate = f", {self.flops_per_second / 1e12:.1f} TFLOP/s" if self.flops_per_second else ""
        return f"{self.machine}: reads {self.bytes_per_second / 1e9:.0f} GB/s{rate}"


def is_right(result: Measurement, contender: Contender) -> bool:
    return result.error is None or result.error <= contender.tolerance


def _time(result: Measurement | str | None, contender: Contender) -> str:
    if not isinstance(result, Measurement):
        return "failed" if result else ""
    return f"{result.seconds * 1e6:,.1f}" + ("" if is_right(result, contender) else " WRONG")


def _ratios(
    results: Results, contenders: Mapping[str, Contender], floor: float | None
) -> dict[str, float]:
    """Ratios to the faster of our weight orientations. Wrong results take no part."""
    times = {
        name: result.seconds
        for name, result in results.items()
        if isinstance(result, Measurement) and is_right(result, contenders[name])
    }
    ours = [times.pop(name) for name in list(times) if name.startswith("ours")]
    if not ours:
        return {}
    ratios = {"ours / floor": min(ours) / floor} if floor else {}
    if len(ours) > 1:
        ratios["slower / faster"] = max(ours) / min(ours)
    divisors = times | {"ours": min(ours)}
    for name, seconds in times.items():
        versus = contenders[name].versus
        if versus in divisors:
            ratios[f"{name} / {versus}"] = seconds / divisors[versus]
    families = [peer.family for name, peer in contenders.items() if not name.startswith("ours")]
    for family in dict.fromkeys(filter(None, families)):
        members = [seconds for name, seconds in times.items() if contenders[name].family == family]
        if members and families.count(family) > 1:
            ratios[f"best {family} / ours"] = min(members) / min(ours)
    return ratios


def largest_fall(results: Mapping[Cell, Results]) -> str:
    """Names the step to more tokens on which our time falls most, if it falls on any."""
    curves: dict[str, dict[int, float]] = {}
    for cell, found in results.items():
        label = cell.label()
        tokens = label.pop("tokens", 0)
        for name, result in found.items():
            if name.startswith("ours") and isinstance(result, Measurement):
                key = " ".join(map(str, [name, *label.values()]))
                curves.setdefault(key, {})[tokens] = result.seconds
    steps = [
        (curve[more] / curve[fewer], f"{key}, from {fewer} to {more} tokens")
        for key, curve in curves.items()
        for fewer, more in itertools.pairwise(sorted(curve))
    ]
    if not steps:
        return ""
    ratio, where = min(steps)
    if ratio >= 1:
        return "Our time never falls as tokens grow."
    return f"Our time falls most, by {1 - ratio:.1%}, for {where}."


def markdown(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [list(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)


def render(
    results: Mapping[Cell, Results], contenders: Mapping[str, Contender], ceilings: Ceilings | None
) -> str:
    rows: list[dict[str, Any]] = []
    ratios: dict[str, list[float]] = {}
    errors: dict[str, list[float]] = {}
    for cell, found in results.items():
        floor = ceilings.floor(cell.work()) if ceilings else None
        row = cell.label() | {"floor": f"{floor * 1e6:,.1f}" if floor else ""}
        row |= {name: _time(found.get(name), contender) for name, contender in contenders.items()}
        for name, ratio in _ratios(found, contenders, floor).items():
            row[name] = f"{ratio:.2f}"
            ratios.setdefault(name, []).append(ratio)
        for name, result in found.items():
            if isinstance(result, Measurement) and result.error is not None:
                errors.setdefault(name, []).append(result.error)
        if isinstance(own := found.get("ours"), Measurement) and "format" in row:
            row["our error"] = f"{own.error:.1e}"
        rows.append(row)
    labels = list(next(iter(results)).label())
    if {row.get("skew") for row in rows} == {USUAL_SKEW}:
        labels.remove("skew")
    means = {name: f"{statistics.geometric_mean(values):.2f}" for name, values in ratios.items()}
    rows.append({labels[0]: "geometric mean", **means})
    rows.append({labels[0]: "worst error", **{k: f"{max(v):.1e}" for k, v in errors.items()}})
    error = ["our error"] if "format" in labels else []
    return markdown([*labels, "floor", *contenders, *error, *ratios], rows)
