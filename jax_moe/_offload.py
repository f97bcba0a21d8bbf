"""`offload`: experts in host memory, with copies of the hot ones on the GPU."""

import ctypes
import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import make_single_device_sharding
from jax.typing import ArrayLike

from jax_moe import _arguments as arguments
from jax_moe._experts import Experts

_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Offloaded:
    """What `offload` returns: a pytree that `moe` takes in place of `Experts`.

    Attributes:
      host: Every expert, in pinned host memory.
      hot: The GPU's copies, or None.
      hot_index: int32 `[E]` or `[L, E]`, each expert's place in `hot` or -1; or None.
    """

    host: Experts
    hot: Experts | None = None
    hot_index: Any = None


def all_of(experts: Experts | Offloaded) -> Experts:
    return experts.host if isinstance(experts, Offloaded) else experts


def offload(experts: Experts | Offloaded, *, on_gpu: Any = (), device: Any = None) -> Offloaded:
    """Puts experts in pinned host memory, and copies of some on the GPU. Call it outside `jit`.

    Args:
      experts: With or without a layer axis. NumPy arrays never pass through the GPU. Experts that
        are already offloaded keep their host memory, so only the hot ones are copied.
      on_gpu: The indices of the hot experts, `[n]`, or `[L, n]` for each layer of a stack. Their
        number is compiled into a program, and their values are not.
      device: The GPU. By default that of offloaded `experts`, or else JAX's default device.
    """
    host = all_of(experts)
    stack = _stack_of(host)
    chosen = checked_indices(on_gpu, stack)
    if device is None and isinstance(experts, Offloaded):
        (device,) = jax.tree.leaves(host)[0].devices()
    device = device or default_device()
    host = jax.tree.map(lambda array: pin(array, device), host)
    if chosen.size == 0:
        return Offloaded(host)
    picks = (*np.indices(chosen.shape, sparse=True)[:-1], chosen)
    index = np.full(stack, -1, np.int32)
    index[picks] = np.arange(chosen.shape[-1])

    def copy(array: Array) -> Array:
        return jax.device_put(_view(array)[picks], device).block_until_ready()

    return Offloaded(host, jax.tree.map(copy, host), jax.device_put(index, device))


def hot_experts(counts: ArrayLike, experts: Experts | Offloaded, budget: float) -> np.ndarray:
    """The busiest experts whose weights fit in `budget` bytes, as `offload`'s `on_gpu`.

    Args:
      counts: Each expert's number of tokens, `[E]`, or `[L, E]` for a stack. The blocks'
        `return_counts` gives them.
      experts: Only their shapes and dtypes are read.
      budget: For all the layers of a stack, which share it equally.

    Returns:
      int32 `[n]` or `[L, n]`, busiest first; ties go to the lowest index.
    """
    host, counts = all_of(experts), np.asarray(counts)
    stack = _stack_of(host)
    if counts.shape != stack:
        raise ValueError(f"counts must have shape {stack}, one for each expert; got {counts.shape}")
    if arguments.static_float("budget", budget) < 0:
        raise ValueError(f"budget must be at least 0 bytes; got {budget}")
    fitting = int(budget * stack[-1] // max(bytes_of(host), 1))
    return np.argsort(-counts.astype(np.float64), kind="stable")[..., :fitting].astype(np.int32)


def bytes_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def default_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def pin(array: Any, device: Any) -> Array:
    """`array` in the pinned host memory of `device`, copied only if it is not there yet."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("offload must be called outside jit; pass its result as an argument")
    pinned = make_single_device_sharding(device, memory_kind="pinned_host")
    if isinstance(array, Array) and array.sharding == pinned:
        return array
    if isinstance(array, Array) and array.devices() != {device}:
        array = np.asarray(array)
    try:
        return jax.device_put(array, pinned).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            f"cannot pin {bytes_of(array) / 1e9:.3g} GB more of host memory. XLA allows 64 GB by"
            f" default: if the machine has more, set {_LIMIT} before JAX starts"
        ) from error


def _view(pinned: Array) -> np.ndarray:
    """Valid while `pinned` lives. `np.asarray` would copy all of it, and keep the copy."""
    memory = (ctypes.c_uint8 * pinned.nbytes).from_address(pinned.unsafe_buffer_pointer())
    return np.frombuffer(memoryview(memory), pinned.dtype).reshape(pinned.shape)


def _stack_of(experts: Experts) -> tuple[int, ...]:
    """`(E,)` or `(L, E)`."""
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be a jax_moe.Experts; got {type(experts).__name__}")
    shape = np.shape(experts.down)
    if len(shape) not in (3, 4):
        raise ValueError(f"experts.down must have 3 axes, or 4 with a layer axis; got {shape}")
    stack = shape[:-2]
    for path, leaf in jax.tree.leaves_with_path(experts):
        if (own := np.shape(leaf))[: len(stack)] != stack:
            name = f"experts{jax.tree_util.keystr(path)}"
            raise ValueError(f"{name} must start with the axes {stack} of down; got {own}")
    return stack


def checked_indices(on_gpu: Any, stack: tuple[int, ...]) -> np.ndarray:
    """`on_gpu`, with a row for each layer if `stack` has layers."""
    chosen = np.asarray(on_gpu)
    if chosen.size and not np.issubdtype(chosen.dtype, np.integer):
        raise TypeError(f"on_gpu must be integers, the indices of experts; got {chosen.dtype}")
    if chosen.ndim == 0 or chosen.shape[:-1] not in ((), stack[:-1]):
        shapes = "[n]" if len(stack) == 1 else f"[n] or [{stack[0]}, n]"
        raise ValueError(f"on_gpu must have shape {shapes}; got {chosen.shape}")
    if (outside := chosen[(chosen < 0) | (chosen >= stack[-1])]).size:
        raise ValueError(f"on_gpu must be from 0 to {stack[-1] - 1}; got {outside[0]}")
    ordered = np.sort(chosen)
    if (repeated := ordered[..., 1:][np.diff(ordered) == 0]).size:
        raise ValueError(f"on_gpu must name each expert once; got {repeated[0]} twice")
    return np.broadcast_to(chosen, (*stack[:-1], chosen.shape[-1]))
