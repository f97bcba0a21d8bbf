"""What `ragged_dot` and `grouped_gemm` share: their options, and the shape of one product."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_moe import _arguments as arguments
from jax_moe._operands import ProductOptions


def result_dtype(preferred: DTypeLike | None) -> Any:
    """`preferred_element_type` as a hashable dtype, or None."""
    if preferred is None:
        return None
    if not jnp.issubdtype(preferred, jnp.floating):
        raise TypeError(
            f"preferred_element_type must be a floating-point dtype; got {jnp.dtype(preferred)}"
        )
    return jax.dtypes.canonicalize_dtype(preferred)


def options_for(operands: Any, result: Any, transposed: bool, precision: Any) -> ProductOptions:
    """A kernel writes the operands' dtype or float32; any other result is rounded from float32."""
    return ProductOptions(
        out_dtype=operands if result == operands else jnp.dtype(jnp.float32),
        transposed=transposed,
        full_precision=arguments.wants_full_precision(precision),
    )


def check_inner_size(
    lhs_name: str, lhs: Array, rhs_name: str, rhs: Array, transposed: bool, *stack: str
) -> None:
    """`stack` names the axes of `rhs` that come before the matrix's."""
    axes = (*stack, "N", "K") if transposed else (*stack, "K", "N")
    arguments.check_axes(lhs_name, lhs, "M", "K")
    arguments.check_axes(rhs_name, rhs, *axes)
    shape = tuple(lhs.shape[1] if a == "K" else n for a, n in zip(axes, rhs.shape, strict=True))
    meaning = f"[{', '.join(axes)}] with K from {lhs_name} and transposed={transposed}"
    arguments.check_shape(rhs_name, rhs, shape, meaning)


def result_of(lhs: Array, rhs: Array, options: ProductOptions) -> jax.ShapeDtypeStruct:
    # Checked here, where a `vmap` has already been folded into the rows.
    for name, array in (("lhs", lhs), ("rhs", rhs)):
        for size in array.shape:
            arguments.check_at_most(name, size, arguments.INT32.max, "rows or columns")
    columns = rhs.shape[-2 if options.transposed else -1]
    arguments.check_widths("rhs", K=lhs.shape[1], N=columns)
    return jax.ShapeDtypeStruct((lhs.shape[0], columns), options.out_dtype)
