"""The flags and the flow that the benchmark commands share."""

import argparse
import itertools
import json
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import table, workers
from benchmarks.cases import LAYERS, USUAL_LAYERS, USUAL_SKEW, Cell
from benchmarks.timing import Measurement
from benchmarks.workers import Contender

GPU, CPU = ("gpu",), ("cpu",)


def ours(function: str) -> dict[str, Contender]:
    """Our operation on both weight orientations."""
    return {
        "ours": Contender(function, {"transposed": False}, threads=4),
        "ours-transposed": Contender(function, {"transposed": True}, threads=4),
    }


def parser(
    description: str | None,
    peers: Mapping[str, Contender],
    dtypes: Sequence[str] = ("bfloat16", "float16", "float32"),
) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("device", choices=["gpu", "cpu"])
    flags.add_argument("--dtype", choices=dtypes, default=dtypes[0])
    flags.add_argument("--peers", nargs="*", choices=list(peers), help="none, or those named")
    flags.add_argument("--json", type=Path, help="also write every measurement to this file")
    flags.add_argument("--setup-timeout", type=float, default=300, help="seconds for compiling")
    flags.add_argument("--timeout", type=float, default=60, help="seconds for one measurement")
    return flags


def add_layer_flags(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--layers", nargs="+", choices=list(LAYERS))
    flags.add_argument("--tokens", nargs="+", type=int)
    flags.add_argument(
        "--skews",
        nargs="+",
        type=float,
        default=[USUAL_SKEW],
        help="0 routes evenly, and 1000 sends every token to the same experts",
    )


def layer_keys(args: argparse.Namespace) -> list[tuple[str, int, float]]:
    """Each cell's layer, tokens and skew."""
    on_gpu = args.device == "gpu"
    layers = args.layers or [name for name in USUAL_LAYERS if on_gpu or name != "mixtral-8x7b"]
    tokens = args.tokens or [1, 16, 256, 4096, *([16384] if on_gpu else [])]
    return list(itertools.product(layers, tokens, args.skews))


def compare(
    args: argparse.Namespace,
    cells: Sequence[Cell],
    own: Mapping[str, Contender],
    peers: Mapping[str, Contender],
    default_peers: Sequence[str] | None = None,
) -> None:
    """Prints the table, and exits with an error if anything failed or was wrong."""
    here = [name for name, peer in peers.items() if args.device in peer.devices]
    chosen = [name for name in default_peers or here if name in here]
    chosen = chosen if args.peers is None else args.peers
    if not set(chosen) <= set(here):
        sys.exit(f"--peers on the {args.device} must be among {here}; got {chosen}")
    contenders = {**own, **{name: peers[name] for name in chosen}}
    gauge = Contender(f"ceilings:{args.device}", accepts=lambda cell: cell == cells[0])

    ceilings, failed = None, False
    results: dict[Cell, dict[str, Any]] = {cell: {} for cell in cells}
    jobs = {"ceilings": gauge, **contenders}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for name, cell, result in workers.run(jobs, cells, args.setup_timeout, args.timeout):
            if isinstance(result, str):
                failed = True
                print(f"{name} failed on {cell.label()}: {result}", file=sys.stderr)
            if isinstance(result, table.Ceilings):
                ceilings = result
            elif name in contenders:
                results[cell][name] = result
            if isinstance(result, Measurement) and not table.is_right(result, contenders[name]):
                failed = True
                print(f"{name} is off by {result.error:.1e} on {cell.label()}", file=sys.stderr)
    except KeyboardInterrupt:
        failed = True
        print("interrupted: the table is partial", file=sys.stderr)

    print(f"{ceilings or args.device}. {args.dtype}, microseconds.\n")
    print(table.render(results, contenders, ceilings))
    if fall := table.largest_fall(results):
        print(f"\n{fall}")
    if args.json:
        rows = [
            cell.label()
            | cell.work()._asdict()
            | {name: r._asdict() if isinstance(r, Measurement) else r for name, r in found.items()}
            for cell, found in results.items()
        ]
        record = {"dtype": args.dtype, "ceilings": ceilings and ceilings._asdict(), "cells": rows}
        args.json.write_text(json.dumps(record, indent=1))
    if failed:
        sys.exit(1)
