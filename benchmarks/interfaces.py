"""Times every way to call each function, the host's time included, and what comes before a call."""

import argparse
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

import jax_moe
from benchmarks import table
from benchmarks.timing import seconds_per_call

STEPS, LAYERS = 4, 60


class Size(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int


# No model has these shapes, and no kernel was tuned on them. Tokens divide into `STEPS` members.
SIZES = {"small": Size(4, 12, 3, 320, 208), "large": Size(600, 40, 5, 1280, 592)}


class Call(NamedTuple):
    """`function(rows, shared)`, where every array of `rows` has a token on each row."""

    function: Callable[[Any, Any], Any]
    rows: Any
    shared: Any = None


def _calls(size: Size) -> dict[str, Call]:
    tokens, count, top_k, hidden, width = size
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 0.03) -> Array:
        return jnp.asarray((rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16))

    x, logits = normal(tokens, hidden, scale=1), normal(tokens, count, scale=1)
    ids, weights = jax_moe.route(logits, top_k)
    gate_up, down = normal(count, hidden, 2 * width), normal(count, width, hidden)
    experts = jax_moe.Experts(gate_up=gate_up, down=down)
    sizes = jnp.bincount(ids[: tokens // STEPS, 0], length=count)
    router = normal(hidden, count)
    params = {"router": {"kernel": router}, "experts": {"gate_up": gate_up, "down": down}}
    options: Any = hidden, width, count, top_k
    module = jax_moe.linen.MoE(*options, param_dtype=x.dtype)
    graph, state = nnx.split(
        nnx.eval_shape(lambda: jax_moe.nnx.MoE(*options, param_dtype=x.dtype, rngs=nnx.Rngs(0)))
    )
    nnx.replace_by_pure_dict(state, params)

    def layer(rows: Any, experts: jax_moe.Experts) -> Array:
        return jax_moe.moe(rows[0], experts, *rows[1:])

    return {
        "route": Call(lambda logits, _: jax_moe.route(logits, top_k), logits),
        "moe": Call(layer, (x, ids, weights), experts),
        "moe, int8": Call(layer, (x, ids, weights), experts.quantize("int8")),
        "ragged_dot": Call(
            lambda x, rhs: jax_moe.ragged_dot(x, rhs[0], rhs[1][len(x) == tokens]),
            x,
            (gate_up, (sizes, STEPS * sizes)),
        ),
        "grouped_gemm": Call(
            lambda x, rhs: jax_moe.grouped_gemm([x] * len(rhs), rhs), x, list(gate_up[:3])
        ),
        "lora": Call(
            lambda rows, pair: jax_moe.lora(rows[0], pair[0], pair[1], rows[1]),
            (x, ids[:, 0]),
            (gate_up[..., :24], down[:, :24]),
        ),
        "softmax": Call(lambda x, _: jax_moe.softmax(x), x),
        "row_sum": Call(lambda x, _: jax_moe.row_sum(x), x),
        "nnx.MoE": Call(lambda x, block: block(x), x, nnx.merge(graph, state)),
        "linen.MoE": Call(lambda x, params: module.apply({"params": params}, x), x, params),
    }


def microseconds(function: Callable[..., Any], *args: Any) -> float:
    last = [None]

    def launch() -> None:
        last[0] = function(*args)

    return 1e6 * seconds_per_call(launch, lambda: jax.block_until_ready(last), batch_seconds=0.008)


def _interfaces(call: Call) -> dict[str, Callable[[], Any]]:
    """Compiled. `vmap` splits the tokens into members, and `scan` has `STEPS` steps on them all."""
    function, rows, shared = call
    members = jax.tree.map(lambda a: a.reshape(STEPS, -1, *a.shape[1:]), rows)
    steps = jax.tree.map(lambda a: jnp.stack([a] * STEPS), rows)
    mesh = jax.make_mesh((1,), ("tokens",), (jax.sharding.AxisType.Auto,))
    specs = PartitionSpec("tokens"), PartitionSpec()
    sharded = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    placed = jax.device_put((rows, shared), tuple(jax.NamedSharding(mesh, s) for s in specs))

    def scanned(steps: Any, shared: Any) -> Any:
        return jax.lax.map(lambda rows: function(rows, shared), steps)

    ways: dict[str, Callable[[], Any]] = {
        "jit": functools.partial(jax.jit(function), rows, shared),
        "eager": functools.partial(function, rows, shared),
        "vmap": functools.partial(jax.jit(jax.vmap(function, (0, None))), members, shared),
        "scan": functools.partial(jax.jit(scanned), steps, shared),
        "shard_map": functools.partial(jax.jit(sharded), *placed),
    }
    jax.block_until_ready([way() for way in ways.values()])
    return ways


def _times(ways: dict[str, Callable[[], Any]]) -> dict[str, str]:
    return {
        name: f"{microseconds(way) / (STEPS if name == 'scan' else 1):,.0f}"
        for name, way in ways.items()
    }


def _compilation(call: Call) -> dict[str, str]:
    """Of `LAYERS` unrolled layers, each with its own weights."""

    def model(rows: Any, layers: list[Any]) -> Any:
        for shared in layers:
            y = call.function(rows, shared)
            rows = (y, *rows[1:]) if isinstance(rows, tuple) else y
        return rows

    layers = [jax.tree.map(lambda array: array, call.shared) for _ in range(LAYERS)]
    stage: Any = functools.partial(jax.jit(model).trace, call.rows, layers)
    times = {}
    for name, following in (("trace", "lower"), ("lower", "compile"), ("compile", "as_text")):
        start = time.perf_counter()
        stage = getattr(stage(), following)
        times[name] = f"{time.perf_counter() - start:.2f}"
    return times


def _import_milliseconds() -> float:
    source = (
        "import jax, time; t = time.perf_counter(); import jax_moe; print(time.perf_counter()-t)"
    )
    # With bytecode, as an installed package has.
    settings = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", source]
    return 1e3 * min(float(subprocess.check_output(command, env=settings)) for _ in range(3))


def _print(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"{title}\n\n{table.markdown(list(rows[0]), rows)}\n", flush=True)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("device", choices=["gpu", "cpu"])
    flags.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    args = flags.parse_args()
    jax.config.update("jax_platforms", "cuda,cpu" if args.device == "gpu" else "cpu")
    for size in args.sizes:
        calls = _calls(SIZES[size])
        with ThreadPoolExecutor() as pool:
            ready = dict(zip(calls, pool.map(_interfaces, calls.values()), strict=True))
        rows = [{"function": name} | _times(ways) for name, ways in ready.items()]
        _print(f"{jax.devices()[0].device_kind}, {SIZES[size]}. Microseconds a call.", rows)
    models = ("moe", "moe, int8", "nnx.MoE", "linen.MoE")
    rows = [{"layer": name} | _compilation(calls[name]) for name in models]
    _print(f"Seconds for {LAYERS} layers.", rows)
    print(f"Importing jax_moe after jax: {_import_milliseconds():.0f} ms.")


if __name__ == "__main__":
    main()
