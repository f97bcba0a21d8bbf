"""The primitives in plain JAX: their lowering on platforms without kernels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_moe._experts import Activation, activation_of
from jax_moe._operands import Held, RoutingRule, Tokens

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
    groups = merit.reshape(len(merit), rule.num_groups, -1)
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


def _grouped_dot(
    rows: Array, matrices: Array, sizes: Array, transposed: bool, full_precision: bool
) -> Array:
    return lax.ragged_dot(
        rows,
        matrices.mT if transposed else matrices,
        sizes,
        precision=lax.Precision.HIGHEST if full_precision else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def _activate(activation: Activation, gate: Array | None, up: Array) -> Array:
    nonlinearity, limit = _NONLINEARITIES[activation.kind], activation.limit or jnp.inf
    up = jnp.clip(up, -limit, limit)
    if gate is None:
        return nonlinearity(up, activation.alpha)
    return nonlinearity(jnp.minimum(gate, limit), activation.alpha) * (up + activation.up_offset)


def moe(tokens: Tokens, held: Held, *, weight_on_input: bool, full_precision: bool) -> list[Array]:
    x, ids, weights = tokens
    layers, count = held.experts.down.shape[:2]
    layer = 0 if held.layer is None else held.layer
    experts = jax.tree.map(lambda stack: stack[layer], held.experts)

    # A difference that wraps is negative, so it counts as not held, as it should.
    local = ids if held.offset is None else ids - held.offset
    is_held = (ids >= 0) & (local >= 0) & (local < count) & (layer >= 0) & (layer < layers)
    owners = jnp.where(is_held, local, count).ravel()
    order = jnp.argsort(owners)
    sizes = jnp.bincount(owners, length=count).astype(jnp.int32)
    dot = functools.partial(
        _grouped_dot, sizes=sizes, transposed=experts.transposed, full_precision=full_precision
    )

    def biased(values: Array, bias: Array | None) -> Array:
        return values if bias is None else values + bias[owners[order]].astype(jnp.float32)

    rows, row_weights = x[order // ids.shape[1]], weights.ravel()[order, None]
    input_scale, output_scale = (row_weights, 1.0) if weight_on_input else (1.0, row_weights)
    gate: Array | None
    if experts.gate_up is not None:
        gate, up = jnp.split(dot(rows, experts.gate_up), 2, axis=1)
    else:
        gate, up = dot(rows, experts.gate) if experts.gated else None, dot(rows, experts.up)
    if gate is not None:
        gate = biased(gate * input_scale, experts.gate_bias)
    hidden = _activate(activation_of(experts), gate, biased(up * input_scale, experts.up_bias))
    outputs = biased(dot(hidden.astype(x.dtype), experts.down), experts.down_bias) * output_scale
    slots = outputs[jnp.argsort(order)].reshape(*ids.shape, -1)
    return [jnp.where(is_held[..., None], slots, 0).sum(1).astype(x.dtype)]
