"""Times the CPU's thread pool: its stages, its sleep, and layers on many or few threads."""

import argparse
import concurrent.futures
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_moe
from benchmarks.cases import LAYERS, MoeCell, Random
from benchmarks.processes import run_apart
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


def overheads() -> dict[str, str]:
    run_stages = _native.MODULES["cpu"]._run_empty_stages
    jax.devices()  # XLA's idle threads count too.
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


def layers(cells: list[MoeCell], turn: Any, together: Any) -> list[float]:
    """Compiles, meets the parent at `turn` twice, and then times each cell."""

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
    turn.wait()
    turn.wait()
    return [measure() for measure in measures]


def crowded(cells: list[MoeCell]) -> Iterator[list[float]]:
    """For each of the settings, the slowest process's time for each cell."""
    with (
        multiprocessing.get_context("spawn").Manager() as manager,
        concurrent.futures.ThreadPoolExecutor(sum(count for _, count in SETTINGS)) as launchers,
    ):
        teams = []
        for threads, count in SETTINGS:
            turn, together = (manager.Barrier(size, timeout=300) for size in (count + 1, count))
            job = run_apart, layers, cells, turn, together
            runs = [launchers.submit(*job, JAX_MOE_NUM_THREADS=str(threads)) for _ in range(count)]
            teams.append((turn, runs))
        for turn, _ in teams:
            turn.wait()
        for turn, runs in teams:
            turn.wait()
            yield [max(times) for times in zip(*(run.result() for run in runs), strict=True)]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--layer", choices=list(LAYERS), default="granite-1b")
    flags.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    args = flags.parse_args()

    print(f"| {CORES} cores | |\n|---|--:|")
    for name, value in run_apart(overheads).items():
        print(f"| {name} | {value} |")

    cells = [MoeCell("cpu", "bfloat16", args.layer, tokens) for tokens in args.tokens]
    print(f"\n| {args.layer}, µs | {' | '.join(f'T = {tokens}' for tokens in args.tokens)} |")
    print(f"|---|{'--:|' * len(cells)}")
    alone: list[float] = []
    for (threads, processes), times in zip(SETTINGS, crowded(cells), strict=True):
        alone = alone or times
        row = [f"{t * 1e6:,.0f} ({t / base:.2f})" for t, base in zip(times, alone, strict=True)]
        print(f"| {processes} x {threads} threads | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
