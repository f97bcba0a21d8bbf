"""`ragged_dot`: runs of rows, each multiplied by its own matrix."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_moe import _arguments as arguments
from jax_moe import _native, _products, _reference
from jax_moe._operands import ProductOptions, Ragged
from jax_moe._primitive import Operation, Results
from jax_moe._quantized import Quantized, check_operand, for_kernel, is_quantized, without_stamps
from jax_moe._sharding import Shards, Split, stored_letters


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    *,
    transposed: bool = False,
) -> Array:
    """`jax.lax.ragged_dot`: multiplies each group's rows by its matrix, giving `[M, N]`.

    Rows that have no matrix are zero.

    Args:
      lhs: `[M, K]`, sorted by group.
      rhs: `[G, K, N]`. Operands of different dtypes are promoted, which copies the narrower one.
        A `Quantized` counts as having the dtype of `lhs`.
      group_sizes: `[G]` integers. A negative size counts as 0, and groups are cut at the last row.
      precision: As in `jax.lax.dot`; decides whether a GPU may multiply float32 as TF32.
      preferred_element_type: The result's dtype. Sums are float32 regardless.
      group_offset: Shape `()` or `(1,)`; may be traced. `group_sizes` then lists every shard's
        groups, and `rhs` holds those from this one on. Rows keep their places.
      transposed: Whether `rhs` is `[G, N, K]`.
    """
    return _ragged_dot(
        lhs,
        rhs,
        arguments.to_int32("group_sizes", group_sizes),
        None if group_offset is None else arguments.to_int32("group_offset", group_offset),
        tuple(precision) if isinstance(precision, list) else precision,
        _products.result_dtype(preferred_element_type),
        arguments.static_bool("transposed", transposed),
    )


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _ragged_dot(
    lhs: Array,
    rhs: Any,
    sizes: Array,
    offset: Array | None,
    precision: Any,
    preferred: Any,
    transposed: bool,
) -> Array:
    arguments.check_array("lhs", lhs)
    if is_quantized(rhs):
        arguments.check_kernel_dtype("lhs", lhs)
        check_operand("rhs", rhs, transposed)
    else:
        arguments.check_array("rhs", rhs)
    _products.check_inner_size("lhs", lhs, "rhs", rhs, transposed, "G")
    arguments.check_axes("group_sizes", sizes, "G")
    arguments.check_at_most("group_sizes", sizes.shape[0], arguments.INT32.max, "groups")
    if offset is None:
        arguments.check_shape("group_sizes", sizes, rhs.shape[:1], "one size a matrix of rhs")
    elif offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must have shape () or (1,); got {offset.shape}")
    dtypes = lhs.dtype, (lhs if is_quantized(rhs) else rhs).dtype
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    if not floats or not set(floats) <= set(_native.DTYPES):
        raise TypeError(
            f"lhs and rhs must be bfloat16, float16 or float32; got {lhs.dtype} and {rhs.dtype}"
        )
    # Two 16-bit formats meet in float32, and lax's own rule gives the result's dtype.
    dtype = floats[0] if floats[0] == floats[-1] else jnp.dtype(jnp.float32)
    dot = functools.partial(jax.lax.dot, precision=precision, preferred_element_type=preferred)
    result = jax.eval_shape(dot, *(jax.ShapeDtypeStruct((1, 1), own) for own in dtypes)).dtype
    lhs, rhs = lhs.astype(dtype), without_stamps(rhs) if is_quantized(rhs) else rhs.astype(dtype)
    ragged = Ragged(lhs, rhs, sizes, None if offset is None else offset.reshape(()))
    options = _products.options_for(dtype, result, transposed, precision)
    return _RAGGED_DOT(None, ragged, options=options)[0].astype(result)


def _results(_: None, ragged: Ragged, *, options: ProductOptions) -> list[jax.ShapeDtypeStruct]:
    return [_products.result_of(ragged.lhs, ragged.rhs, options)]


def _call_kernel(
    module: ModuleType,
    results: Sequence[jax.ShapeDtypeStruct],
    _: None,
    ragged: Ragged,
    *,
    options: ProductOptions,
) -> Results:
    (rhs,), scales, formats = for_kernel(rhs=ragged.rhs)
    return _native.call(
        "ragged_dot",
        results,
        [ragged.lhs, rhs, ragged.sizes],
        [ragged.offset, *scales],
        scratch=module.ragged_dot_scratch_bytes(len(ragged.sizes)),
        transposed=options.transposed,
        full_precision=options.full_precision,
        **formats,
    )


def _map_as_one_call(
    call: Callable[..., Results], size: int, operands: Any, mapped: Any
) -> Results:
    """Sorts all members' rows by matrix, so that a shared matrix is read once."""
    (_, (lhs, rhs, sizes, offset)), (_, mapped) = operands, mapped
    lhs = lhs if mapped.lhs else jax.lax.broadcast(lhs, (size,))
    count = rhs.shape[-3]
    owners = jax.vmap(
        functools.partial(_reference.row_owners, lhs.shape[1], count),
        (0 if mapped.sizes else None, 0 if mapped.offset else None),
        axis_size=size,
    )(sizes, offset)
    if any(jax.tree.leaves(mapped.rhs)):
        rhs = jax.tree.map(
            lambda a, own: jax.lax.collapse(a if own else jax.lax.broadcast(a, (size,)), 0, 2),
            rhs,
            mapped.rhs,
        )
        first = jnp.arange(size, dtype=jnp.int32)[:, None] * count
        owners = jnp.where(owners < count, first + owners, len(rhs))
    order, sizes = _reference.sort_by_owner(owners.ravel(), len(rhs))
    (y,) = call(None, Ragged(jax.lax.collapse(lhs, 0, 2)[order], rhs, sizes, None))
    return [y[jnp.argsort(order)].reshape(*lhs.shape[:2], y.shape[1])]


def _axes(ragged: Ragged, *, options: ProductOptions) -> Any:
    rhs, offset = "gnk" if options.transposed else "gkn", None if ragged.offset is None else ""
    return stored_letters(tuple(ragged), (".k", rhs, ".", offset))


def _on_shard(
    call: Callable[..., Results], shards: Shards, _: None, ragged: Ragged, **options: Any
) -> Results:
    offset = shards.shifted("g", ragged.offset, len(ragged.rhs))
    return call(None, ragged._replace(offset=offset), **options)


_RAGGED_DOT = Operation(
    "ragged_dot",
    _results,
    _call_kernel,
    _reference.ragged_dot,
    _map_as_one_call,
    Split(_axes, _on_shard, result=".n"),
)
