"""`moe_all_to_all`: expert parallelism that sends each token only where its experts are."""

import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_moe import _arguments as arguments
from jax_moe._experts import Experts
from jax_moe._moe import moe

# The default capacity's room above what evenly spread routing needs.
_HEADROOM, _SPARE_TOKENS = 1.25, 16


def moe_all_to_all(
    x: Array,
    experts: Experts,
    ids: Array,
    weights: Array,
    *,
    axis_name: Hashable,
    capacity: int | None = None,
    layer: ArrayLike | None = None,
    weight_on_input: bool = False,
) -> Array:
    """`moe` inside `shard_map`, with tokens and experts both divided along one mesh axis.

    A token goes once to each device that holds any of its experts. None is dropped: the exchange
    is repeated until the busiest pair of devices is done.

    Args:
      x: This device's tokens, `[..., H]`.
      experts: This device's E experts. Device d holds the ids from `d * E` on.
      ids: `[..., k]`, among all devices' experts.
      weights: `[..., k]`.
      axis_name: The mesh axis, or a tuple of them.
      capacity: The tokens that a device sends to each device in a round. By default, a quarter
        more than evenly spread routing needs.
      layer: As in `moe`, and the same on every device.
      weight_on_input: As in `moe`.
    """
    apply = functools.partial(moe, layer=layer, weight_on_input=weight_on_input)
    ids = arguments.to_int32("ids", ids)
    result = jax.eval_shape(apply, x, experts, ids, weights)  # Checks the arguments.
    if capacity is not None:
        capacity = arguments.static_count("capacity", capacity)
    devices, held = lax.axis_size(axis_name), experts.down.shape[-3]
    if 0 in (x.size, ids.size, held):
        return apply(x, experts, ids, weights)

    x, ids, weights = (arguments.as_rows(jnp.asarray(array)) for array in (x, ids, weights))
    tokens, top_k = ids.shape
    capacity = min(capacity or _even_capacity(tokens, top_k, held, devices), tokens)
    targets, places, loads = _queues(ids, held, devices)
    exchange = functools.partial(
        lax.all_to_all, axis_name=axis_name, split_axis=0, concat_axis=0, tiled=True
    )

    def one_round(number: ArrayLike) -> Array:
        place = places - number * capacity
        is_sent = (targets < devices) & (place >= 0) & (place < capacity)
        seats = jnp.where(is_sent, targets * capacity + place, devices * capacity)
        riders = jnp.full(devices * capacity, tokens, jnp.int32)
        riders = riders.at[seats].set(lax.broadcasted_iota(jnp.int32, ids.shape, 0), mode="drop")
        # An empty seat has ids of -1, which cost no work.
        rows, row_ids, row_weights = (
            exchange(array.at[riders].get(mode="fill", fill_value=-1))
            for array in (x, ids, weights)
        )
        offset = lax.axis_index(axis_name) * held
        answers = exchange(apply(rows, experts, row_ids, row_weights, expert_offset=offset))
        return answers.at[seats].get(mode="fill", fill_value=0).sum(1, dtype=jnp.float32)

    y = one_round(0)
    if capacity < tokens:
        rounds = -(-lax.pmax(loads.max(), axis_name) // capacity)
        y = lax.fori_loop(jnp.int32(1), rounds, lambda number, y: y + one_round(number), y)
    return y.astype(result.dtype).reshape(result.shape)


def _even_capacity(tokens: int, top_k: int, held: int, devices: int) -> int:
    experts = held * devices
    top_k = min(top_k, experts)
    visits = 1 - math.comb(experts - held, top_k) / math.comb(experts, top_k)
    return math.ceil(_HEADROOM * visits * tokens) + _SPARE_TOKENS


def _queues(ids: Array, held: int, devices: int) -> tuple[Array, Array, Array]:
    """Each slot's device and its place in the queue for it, and each queue's length.

    Only a token's first slot on a device joins the queue; the others' device is `devices`.
    """
    targets = jnp.where(ids < 0, devices, jnp.minimum(ids // held, devices))
    repeats = jnp.tril(targets[:, :, None] == targets[:, None, :], -1).any(2)
    targets = jnp.where(repeats, devices, targets)
    joins = (targets[:, :, None] == jnp.arange(devices, dtype=jnp.int32)[None, None]).any(1)
    lengths = jnp.cumsum(joins, axis=0, dtype=jnp.int32)
    return targets, jnp.take_along_axis(lengths, targets, axis=1, mode="clip") - 1, lengths[-1]
