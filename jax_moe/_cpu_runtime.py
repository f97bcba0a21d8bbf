"""The CPU's thread pool: its counters, and the placement of weights near its threads."""

import dataclasses
import math
from typing import NamedTuple

import jax

from jax_moe import _arguments as arguments
from jax_moe import _native
from jax_moe._experts import Experts
from jax_moe._quantized import Quantized

_CPU = _native.MODULES["cpu"]


class Tally(NamedTuple):
    """How often something happened, and how long it took in all."""

    times: int
    seconds: float

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(self.times - earlier.times, self.seconds - earlier.seconds)


@dataclasses.dataclass(frozen=True)
class CpuStats:
    """The pool's counters. `later - earlier` gives those of the calls in between.

    Attributes:
      sleeps: How often a worker stopped spinning and slept.
      wakeups: From a caller's signal until the sleeping worker ran.
      stages: The callers' time in "route", "sort", "pages", "multiply", "combine" and "rows".
      local_tasks: Pieces of a product that ran on the NUMA node of their expert.
      remote_tasks: Those that a thread of another node took, having none of its own left.
    """

    sleeps: int
    wakeups: Tally
    stages: dict[str, Tally]
    local_tasks: int
    remote_tasks: int

    def __sub__(self, earlier: "CpuStats") -> "CpuStats":
        return CpuStats(
            self.sleeps - earlier.sleeps,
            self.wakeups.since(earlier.wakeups),
            {name: tally.since(earlier.stages[name]) for name, tally in self.stages.items()},
            self.local_tasks - earlier.local_tasks,
            self.remote_tasks - earlier.remote_tasks,
        )


def cpu_stats() -> CpuStats:
    """The counters since jax_moe was imported. Wait for a call's result before reading its own."""
    counters = _CPU.stats()
    counters["wakeups"] = Tally(*counters["wakeups"])
    counters["stages"] = {name: Tally(*tally) for name, tally in counters["stages"].items()}
    return CpuStats(**counters)


def place_on_nodes(experts: Experts) -> dict[int, int]:
    """Moves each expert's pages to the NUMA node whose threads will multiply by it.

    Call it once, outside `jit`, after the weights are loaded. The arrays keep their addresses and
    values, and no copy is made. With one node nothing moves.

    Args:
      experts: JAX arrays on the CPU, with or without a layer axis. Each shard is placed as the
        experts of one call.

    Returns:
      The bytes given to each node, by the node's number.
    """
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be a jax_moe.Experts; got {type(experts).__name__}")
    stacks = {name: getattr(experts, name) for name in ("gate", "up", "gate_up", "down")}
    shards = [
        shard
        for name, stack in stacks.items()
        if stack is not None
        for shard in _shards(f"experts.{name}", stack)
    ]
    numbers = [number for number, _ in _CPU.nodes()]
    placed = dict.fromkeys(numbers, 0)
    for shard in jax.block_until_ready(shards):
        *layers, count, rows, columns = shard.shape
        sizes = math.prod(layers), count, rows * columns * shard.dtype.itemsize
        shares = _CPU.place_experts(shard.unsafe_buffer_pointer(), *sizes)
        for number, size in zip(numbers, shares, strict=True):
            placed[number] += size
    return placed


def _shards(name: str, stack: object) -> list[jax.Array]:
    if isinstance(stack, Quantized):
        stack.check(f"{name}.")
        return [*_on_cpu(f"{name}.values", stack.values), *_on_cpu(f"{name}.scales", stack.scales)]
    shards = _on_cpu(name, stack)
    arguments.check_kernel_dtype(name, shards[0])
    return shards


def _on_cpu(name: str, stack: object) -> list[jax.Array]:
    # A NumPy array may be copied on its way into each call, which would undo the placement.
    if isinstance(stack, jax.core.Tracer) or not isinstance(stack, jax.Array):
        raise TypeError(f"{name} must be a JAX array, outside jit; got {type(stack).__name__}")
    arguments.check_axes(name, stack, "...", "E", "rows", "columns")
    platforms = sorted({device.platform for device in stack.devices()})
    if platforms != ["cpu"]:
        raise ValueError(f"{name} must be on the cpu; got {', '.join(platforms)}")
    return [shard.data for shard in stack.addressable_shards]
