"""What our primitives share: binding, lowering, `vmap`, varying axes, and the refusal of `grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.core import Primitive  # `jax.extend` would nearly double our import time.
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.interpreters import ad, batching, mlir, xla

from jax_moe import _arguments as arguments
from jax_moe import _native
from jax_moe._sharding import UNSPLIT, Partition, Split, mesh_of

Results = Sequence[Array]


class Operation:
    """A primitive over the arguments `(rows, shared, **options)`.

    `rows` is a pytree of arrays `[..., N]` whose leading axes are those of every result, and whose
    rows are independent, so that a `vmap` over them alone is one longer call. `shared` is a pytree
    of the other arrays. The rules take the same arguments:

    Args:
      name: The public function's name.
      results: Gives each result's shape and dtype.
      native: Makes the custom call, with `rows` as matrices; takes the platform's module and
        `results`' answer first. It never sees an empty array: such a call's results are zeros.
      reference: The same function in plain JAX, for platforms without kernels.
      map_shared: Replaces `map_in_turn` under a `vmap` over `shared`.
      split: How `shared` may be sharded; by default every device needs all of it.
    """

    def __init__(
        self,
        name: str,
        results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        native: Callable[..., Results],
        reference: Callable[..., Results],
        map_shared: Callable[..., Results] | None = None,
        split: Split = UNSPLIT,
    ) -> None:
        self._name, self._results, self._native, self._reference = name, results, native, reference
        self._map_shared, self._split = map_shared or map_in_turn, split
        # JAX tells a lowering about an automatic mesh only if its primitive asks for the devices,
        # and refuses an AbstractMesh if it does. So a twin serves meshes with no automatic axis.
        self._automatic, self._explicit = self._define(), self._define()
        prim_requires_devices_during_lowering.add(self._automatic)

    def _define(self) -> Primitive:
        primitive = Primitive(f"jax_moe_{self._name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._refuse_derivative
        batching.primitive_batchers[primitive] = self._batch
        for platform in (None, *_native.PLATFORMS):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        return primitive

    def __call__(self, rows: Any, shared: Any, **options: Any) -> Results:
        leaves, tree = jax.tree.flatten((rows, shared))
        mesh = mesh_of(map(jax.typeof, leaves))
        primitive = self._automatic if mesh.empty or mesh.auto_axes else self._explicit
        return primitive.bind(*_vary_alike(leaves), tree=tree, **options)

    def _partition(self, avals: Sequence[Any], tree: Any, options: dict[str, Any]) -> Partition:
        results = self._results(*tree.unflatten(avals), **options)
        return Partition(self, self._split, tree, avals, results, options)

    def _abstract_eval(self, *avals: Any, tree: Any, **options: Any) -> list[Any]:
        partition = self._partition(avals, tree, options)
        # Derived from an operand's type, so that results keep its varying axes.
        return [
            avals[0].update(shape=r.shape, dtype=r.dtype, weak_type=False, sharding=sharding)
            for r, sharding in zip(partition.results, partition.result_shardings(), strict=True)
        ]

    def _lower(
        self, platform: str | None, ctx: Any, *values: Any, tree: Any, **options: Any
    ) -> Any:
        partition = self._partition(ctx.avals_in, tree, options)
        function = partition.lowering(ctx.module_context, f"jax_moe.{self._name}")
        function = function or functools.partial(self._on_one_device, platform, tree, options)
        return mlir.lower_fun(function)(ctx, *values)

    def _on_one_device(
        self, platform: str | None, tree: Any, options: dict[str, Any], *leaves: Array
    ) -> Results:
        rows, shared = tree.unflatten(leaves)
        results = self._results(rows, shared, **options)
        if any(leaf.size == 0 for leaf in leaves):
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        rows = jax.tree.map(arguments.as_rows, rows)
        if platform is None:
            flat = self._reference(rows, shared, **options)
        else:
            shapes = self._results(rows, shared, **options)
            flat = self._native(_native.module_for(platform), shapes, rows, shared, **options)
        return [y.reshape(result.shape) for y, result in zip(flat, results, strict=True)]

    def _batch(
        self, leaves: Sequence[Array], axes: Sequence[int | None], *, tree: Any, **options: Any
    ) -> tuple[Results, list[int]]:
        pairs = list(zip(leaves, axes, strict=True))
        size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
        rows, shared = tree.unflatten(
            leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs
        )
        rows_mapped, shared_mapped = tree.unflatten(axis is not None for axis in axes)
        call: Callable[..., Results] = functools.partial(self.__call__, **options)
        if any(jax.tree.leaves(shared_mapped)):
            results = self._map_shared(call, size, (rows, shared), (rows_mapped, shared_mapped))
        else:
            rows = jax.tree.map(
                lambda a, mapped: a if mapped else jax.lax.broadcast(a, (size,)), rows, rows_mapped
            )
            results = call(rows, shared)
        return results, [0] * len(results)

    def _refuse_derivative(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"jax_moe.{self._name} is for inference and has no derivative."
            " To differentiate around it, pass its inputs through jax.lax.stop_gradient."
        )


def map_in_turn(call: Callable[..., Results], _size: int, arguments: Any, mapped: Any) -> Results:
    """One call for each index along the leading axis of the arguments marked in `mapped`."""
    leaves, tree = jax.tree.flatten(arguments)
    stacks = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(mapped)) if flag}

    def step(slices: dict[int, Array]) -> Results:
        return call(*jax.tree.unflatten(tree, [slices.get(i, a) for i, a in enumerate(leaves)]))

    return jax.lax.map(step, stacks)


def _vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, types each array as varying over every axis that any of them does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        array if own == union else jax.lax.pcast(array, tuple(union - own), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]
