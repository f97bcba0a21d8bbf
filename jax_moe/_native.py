"""The compiled modules, and the encoding of a custom call to them (see ffi/problems.h)."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Lowering platforms with kernels, and XLA's names for them.
PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
# In the order of `DType` in common/problem.h.
DTYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))
NOT_BUILT = (
    "jax_moe was built without its CUDA module. Put nvcc (CUDA 12.5 or later) on PATH and run"
    " `JAX_MOE_CUDA=ON pip install .` in jax_moe's source folder; without a CUDA toolkit, set"
    " JAX_MOE_CUDA=WHEELS."
)
# No kernel needs more scratch a row for a longer batch than for this one.
_LONG_BATCH = 4096
_ATTRIBUTE_TYPES: dict[type, type] = {bool: np.bool_, int: np.int32, float: np.float32}


def _load(platform: str) -> ModuleType:
    module = importlib.import_module(f"jax_moe._{platform}")
    for target, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=PLATFORMS[platform])
    return module


MODULES = {"cpu": _load("cpu")}
if importlib.util.find_spec("jax_moe._cuda"):
    MODULES["cuda"] = _load("cuda")

MAX_EXPERTS: int = MODULES["cpu"].MAX_EXPERTS


def module_for(platform: str) -> ModuleType:
    if platform not in MODULES:
        raise RuntimeError(NOT_BUILT)
    return MODULES[platform]


def scratch_for_rows(measure: Callable[..., int], rows: str, /, **sizes: Any) -> Any:
    """`measure(**sizes)` bytes, or a shape that holds them if the size named `rows` is symbolic."""
    for name, size in sizes.items():
        if name != rows and jax.export.is_symbolic_dim(size):
            raise ValueError(f"only the number of {rows} may be symbolic; got {name}={size}")
    if not jax.export.is_symbolic_dim(sizes[rows]):
        return measure(**sizes)
    # A line above the need of every short batch, whose slope is a long one's need a row.
    counts = np.arange(1, _LONG_BATCH + 1)
    needs = np.array([measure(**sizes | {rows: count}) for count in counts.tolist()])
    slope = int(needs[-1]) // _LONG_BATCH + 1
    spare_rows = max(0, int((needs // slope + 1 - counts).max()))
    return sizes[rows] + spare_rows, slope  # Two axes, as a symbolic size has 32 bits.


def call(
    name: str,
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Array],
    optional: Sequence[Array | None] = (),
    *,
    scratch: int | tuple[Any, int] | None = None,
    **attributes: bool | int | float,
) -> Sequence[Array]:
    """Calls a handler, with `scratch` bytes as an extra result that is dropped.

    Bit i of the attribute `present` says whether `optional[i]` is passed.
    """
    if optional:
        attributes["present"] = sum((a is not None) << i for i, a in enumerate(optional))
    typed: dict[str, Any] = {k: _ATTRIBUTE_TYPES[type(v)](v) for k, v in attributes.items()}
    present = [a for a in optional if a is not None]
    shape = (scratch,) if isinstance(scratch, int) else scratch
    extra = [] if shape is None else [jax.ShapeDtypeStruct(shape, jnp.uint8)]
    handler = jax.ffi.ffi_call(f"jax_moe_{name}", [*results, *extra])
    return handler(*operands, *present, **typed)[: len(results)]
