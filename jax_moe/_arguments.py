"""Checks and conversions of users' arguments. An error names the argument, its value, the need."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_moe import _native

INT32 = np.iinfo(np.int32)
# Of H, I, K and N. Twice this, as `gate_up` has, stays below the GPU kernels' 2**29.
_MAX_WIDTH = 1 << 27
_TF32_BITS = 11
# Names of the precisions that keep more mantissa bits than that.
_ABOVE_TF32 = frozenset(
    {
        "highest",
        "float32",
        "BF16_BF16_F32_X3",
        "BF16_BF16_F32_X6",
        "BF16_BF16_F32_X9",
        "TF32_TF32_F32_X3",
        "F32_F32_F32",
        "F64_F64_F64",
    }
)


def wants_full_precision(precision: Any = None) -> bool:
    """Whether a `jax.lax.PrecisionLike`, or for None the default one, rules out TF32."""
    if precision is None:
        return jax.default_matmul_precision.value in _ABOVE_TF32
    if isinstance(precision, jax.lax.DotAlgorithm):
        widths = [jnp.finfo(dtype).nmant + 1 for dtype in precision[:2]]
        return min(widths) > _TF32_BITS or precision.num_primitive_operations > 1
    if isinstance(precision, tuple):
        return any(map(wants_full_precision, precision))
    return (
        precision == jax.lax.Precision.HIGHEST
        or getattr(precision, "name", precision) in _ABOVE_TF32
    )


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def static_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def static_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer; got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}")
    return int(value)


def static_float(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number; got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def check_array(name: str, value: object) -> None:
    if not isinstance(value, Array | np.ndarray | np.generic):
        raise TypeError(f"{name} must be an array; got {type(value).__name__}")


def check_floating(name: str, array: Array) -> None:
    check_array(name, array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype; got {array.dtype}")


def check_kernel_dtype(name: str, array: Array) -> None:
    check_array(name, array)
    if array.dtype not in _native.DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32; got {array.dtype}")


def check_same_dtype(name: str, array: Array, other_name: str, other: Array) -> None:
    check_array(name, array)
    if array.dtype != other.dtype:
        raise TypeError(
            f"{name} must have the dtype of {other_name}, {other.dtype}; got {array.dtype}"
        )


def check_axes(name: str, array: Array, *axes: str) -> None:
    """Checks the rank alone. A first axis of "..." stands for any number of axes."""
    if array.ndim < len(axes) - 1 if axes[0] == "..." else array.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}]; got {array.shape}")


def check_shape(name: str, array: Array, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}; got {array.shape}")


def check_at_most(name: str, count: int, limit: int, unit: str) -> None:
    # The handlers check a symbolic size once it is known.
    if not jax.export.is_symbolic_dim(count) and count > limit:
        raise ValueError(f"{name} may have at most {limit} {unit}; got {count}")


def check_widths(name: str, **widths: int) -> None:
    for axis, width in widths.items():
        check_at_most(name, width, _MAX_WIDTH, f"elements along {axis}")


def to_int32(name: str, value: Any) -> Any:
    """Narrows integers of any type, saturating.

    Runs outside `jit`, which would wrap a 64-bit NumPy array on the way in.
    """
    if type(value) is int:
        return np.int32(min(max(value, INT32.min), INT32.max))
    if not isinstance(value, Array | np.ndarray | np.generic):
        raise TypeError(f"{name} must be an integer or an array; got {type(value).__name__}")
    if value.dtype == np.int32:
        return value
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {value.dtype}")
    own = jnp.iinfo(value.dtype)
    if own.max > INT32.max:
        value = value.clip(max(own.min, INT32.min), INT32.max)
    return value.astype(np.int32)


def check_layer(layer: Any, layers: int) -> None:
    """`layer` is None or an integer scalar. Only the kernels see a traced one."""
    if layer is None or isinstance(layer, jax.core.Tracer):
        return
    if not 0 <= int(layer) < layers:
        raise ValueError(f"layer must be from 0 to {layers - 1}; got {layer}")


def as_rows(array: Array) -> Array:
    """`[..., N]` to `[T, N]`, for any N including 0."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
