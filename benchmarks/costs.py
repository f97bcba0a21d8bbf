"""What a layer costs apart from its time: the first call, scratch, and each format's error."""

import argparse
import itertools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_moe
from benchmarks import command, table
from benchmarks.cases import LAYERS, Layer, route
from benchmarks.contenders.jax_steps import relative_error
from benchmarks.formats import FORMATS


def _vllm_scratch(sizes: Layer, tokens: int) -> int:
    """The two 16-bit workspaces that its Triton experts ask for."""
    _, top_k, hidden, intermediate = sizes
    return 2 * tokens * top_k * (max(intermediate, hidden) + max(2 * intermediate, hidden))


def _call_costs(layer: str, tokens: int, experts: jax_moe.Experts) -> dict[str, Any]:
    sizes = LAYERS[layer]
    x = np.ones((tokens, sizes.hidden), jnp.bfloat16)
    ids = np.arange(tokens * sizes.top_k, dtype=np.int32).reshape(tokens, -1) % sizes.experts
    inputs = jax.block_until_ready(jax.device_put((x, experts, ids, np.ones(ids.shape, "f4"))))
    function = jax.jit(jax_moe.moe)
    start = time.perf_counter()
    function(*inputs).block_until_ready()
    seconds = time.perf_counter() - start
    memory: Any = function.lower(*inputs).compile().memory_analysis()
    ours, theirs = memory.temp_size_in_bytes, _vllm_scratch(sizes, tokens)
    return {
        "layer": layer,
        "tokens": tokens,
        "first call, s": f"{seconds:.2f}",
        "scratch, KiB": f"{ours / 1024:,.0f}",
        "vLLM's": f"{theirs / 1024:,.0f}",
        "ours / vLLM's": f"{ours / theirs:.2f}",
    }


def _calls(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The first row also pays for whatever a process does once."""
    rows = []
    for layer, keys in itertools.groupby(command.layer_keys(args), lambda key: key[0]):
        count, _, hidden, width = LAYERS[layer]
        shapes = {"gate_up": (count, hidden, 2 * width), "down": (count, width, hidden)}
        matrices: dict[str, Any] = {k: jnp.zeros(v, jnp.bfloat16) for k, v in shapes.items()}
        rows += [_call_costs(layer, key[1], jax_moe.Experts(**matrices)) for key in keys]
    return rows


def _errors(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Against unquantized weights, on normal values, with eight experts of Granite's size."""
    rng, (_, _, hidden, width), count = np.random.default_rng(0), LAYERS["granite-1b"], 8

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray((rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16))

    plain = jax_moe.Experts(
        gate_up=normal(count, hidden, 2 * width, scale=hidden**-0.5),
        down=normal(count, width, hidden, scale=width**-0.5),
    )
    batches = [
        (normal(tokens, hidden), *route(rng.gumbel(size=(tokens, count)).astype(np.float32), 2))
        for tokens in args.tokens or [1, 1024]
    ]
    rows = []
    for format, activations in itertools.product(FORMATS, (False, True)):
        experts = plain.quantize(format, activations=activations)
        row: dict[str, Any] = {"format": format, "activations": activations}
        for x, *routing in batches:
            actual, expected = (jax_moe.moe(x, which, *routing) for which in (experts, plain))
            error = relative_error(actual, expected.astype(jnp.float32))
            row[f"{len(x)} tokens"] = f"{error:.2%}"
        rows.append(row)
    return rows


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("device", choices=["gpu", "cpu"])
    flags.add_argument("--errors", action="store_true", help="the formats' errors instead")
    command.add_layer_flags(flags)
    args = flags.parse_args()
    jax.config.update("jax_platforms", "cuda,cpu" if args.device == "gpu" else "cpu")
    rows = _errors(args) if args.errors else _calls(args)
    print(f"{jax.devices()[0].device_kind}. bfloat16.\n\n{table.markdown(list(rows[0]), rows)}")


if __name__ == "__main__":
    main()
