"""Lets `jax.export` serialize functions that take or return our pytrees."""

import dataclasses
import json

import jax

from jax_moe._experts import Activation, Experts
from jax_moe._offload import Offloaded
from jax_moe._quantized import Layout, Quantized
from jax_moe._routing import Routing


def _encode(static_fields: tuple[Activation, bool, bool]) -> bytes:
    activation, *flags = static_fields
    return json.dumps([dataclasses.asdict(activation), *map(bool, flags)], default=float).encode()


def _decode(encoded: bytes) -> tuple[Activation, bool, bool]:
    # Older exports lack the last field.
    activation, transposed, *quantize_activations = json.loads(encoded)
    return Activation(**activation), transposed, any(quantize_activations)


jax.export.register_namedtuple_serialization(Routing, serialized_name="jax_moe.Routing")
jax.export.register_pytree_node_serialization(
    Experts,
    serialized_name="jax_moe.Experts",
    serialize_auxdata=_encode,
    deserialize_auxdata=_decode,
)
jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_moe.Quantized",
    serialize_auxdata=lambda layout: layout.name.encode(),
    deserialize_auxdata=lambda name: Layout.parse(bytes(name).decode()),
)
jax.export.register_pytree_node_serialization(
    Offloaded,
    serialized_name="jax_moe.Offloaded",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)
