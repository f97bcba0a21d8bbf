"""`grouped_gemm`: a list of unrelated matrix products in one launch."""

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
from jax_moe._operands import Pairs, ProductOptions
from jax_moe._primitive import Operation, Results, map_in_turn


def grouped_gemm(
    lhs_list: Sequence[ArrayLike],
    rhs_list: Sequence[ArrayLike],
    *,
    transposed: bool = False,
    preferred_element_type: DTypeLike | None = None,
) -> list[Array]:
    """`[a @ b for a, b in zip(lhs_list, rhs_list)]`, each product with its own M, N and K.

    Args:
      lhs_list: Arrays `[M, K]`, all bfloat16, all float16 or all float32.
      rhs_list: Arrays `[K, N]` of the same dtype.
      transposed: Whether each of `rhs_list` is `[N, K]`, for `a @ b.T`.
      preferred_element_type: The results' dtype, by default the operands'. Sums are float32.
    """
    for name, arrays in (("lhs_list", lhs_list), ("rhs_list", rhs_list)):
        if not isinstance(arrays, list | tuple):
            raise TypeError(f"{name} must be a list or tuple; got {type(arrays).__name__}")
    if len(lhs_list) != len(rhs_list):
        raise ValueError(
            f"lhs_list and rhs_list must be equally long; got {len(lhs_list)} and {len(rhs_list)},"
            f" so product {min(len(lhs_list), len(rhs_list))} lacks an operand"
        )
    return _grouped_gemm(
        list(zip(lhs_list, rhs_list, strict=True)),
        arguments.static_bool("transposed", transposed),
        _products.result_dtype(preferred_element_type),
    )


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _grouped_gemm(pairs: Pairs, transposed: bool, preferred: Any) -> list[Array]:
    if not pairs:
        return []
    first = pairs[0][0]
    arguments.check_kernel_dtype("lhs_list[0]", first)
    for i, (lhs, rhs) in enumerate(pairs):
        arguments.check_same_dtype(f"lhs_list[{i}]", lhs, "lhs_list[0]", first)
        arguments.check_same_dtype(f"rhs_list[{i}]", rhs, "lhs_list[0]", first)
        _products.check_inner_size(f"lhs_list[{i}]", lhs, f"rhs_list[{i}]", rhs, transposed)
    dtype = first.dtype if preferred is None else preferred
    options = _products.options_for(first.dtype, dtype, transposed, precision=None)
    filled = {i: (lhs, rhs) for i, (lhs, rhs) in enumerate(pairs) if 0 not in (lhs.size, rhs.size)}
    products = _GROUPED_GEMM(None, list(filled.values()), options=options) if filled else []
    results = dict(zip(filled, products, strict=True))
    return [
        (results[i] if i in results else jnp.dot(lhs, rhs.T if transposed else rhs)).astype(dtype)
        for i, (lhs, rhs) in enumerate(pairs)
    ]


def _results(_: None, pairs: Pairs, *, options: ProductOptions) -> list[jax.ShapeDtypeStruct]:
    return [_products.result_of(lhs, rhs, options) for lhs, rhs in pairs]


def _call_kernel(
    module: ModuleType,
    results: Sequence[jax.ShapeDtypeStruct],
    _: None,
    pairs: Pairs,
    *,
    options: ProductOptions,
) -> Results:
    return _native.call(
        "grouped_gemm",
        results,
        [operand for pair in pairs for operand in pair],
        scratch=module.grouped_gemm_scratch_bytes(len(pairs)),
        transposed=options.transposed,
        full_precision=options.full_precision,
    )


def _map_products(call: Callable[..., Results], size: int, operands: Any, mapped: Any) -> Results:
    """A `vmap` over left operands alone lengthens them."""
    if any(rhs_mapped for _, rhs_mapped in mapped[1]):
        return map_in_turn(call, size, operands, mapped)
    pairs = operands[1]
    results = call(None, [(arguments.as_rows(lhs), rhs) for lhs, rhs in pairs])
    return [
        jnp.broadcast_to(y.reshape(*lhs.shape[:-1], y.shape[1]), (size, lhs.shape[-2], y.shape[1]))
        for y, (lhs, _) in zip(results, pairs, strict=True)
    ]


_GROUPED_GEMM = Operation(
    "grouped_gemm", _results, _call_kernel, _reference.grouped_gemm, _map_products
)
