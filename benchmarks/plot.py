"""Plots time over the floor against tokens, from the `--json` files of `benchmarks.moe`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.cases import USUAL_SKEW, Work
from benchmarks.table import Ceilings

PANELS_ACROSS = 4


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("tables", nargs="+", type=Path)
    flags.add_argument("--out", type=Path, required=True)
    flags.add_argument("--only", nargs="+", help="the contenders to draw; by default all")
    args = flags.parse_args()

    curves: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for path in args.tables:
        record = json.loads(path.read_text())
        ceilings = Ceilings(**record["ceilings"])
        for cell in (cell for cell in record["cells"] if cell["skew"] == USUAL_SKEW):
            floor = ceilings.floor(Work(cell["flops"], cell["bytes"]))
            panel = " ".join(filter(None, [cell["layer"], cell.get("format")]))
            panel += " with activations" * cell.get("activations", False)
            for name, result in cell.items():
                if isinstance(result, dict) and name in (args.only or cell):
                    curves[panel][name][cell["tokens"]] = result["seconds"] / floor

    across = min(PANELS_ACROSS, len(curves))
    down = -(-len(curves) // across)
    figure = plt.figure(figsize=(3 * across, 2.4 * down + 0.8), layout="constrained")
    names = list(dict.fromkeys(name for layer in curves.values() for name in layer))
    lines = {}
    for index, (layer, contenders) in enumerate(curves.items()):
        axes = figure.add_subplot(down, across, index + 1, title=layer, xscale="log")
        if max(max(points.values()) for points in contenders.values()) > 10:
            axes.set_yscale("log")
        axes.axhline(1, color="0.7", linewidth=1)
        for name, points in contenders.items():
            tokens, ratios = zip(*sorted(points.items()), strict=True)
            (lines[name],) = axes.plot(tokens, ratios, f".-C{names.index(name)}")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2 * across)
    figure.supxlabel(f"tokens ({ceilings.machine})")
    figure.supylabel("time / floor")
    figure.savefig(args.out, dpi=80)


if __name__ == "__main__":
    main()
