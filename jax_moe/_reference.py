"""The primitives in plain JAX: their lowering on platforms without kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_moe._experts import Activation, activation_of
from jax_moe._operands import Held, Pairs, ProductOptions, Ragged, RoutingRule, Tokens, weights_of
from jax_moe._quantize import decode
from jax_moe._quantized import is_quantized

_INT32 = jnp.iinfo(jnp.int32)
_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrt_softplus": lambda x: jnp.sqrt(jax.nn.softplus(x)),
}
# Up to a constant for the row, and finite where the score underflows; see common/routing.h.
_LOG_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": lambda x: x,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrt_softplus": lambda x: 0.5 * jnp.where(x < -20, x, jnp.log(jax.nn.softplus(x))),
}
_NONLINEARITIES: dict[str, Callable[[Array, float], Array]] = {
    "silu": lambda x, alpha: x * jax.nn.sigmoid(alpha * x),
    "gelu": lambda x, _: jax.nn.gelu(x, approximate=False),
    "gelu_tanh": lambda x, _: jax.nn.gelu(x, approximate=True),
    "relu": lambda x, _: jnp.maximum(x, 0),
    "relu2": lambda x, _: jnp.square(jnp.maximum(x, 0)),
    "identity": lambda x, _: x,
}


def _rank_keys(values: Array) -> Array:
    """Integers above int32's least that order as the floats do, with NaN on top and -0 as 0."""
    magnitude = lax.bitcast_convert_type(jnp.abs(values), jnp.int32)
    return jnp.where(jnp.isnan(values), _INT32.max, jnp.where(values < 0, -magnitude, magnitude))


def _in_top_groups(merit: Array, rule: RoutingRule) -> Array:
    groups = merit.reshape(merit.shape[0], rule.num_groups, -1)
    counted = min(2 if rule.group_score == "top2" else 1, groups.shape[2])
    best = jnp.take_along_axis(groups, lax.top_k(_rank_keys(groups), counted)[1], axis=2)
    winners = lax.top_k(_rank_keys(best.sum(2)), rule.top_groups)[1]
    group = jnp.arange(merit.shape[1], dtype=jnp.int32) // groups.shape[2]
    return (winners[:, :, None] == group[None, None]).any(1)


def route(logits: Array, bias: Array | None, *, rule: RoutingRule) -> list[Array]:
    logits = logits.astype(jnp.float32)
    scores = _SCORES[rule.score](logits)
    merit = scores if bias is None else scores + bias[None]
    keys = _rank_keys(logits if bias is None else merit)
    if rule.top_groups < rule.num_groups:
        keys = jnp.where(_in_top_groups(merit, rule), keys, _INT32.min)
    ids = lax.top_k(keys, rule.top_k)[1]
    if rule.renormalize:
        weights = jax.nn.softmax(_LOG_SCORES[rule.score](jnp.take_along_axis(logits, ids, axis=1)))
    else:
        weights = jnp.take_along_axis(scores, ids, axis=1)
    return [ids, weights * rule.scale]


def _owners(ids: Array, offset: Array | None, count: int) -> Array:
    """The matrix that each id names among the `count` from `offset` on; `count` for none."""
    # A difference that wraps is negative, so it is not held, as it should not be.
    local = ids if offset is None else ids - offset
    return jnp.where((ids >= 0) & (local >= 0) & (local < count), local, count)


def row_owners(rows: int, count: int, sizes: Array, offset: Array | None) -> Array:
    """`_owners` of the rows of a ragged array."""
    # Each partial sum stops at the last row, so that none overflows.
    ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), jnp.clip(sizes, 0, rows))
    # Unrolled, as the host would drive a GPU's loop.
    numbers = jnp.arange(rows, dtype=jnp.int32)
    groups = jnp.searchsorted(ends, numbers, side="right", method="scan_unrolled")
    return _owners(jnp.where(groups < len(sizes), groups, -1), offset, count)


def sort_by_owner(owners: Array, count: int) -> tuple[Array, Array]:
    """The order that sorts `owners`, and the size of each group below `count`."""
    return jnp.argsort(owners), jnp.bincount(owners, length=count).astype(jnp.int32)


def precision_of(full: bool) -> lax.Precision:
    return lax.Precision.HIGHEST if full else lax.Precision.DEFAULT


def _grouped_dot(
    rows: Array, matrices: Any, sizes: Array, transposed: bool, full_precision: bool
) -> Array:
    matrices = decode(matrices, rows.dtype) if is_quantized(matrices) else matrices
    return lax.ragged_dot(
        rows,
        matrices.mT if transposed else matrices,
        sizes,
        precision=precision_of(full_precision),
        preferred_element_type=jnp.float32,
    )


def _activate(activation: Activation, gate: Array | None, up: Array) -> Array:
    nonlinearity, limit = _NONLINEARITIES[activation.kind], activation.limit or jnp.inf
    up = jnp.clip(up, -limit, limit)
    if gate is None:
        return nonlinearity(up, activation.alpha)
    return nonlinearity(jnp.minimum(gate, limit), activation.alpha) * (up + activation.up_offset)


def moe(tokens: Tokens, held: Held, *, weight_on_input: bool, full_precision: bool) -> list[Array]:
    def dot(rows: Array, stack: Array, layer: Any, sizes: Array) -> Array:
        matrices = jax.tree.map(lambda array: array[layer], stack)
        return _grouped_dot(rows, matrices, sizes, held.experts.transposed, full_precision)

    return layer_in_steps(tokens, held, weight_on_input, dot, lambda both: jnp.split(both, 2, 1))


def layer_in_steps(
    tokens: Tokens,
    held: Held,
    weight_on_input: bool,
    grouped_dot: Callable[..., Array],
    gate_and_up: Callable[[Array], Sequence[Array]],
) -> list[Array]:
    """The layer around `grouped_dot(rows, stack, layer, sizes)`, which gives float32."""
    x, ids, weights = tokens.x, tokens.ids, weights_of(tokens, held)
    layers, count = held.experts.down.shape[:2]
    layer = 0 if held.layer is None else held.layer
    experts = held.experts

    owners = _owners(jnp.where((layer >= 0) & (layer < layers), ids, -1), held.offset, count)
    weights = weights[owners] if weights.ndim == 1 else jnp.broadcast_to(weights, ids.shape)
    order, sizes = sort_by_owner(owners.ravel(), count)
    dot = functools.partial(grouped_dot, layer=layer, sizes=sizes)

    def biased(values: Array, bias: Array | None) -> Array:
        if bias is None:
            return values
        return values + bias[layer, owners.ravel()[order]].astype(jnp.float32)

    rows, row_weights = x[order // ids.shape[1]], weights.ravel()[order, None]
    input_scale, output_scale = (row_weights, 1.0) if weight_on_input else (1.0, row_weights)
    gate: Array | None
    if experts.gate_up is not None:
        gate, up = gate_and_up(dot(rows, experts.gate_up))
    else:
        gate, up = dot(rows, experts.gate) if experts.gated else None, dot(rows, experts.up)
    if gate is not None:
        gate = biased(gate * input_scale, experts.gate_bias)
    hidden = _activate(activation_of(experts), gate, biased(up * input_scale, experts.up_bias))
    outputs = biased(dot(hidden.astype(x.dtype), experts.down), experts.down_bias) * output_scale
    slots = outputs[jnp.argsort(order)].reshape(*ids.shape, -1)
    return [jnp.where((owners < count)[..., None], slots, 0).sum(1).astype(x.dtype)]


def ragged_dot(_: None, ragged: Ragged, *, options: ProductOptions) -> list[Array]:
    lhs, rhs, sizes, offset = ragged
    owners = row_owners(lhs.shape[0], len(rhs), sizes, offset)
    is_held = owners < len(rhs)
    first = jnp.argmax(is_held)  # The held rows are one run.
    sizes = jnp.bincount(owners, length=len(rhs)).astype(jnp.int32)
    rows = jnp.roll(lhs, -first, axis=0)
    y = _grouped_dot(rows, rhs, sizes, options.transposed, options.full_precision)
    return [jnp.where(is_held[:, None], jnp.roll(y, first, axis=0), 0).astype(options.out_dtype)]


def grouped_gemm(_: None, pairs: Pairs, *, options: ProductOptions) -> list[Array]:
    dot = functools.partial(
        lax.dot, precision=precision_of(options.full_precision), preferred_element_type=jnp.float32
    )
    return [dot(a, b.T if options.transposed else b).astype(options.out_dtype) for a, b in pairs]


def reduce_rows(x: Array, _: None, *, reduction: str) -> list[Array]:
    values = x.astype(jnp.float32)
    if reduction == "softmax":
        return [jax.nn.softmax(values).astype(x.dtype)]
    return [(values if reduction == "sum" else jnp.square(values)).sum(1)]
