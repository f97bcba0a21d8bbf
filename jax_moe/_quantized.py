"""`Quantized`: how low-precision matrices are stored, identified and sharded."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import NamedSharding

from jax_moe import _arguments as arguments
from jax_moe import _native

# Users keep these arrays. A change of layout needs a new version, and a migration from this one.
VERSION = 1
CHANNEL = "channel"
Block = int | str


class Format(NamedTuple):
    """The dtypes and the blocks that a format may have. `quantize` takes the first of each."""

    values: np.dtype
    per_byte: int
    scales: tuple[np.dtype, ...]
    blocks: tuple[Block, ...]


_BYTE = np.dtype(np.uint8)
# In the order of the handlers' `_format` attributes.
FORMATS = {
    "int8": Format(np.dtype(np.int8), 1, _native.DTYPES[::-1], (CHANNEL,)),
    "fp8": Format(np.dtype(jnp.float8_e4m3fn), 1, _native.DTYPES[::-1], (128, CHANNEL)),
    "int4": Format(_BYTE, 2, _native.DTYPES, (32, 64, 128)),
    "mxfp4": Format(_BYTE, 2, (_BYTE,), (32,)),
}
_NAME = re.compile(r"v(\d+)_([a-z\d]+)_(\d+|channel)_(in_out|out_in)_(\d+)x(\d+)")


def block_of(format: Any, block: Block | None, names: Sequence[str] = ("format", "block")) -> Block:
    """Checks both arguments, which the caller knows by `names`, and gives None its default."""
    arguments.check_choice(names[0], format, list(FORMATS))
    blocks = FORMATS[format].blocks
    if block is None:
        return blocks[0]
    if not isinstance(block, int | np.integer | str) or block not in blocks:
        choices = " or ".join(map(repr, blocks))
        raise ValueError(f"{names[1]} must be {choices} for {format}; got {block!r}")
    return blocks[blocks.index(block)]


class Layout(NamedTuple):
    """The static part of a `Quantized`. It has no sizes, so that it describes a shard as well.

    Attributes:
      tail: The rows and the columns of a partial last block, or 0.
    """

    format: str
    block: Block
    transposed: bool
    tail: tuple[int, int] = (0, 0)

    def fitted(self, outputs: int, inputs: int) -> "Layout":
        rows, columns = self.block_shape(inputs)
        return self._replace(tail=(outputs % rows, inputs % columns))

    def block_shape(self, inputs: int) -> tuple[int, int]:
        if isinstance(self.block, str):
            return 1, max(inputs, 1)
        return self.block if self.format == "fp8" else 1, self.block

    def matrix_shapes(self, outputs: int, inputs: int) -> list[tuple[int, int]]:
        """Of one matrix's values and scales."""
        rows, columns = self.block_shape(inputs)
        per_byte = FORMATS[self.format].per_byte
        return [(outputs, -(-inputs // per_byte)), (-(-outputs // rows), -(-inputs // columns))]

    @property
    def padding(self) -> int:
        """The unused nibbles at the end of a row."""
        return self.tail[1] % FORMATS[self.format].per_byte

    def stamp_shape(self, stack: Sequence[int]) -> tuple[int, ...]:
        """Tells what the dtypes and shapes of the values and scales leave open."""
        return *stack, VERSION, 1 + self.transposed + 2 * self.padding

    def stamp(self, stack: Sequence[int]) -> np.ndarray:
        return np.zeros(self.stamp_shape(stack), _BYTE)

    @property
    def name(self) -> str:
        order = "out_in" if self.transposed else "in_out"
        return f"v{VERSION}_{self.format}_{self.block}_{order}_{self.tail[0]}x{self.tail[1]}"

    @classmethod
    def parse(cls, name: str) -> "Layout":
        if not (match := _NAME.fullmatch(name)):
            raise ValueError(f"{name!r} is not the name of a quantized layout")
        version, format, block, order, rows, columns = match.groups()
        if int(version) != VERSION:
            raise ValueError(f"{name} is layout version {version}; this jax_moe reads {VERSION}")
        block = block_of(format, int(block) if block.isdigit() else block)
        return cls(format, block, order == "out_in", (int(rows), int(columns)))

    def __reduce__(self) -> Any:
        return Layout.parse, (self.name,)

    def stored_axes(self, axes: Sequence[Any], whole: Any) -> list[tuple[Any, ...]]:
        """From a label for each axis of the weights, those of the values, scales and stamp."""
        *stack, outputs, inputs = axes if self.transposed else (*axes[:-2], axes[-1], axes[-2])
        last = [(outputs, inputs), (outputs, whole if self.block == CHANNEL else inputs)]
        return [(*stack, *own) for own in (*last, (whole, whole))]

    def ragged_axes(self, axes: Sequence[Any]) -> list[Any]:
        """Of the labels of the values' axes, those of the axes that end in a partial block."""
        return [axis for axis, tail in zip(axes[-2:], self.tail, strict=True) if tail]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Quantized:
    """Low-precision matrices, as a pytree that stands where an array of weights does.

    A weight is its value times its block's scale. docs/quantization.md has the layout. The arrays
    are kept as they are given.

    Args:
      values: `[..., out, in]`, whatever `transposed` is. A byte holds two 4-bit values.
      scales: `[..., blocks along out, blocks along in]`.
      format: "int8", "fp8", "int4" or "mxfp4".
      block: As in `quantize`.
      transposed: Whether it stands for `[..., out, in]` weights, and not `[..., in, out]`.
      in_size: Needed only if it is odd and the values have 4 bits.

    Attributes:
      stamp: A few zero bytes a matrix. Its key and its shape identify the layout once saved.
    """

    # Leaves may be specs, axes or shapes as well as arrays, so they are checked again when used.
    values: Any
    scales: Any
    stamp: Any
    layout: Layout

    def __init__(
        self,
        values: Any,
        scales: Any,
        format: str,
        *,
        block: Block | None = None,
        transposed: bool = False,
        in_size: int | None = None,
    ) -> None:
        block, transposed = block_of(format, block), arguments.static_bool("transposed", transposed)
        arguments.check_array("values", values)
        arguments.check_axes("values", values, "...", "out", "in")
        *stack, outputs, width = values.shape
        inputs = width * FORMATS[format].per_byte
        if in_size is not None:
            inputs = arguments.static_count("in_size", in_size)
        layout = Layout(format, block, transposed).fitted(outputs, inputs)
        wanted = (*stack, *layout.matrix_shapes(outputs, inputs)[0])
        arguments.check_shape("values", values, wanted, f"for {format} and in_size={in_size}")
        vars(self).update(values=values, scales=scales, stamp=layout.stamp(stack), layout=layout)
        self.check("")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        return [(jax.tree_util.DictKey(k), leaf) for k, leaf in self.to_dict().items()], self.layout

    def tree_flatten(self) -> tuple[tuple[Any, Any, Any], Layout]:
        return (self.values, self.scales, self.stamp), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> "Quantized":
        self, (values, scales, stamp) = object.__new__(cls), leaves
        vars(self).update(values=values, scales=scales, stamp=stamp, layout=layout)
        return self

    def to_dict(self) -> dict[str, Any]:
        """The arrays by name, as Orbax saves them."""
        return {"values": self.values, "scales": self.scales, self.layout.name: self.stamp}

    @classmethod
    def from_dict(cls, arrays: Mapping[str, Any]) -> "Quantized":
        """The inverse of `to_dict`."""
        names = arrays.keys() - {"values", "scales"}
        if len(arrays) != 3 or len(names) != 1:
            raise ValueError(f"arrays must be values, scales and one stamp; got {sorted(arrays)}")
        (name,) = names
        leaves = arrays["values"], arrays["scales"], arrays[name]
        self = cls.tree_unflatten(Layout.parse(name), leaves)
        self.check("")
        return self

    @property
    def format(self) -> str:
        return self.layout.format

    @property
    def block(self) -> Block:
        return self.layout.block

    @property
    def transposed(self) -> bool:
        return self.layout.transposed

    @property
    def in_size(self) -> int:
        return self.values.shape[-1] * FORMATS[self.format].per_byte - self.layout.padding

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that it stands for."""
        *stack, outputs, _ = self.values.shape
        return (*stack, *(outputs, self.in_size)[:: 1 if self.transposed else -1])

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __len__(self) -> int:
        return self.shape[0]

    def check(self, prefix: str) -> None:
        """Checks that the leaves have this layout. Errors put `prefix` before a leaf's name."""
        layout, format = self.layout, FORMATS[self.format]
        dtypes = {"values": (format.values,), "scales": format.scales, "stamp": (_BYTE,)}
        for name, allowed in dtypes.items():
            arguments.check_array(prefix + name, leaf := getattr(self, name))
            if leaf.dtype not in allowed:
                choices = " or ".join(dtype.name for dtype in allowed)
                raise TypeError(
                    f"{prefix}{name} must be {choices} for {self.format}; got {leaf.dtype}"
                )
        arguments.check_axes(f"{prefix}values", self.values, "...", "out", "in")
        *stack, outputs, _ = self.values.shape
        arguments.check_shape(
            f"{prefix}stamp",
            self.stamp,
            layout.stamp_shape(stack),
            f"as it has when saved in layout version {VERSION} with transposed={self.transposed}",
        )
        arguments.check_shape(
            f"{prefix}scales",
            self.scales,
            (*stack, *layout.matrix_shapes(outputs, self.in_size)[1]),
            f"one for each {layout.block_shape(self.in_size)} block of [out, in]",
        )
        if layout.fitted(outputs, self.in_size) != layout:
            raise ValueError(
                f"{prefix}values of shape {self.values.shape} do not end where {layout.name} does:"
                " quantized weights can be divided only into whole blocks"
            )


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def map_quantized(function: Callable[[Quantized], Any], tree: Any) -> Any:
    return jax.tree.map(lambda a: function(a) if is_quantized(a) else a, tree, is_leaf=is_quantized)


def check_operand(name: str, weights: Quantized, transposed: bool) -> None:
    weights.check(f"{name}.")
    if weights.transposed != transposed:
        raise ValueError(
            f"{name} must be quantized with transposed={transposed}, as it is used;"
            f" got transposed={weights.transposed}"
        )


def without_stamps(tree: Any) -> Any:
    """Checked weights as the primitives take them."""
    return map_quantized(
        lambda q: Quantized.tree_unflatten(q.layout, (q.values, q.scales, None)), tree
    )


def with_stamps(tree: Any) -> Any:
    return map_quantized(
        lambda q: Quantized.tree_unflatten(
            q.layout, (q.values, q.scales, q.layout.stamp(q.shape[:-2]))
        ),
        tree,
    )


def for_kernel(**matrices: Any) -> tuple[list[Any], list[Any], dict[str, int]]:
    """A handler's operands for some weights, their scales or None, and its attributes for them."""
    attributes = {}
    for name, q in matrices.items():
        if is_quantized(q):
            rows, columns = q.layout.block_shape(q.in_size)
            attributes[f"{name}_format"] = list(FORMATS).index(q.format)
            attributes |= {f"{name}_block_out": rows, f"{name}_block_in": columns}
    values = [w.values if is_quantized(w) else w for w in matrices.values()]
    return values, [w.scales if is_quantized(w) else None for w in matrices.values()], attributes


def specs_for(weights: Any, specs: Any) -> Any:
    """Extends shardings written for plain weights to the leaves of quantized ones.

    Args:
      weights: A `Quantized`, or a pytree such as `Experts` that holds some.
      specs: A `PartitionSpec` or `NamedSharding` for each array that `weights` stands for.
    """

    def extend(path: Any, own: Any, spec: Any) -> Any:
        if not is_quantized(own):
            return spec
        name, is_named = f"specs{jax.tree_util.keystr(path)}", isinstance(spec, NamedSharding)
        axes = spec.spec if is_named else spec
        if not isinstance(axes, P) or len(axes) > own.ndim:
            raise ValueError(
                f"{name} must be a PartitionSpec or NamedSharding of at most {own.ndim} axes;"
                f" got {spec}"
            )
        stored = own.layout.stored_axes((*axes, *[None] * (own.ndim - len(axes))), None)
        if any(own.layout.ragged_axes(stored[0])):
            raise ValueError(
                f"{name} must not divide an axis that ends in a partial block; got {axes}"
                f" for {own.format} weights of shape {own.shape} in blocks of {own.block}"
            )
        leaves = (spec.update(spec=P(*a)) if is_named else P(*a) for a in stored)
        return Quantized.tree_unflatten(own.layout, leaves)

    return jax.tree.map_with_path(extend, weights, specs, is_leaf=is_quantized)
