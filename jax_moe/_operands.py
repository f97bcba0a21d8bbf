"""The primitives' operands and options, after checking: what the lowerings of each one read."""

from typing import NamedTuple

from jax import Array

from jax_moe._experts import Experts


class RoutingRule(NamedTuple):
    """`route`'s static options."""

    top_k: int
    score: str
    renormalize: bool
    scale: float
    num_groups: int
    top_groups: int
    group_score: str


class Tokens(NamedTuple):
    """`x` is `[T, H]`; `ids` (int32) and `weights` (float32) are `[T, k]`."""

    x: Array
    ids: Array
    weights: Array


class Held(NamedTuple):
    """The experts that a call holds. Their arrays have a layer axis; None stands for 0."""

    experts: Experts
    offset: Array | None = None
    layer: Array | None = None
