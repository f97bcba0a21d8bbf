"""`load_moe`: a checkpoint's layer as a Flax block."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from tqdm import tqdm

from jax_moe import _arguments as arguments
from jax_moe import _block, _native
from jax_moe._loader.config import Config
from jax_moe._loader.families import FAMILIES, Family
from jax_moe._loader.files import Checkpoint
from jax_moe._loader.plan import Path, Piece, plan
from jax_moe.nnx import MoE

# `device_put` shares a NumPy array with the CPU backend only at this alignment.
_ALIGNMENT = 64
_QUIET_SECONDS = 2


def load_moe(
    checkpoint: str | os.PathLike[str],
    layer: int | Sequence[int],
    *,
    revision: str | None = None,
    param_dtype: DTypeLike | None = None,
    sharding: _block.AxisNames | None = None,
) -> MoE:
    """One layer's expert block, from a Hugging Face checkpoint in safetensors.

    Args:
      checkpoint: A folder, or a model's name. Only the shards that hold the layer are downloaded.
      layer: Counted from 0, dense layers included. Several give a stack, in that order.
      revision: For a name: a branch, tag or commit.
      param_dtype: Converts the experts' matrices, which by default keep the checkpoint's dtype.
      sharding: The axes of the current mesh that divide `[E, H, I]`, as `("ep", None, "tp")`.
    """
    layers = _layer_numbers(layer)
    if param_dtype is not None:
        names = [dtype.name for dtype in _native.DTYPES]
        arguments.check_choice("param_dtype", jnp.dtype(param_dtype).name, names)
    with Checkpoint(checkpoint, revision) as files:
        family = _family_of(files.config)
        options = family.options_for(files.config)
        options["num_layers"] = len(layers) if isinstance(layer, Sequence) else None
        block = _empty_block(files.config, options, sharding)
        groups = plan(files, family, block.options, layers)
        dtypes = _dtypes(files, groups, param_dtype)
        parameters = _block.parameters(block.options)
        total = sum(math.prod(p.shape) * dtypes[path].itemsize for path, p in parameters.items())
        with tqdm(
            desc=f"Loading layer {layer}",
            total=total,
            unit="B",
            unit_scale=True,
            delay=_QUIET_SECONDS,
        ) as progress:
            for paths, pieces in groups.items():
                arrays = [_aligned(parameters[path].shape, dtypes[path]) for path in paths]
                for piece in pieces:
                    _fill(arrays, files, piece, parameters[paths[0]].transposed, family.interleaved)
                    progress.update(sum(array[piece.place].nbytes for array in arrays))
                for path in paths:
                    _place(functools.reduce(getattr, path, block), arrays.pop(0))
    return block


def _layer_numbers(layer: Any) -> list[int]:
    layers = list(layer) if isinstance(layer, Sequence) else [layer]
    if not layers or any(
        isinstance(n, bool) or not isinstance(n, int | np.integer) for n in layers
    ):
        raise TypeError(f"layer must be an integer, or a sequence of at least one; got {layer!r}")
    return [int(number) for number in layers]


def _family_of(config: Config) -> Family:
    name = config.get("model_type")
    arguments.check_choice(config.name("model_type"), name, list(FAMILIES))
    if config.quantization:
        raise ValueError(
            f"{config.path} says that the weights are quantized as {config.quantization}."
            " Only bfloat16, float16 and float32 checkpoints can be loaded"
        )
    return FAMILIES[name]


def _empty_block(config: Config, options: dict[str, Any], sharding: Any) -> MoE:
    try:
        _block.check_options(_block.BlockOptions(**options))
    except ValueError as error:
        raise ValueError(f"{config.path} describes no valid block: {error}") from error
    init: Any = nnx.initializers.zeros
    if sharding is not None:
        if isinstance(sharding, str) or len(sharding) != 3:
            raise ValueError(f"sharding must name the three axes [E, H, I]; got {sharding!r}")
        init = nnx.with_partitioning(init, tuple(sharding))
    return nnx.eval_shape(lambda: MoE(**options, kernel_init=init, rngs=nnx.Rngs(0)))


def _dtypes(
    files: Checkpoint, groups: dict[tuple[Path, ...], list[Piece]], param_dtype: DTypeLike | None
) -> dict[Path, np.dtype]:
    """The checkpoint's own, so a router stored in float32 stays so. The kernels' must agree."""
    dtypes: dict[Path, np.dtype] = {}
    matrices: dict[np.dtype, str] = {}
    for paths, pieces in groups.items():
        found = {files.dtype(piece.tensor): piece.tensor for piece in pieces}
        dtype = functools.reduce(jnp.promote_types, found)
        if paths[0] == ("selection_bias",):
            dtype = np.dtype(np.float32)
        elif paths[0][-1] in ("gate", "up", "down"):
            matrices |= found
            dtype = dtype if param_dtype is None else np.dtype(param_dtype)
        dtypes |= dict.fromkeys(paths, dtype)
    if param_dtype is None and len(matrices) > 1:
        mixed = ", ".join(f"{tensor} is {dtype}" for dtype, tensor in matrices.items())
        raise ValueError(f"in {files.name}, {mixed}. Pass param_dtype to give them one dtype")
    return dtypes


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _fill(
    arrays: list[np.ndarray], files: Checkpoint, piece: Piece, transposed: bool, interleaved: bool
) -> None:
    values = files.read(piece.tensor, piece.expert)
    values = values.T if piece.flipped else values
    # The parameters divide the output axis.
    values, count = values.T if transposed else values, len(arrays)
    parts = (
        [values[..., i::count] for i in range(count)]
        if interleaved
        else np.split(values, count, -1)
    )
    for array, part in zip(arrays, parts, strict=True):
        array[piece.place] = part.T if transposed else part


def _place(param: Any, array: np.ndarray) -> None:
    """Waits, so that the host's copy can be freed before the next is made."""
    if names := param.get_metadata("out_sharding", None):
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), jax.P(*names))
        placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    else:
        placed = jax.device_put(array)
    param.set_value(jax.block_until_ready(placed))
