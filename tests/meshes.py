"""Meshes of host devices, and what a compiled program sends between them."""

import dataclasses
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def mesh_of(kinds=AUTO, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(sizes)
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), axis_types=kinds)


def expert_specs(experts, e=None, i=None, layers=()):
    """`experts` with a PartitionSpec for each array."""
    inward, outward = ((i, None), (None, i)) if experts.transposed else ((None, i), (i, None))
    axes = {"gate": inward, "up": inward, "gate_up": inward, "down": outward}
    axes |= {"gate_bias": (i,), "up_bias": (i,), "down_bias": (None,)}
    specs = {n: jax.P(*layers, e, *a) for n, a in axes.items() if getattr(experts, n) is not None}
    return dataclasses.replace(experts, **specs)


def place(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def collectives(compiled):
    """The kind of each collective, and the elements of its largest result."""
    return [
        (kind, max(math.prod(map(int, dims.split(","))) if dims else 1 for dims in shapes))
        for results, kind in _COLLECTIVE.findall(compiled.as_text())
        for shapes in [re.findall(r"\w\[([\d,]*)\]", results)]
    ]
