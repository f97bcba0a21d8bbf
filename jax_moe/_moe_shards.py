"""The expert layer on one device's shard of the layers (l), the experts (e) and their I (i)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_moe import _arguments as arguments
from jax_moe import _reference
from jax_moe._operands import Held, Tokens
from jax_moe._quantized import with_stamps
from jax_moe._ragged_dot import ragged_dot
from jax_moe._sharding import Call, Shards, Split, stored_letters


def _axes(held: Held, **_: bool) -> Held:
    experts = held.experts
    inward, outward = ("lei.", "le.i") if experts.transposed else ("le.i", "lei.")
    letters = dict.fromkeys(("gate", "up", "gate_up"), inward)
    letters |= {"down": outward, "gate_bias": "lei", "up_bias": "lei", "down_bias": "le."}
    present = {name: own for name, own in letters.items() if getattr(experts, name) is not None}
    others = jax.tree.map(lambda array: "e" * array.ndim, held)
    named = others._replace(experts=dataclasses.replace(experts, **present))  # type: ignore[arg-type]
    return stored_letters(held, named)


def _local(
    call: Call, shards: Shards, tokens: Tokens, held: Held, **options: bool
) -> Sequence[Array]:
    experts, along_i = held.experts, shards.axes.get("i")
    layers, count = experts.down.shape[:2]
    if along_i and experts.down_bias is not None:
        once = jnp.where(lax.axis_index(along_i) == 0, experts.down_bias, 0)
        experts = dataclasses.replace(experts, down_bias=once)
    held = held._replace(
        experts=experts,
        offset=shards.shifted("e", held.offset, count),
        layer=shards.shifted("l", held.layer, -layers),
    )
    if not along_i or experts.gate_up is None or tokens.ids.size == 0:
        return call(tokens, held, **options)
    # This device's columns of `gate_up` do not pair up, so the layer cannot be one kernel.
    (y,) = _reference.layer_in_steps(
        jax.tree.map(arguments.as_rows, tokens),
        held,
        options["weight_on_input"],
        functools.partial(_dot, experts.transposed, options["full_precision"]),
        functools.partial(_pair_up, shards),
    )
    return [y.reshape(tokens.x.shape)]


def _dot(
    transposed: bool, full_precision: bool, rows: Array, stack: Array, layer: Any, sizes: Array
) -> Array:
    return ragged_dot(
        rows,
        with_stamps(jax.tree.map(lambda array: lax.collapse(array, 0, 2), stack)),
        sizes,
        _reference.precision_of(full_precision),
        jnp.float32,
        group_offset=-layer * stack.shape[1],
        transposed=transposed,
    )


def _pair_up(shards: Shards, columns: Array) -> tuple[Array, Array]:
    """Trades the products with a run of `gate_up` for the gate and up of this device's I.

    Of the 2n half-runs, device d holds 2d and 2d + 1, and needs d and n + d. Even devices get their
    gate first and odd ones their up, so that every device sends one half-run in each round.
    """
    count, device = lax.axis_size(shards.axes["i"]), lax.axis_index(shards.axes["i"])
    first, second = jnp.split(columns, 2, axis=1)
    received = []
    for turn in range(2):
        needed = [d + count * ((d + turn) % 2) for d in range(count)]
        sends_second = jnp.asarray(np.sort(needed) % 2 == 1)[device]
        routes = [(half // 2, d) for d, half in enumerate(needed)]
        received.append(shards.permute("i", jnp.where(sends_second, second, first), routes))
    is_even = device % 2 == 0
    early, late = received
    return jnp.where(is_even, early, late), jnp.where(is_even, late, early)


LAYER_SPLIT = Split(_axes, _local)
