"""`route`: from a router's logits to each token's experts and their weights."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_moe import _arguments as arguments
from jax_moe import _native, _reference
from jax_moe._operands import RoutingRule
from jax_moe._primitive import Operation, Results

# In the order of `Score` and `GroupScore` in common/problem.h.
SCORES = ("softmax", "sigmoid", "sqrt_softplus")
GROUP_SCORES = ("top2", "max")


class Routing(NamedTuple):
    """Each token's experts, best first: `ids` (int32) and `weights` (float32), both `[..., k]`."""

    ids: Array
    weights: Array


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
) -> Routing:
    """Picks each token's `top_k` experts.

    Arithmetic is float32. Ties go to the lowest index, and NaN ranks highest. A token's ids are
    distinct and in range whatever its logits hold.

    Args:
      logits: `[..., E]`.
      top_k: Experts a token.
      score: "softmax", "sigmoid" or "sqrt_softplus".
      renormalize: Whether a token's weights are divided by their sum.
      bias: `[E]`, added to the scores for selection but not for the weights.
      scale: Multiplies the weights last.
      num_groups: Splits the experts into this many equal runs.
      top_groups: A token picks only from its best `top_groups` groups.
      group_score: Ranks a group by "top2", the sum of its best two scores, or by "max".
    """
    rule = RoutingRule(top_k, score, renormalize, scale, num_groups, top_groups, group_score)
    return _route(logits, bias, static_rule(rule))


def static_rule(rule: RoutingRule) -> RoutingRule:
    """Checks each option by itself, and gives it a Python type."""
    arguments.check_choice("score", rule.score, SCORES)
    arguments.check_choice("group_score", rule.group_score, GROUP_SCORES)
    return rule._replace(
        top_k=arguments.static_count("top_k", rule.top_k),
        renormalize=arguments.static_bool("renormalize", rule.renormalize),
        scale=arguments.static_float("scale", rule.scale),
        num_groups=arguments.static_count("num_groups", rule.num_groups),
        top_groups=arguments.static_count("top_groups", rule.top_groups),
    )


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _route(logits: Array, bias: Array | None, rule: RoutingRule) -> Routing:
    arguments.check_floating("logits", logits)
    arguments.check_axes("logits", logits, "...", "E")
    check_rule(rule, logits.shape[-1])
    if logits.dtype not in _native.DTYPES:
        logits = logits.astype(jnp.float32)
    if bias is not None:
        arguments.check_floating("bias", bias)
        arguments.check_shape("bias", bias, logits.shape[-1:], "one value an expert")
        bias = bias.astype(jnp.float32)
    return Routing(*_ROUTE(logits, bias, rule=rule))


def check_rule(rule: RoutingRule, experts: int) -> None:
    arguments.check_at_most("logits", experts, _native.MAX_EXPERTS, "experts")
    if experts % rule.num_groups:
        raise ValueError(f"num_groups must divide the {experts} experts; got {rule.num_groups}")
    if rule.top_groups > rule.num_groups:
        raise ValueError(
            f"top_groups must be at most num_groups, {rule.num_groups}; got {rule.top_groups}"
        )
    eligible = experts // rule.num_groups * rule.top_groups
    if rule.top_k > eligible:
        raise ValueError(
            f"top_k must be at most the {eligible} experts a token can pick from; got {rule.top_k}"
        )


def _results(logits: Array, _: Array | None, *, rule: RoutingRule) -> list[jax.ShapeDtypeStruct]:
    shape = (*logits.shape[:-1], rule.top_k)
    return [jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)]


def _call_kernel(
    _: ModuleType,
    results: Sequence[jax.ShapeDtypeStruct],
    logits: Array,
    bias: Array | None,
    *,
    rule: RoutingRule,
) -> Results:
    return _native.call(
        "route",
        results,
        [logits],
        [bias],
        score=SCORES.index(rule.score),
        renormalize=rule.renormalize,
        scale=rule.scale,
        num_groups=rule.num_groups,
        top_groups=rule.top_groups,
        group_score=GROUP_SCORES.index(rule.group_score),
    )


_ROUTE = Operation("route", _results, _call_kernel, _reference.route)
