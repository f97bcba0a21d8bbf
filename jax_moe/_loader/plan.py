"""Matches a checkpoint's tensors with a block's parameters, before any is read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe._block import BlockOptions, Parameter, parameters
from jax_moe._loader.families import Family, Layout
from jax_moe._loader.files import Checkpoint
from jax_moe._loader.schemes import FLOATS, Scheme

# Not any prefix: vision towers and multi-token heads number their layers from 0 as well.
_LAYER = re.compile(
    r"((?:model\.|backbone\.|language_model\.(?:model\.)?|model\.language_model\.)?"
    r"layers\.(\d+)\.(\w+)\.).+"
)
Path = tuple[str, ...]


class Piece(NamedTuple):
    """A tensor, or one expert's slice of it, that fills `[place]` of one or two parameters.

    Attributes:
      shape: What the whole tensor's must be.
      flipped: Whether it is stored the other way round from the parameters.
      leaf: "weights" for a plain tensor, and otherwise as in `Stored`.
      dtypes: Those that it may have.
    """

    tensor: str
    expert: int | None
    place: tuple[int, ...]
    shape: tuple[int, ...]
    flipped: bool
    leaf: str | None = "weights"
    dtypes: tuple[str, ...] = FLOATS


Groups = dict[tuple[Path, ...], list[Piece]]


class Block(NamedTuple):
    """The tensors where a layer's block would be, and the start of their names."""

    prefix: str
    tensors: set[str]


def quantized_parts(family: Family, blocks: Sequence[Block], scheme: Scheme) -> set[str]:
    """Which of "experts" and "shared_expert" have scales. A checkpoint may leave either plain."""
    names = {name for block in blocks for name in _patterns(block)}
    return {
        into.split(".")[0]
        for layout in family.layouts
        for name, into in layout.items()
        if name + scheme.scales_suffix in names
    }


def plan(
    checkpoint: Checkpoint,
    family: Family,
    options: BlockOptions,
    blocks: Sequence[Block],
    scheme: Scheme | None,
) -> Groups:
    """The pieces of each group of parameters that share their tensors. Opens their shards."""
    wanted = parameters(options)
    layout = max(family.layouts, key=lambda layout: _overlap(layout, blocks[0]))
    groups = {}
    for name, into in layout.items():
        paths = tuple(tuple(path.split(".")) for path in into.split())
        if paths[0] not in wanted:
            continue
        groups[paths] = [
            piece
            for i, block in enumerate(blocks)
            for plain in _pieces(
                block.prefix + name, paths, wanted[paths[0]], (i,) if options.num_layers else ()
            )
            for piece in _as_stored(plain, scheme, wanted[paths[0]], len(paths))
        ]
    needed = {piece.tensor: piece for pieces in groups.values() for piece in pieces}
    _check(checkpoint, needed, {tensor for block in blocks for tensor in block.tensors})
    return groups


def _check(checkpoint: Checkpoint, needed: dict[str, Piece], present: set[str]) -> None:
    """Checks that the tensors `present` are those `needed`, and no more."""
    missing, others = sorted(needed.keys() - present), sorted(present - needed.keys())
    if missing:
        instead = f"; it has {_some(others)}" if others else ""
        raise ValueError(f"{checkpoint.name} has no tensor {_some(missing)}{instead}")
    checkpoint.open(present)
    for tensor, piece in needed.items():
        checkpoint.check_dtype(tensor, piece.dtypes)  # First, as it explains a packed shape.
        if checkpoint.shape(tensor) != piece.shape:
            raise ValueError(
                f"{tensor} must have shape {piece.shape}, by {checkpoint.config.path};"
                f" got {checkpoint.shape(tensor)}"
            )
    # transformers saves empty tensors for a shared expert of size 0.
    if others := [tensor for tensor in others if 0 not in checkpoint.shape(tensor)]:
        raise ValueError(
            f"{checkpoint.name} has {_some(others)}, which the block in its config would ignore"
        )


def find_blocks(checkpoint: Checkpoint, family: Family, layers: Sequence[int]) -> list[Block]:
    blocks: dict[int, Block] = {}
    numbers = set()
    for match in filter(None, map(_LAYER.fullmatch, checkpoint.shard_of)):
        prefix, number, module = match.groups()
        numbers.add(int(number))
        if module in family.modules:
            blocks.setdefault(int(number), Block(prefix, set())).tensors.add(match.string)
    sparse = [n for n in sorted(blocks) if any(_overlap(own, blocks[n]) for own in family.layouts)]
    for layer in layers:
        if layer not in sparse:
            what = "is dense: it has no experts" if layer in numbers else "does not exist"
            raise ValueError(
                f"layer {layer} of {checkpoint.name} {what}."
                f" The layers with experts are: {', '.join(map(str, sparse)) or 'none'}"
            )
    return [blocks[layer] for layer in layers]


def _patterns(block: Block) -> set[str]:
    """The block's tensors, as a `Layout` would name them."""
    return {re.sub(r"\.\d+\.", ".{}.", name.removeprefix(block.prefix)) for name in block.tensors}


def _overlap(layout: Layout, block: Block) -> int:
    return len(layout.keys() & {re.sub("_(packed|blocks)$", "", name) for name in _patterns(block)})


def _pieces(
    name: str, paths: tuple[Path, ...], parameter: Parameter, layer: tuple[int, ...]
) -> list[Piece]:
    *inputs, outputs = parameter.member
    out_in = (outputs * len(paths), *inputs)
    flipped, experts = not parameter.transposed, parameter.stack[len(layer) :]
    if paths[0][0] != "experts":
        return [Piece(name, None, layer + (0,) * len(experts), out_in, flipped)]
    if "{}" in name:
        return [Piece(name.format(e), None, (*layer, e), out_in, flipped) for e in range(*experts)]
    shape = experts + (out_in if parameter.transposed else out_in[::-1])
    return [Piece(name, e, (*layer, e), shape, False) for e in range(*experts)]


def _as_stored(
    plain: Piece, scheme: Scheme | None, parameter: Parameter, parts: int
) -> list[Piece]:
    """The pieces that a quantized checkpoint has in place of a plain one."""
    if scheme is None or parameter.layout is None:
        return [plain]
    inputs, outputs = parameter.member
    experts = () if plain.expert is None else plain.shape[:1]
    if parts > 1 and parameter.layout.tail[0]:
        raise ValueError(
            f"{plain.tensor} has a block of scales across gate and up: their {outputs} rows must be"
            f" a multiple of {scheme.block}"
        )
    return [
        plain._replace(
            tensor=plain.tensor + own.suffix,
            shape=experts + own.shape,
            leaf=own.leaf,
            dtypes=own.dtypes,
        )
        for own in scheme.tensors(outputs * parts, inputs)
    ]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
