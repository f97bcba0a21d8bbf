"""The primitives' operands and options, after checking: what the lowerings of each one read."""

from typing import Any, NamedTuple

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
    weights: Array | None


class Held(NamedTuple):
    """The experts that a call holds. Their arrays have a layer axis.

    An `offset` or `layer` of None is 0. `weights`, float32 `[E]` or `[]`, stand in for the tokens'.
    """

    experts: Experts
    offset: Array | None = None
    layer: Array | None = None
    weights: Array | None = None


def weights_of(tokens: Tokens, held: Held) -> Any:
    return held.weights if tokens.weights is None else tokens.weights


class ProductOptions(NamedTuple):
    """`out_dtype` is the operands' dtype or float32."""

    out_dtype: Any
    transposed: bool
    full_precision: bool


class Ragged(NamedTuple):
    """`lhs` is `[M, K]`, `rhs` a stack of matrices, `sizes` int32 `[S]`, `offset` int32 or None."""

    lhs: Array
    rhs: Any
    sizes: Array
    offset: Array | None


Pairs = list[tuple[Array, Array]]
