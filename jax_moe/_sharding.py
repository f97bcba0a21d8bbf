"""Runs a primitive on its operands' shards: the plan, and its use on each kind of mesh.

The arguments are those of `Operation`. `shared` stays where it lies, and `rows` come to it.
"""

import dataclasses
import functools
import math
import string
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, P, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding

from jax_moe._quantized import Quantized, is_quantized

MeshAxes = tuple[str, ...]
Call = Callable[..., Sequence[Array]]
WHOLE = "."


class Shards(NamedTuple):
    """For each letter of a `Split`, the mesh axes that divide it."""

    mesh: Any
    axes: dict[str, MeshAxes]

    def shifted(self, letter: str, index: Array | None, step: int) -> Array | None:
        """`index`, where None is 0, plus `step` for each shard before this device's."""
        if not self.axes[letter]:
            return index
        shift = lax.axis_index(self.axes[letter]) * step
        return shift if index is None else index + shift

    def permute(self, letter: str, values: Array, routes: Sequence[tuple[int, int]]) -> Array:
        """`lax.ppermute` between shards. It numbers devices in the mesh's order of axes."""
        own = self.axes[letter]
        names = tuple(name for name in self.mesh.axis_names if name in own)
        sizes = [self.mesh.shape[name] for name in names]
        grid = np.arange(math.prod(sizes)).reshape(sizes)
        numbers = grid.transpose([names.index(name) for name in own]).ravel().tolist()
        return lax.ppermute(values, names, [(numbers[a], numbers[b]) for a, b in routes])


class Split(NamedTuple):
    """The axes along which an operation's `shared` arrays may be divided.

    Attributes:
      axes: Gives `shared` with a string for each array: a letter an axis, or `WHOLE`.
      local: `(call, shards, rows, shared)` to one device's part of the results.
      result: The letters of the results' axes after the rows'. Parts are summed over the others.
    """

    axes: Callable[..., Any]
    local: Callable[..., Sequence[Array]]
    result: str = ""


def _whole(shared: Any, **_: Any) -> Any:
    return jax.tree.map(lambda array: WHOLE * array.ndim, shared)


def _call(call: Call, _: Shards, rows: Any, shared: Any, **options: Any) -> Sequence[Array]:
    return call(rows, shared, **options)


UNSPLIT = Split(_whole, _call)


def stored_letters(arrays: Any, letters: Any) -> Any:
    """Extends `letters`, which are for plain `arrays`, to the values and scales of quantized ones.

    An axis that ends in a partial block is whole in every array: its shards would not line up.
    """
    ragged: set[str] = set()

    def extend(array: Any, own: str) -> Any:
        if not is_quantized(array):
            return own
        values, scales, _ = map("".join, array.layout.stored_axes(own, WHOLE))
        ragged.update(array.layout.ragged_axes(values))
        return Quantized.tree_unflatten(array.layout, (values, scales, None))

    letters = jax.tree.map(extend, arrays, letters, is_leaf=is_quantized)
    return jax.tree.map(lambda own: "".join(WHOLE if c in ragged else c for c in own), letters)


def _mesh_axes(spec: P, axis: int) -> MeshAxes:
    entry = spec[axis] if axis < len(spec) else None
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


@dataclasses.dataclass(frozen=True)
class Partition:
    """One call of an operation, with flat operands. `shapes` are theirs and `results` its own."""

    call: Call
    split: Split
    tree: Any
    shapes: Sequence[Any]
    results: Sequence[jax.ShapeDtypeStruct]
    options: dict[str, Any]

    @functools.cached_property
    def _letters(self) -> tuple[str, list[str], list[str]]:
        """Of the rows' leading axes, in capitals; of each operand; of each result."""
        rows, shared = self.tree.unflatten(self.shapes)
        rows = jax.tree.leaves(rows)
        leading = string.ascii_uppercase[: rows[0].ndim - 1 if rows else 0]
        operands = [leading + WHOLE] * len(rows)
        operands += jax.tree.leaves(self.split.axes(shared, **self.options))
        results = [(leading + self.split.result).ljust(r.ndim, WHOLE) for r in self.results]
        return leading, operands, results

    def _shards(self, mesh: Any, specs: Sequence[P]) -> Shards:
        """Follows the largest array that is sharded along each letter, so that it need not move."""
        operands = self._letters[1]
        arrays = list(zip(operands, self.shapes, specs, strict=True))
        shards: dict[str, MeshAxes] = dict.fromkeys("".join(operands), ())
        rows = len(jax.tree.leaves(self.tree.unflatten(self.shapes)[0]))
        by_size = sorted(arrays[rows:], key=lambda array: -_static_size(array[1].shape))
        # Rows may use the mesh axes that `shared` does: `_run` then gathers them.
        for group in (arrays[:rows], by_size):
            taken: set[str] = set()
            for letters, _, spec in group:
                for axis, letter in enumerate(letters):
                    axes = tuple(name for name in _mesh_axes(spec, axis) if name not in taken)
                    count = math.prod(mesh.shape[name] for name in axes)
                    sizes = (a.shape[own.index(letter)] for own, a, _ in arrays if letter in own)
                    if letter != WHOLE and not shards[letter] and _divides(count, sizes):
                        shards[letter] = axes
                        taken.update(axes)
        return Shards(mesh, shards)

    def _run(self, shards: Shards, *leaves: Array) -> list[Array]:
        leading = self._letters[0]
        rows, shared = self.tree.unflatten(leaves)
        kept = leading + self.split.result
        summed = [name for c, axes in shards.axes.items() if c not in kept for name in axes]
        gathered = {
            axis: names
            for axis, letter in enumerate(leading)
            if (names := tuple(name for name in shards.axes[letter] if name in summed))
        }
        for axis, names in gathered.items():
            gather = functools.partial(lax.all_gather, axis_name=names, axis=axis, tiled=True)
            rows = jax.tree.map(gather, rows)
        results = list(self.split.local(self.call, shards, rows, shared, **self.options))
        for axis, names in gathered.items():
            results = lax.psum_scatter(results, names, scatter_dimension=axis, tiled=True)
            summed = [name for name in summed if name not in names]
        return lax.psum(results, tuple(summed))

    def _plan(self, mesh: Any, specs: Sequence[P]) -> tuple[Call, list[Any], list[Any]]:
        """What each device runs, and the shardings of its operands and results."""
        shards = self._shards(mesh, specs)
        operands, results = (
            [NamedSharding(mesh, P(*(shards.axes.get(c) or None for c in own))) for own in letters]
            for letters in self._letters[1:]
        )
        self._warn_of_gathers(specs, operands)
        return functools.partial(self._run, shards), operands, results

    def _warn_of_gathers(self, specs: Sequence[P], planned: Sequence[NamedSharding]) -> None:
        """Quantized weights are easily sharded along the wrong axis, or through a block."""
        numbered = self.tree.unflatten(range(len(specs)))
        for q in filter(is_quantized, jax.tree.leaves(numbered, is_quantized)):
            shape, wanted = self.shapes[q.values].shape, planned[q.values]
            given = wanted.update(spec=specs[q.values])
            if _shard_count(wanted) < _shard_count(given):
                warnings.warn(
                    f"{q.format} values of shape {shape}, sharded as {given.spec}, are gathered."
                    " Shard them with jax_moe.specs_for, along E or whole blocks of I.",
                    stacklevel=1,
                )

    def _typed_plan(self) -> tuple[Call, list[Any], list[Any]]:
        return self._plan(mesh_of(self.shapes), [aval.sharding.spec for aval in self.shapes])

    def result_shardings(self) -> list[NamedSharding]:
        """The results' shardings along explicit mesh axes."""
        return self._typed_plan()[2]

    def lowering(self, module: Any, name: str) -> Call | None:
        """What to lower in a `ModuleContext`; None for the plain call on whole operands."""
        context, typed = module.axis_context, mesh_of(self.shapes)
        # Inside `shard_map` the context has the mesh, and the axes that are already local.
        manual = getattr(context, "manual_axes", None)
        if manual is None:
            devices = context.num_devices
        elif manual >= set(context.mesh.axis_names):
            return None
        else:
            devices = math.prod(n for axis, n in context.mesh.shape.items() if axis not in manual)

        if typed.explicit_axes and (manual or not typed.auto_axes):
            return self._on_explicit_axes
        if typed.explicit_axes:
            return jax.sharding.auto_axes(self._whole, out_sharding=self.result_shardings())
        if devices == 1:
            return None
        if manual or module.lowering_parameters.for_export:
            warnings.warn(
                f"{name} gathers operands that are sharded over automatic mesh axes when it is"
                f" {'inside shard_map' if manual else 'exported'}. Make those axes explicit.",
                stacklevel=1,
            )
            return None
        # A program that names no sharding has nothing sharded.
        return None if context.abstract_mesh is None else self._on_automatic_axes

    def _whole(self, *leaves: Array) -> list[Array]:
        return list(self.call(*self.tree.unflatten(leaves), **self.options))

    def _on_explicit_axes(self, *leaves: Array) -> Sequence[Array]:
        run, operands, results = self._typed_plan()
        mesh = mesh_of(self.shapes)
        return jax.shard_map(
            run,
            mesh=mesh,
            in_specs=tuple(sharding.spec for sharding in operands),
            out_specs=[sharding.spec for sharding in results],
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*jax.sharding.reshard(list(leaves), operands))

    def _on_automatic_axes(self, *leaves: Array) -> Sequence[Array]:
        """Leaves the plan to XLA's partitioner, which is the first to know the shardings."""

        def partition(mesh: Any, shapes: Any, _: Any) -> Any:
            run, operands, results = self._plan(mesh, [shape.sharding.spec for shape in shapes])

            def on_shards(*leaves: Array) -> Sequence[Array]:
                # The compiler calls this under the user's mesh, which must not type the shards.
                with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                    return run(*leaves)

            return mesh, on_shards, results, tuple(operands)

        partitioned = custom_partitioning(self._whole)
        partitioned.def_partition(partition, sharding_rule=self._propagation_rule())
        # The program holds only the callback's address, so the compilation cache must be told
        # what else decides the code.
        with set_xla_metadata(jax_moe=f"{self.tree} {self.options}"):
            return partitioned(*leaves)

    def _propagation_rule(self) -> str:
        """Shardy's notation, where an axis that is tied to no other has a name of its own."""
        _, operands, results = self._letters
        arrays = [
            " ".join(f"whole{i}_{axis}" if c == WHOLE else c for axis, c in enumerate(letters))
            for i, letters in enumerate(operands + results)
        ]
        return f"{', '.join(arrays[: len(operands)])} -> {', '.join(arrays[len(operands) :])}"


def mesh_of(avals: Iterable[Any]) -> Any:
    """The abstract mesh in some arrays' types, which may be empty."""
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))


def _shard_count(sharding: NamedSharding) -> int:
    names = jax.tree.leaves(tuple(sharding.spec))
    return math.prod(sharding.mesh.shape[name] for name in names)


def _static_size(shape: Sequence[Any]) -> int:
    return math.prod(size for size in shape if not jax.export.is_symbolic_dim(size))


def _divides(count: int, sizes: Iterable[Any]) -> bool:
    # XLA may shard an intermediate array unevenly, and its padding is not zeros.
    return all(size % count == 0 for size in sizes)
