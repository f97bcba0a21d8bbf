"""`quantize` and `dequantize`: each format's arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_moe import _arguments as arguments
from jax_moe._quantized import CHANNEL, FORMATS, Block, Layout, Quantized, block_of

# The output channels that are in float32 at once, unless a block is taller.
_BAND = 32
# Where a group's peak may land on int4's grid. Its sign is turned to the side that reaches -8.
_INT4_PEAKS = np.arange(6.5, 9.1, 0.25, dtype=np.float32)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_NAN = 255


def quantize(
    w: ArrayLike, format: str, *, block: Block | None = None, transposed: bool = False
) -> Quantized:
    """Rounds matrices to a low-precision format. A block that holds NaN or infinity becomes NaN.

    Args:
      w: `[..., in, out]`, in bfloat16, float16 or float32. The result is sharded as it is.
      format: "int8", "fp8", "int4" or "mxfp4".
      block: What shares a scale. int8: "channel". fp8: 128, for 128 x 128, or "channel". int4: 32,
        64 or 128 inputs. mxfp4: 32. The default is the first.
      transposed: Whether `w` is `[..., out, in]`.
    """
    return quantize_named("w", w, format, block, transposed)


def quantize_named(
    name: str, w: Any, format: str, block: Block | None, transposed: bool
) -> Quantized:
    block, transposed = block_of(format, block), arguments.static_bool("transposed", transposed)
    arguments.check_kernel_dtype(name, w)
    arguments.check_axes(name, w, "...", *("in", "out")[:: -1 if transposed else 1])
    layout = Layout(format, block, transposed).fitted(*w.shape[-2:][:: 1 if transposed else -1])
    is_concrete = isinstance(w, Array) and not isinstance(w, jax.core.Tracer)
    sharding = w.sharding if is_concrete else jax.typeof(w).sharding
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        # Only the compiler knows how a traced array lies along automatic axes.
        unknown = isinstance(w, jax.core.Tracer) and sharding.mesh.auto_axes
        return _quantize(w, layout, _encode_at_once if unknown and w.size else _encode_in_turn)

    axes = (*sharding.spec, *[None] * (w.ndim - len(sharding.spec)))
    stored = layout.stored_axes(axes, None)
    local = sharding.shard_shape(w.shape)[-2:][:: 1 if transposed else -1]
    if layout.fitted(*local) != layout or any(layout.ragged_axes(stored[0])):
        raise ValueError(
            f"each shard of {name} must hold whole blocks of {block};"
            f" got shards of shape {sharding.shard_shape(w.shape)}"
        )
    return _quantize_shards(w, layout, sharding.mesh, axes)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize_shards(w: Array, layout: Layout, mesh: Any, axes: tuple[Any, ...]) -> Quantized:
    stored = layout.stored_axes(axes, None)
    across = stored[0][-1] if layout.block == CHANNEL else None
    return jax.shard_map(
        lambda w: _quantize(w, layout, _encode_in_turn, across),
        mesh=mesh,
        in_specs=P(*axes),
        out_specs=Quantized.tree_unflatten(layout, (P(*own) for own in stored)),
        check_vma=False,
    )(w)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(
    w: Array, layout: Layout, encode: Callable[..., Any], across: Any = None
) -> Quantized:
    """`across` names the mesh axes that divide a channel."""
    values, scales = encode(w, layout, across)
    return Quantized.tree_unflatten(layout, (values, scales, layout.stamp(w.shape[:-2])))


def _encode_at_once(w: Array, layout: Layout, across: Any) -> tuple[Array, Array]:
    """For automatic mesh axes, over which XLA would gather an array that a loop slices."""
    matrices = w if layout.transposed else w.mT
    *stack, outputs, inputs = matrices.shape
    height = layout.block_shape(inputs)[0]
    padded = jnp.pad(matrices, [*[(0, 0)] * len(stack), (0, -outputs % height), (0, 0)])
    encode: Callable[..., Any] = functools.partial(_encode, layout=layout, across=across)
    for _ in range(len(stack) + 1):
        encode = jax.vmap(encode)
    bands = encode(padded.reshape(*stack, -1, height, inputs))
    values, scales = (lax.collapse(array, len(stack), len(stack) + 2) for array in bands)
    return values[..., :outputs, :], scales


def _encode_in_turn(w: Array, layout: Layout, across: Any) -> tuple[Array, Array]:
    """One band of one matrix at a time, so that little is ever in float32."""
    stack, order = w.shape[:-2], 1 if layout.transposed else -1
    outputs, inputs = w.shape[-2:][::order]
    matrices, format = w.reshape(math.prod(stack), *w.shape[-2:]), FORMATS[layout.format]
    tall = max(_BAND, layout.block_shape(inputs)[0])

    def add_band(matrix: Any, band: Any, rows: int, arrays: list[Array]) -> list[Array]:
        start = (matrix, *(band * tall, 0)[::order])
        # As integers: XLA's CPU backend in jax 0.10 converts a whole bfloat16 array to slice it.
        # The barrier keeps the bitcast in the loop, where it fuses with the slice.
        bits, start = lax.optimization_barrier((matrices, start))
        bits = bits.view(f"uint{8 * w.dtype.itemsize}")
        weights = lax.dynamic_slice(bits, start, (1, *(rows, inputs)[::order]))[0].view(w.dtype)
        parts = _encode(weights if layout.transposed else weights.T, layout, across)
        heights = [height for height, _ in layout.matrix_shapes(tall, inputs)]
        return [
            lax.dynamic_update_slice(array, part[None], (matrix, band * height, 0))
            for array, part, height in zip(arrays, list(parts)[kept], heights[kept], strict=True)
        ]

    def add_matrix(matrix: Any, arrays: list[Array]) -> list[Array]:
        bands, rest = divmod(outputs, tall)
        if bands:
            arrays = lax.fori_loop(0, bands, lambda i, a: add_band(matrix, i, tall, a), arrays)
        return add_band(matrix, bands, rest, arrays) if rest else arrays

    # XLA's CPU backend would copy a whole float8 array to update a part. So the loop finds only
    # fp8's scales, and one fused pass makes its values.
    kept = slice(1 if layout.format == "fp8" else 0, None)
    dtypes, shapes = [format.values, format.scales[0]], layout.matrix_shapes(outputs, inputs)
    arrays = [
        jnp.zeros_like(matrices, dtype, (len(matrices), *shape))
        for shape, dtype in zip(shapes[kept], dtypes[kept], strict=True)
    ]
    if w.size:
        arrays = lax.fori_loop(0, len(matrices), add_matrix, arrays)
    if layout.format == "fp8":
        weights = (matrices if layout.transposed else matrices.mT).astype(jnp.float32)
        spread = jnp.broadcast_to(_spread(arrays[0], layout, outputs, inputs), weights.shape)
        # Flat, or XLA would transpose the values in a second pass.
        arrays.insert(0, _to_fp8(weights.ravel(), spread.ravel()).reshape(weights.shape))
    values, scales = (array.reshape(stack + array.shape[1:]) for array in arrays)
    return values, scales


def _encode(band: Array, layout: Layout, across: Any) -> tuple[Array, Array]:
    """The values and scales of some rows, which are one block tall if a block has several."""
    rows, inputs = band.shape
    height, width = layout.block_shape(inputs)
    blocks = jnp.pad(band.astype(jnp.float32), ((0, 0), (0, -inputs % width)))
    blocks = blocks.reshape(rows, -1, width)
    peak = jnp.where(jnp.isnan(blocks), jnp.inf, jnp.abs(blocks)).max(2, keepdims=True)
    peak = peak.max(0, keepdims=True) if height > 1 else peak
    peak = lax.pmax(peak, across) if across else peak
    is_finite = jnp.isfinite(peak)
    codes, scales = _ENCODERS[layout.format](jnp.where(is_finite, blocks, 0), peak, band.dtype)
    scales = jnp.where(is_finite, scales, _E8M0_NAN if layout.format == "mxfp4" else jnp.nan)
    codes = codes.reshape(rows, -1)[:, : inputs + layout.padding]
    if FORMATS[layout.format].per_byte == 2:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes, scales[..., 0]


def _ratio(blocks: Array, scales: Array) -> Array:
    return blocks / jnp.where(scales == 0, 1, scales)


def _encode_int8(blocks: Array, peak: Array, _: np.dtype) -> tuple[Array, Array]:
    scales = peak / 127
    return jnp.round(_ratio(blocks, scales)).astype(jnp.int8), scales


def _encode_fp8(blocks: Array, peak: Array, _: np.dtype) -> tuple[Array, Array]:
    scales = peak / 448
    return _to_fp8(blocks, scales), scales


def _to_fp8(weights: Array, scales: Array) -> Array:
    return _ratio(weights, scales).clip(-448, 448).astype(jnp.float8_e4m3fn)


def _encode_int4(blocks: Array, peak: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Tries several roundings, each with its least-squares scale, and keeps the closest."""
    # An eighth, because XLA multiplies by the reciprocal, which for the peak itself may underflow.
    eighth = jnp.where(blocks.max(2, keepdims=True) == peak, -peak, peak) / 8
    unit = _ratio(blocks, eighth)

    def closer(kept: tuple[Array, Array], target: Any) -> tuple[tuple[Array, Array], None]:
        best, step = kept
        grid = jnp.round(unit * (target / 8)).clip(-8, 7)
        match = (unit * grid).sum(2, keepdims=True)
        fit = _ratio(match, (grid * grid).sum(2, keepdims=True))
        # The squared error is that of zeros, less `match * fit`.
        return (jnp.maximum(best, match * fit), jnp.where(match * fit > best, fit, step)), None

    (_, step), _ = lax.scan(closer, (jnp.zeros_like(peak),) * 2, _INT4_PEAKS)
    # XLA may skip a conversion to bfloat16 and back, but not `reduce_precision`.
    scales = lax.reduce_precision(eighth * step, exponent_bits=8, mantissa_bits=7)
    grid = jnp.round(_ratio(blocks, scales)).clip(-8, 7)
    overflows = jnp.abs(grid * scales) > float(jnp.finfo(dtype).max)
    codes = jnp.where(overflows, grid - jnp.sign(grid), grid) + 8
    return codes.astype(jnp.uint8), scales.astype(jnp.bfloat16)


def _encode_mxfp4(blocks: Array, peak: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The scale that puts the peak in [4, 8), where it may clip, or twice that if it is closer."""

    def rounded(exponent: Array) -> tuple[Array, Array]:
        size = jnp.abs(blocks) / _power_of_two(exponent)
        spacing = jnp.where(size < 2, 0.5, jnp.where(size < 4, 1.0, 2.0))
        nearest = jnp.minimum(jnp.round(size / spacing) * spacing, _E2M1[-1])
        return nearest, jnp.square(size - nearest).sum(2, keepdims=True)

    exponent = ((lax.bitcast_convert_type(peak, jnp.int32) >> 23) - 2).clip(1, 252)
    (fine, fine_error), (coarse, coarse_error) = rounded(exponent), rounded(exponent + 1)
    # In the dtype's last binade, the coarse peak could round up to infinity.
    is_coarse = (4 * coarse_error < fine_error) & (exponent < 124 + jnp.finfo(dtype).maxexp)
    nearest = jnp.where(is_coarse, coarse, fine)
    codes = sum((nearest >= size).astype(jnp.uint8) for size in _E2M1[1:])
    signs = (blocks < 0).astype(jnp.uint8) << 3
    return codes | signs, (exponent + is_coarse.astype(jnp.int32)).astype(jnp.uint8)


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type(exponent.astype(jnp.int32) << 23, jnp.float32)


# From `[rows, blocks, width]` in float32, each block's largest magnitude and the weights' own
# dtype, to codes and scales.
_ENCODERS: dict[str, Callable[[Array, Array, np.dtype], tuple[Array, Array]]] = {
    "int8": _encode_int8,
    "fp8": _encode_fp8,
    "int4": _encode_int4,
    "mxfp4": _encode_mxfp4,
}


def _spread(scales: Array, layout: Layout, outputs: int, inputs: int) -> Array:
    """Each block's scale, in a shape that broadcasts to `[..., outputs, inputs]`."""
    if layout.block == CHANNEL:
        return scales
    for axis, span in enumerate(layout.block_shape(inputs), scales.ndim - 2):
        scales = jnp.expand_dims(scales, axis + 1)
        spread = (*scales.shape[: axis + 1], span, *scales.shape[axis + 2 :])
        scales = lax.collapse(jnp.broadcast_to(scales, spread), axis, axis + 2)
    return scales[..., :outputs, :inputs]


def dequantize(q: Quantized, dtype: DTypeLike = jnp.float32) -> Array:
    """The weights that `q` stands for, in the shape that was given, rounded to `dtype`."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a jax_moe.Quantized; got {type(q).__name__}")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point dtype; got {jnp.dtype(dtype)}")
    q.check("q.")
    return decode(q, jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def decode(q: Quantized, dtype: np.dtype) -> Array:
    """`dequantize`, for checked weights."""
    values, scales = q.values, q.scales
    if FORMATS[q.format].per_byte == 2:
        values = lax.collapse(jnp.stack([values & 15, values >> 4], -1), q.ndim - 1)
        values = values[..., : q.in_size]
    if q.format == "mxfp4":
        size = (values & 7).astype(jnp.float32)
        size = jnp.where(size <= 4, size / 2, jnp.where(size < 7, size - 2, 6))
        values = jnp.where(values < 8, size, -size)
        scales = jnp.where(scales == _E8M0_NAN, jnp.nan, _power_of_two(scales))
    values = values.astype(jnp.float32) - (8 if q.format == "int4" else 0)
    scales = _spread(scales, q.layout, values.shape[-2], q.in_size)
    weights = (values * scales.astype(jnp.float32)).astype(dtype)
    return weights if q.transposed else weights.mT
