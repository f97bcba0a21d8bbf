"""The arithmetic of the NNX and Linen blocks."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_moe import _arguments as arguments
from jax_moe._block import BlockOptions, Params, parameters, routing_rule
from jax_moe._experts import Experts
from jax_moe._moe import moe
from jax_moe._offload import Offloaded
from jax_moe._quantized import Quantized
from jax_moe._routing import route


def experts_of(options: BlockOptions, arrays: Params, dtype: DTypeLike | None) -> Experts:
    """The kernels read a bias of any dtype, so only plain matrices are converted."""

    def convert(name: str, array: Any) -> Any:
        if isinstance(array, Mapping):
            return Quantized.from_dict(array)
        if name.endswith("_bias"):
            return array
        return array.astype(arrays["down"].dtype if dtype is None else dtype)

    arrays = {name: convert(name, array) for name, array in arrays.items()}
    return Experts(
        **arrays,
        activation=options.activation,
        transposed=options.transposed,
        quantize_activations=options.quantize_activations,
    )


def offloaded_of(options: BlockOptions, params: Params) -> Offloaded:
    """The experts of a block that has an "offloaded" part, which no call may convert."""
    part = params["offloaded"]
    hot = experts_of(options, part["hot"], None) if "hot" in part else None
    return Offloaded(experts_of(options, params["experts"], None), hot, part.get("hot_index"))


def apply(
    options: BlockOptions,
    params: Params,
    x: ArrayLike,
    mask: ArrayLike | None,
    layer: ArrayLike | None,
    return_counts: bool,
) -> Any:
    """The block's result, for the arguments that `nnx.MoE.__call__` describes."""
    x, mask = jnp.asarray(x), None if mask is None else jnp.asarray(mask)
    index = None if layer is None else arguments.to_int32("layer", layer)
    return_counts = arguments.static_bool("return_counts", return_counts)
    result = _apply(_values_of(options), params, x, mask, index, return_counts)
    arguments.check_layer(layer, len(params["router"]["kernel"]))
    return result


# A Linen module is no static argument, but the values of its options are.
_NAMES = [field.name for field in dataclasses.fields(BlockOptions)]
_values_of = operator.attrgetter(*_NAMES)


@functools.partial(jax.jit, static_argnums=(0, 5), inline=True)
def _apply(
    values: tuple[Any, ...],
    params: Params,
    x: Array,
    mask: Array | None,
    layer: Array | None,
    return_counts: bool,
) -> Any:
    options = BlockOptions(**dict(zip(_NAMES, values, strict=True)))
    _check_layouts(options, params)
    experts = experts_of(options, params["experts"], options.dtype)
    _check_call(options, experts, x, mask, layer)
    dtype: Any = options.dtype if options.quantize else experts.down.dtype

    def of_layer(array: Array) -> Array:
        if layer is None:
            return array
        return lax.dynamic_index_in_dim(array, layer, keepdims=False)

    def dense(part: str, rows: Array) -> Array:
        y = _exact_dot(rows, of_layer(params[part]["kernel"]))
        return y + of_layer(params[part]["bias"]) if "bias" in params[part] else y

    def masked(ids: Array) -> Array:
        return ids if mask is None else jnp.where(mask[..., None], ids, -1)

    bias = of_layer(params["selection_bias"]) if options.selection_bias else None
    ids, weights = route(dense("router", x), bias=bias, **routing_rule(options)._asdict())
    ids, x_cast = masked(ids), x.astype(dtype)
    rows = dense("to_latent", x_cast).astype(dtype) if options.latent_size else x_cast
    held = offloaded_of(options, params) if "offloaded" in params else experts
    y = moe(rows, held, ids, weights, layer=layer, weight_on_input=options.weight_on_input)
    if options.latent_size:
        y = dense("from_latent", y).astype(dtype)
    if options.shared_size:
        shared = experts_of(options, params["shared_expert"], dtype)
        ones = jnp.ones_like(weights[..., :1])
        gate = jax.nn.sigmoid(dense("shared_gate", x)) if options.shared_gate else ones
        y += moe(x_cast, shared, masked(jnp.zeros_like(ids[..., :1])), gate, layer=layer)
    if not return_counts:
        return y
    picks = jax.nn.one_hot(ids, options.num_experts, dtype=jnp.int32)
    return y, picks.sum(tuple(range(ids.ndim)), dtype=jnp.int32)


def _check_layouts(options: BlockOptions, params: Params) -> None:
    """Parameters may have been restored from a block of another format."""
    for path, parameter in parameters(options).items():
        held = functools.reduce(operator.getitem, path, params)
        found = Quantized.from_dict(held).layout if isinstance(held, Mapping) else None
        if found != parameter.layout:
            wanted, got = (own.name if own else "plain" for own in (parameter.layout, found))
            raise ValueError(f"{'.'.join(path)} must be {wanted}, by the options; got {got}")


def _check_call(
    options: BlockOptions, experts: Experts, x: Array, mask: Array | None, layer: ArrayLike | None
) -> None:
    arguments.check_floating("x", x)
    arguments.check_shape("x", x, (*x.shape[:-1], options.hidden_size), "[..., hidden_size]")
    if mask is not None:
        arguments.check_shape("mask", mask, x.shape[:-1], "one value for each token of x")
        # An additive mask of 0 and -inf would be read the wrong way round.
        if jnp.issubdtype(mask.dtype, jnp.inexact):
            raise TypeError(f"mask must have a boolean or integer dtype; got {mask.dtype}")
    shape = experts.down.shape
    if len(shape) != (3 if layer is None else 4):
        raise ValueError(
            "layer must be given for a stack of layers, and only then;"
            f" got {'no' if layer is None else 'a'} layer and experts.down of shape {shape}"
        )


def _exact_dot(rows: Array, kernel: Array) -> Array:
    """In float32 and never TF32: rounding a router's logits would change the experts picked."""
    if rows.dtype == kernel.dtype and rows.dtype.itemsize == 2:
        return jnp.dot(rows, kernel, preferred_element_type=jnp.float32)
    rows, kernel = rows.astype(jnp.float32), kernel.astype(jnp.float32)
    return jnp.dot(rows, kernel, precision=lax.Precision.HIGHEST)
