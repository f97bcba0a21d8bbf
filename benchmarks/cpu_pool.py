"""Times the CPU's thread pool: its stages, its sleep, and layers on many or few threads."""

import argparse
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_moe
from benchmarks import processes
from benchmarks.cases import LAYERS, MoeCell, Random
from benchmarks.timing import seconds_per_call
from jax_moe import _native

# A spawned process imports this module, and so JAX, before its environment is set.
jax.config.update("jax_platforms", "cpu")

CORES = len(os.sched_getaffinity(0))
STAGES = 1000
DEPTH = 8  # The most layers in one call.
# Threads in each process, and processes. The others are compared with the first.
SETTINGS = [(CORES, 1), (2 * CORES, 1), (CORES, 2)]
SETTINGS += [(CORES >> halvings, 1) for halvings in range(1, CORES.bit_length())]


def overheads() -> Callable[[], dict[str, str]]:
    jax.devices()  # XLA's idle threads count too.
    return _measure_overheads


def _measure_overheads() -> dict[str, str]:
    run_stages = _native.MODULES["cpu"]._run_empty_stages
    hot = seconds_per_call(lambda: run_stages(STAGES), lambda: None) / STAGES

    time.sleep(0.1)
    used, seconds = time.process_time(), 0.5
    time.sleep(seconds)
    idle = (time.process_time() - used) / seconds

    before = jax_moe.cpu_stats()
    for _ in range(20):
        run_stages(1)
        time.sleep(0.005)
    cold = jax_moe.cpu_stats() - before
    stage, wakeups = cold.stages["rows"], cold.wakeups
    return {
        "An empty stage, threads awake": f"{hot * 1e6:.2f} µs",
        "An empty stage, threads asleep": f"{stage.seconds / stage.times * 1e6:.0f} µs",
        "Until a woken worker runs": f"{wakeups.seconds / max(wakeups.times, 1) * 1e6:.0f} µs",
        "Of a core, from 100 ms after a call": f"{idle:.2%}",
    }


@jax.jit
def _model(x: Array, experts: jax_moe.Experts, ids: Array, weights: Array) -> Array:
    for layer in range(min(len(ids), DEPTH)):
        x += jax_moe.moe(x, experts, ids[layer], weights[layer], layer=layer)
    return x


def layers(cells: list[MoeCell], together: Any) -> Callable[[], list[float]]:
    """Processes that share the barrier `together` time each cell at the same moment."""

    def make(array: Random, *stack: int) -> Array:
        values = array.period().astype(jnp.dtype(array.dtype))
        return jax.device_put(np.resize(values, (*stack, *array.shape)))

    gate_up, down = (make(stack, DEPTH) for stack in cells[0].inputs(transposed=True)[0][-2:])
    experts = jax_moe.Experts(gate_up=gate_up, down=down, transposed=True)

    def prepare(cell: MoeCell) -> Callable[[], float]:
        x = make(Random((cell.tokens, cell.sizes.hidden), cell.dtype, scale=0.1))
        inputs = jax.block_until_ready((x, experts, *jax.device_put(cell.routings)))
        model = _model.lower(*inputs).compile()

        def measure() -> float:
            together.wait()
            seconds = seconds_per_call(lambda: model(*inputs).block_until_ready(), lambda: None)
            return seconds / min(cell.steps, DEPTH)

        return measure

    measures = [prepare(cell) for cell in cells]
    return lambda: [measure() for measure in measures]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--layer", choices=list(LAYERS), default="granite-1b")
    flags.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    args = flags.parse_args()
    cells = [MoeCell("cpu", "bfloat16", args.layer, tokens) for tokens in args.tokens]

    with multiprocessing.get_context("spawn").Manager() as manager:
        jobs: list[processes.Job] = [(overheads, {})]
        for threads, count in SETTINGS:
            prepare = functools.partial(layers, cells, manager.Barrier(count, timeout=300))
            jobs += [(prepare, {"JAX_MOE_NUM_THREADS": str(threads)})] * count
        with processes.prepared(jobs) as starts:
            waiting = iter(starts)
            print(f"| {CORES} cores | |\n|---|--:|")
            for name, value in next(waiting)().result().items():
                print(f"| {name} | {value} |")

            print(f"\n| {args.layer}, µs | {' | '.join(f'T = {t}' for t in args.tokens)} |")
            print(f"|---|{'--:|' * len(cells)}")
            alone: list[float] = []
            for threads, count in SETTINGS:
                runs = [start() for start in itertools.islice(waiting, count)]
                times = [max(each) for each in zip(*(run.result() for run in runs), strict=True)]
                alone = alone or times
                row = [f"{t * 1e6:,.0f} ({t / a:.2f})" for t, a in zip(times, alone, strict=True)]
                print(f"| {count} x {threads} threads | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
