"""`moe`: the expert layer."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_moe import _arguments as arguments
from jax_moe import _native, _reference
from jax_moe._experts import (
    ACTIVATION_KINDS,
    Experts,
    activation_of,
    check_experts,
    intermediate_size,
)
from jax_moe._moe_shards import LAYER_SPLIT
from jax_moe._offload import Offloaded, all_of
from jax_moe._offload_call import offloaded_operation, with_hot
from jax_moe._operands import Held, Tokens, weights_of
from jax_moe._primitive import Operation, Results, map_in_turn
from jax_moe._quantized import for_kernel, without_stamps


def moe(
    x: ArrayLike,
    experts: Experts | Offloaded,
    ids: ArrayLike,
    weights: ArrayLike,
    *,
    expert_offset: ArrayLike = 0,
    layer: ArrayLike | None = None,
    weight_on_input: bool = False,
) -> Array:
    """The weighted sum of each token's experts, `[..., H]` in the dtype of `x`.

    Args:
      x: `[..., H]`, in the dtype of the experts' matrices that are not quantized.
      experts: The experts with ids `expert_offset` to `expert_offset + E - 1`. They may be what
        `offload` returns.
      ids: `[..., k]` integers. One that is negative or not held costs no work and adds zero.
      weights: `[..., k]`.
      expert_offset: An integer, which may be traced.
      layer: Reads this layer, in place, of experts whose arrays have a leading layer axis. It may
        be traced; a traced layer that is out of range holds no experts.
      weight_on_input: Sums `expert(weight * x)` in place of `weight * expert(x)`.
    """
    offset = arguments.to_int32("expert_offset", expert_offset)
    index = None if layer is None else arguments.to_int32("layer", layer)
    y = _moe(
        x,
        experts,
        arguments.to_int32("ids", ids),
        weights,
        None if isinstance(offset, np.integer) and offset == 0 else offset,
        index,
        arguments.static_bool("weight_on_input", weight_on_input),
    )
    # Last, so that the shapes it reads have been checked.
    arguments.check_layer(layer, all_of(experts).down.shape[0])
    return y


@functools.partial(jax.jit, static_argnums=6, inline=True)
def _moe(
    x: Array,
    given: Experts | Offloaded,
    ids: Array,
    weights: Array,
    offset: Array | None,
    layer: Array | None,
    weight_on_input: bool,
) -> Array:
    experts = all_of(given)
    arguments.check_kernel_dtype("x", x)
    arguments.check_axes("x", x, "...", "H")
    check_experts(experts, x, stacked=layer is not None)
    arguments.check_axes("ids", ids, "...", "k")
    arguments.check_shape("ids", ids, (*x.shape[:-1], ids.shape[-1]), "a row for each token of x")
    arguments.check_floating("weights", weights)
    arguments.check_shape("weights", weights, ids.shape, "that of ids")
    for name, scalar in (("expert_offset", offset), ("layer", layer)):
        if scalar is not None:
            arguments.check_shape(name, scalar, (), "a scalar")
    experts = without_stamps(experts)
    if layer is None:
        experts = jax.tree.map(lambda array: array[None], experts)
    tokens = Tokens(x, ids, weights.astype(jnp.float32))
    held = Held(experts, offset, layer)
    if isinstance(given, Offloaded):
        return apply_experts(_OFFLOADED, tokens, with_hot(held, given, x), weight_on_input)
    return apply_experts(_MOE, tokens, held, weight_on_input)


def apply_experts(
    operation: Operation, tokens: Tokens, held: Any, weight_on_input: bool = False
) -> Array:
    """The layer on checked arguments, with tokens of any rank and an output of any width."""
    full_precision = arguments.wants_full_precision()
    (y,) = operation(tokens, held, weight_on_input=weight_on_input, full_precision=full_precision)
    return y


def _results(tokens: Tokens, held: Held, **_: bool) -> list[jax.ShapeDtypeStruct]:
    # Checked here, where a `vmap` has already been folded into the tokens.
    arguments.check_at_most("ids", tokens.ids.size, arguments.INT32.max, "elements")
    width = held.experts.down.shape[-2 if held.experts.transposed else -1]
    arguments.check_widths("x", H=tokens.x.shape[-1])
    arguments.check_widths("a matrix", I=intermediate_size(held.experts), N=width)
    matrices = math.prod(held.experts.down.shape[:2])
    arguments.check_at_most("experts", matrices, arguments.INT32.max, "experts in all layers")
    return [jax.ShapeDtypeStruct((*tokens.x.shape[:-1], width), tokens.x.dtype)]


def _call_kernel(
    module: ModuleType,
    results: Sequence[jax.ShapeDtypeStruct],
    tokens: Tokens,
    held: Held,
    call: Callable[..., Any] = _native.call,
    **options: bool,
) -> Any:
    experts, activation = held.experts, activation_of(held.experts)
    scratch = _native.scratch_for_rows(
        module.moe_scratch_bytes,
        "tokens",
        dtype=_native.DTYPES.index(tokens.x.dtype),
        tokens=tokens.x.shape[0],
        top_k=tokens.ids.shape[1],
        experts=experts.down.shape[1],
        hidden=tokens.x.shape[1],
        intermediate=intermediate_size(experts),
        output=results[0].shape[1],
        gated=experts.gated,
    )
    (down, *matrices), scales, formats = for_kernel(
        down=experts.down, gate=experts.gate, up=experts.up, gate_up=experts.gate_up
    )
    biases = (experts.gate_bias, experts.up_bias, experts.down_bias)
    return call(
        "moe",
        results,
        [tokens.x, tokens.ids, weights_of(tokens, held), down],
        [*matrices, *biases, held.offset, held.layer, *scales],
        scratch=scratch,
        activation=ACTIVATION_KINDS.index(activation.kind),
        alpha=float(activation.alpha),
        limit=float(activation.limit or math.inf),
        up_offset=float(activation.up_offset),
        transposed=bool(experts.transposed),
        quantize_activations=bool(experts.quantize_activations),
        **options,
        **formats,
    )


def _map_held(call: Callable[..., Results], size: int, operands: Any, mapped: Any) -> Results:
    """A `vmap` over all the experts' arrays reads each member as a layer: a slice would copy."""
    (tokens, held), (tokens_mapped, held_mapped) = operands, mapped
    if not all(jax.tree.leaves(held_mapped.experts)):
        return map_in_turn(call, size, operands, mapped)
    layers = held.experts.down.shape[1]
    layer = 0 if held.layer is None else held.layer
    first = jnp.arange(size, dtype=jnp.int32) * layers
    held = held._replace(
        experts=jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), held.experts),
        layer=jnp.where((layer >= 0) & (layer < layers), first + layer, -1),
    )
    held_mapped = held_mapped._replace(
        experts=jax.tree.map(lambda _: False, held.experts), layer=True
    )
    return map_in_turn(call, size, (tokens, held), (tokens_mapped, held_mapped))


def layer_operation(name: str) -> Operation:
    return Operation(name, _results, _call_kernel, _reference.moe, _map_held, LAYER_SPLIT)


_MOE = layer_operation("moe")
_OFFLOADED = offloaded_operation(_results, _call_kernel)
