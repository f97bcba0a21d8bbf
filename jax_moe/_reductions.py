"""`softmax` and `row_sum`: the router's reductions, over the last axis of any array."""

import functools
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_moe import _arguments as arguments
from jax_moe import _native, _reference
from jax_moe._primitive import Operation, Results

# In the order of `Reduction` in common/problem.h.
REDUCTIONS = ("softmax", "sum", "sum_of_squares")


def softmax(x: ArrayLike) -> Array:
    """The softmax over the last axis, computed in float32 and returned in the dtype of `x`."""
    return _reduce(x, "softmax")


def row_sum(x: ArrayLike, *, squared: bool = False) -> Array:
    """The float32 sum over the last axis of `x`, or of its squares: `[..., N]` to `[...]`."""
    return _reduce(x, "sum_of_squares" if arguments.static_bool("squared", squared) else "sum")


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _reduce(x: Array, reduction: str) -> Array:
    arguments.check_kernel_dtype("x", x)
    arguments.check_axes("x", x, "...", "N")
    operation = _SOFTMAX if reduction == "softmax" else _ROW_SUM
    return operation(x, None, reduction=reduction)[0]


def _results(x: Array, _: None, *, reduction: str) -> list[jax.ShapeDtypeStruct]:
    if reduction == "softmax":
        return [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    return [jax.ShapeDtypeStruct(x.shape[:-1], jnp.float32)]


def _call_kernel(
    module: ModuleType,
    results: Sequence[jax.ShapeDtypeStruct],
    x: Array,
    _: None,
    *,
    reduction: str,
) -> Results:
    rows, length = x.shape
    scratch = _native.scratch_for_rows(
        module.reduce_rows_scratch_bytes, "rows", rows=rows, length=length
    )
    return _native.call(
        "reduce_rows", results, [x], scratch=scratch, reduction=REDUCTIONS.index(reduction)
    )


_SOFTMAX = Operation("softmax", _results, _call_kernel, _reference.reduce_rows)
_ROW_SUM = Operation("row_sum", _results, _call_kernel, _reference.reduce_rows)
