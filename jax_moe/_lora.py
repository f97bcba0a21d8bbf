"""`lora`: an ungated top-1 expert layer with the identity activation."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_moe import _arguments as arguments
from jax_moe import _native
from jax_moe._experts import Experts
from jax_moe._moe import apply_experts, layer_operation
from jax_moe._operands import Held, Tokens

_LORA = layer_operation("lora")


def lora(
    x: ArrayLike, a: ArrayLike, b: ArrayLike, adapter_ids: ArrayLike, *, scale: ArrayLike = 1.0
) -> Array:
    """`scale * (x[t] @ a[id]) @ b[id]` for each token: `[..., H]` to `[..., N]`.

    Args:
      x: `[..., H]`, in any order of adapters.
      a: `[L, H, R]`, in the dtype of `x`.
      b: `[L, R, N]`, in the dtype of `x`.
      adapter_ids: `[...]` integers. A token whose id is -1, or otherwise out of range, gives zeros.
      scale: A number, or `[L]`; it may be traced.
    """
    ids = arguments.to_int32("adapter_ids", adapter_ids)
    if isinstance(scale, float) and scale == 1:  # Or an eager call would copy it to the device.
        return _lora(x, a, b, ids)
    return _lora(x, a, b, ids, scale)


@functools.partial(jax.jit, inline=True)
def _lora(x: Array, a: Array, b: Array, ids: Array, scale: ArrayLike = 1.0) -> Array:
    arguments.check_kernel_dtype("x", x)
    arguments.check_axes("x", x, "...", "H")
    arguments.check_same_dtype("a", a, "x", x)
    arguments.check_same_dtype("b", b, "x", x)
    arguments.check_axes("a", a, "L", "H", "R")
    arguments.check_axes("b", b, "L", "R", "N")
    adapters, _, rank = a.shape
    arguments.check_at_most("a", adapters, _native.MAX_EXPERTS, "adapters")
    arguments.check_shape("a", a, (adapters, x.shape[-1], rank), "[L, H, R] with H from x")
    arguments.check_shape("b", b, (adapters, rank, b.shape[2]), "[L, R, N] with L and R from a")
    arguments.check_shape("adapter_ids", ids, x.shape[:-1], "one id for each token of x")
    scale = jnp.asarray(scale, jnp.float32)
    if scale.ndim:
        arguments.check_shape("scale", scale, (adapters,), "one value an adapter, or be a scalar")
    experts = Experts(up=a[None], down=b[None], activation="identity")
    return apply_experts(_LORA, Tokens(x, ids[..., None], None), Held(experts, weights=scale))
