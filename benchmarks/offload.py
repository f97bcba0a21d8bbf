"""Times a stack of offloaded layers against each side's share alone, and against the copy."""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_moe
from benchmarks import workers
from benchmarks.cases import LAYERS, Cell, MoeCell, Random
from benchmarks.moe import PEERS
from benchmarks.timing import seconds_per_call
from jax_moe._offload import bytes_of

PLAIN = "bfloat16"
KT_KERNEL = {PLAIN: "kt-bf16", "int4": "kt-int4"}
HEADINGS = ["Format", "Tokens", "On the GPU", "Offloaded", "CPU alone", "GPU alone", "Copy"]
HEADINGS += ["Over the bound", "Error"]
# Steps in one call of many tokens, where a whole model's would take seconds.
LONG_STEPS = 2


def draw(array: Random) -> Array:
    period = jnp.asarray(array.period(), array.dtype)
    return jax.jit(jnp.resize, static_argnums=1)(period, array.shape)


def one_layer(cell: MoeCell, format: str, activations: bool) -> jax_moe.Experts:
    gate_up, down = map(draw, cell.inputs(transposed=True)[0][-2:])
    experts = jax_moe.Experts(gate_up=gate_up, down=down, transposed=True)
    return experts if format == PLAIN else experts.quantize(format, activations=activations)


def at_once(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Copying a stack's weights would take one thread longer than all the measurements."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


@jax.jit
def model(x: Array, layers: Sequence[Any], ids: Sequence[Array], weights: Array) -> Array:
    """A step for each of `ids`, going round the layers."""
    for step, own in enumerate(ids):
        y = jax_moe.moe(x, layers[step % len(layers)], own, weights)
        x = jnp.clip(x + 0.125 * y, -4, 4)
    return x


class Stack:
    """One format's layers: offloaded, and as many on the CPU, for the same use of its cache."""

    def __init__(self, whole: jax_moe.Experts, count: int) -> None:
        self.gpu, self.cpu = jax.devices()[0], jax.devices("cpu")[0]
        self.whole = whole
        self.layers = [jax_moe.offload(self.whole) for _ in range(count)]
        arrays = jax.device_get(whole)
        self.on_cpu = at_once(
            lambda own: jax.device_put(own, self.cpu, may_alias=False), [arrays] * count
        )
        device = jax.sharding.make_single_device_sharding(self.gpu, memory_kind="device")
        self.copy_seconds = seconds_per_call(
            lambda: jax.block_until_ready(jax.device_put(self.layers[0].host, device)), lambda: None
        )

    def keep_on_gpu(self, count: int) -> None:
        self.layers = [jax_moe.offload(layer) for layer in self.layers]  # Frees the hot ones.
        self.layers = at_once(lambda own: jax_moe.offload(own, on_gpu=range(count)), self.layers)

    def measure(self, cell: MoeCell, hot: int, depth: int) -> tuple[float, list[str]]:
        """A layer's seconds, and the table's columns."""
        steps, rounds = (depth, 5) if cell.tokens <= 16 else (LONG_STEPS, 1)
        ids, weights = cell.routings
        ids = np.resize(ids, (steps, *ids.shape[1:]))
        x = draw(Random((cell.tokens, cell.sizes.hidden), PLAIN))

        def step_seconds(layers: Sequence[Any], ids: np.ndarray, device: Any) -> float:
            """Each call takes the last one's result, and is enqueued ahead, as in decoding."""
            tokens, *routing = jax.device_put((x, list(ids), weights[0]), device)

            def launch() -> None:
                nonlocal tokens
                tokens = model(tokens, layers, *routing)

            return seconds_per_call(launch, lambda: tokens.block_until_ready()) / steps

        # In turns, as a host's speed drifts.
        sides = (self.layers, ids, self.gpu), (self.on_cpu, np.where(ids < hot, -1, ids), self.cpu)
        ours, cpu = np.median([[step_seconds(*side) for side in sides] for _ in range(rounds)], 0)
        gpu = step_seconds([layer.hot for layer in self.layers], ids, self.gpu) if hot else 0
        used = np.mean([np.unique(own[own >= hot]).size for own in ids])
        copy = self.copy_seconds * used / cell.sizes.experts
        y, expected = (
            np.asarray(jax_moe.moe(x, experts, ids[0], weights[0]), np.float32)
            for experts in (self.layers[0], self.whole)
        )
        error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
        times = [f"{t * 1e6:,.0f}" if t else "" for t in (ours, cpu, gpu, copy)]
        return ours, [*times, f"{ours / max(min(cpu, copy), gpu):.2f}", f"{error:.4f}"]


def beside_kt_kernel(format: str, ours: dict[Cell, float]) -> Iterator[str]:
    name = KT_KERNEL[format]
    for _, cell, result in workers.run({name: PEERS[name]}, list(ours), 120, timeout=120):
        if isinstance(result, str):
            sys.exit(f"{name} failed: {result}")
        yield (
            f"{name} alone, {cell.label()['tokens']} tokens: {result.seconds * 1e6:,.0f} µs,"
            f" {result.seconds / ours[cell]:.2f} times ours with no expert on the GPU."
        )


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--layer", choices=list(LAYERS), default="qwen3-30b")
    flags.add_argument("--formats", nargs="+", default=list(KT_KERNEL))
    flags.add_argument("--activations", action="store_true", help="lets kernels quantize them")
    flags.add_argument("--tokens", nargs="+", type=int, default=[1, 4096])
    flags.add_argument("--on-gpu", nargs="+", type=float, default=[0, 0.25, 0.5], help="shares")
    flags.add_argument("--depth", type=int, default=48, help="layers in the model")
    flags.add_argument(
        "--host-gb", type=float, default=20, help="to pin; the layers share weights beyond that"
    )
    flags.add_argument("--kt-kernel", action="store_true", help="also time its layer alone")
    args = flags.parse_args()

    cells = [MoeCell("cpu", PLAIN, args.layer, tokens) for tokens in args.tokens]
    print(f"| {' | '.join(HEADINGS)} |\n|---|{'--:|' * (len(HEADINGS) - 1)}")
    notes = []
    for format in args.formats:
        whole = one_layer(cells[0], format, args.activations)
        count = min(args.depth, math.ceil(args.host_gb * 1e9 / bytes_of(whole)))
        notes.append(f"{format}: {count} distinct layers, {count * bytes_of(whole) / 1e9:.1f} GB.")
        stack = Stack(whole, count)
        for share in args.on_gpu:
            hot = round(share * cells[0].sizes.experts)
            stack.keep_on_gpu(hot)
            times: dict[Cell, float] = {}
            for cell in cells:
                times[cell], columns = stack.measure(cell, hot, args.depth)
                print(f"| {format} | {cell.tokens} | {hot} | {' | '.join(columns)} |", flush=True)
            if args.kt_kernel and hot == 0 and format in KT_KERNEL:
                notes += beside_kt_kernel(format, times)
        del stack
    if memory := jax.devices()[0].memory_stats():
        notes.append(f"The GPU's pool is {memory['bytes_limit'] / 1e9:.1f} GB.")
    print("", *notes, sep="\n", flush=True)


if __name__ == "__main__":
    main()
