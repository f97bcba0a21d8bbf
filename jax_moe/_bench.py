"""`python -m jax_moe bench`: one expert layer beside the ways to write it in plain JAX."""

import argparse
import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_moe import _native
from jax_moe._experts import Experts
from jax_moe._moe import moe
from jax_moe._quantized import FORMATS
from jax_moe._routing import route


def _swiglu(both: Array) -> Array:
    gate, up = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _weighted_sum(slots: Array, weights: Array) -> Array:
    return (slots * weights[..., None]).sum(1).astype(slots.dtype)


def sort_and_multiply(
    dot: Callable[..., Array], x: Array, ids: Array, weights: Array, gate_up: Array, down: Array
) -> Array:
    """The layer as models write it around a ragged dot."""
    order = jnp.argsort(ids.ravel())
    sizes = jnp.bincount(ids.ravel(), length=len(down))
    y = dot(_swiglu(dot(x[order // ids.shape[1]], gate_up, sizes)), down, sizes)
    return _weighted_sum(y[jnp.argsort(order)].reshape(*ids.shape, -1), weights).astype(x.dtype)


def _gathered(x: Array, ids: Array, weights: Array, gate_up: Array, down: Array) -> Array:
    hidden = _swiglu(jnp.einsum("th,tkhi->tki", x, gate_up[ids]))
    return _weighted_sum(jnp.einsum("tki,tkih->tkh", hidden, down[ids]), weights)


def _dense(x: Array, ids: Array, weights: Array, gate_up: Array, down: Array) -> Array:
    every = jnp.einsum("eti,eih->teh", _swiglu(jnp.einsum("th,ehi->eti", x, gate_up)), down)
    return _weighted_sum(jnp.take_along_axis(every, ids[..., None], axis=1), weights)


def _ours(x: Array, ids: Array, weights: Array, experts: Experts) -> Array:
    return moe(x, experts, ids, weights)


PLAIN_FORMS: dict[str, Callable[..., Array]] = {
    "ragged_dot": functools.partial(sort_and_multiply, jax.lax.ragged_dot),
    "gathered": _gathered,
    "dense": _dense,
}


def _in_turn(layer: Callable[..., Array], batches: Any, *matrices: Any) -> Array:
    """The last batch's result. Each batch's tokens depend on the result before, as layers' do."""
    y = layer(*batches[0], *matrices)
    for x, *routing in batches[1:]:
        y = layer(x + 0.125 * y, *routing, *matrices)
    return y


def _measure(
    layer: Callable[..., Array], batches: Any, *matrices: Any, most_bytes: float = np.inf
) -> tuple[float, np.ndarray] | None:
    """A batch's seconds and the last result, or None if the scratch would exceed `most_bytes`."""
    run: Any = jax.jit(functools.partial(_in_turn, layer)).lower(batches, *matrices).compile()
    if run.memory_analysis().temp_size_in_bytes > most_bytes:
        return None
    y = np.asarray(run(batches, *matrices), np.float32)
    timer = timeit.Timer(lambda: run(batches, *matrices).block_until_ready())
    calls, seconds = timer.autorange()
    seconds = min([seconds, *timer.repeat(2 if seconds < 1 else 0, calls)])
    return seconds / calls / len(batches), y


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0; got {text}")
    return int(text)


def add_flags(flags: argparse.ArgumentParser) -> None:
    for name, default, meaning in (
        ("experts", 32, "E"),
        ("top-k", 8, "experts a token"),
        ("hidden", 1024, "H"),
        ("intermediate", 512, "I"),
    ):
        flags.add_argument(f"--{name}", type=_positive, default=default, help=meaning)
    flags.add_argument(
        "--tokens", type=_positive, nargs="+", default=[1, 16, 256], help="a row for each"
    )
    dtypes = [dtype.name for dtype in _native.DTYPES]
    flags.add_argument("--dtype", choices=dtypes, default=dtypes[0], help="of tokens and weights")
    flags.add_argument("--quantize", choices=list(FORMATS), help="our weights, not plain JAX's")
    flags.add_argument(
        "--scratch-gb", type=float, default=4, help="skip a plain form that needs more"
    )


def run(args: argparse.Namespace) -> None:
    if args.top_k > args.experts:
        raise SystemExit(f"--top-k must be at most --experts, {args.experts}; got {args.top_k}")
    rng, count, hidden, width = (
        np.random.default_rng(0),
        args.experts,
        args.hidden,
        args.intermediate,
    )

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.dtype(args.dtype))

    gate_up, down = (
        jnp.asarray(np.stack([normal(*shape, scale=shape[0] ** -0.5) for _ in range(count)]))
        for shape in ((hidden, 2 * width), (width, hidden))
    )
    experts = Experts(gate_up=gate_up, down=down)
    experts = experts.quantize(args.quantize) if args.quantize else experts
    print(
        f"{jax.devices()[0].device_kind}: E={count}, k={args.top_k}, H={hidden}, I={width},"
        f" {args.quantize or args.dtype} weights. Microseconds a layer."
    )
    line = ("{:>12}" * (len(PLAIN_FORMS) + 4)).format
    print(line("tokens", "jax_moe", *PLAIN_FORMS, "speedup", "difference"), flush=True)
    for tokens in args.tokens:
        # Short batches share a call, which hides its dispatch and varies the experts in the cache.
        batches = [
            (jnp.asarray(normal(tokens, hidden)), *route(normal(tokens, count), args.top_k))
            for _ in range(min(8, -(-64 // tokens)))
        ]
        ours = _measure(_ours, batches, experts)
        plain = [
            _measure(layer, batches, gate_up, down, most_bytes=args.scratch_gb * 1e9)
            for layer in PLAIN_FORMS.values()
        ]
        times = [f"{found[0] * 1e6:,.1f}" if found else "skipped" for found in (ours, *plain)]
        best = min(filter(None, plain), key=lambda found: found[0], default=None)
        verdict = ["-", "-"]
        if ours and best:
            difference = np.linalg.norm(ours[1] - best[1]) / np.linalg.norm(best[1])
            verdict = [f"{best[0] / ours[0]:.2f}", f"{difference:.2%}"]
        print(line(tokens, *times, *verdict), flush=True)
