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
from jax_moe import _block, _native, _quantize
from jax_moe._experts import MATRICES
from jax_moe._loader.config import Config
from jax_moe._loader.families import FAMILIES, Family
from jax_moe._loader.files import Checkpoint
from jax_moe._loader.plan import Groups, Path, Piece, find_blocks, plan, quantized_parts
from jax_moe._loader.schemes import Scheme, scheme_of
from jax_moe._offload import checked_indices, default_device, pin
from jax_moe._quantized import FORMATS, Block, block_of
from jax_moe.nnx import MoE

# `device_put` shares a NumPy array with the CPU backend only at this alignment.
_ALIGNMENT = 64
_QUIET_SECONDS = 2


def load_moe(
    checkpoint: str | os.PathLike[str],
    layer: int | Sequence[int],
    *,
    quantize: str | None = None,
    quantize_block: Block | None = None,
    quantize_activations: bool = False,
    revision: str | None = None,
    param_dtype: DTypeLike | None = None,
    sharding: _block.AxisNames | None = None,
    on_gpu: Any = None,
) -> MoE:
    """One layer's expert block, from a Hugging Face checkpoint in safetensors.

    Args:
      checkpoint: A folder, or a model's name. Only the shards that hold the layer are downloaded.
      layer: Counted from 0, dense layers included. Several give a stack, in that order.
      quantize, quantize_block: The `format` and `block` of `jax_moe.quantize`, for the experts. A
        checkpoint that is quantized stays so, and takes no other.
      quantize_activations: As in `jax_moe.Experts`.
      revision: For a name: a branch, tag or commit.
      param_dtype: Converts the experts' matrices, which by default keep the checkpoint's dtype.
        For quantized ones, it is the dtype of the computation.
      sharding: The axes of the current mesh that divide `[E, H, I]`, as `("ep", None, "tp")`.
      on_gpu: Reads the routed experts into host memory, and copies only these to the GPU, as in
        `jax_moe.offload`. `()` copies none.
    """
    layers = _layer_numbers(layer)
    if param_dtype is not None:
        names = [dtype.name for dtype in _native.DTYPES]
        arguments.check_choice("param_dtype", jnp.dtype(param_dtype).name, names)
    if quantize is not None or quantize_block is not None:
        block_of(quantize, quantize_block, ("quantize", "quantize_block"))
    if sharding is not None and on_gpu is not None:
        raise ValueError("sharding must be None with on_gpu: offloaded experts serve one device")
    with Checkpoint(checkpoint, revision) as files:
        family, scheme = _family_of(files.config), scheme_of(files.config)
        options = family.options_for(files.config)
        options["num_layers"] = len(layers) if isinstance(layer, Sequence) else None
        _check_options(files.config, options)
        blocks = find_blocks(files, family, layers)
        parts = quantized_parts(family, blocks, scheme) if scheme else set()
        scheme = scheme if "experts" in parts else None
        options |= _quantization(files, scheme, quantize, quantize_block)
        options["quantize_activations"] = quantize_activations
        if scheme:
            options["quantize_shared"] = "shared_expert" in parts or not options.get("shared_size")
        groups = plan(files, family, _block.BlockOptions(**options), blocks, scheme)
        dtypes = _dtypes(files, groups, param_dtype)
        if options["quantize"]:
            options["dtype"] = _plain_dtype(dtypes, param_dtype)
        block = _empty_block(options, sharding)
        if offloads := on_gpu is not None:
            checked_indices(on_gpu, _block.parameters(block.options)["experts", "down"].stack)
        _read(block, files, groups, dtypes, family.interleaved, offloads, f"Loading layer {layer}")
    if offloads:
        block.offload(on_gpu=on_gpu)
    return block


def _read(
    block: MoE,
    files: Checkpoint,
    groups: Groups,
    dtypes: dict[Path, np.dtype],
    interleaved: bool,
    offloads: bool,
    title: str,
) -> None:
    """Fills the block's parameters, which are shapes so far."""
    parameters = _block.parameters(block.options)
    params = {path: _params_at(block, path) for path in parameters}

    def dtype_of(path: Path, leaf: str) -> np.dtype:
        return dtypes.get(path if leaf == "weights" else (*path, leaf), params[path][leaf].dtype)

    total = sum(
        math.prod(param.shape) * dtype_of(path, leaf).itemsize
        for path in params
        for leaf, param in params[path].items()
        if leaf in ("weights", "values", "scales")
    )
    with tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS) as progress:
        for paths, pieces in groups.items():
            parameter = parameters[paths[0]]
            arrays = [
                {leaf: _aligned(p.shape, dtype_of(path, leaf)) for leaf, p in params[path].items()}
                for path in paths
            ]
            for piece in pieces:
                parts = _parts(files, piece, parameter, len(paths), interleaved)
                progress.update(_fill(arrays, piece.place, parts))
            for path in paths:
                for leaf, param in params[path].items():
                    _place(param, arrays[0].pop(leaf), offloads and path[0] == "experts")
                arrays.pop(0)


def _params_at(block: MoE, path: Path) -> dict[str, Any]:
    """The `nnx.Param` of each leaf, which for a plain parameter is "weights"."""
    node = functools.reduce(getattr, path, block)
    return (
        {"weights": node}
        if isinstance(node, nnx.Param)
        else {k: v for k, v in vars(node).items() if isinstance(v, nnx.Param)}
    )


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
    return FAMILIES[name]


def _check_options(config: Config, options: dict[str, Any]) -> None:
    try:
        _block.check_options(_block.BlockOptions(**options))
    except ValueError as error:
        raise ValueError(f"{config.path} describes no valid block: {error}") from error


def _quantization(
    files: Checkpoint, scheme: Scheme | None, format: str | None, block: Block | None
) -> dict[str, Any]:
    if scheme and (format not in (None, scheme.format) or block not in (None, scheme.block)):
        raise ValueError(
            f"quantize must be None or {scheme.format!r} with a block of {scheme.block}, as"
            f" {files.name} is already quantized; got {format!r} with quantize_block={block!r}"
        )
    format, block = scheme or (format, block)
    return {"quantize": format, "quantize_block": block}


def _empty_block(options: dict[str, Any], sharding: Any) -> MoE:
    init: Any = nnx.initializers.zeros
    if sharding is not None:
        if isinstance(sharding, str) or len(sharding) != 3:
            raise ValueError(f"sharding must name the three axes [E, H, I]; got {sharding!r}")
        init = nnx.with_partitioning(init, tuple(sharding))
    return nnx.eval_shape(lambda: MoE(**options, kernel_init=init, rngs=nnx.Rngs(0)))


def _dtypes(
    files: Checkpoint, groups: Groups, param_dtype: DTypeLike | None
) -> dict[Path, np.dtype]:
    """The checkpoint's own, so a router stored in float32 stays so. The kernels' must agree."""
    dtypes: dict[Path, np.dtype] = {}
    matrices: dict[np.dtype, str] = {}
    scales: dict[Path, np.dtype] = {}
    for paths, pieces in groups.items():
        found = {files.dtype(p.tensor): p.tensor for p in pieces if p.leaf in ("weights", "scales")}
        dtype = functools.reduce(jnp.promote_types, found)
        if pieces[0].leaf != "weights":
            scales |= {(*path, "scales"): dtype for path in paths}
            continue
        if paths[0] == ("selection_bias",):
            dtype = np.dtype(np.float32)
        elif paths[0][-1] in MATRICES:
            matrices |= found
            dtype = dtype if param_dtype is None else np.dtype(param_dtype)
        dtypes |= dict.fromkeys(paths, dtype)
    if param_dtype is None and len(matrices) > 1:
        mixed = ", ".join(f"{tensor} is {dtype}" for dtype, tensor in matrices.items())
        raise ValueError(f"in {files.name}, {mixed}. Pass param_dtype to give them one dtype")
    return dtypes | {path: functools.reduce(jnp.promote_types, scales.values()) for path in scales}


def _plain_dtype(dtypes: dict[Path, np.dtype], param_dtype: DTypeLike | None) -> np.dtype:
    """What quantized experts compute in."""
    found = (dtype for path, dtype in dtypes.items() if path[-1] in MATRICES)
    return np.dtype(next(found, jnp.bfloat16) if param_dtype is None else param_dtype)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _parts(
    files: Checkpoint, piece: Piece, parameter: _block.Parameter, count: int, interleaved: bool
) -> list[dict[str, Any]]:
    """What a piece holds of each of `count` parameters, by leaf."""
    if piece.leaf is None:
        inputs, outputs = parameter.member
        if (shape := files.read(piece.tensor, piece.expert).tolist()) != [outputs * count, inputs]:
            raise ValueError(
                f"{piece.tensor} must be {[outputs * count, inputs]}, by {files.config.path};"
                f" got {shape}"
            )
        return [{}] * count
    rows, layout = files.read(piece.tensor, piece.expert), parameter.layout
    if piece.leaf == "weights":
        rows = rows if piece.flipped != parameter.transposed else rows.T
    elif piece.leaf == "values" and layout:
        width = layout.matrix_shapes(*parameter.member[::-1])[0][1]
        rows = rows.reshape(len(rows), -1).view(FORMATS[layout.format].values)[:, :width]
    # The parameters divide the output axis.
    parts = [rows[i::count] for i in range(count)] if interleaved else np.split(rows, count)
    if piece.leaf != "weights":
        return [{piece.leaf: part} for part in parts]
    if layout is None:
        return [{"weights": part if parameter.transposed else part.T} for part in parts]
    rounded = (
        _quantize.quantize(p, layout.format, block=layout.block, transposed=True) for p in parts
    )
    return [{"values": q.values, "scales": q.scales} for q in rounded]


def _fill(
    arrays: list[dict[str, np.ndarray]], place: tuple[int, ...], parts: list[dict[str, Any]]
) -> int:
    """Gives the bytes written."""
    written = 0
    for own, part in zip(arrays, parts, strict=True):
        for leaf, values in part.items():
            own[leaf][place] = values
            written += own[leaf][place].nbytes
    return written


def _place(param: Any, array: np.ndarray, on_host: bool) -> None:
    """Waits, so that the host's copy can be freed before the next is made."""
    if on_host:
        placed = pin(array, default_device())
    elif names := param.get_metadata("out_sharding", None):
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), jax.P(*names))
        placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    else:
        placed = jax.device_put(array)
    param.set_value(jax.block_until_ready(placed))
