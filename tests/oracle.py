"""The operations in float64 NumPy, written from their documentation."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Expected(NamedTuple):
    """`scale` is each row's norm had its terms not cancelled, which rounding errors follow."""

    values: np.ndarray
    scale: np.ndarray


def stack(results):
    return Expected(*map(np.stack, zip(*results, strict=True)))


def f64(array):
    return np.asarray(array).astype(np.float64)


def scores_of(logits, score):
    if score == "softmax":
        return special.softmax(logits, axis=-1)
    return special.expit(logits) if score == "sigmoid" else np.sqrt(np.logaddexp(0, logits))


def route(
    logits,
    top_k,
    score="softmax",
    renormalize=True,
    bias=None,
    scale=1.0,
    num_groups=1,
    top_groups=1,
    group_score="top2",
):
    """Ids, weights, and each token's margin: the least gap that float32 had to resolve."""
    logits = f64(logits)
    scores = scores_of(logits, score)
    merit = scores if bias is None else scores + f64(bias)
    rank = logits if bias is None else merit
    margin = np.full(len(logits), np.inf)
    if top_groups < num_groups:
        groups = -np.sort(-merit.reshape(len(logits), num_groups, -1))
        strength = groups[..., : 2 if group_score == "top2" else 1].sum(-1)
        order = np.argsort(-strength, kind="stable")
        margin = _least_gap(strength, order[:, top_groups - 1 : top_groups + 1])
        lost = np.argsort(order) >= top_groups
        rank = np.where(np.repeat(lost, groups.shape[-1], axis=1), -np.inf, rank)
    order = np.argsort(-rank, kind="stable")
    if bias is not None:
        margin = np.minimum(margin, _least_gap(rank, order[:, : top_k + 1]))
    weights = np.take_along_axis(scores, order[:, :top_k], 1)
    if renormalize:
        weights /= weights.sum(1, keepdims=True)
    return order[:, :top_k], weights * scale, margin


def _least_gap(values, order):
    return (-np.diff(np.take_along_axis(values, order, 1))).min(1, initial=np.inf)


def activate(activation, gate, up):
    nonlinearity = {
        "silu": lambda x: x * special.expit(activation.alpha * x),
        "gelu": lambda x: x * special.ndtr(x),
        "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "relu": lambda x: np.maximum(x, 0),
        "relu2": lambda x: np.maximum(x, 0) ** 2,
        "identity": lambda x: x,
    }[activation.kind]
    limit = np.inf if activation.limit is None else activation.limit
    up = np.clip(up, -limit, limit)
    if gate is None:
        return nonlinearity(up)
    return nonlinearity(np.minimum(gate, limit)) * (up + activation.up_offset)


def _project(experts, index, name, rows):
    """`rows` through one expert's matrix `name` and its bias, and that matrix as `[in, out]`."""
    fused = name != "down" and experts.gate_up is not None
    matrix = f64(getattr(experts, "gate_up" if fused else name)[index])
    matrix = matrix.T if experts.transposed else matrix
    if fused:
        matrix = np.split(matrix, 2, axis=1)[name == "up"]
    bias = getattr(experts, f"{name}_bias")
    return rows @ matrix + (0 if bias is None else f64(bias[index])), matrix


def moe(x, experts, ids, weights, expert_offset=0, layer=None, weight_on_input=False):
    x, weights = f64(x), f64(weights)
    y, energy = np.zeros_like(x), np.zeros(len(x))
    for id_ in np.unique(ids).tolist():
        expert = id_ - int(expert_offset)
        if id_ < 0 or not 0 <= expert < experts.down.shape[-3]:
            continue
        index = expert if layer is None else (layer, expert)
        tokens, slots = np.nonzero(ids == id_)
        weight = weights[tokens, slots, None]
        rows = x[tokens] * (weight if weight_on_input else 1)
        gate = _project(experts, index, "gate", rows)[0] if experts.gated else None
        hidden = activate(experts.activation, gate, _project(experts, index, "up", rows)[0])
        out, down = _project(experts, index, "down", hidden)
        weight = 1 if weight_on_input else weight
        np.add.at(y, tokens, out * weight)
        # An activation's error follows its unit-scale inputs even where its value is small.
        np.add.at(energy, tokens, (weight**2 * np.maximum(hidden**2, 0.1)) @ (down**2).sum(1))
    return Expected(y, np.sqrt(energy))


def dot(lhs, rhs, transposed=False):
    lhs, rhs = f64(lhs), f64(rhs).T if transposed else f64(rhs)
    return Expected(lhs @ rhs, np.sqrt(lhs**2 @ (rhs**2).sum(1)))


def ragged_dot(lhs, rhs, group_sizes, group_offset=0, transposed=False):
    values = np.zeros((len(lhs), rhs.shape[1 if transposed else 2]))
    scale, start = np.zeros(len(lhs)), 0
    for group, size in enumerate(group_sizes.tolist()):
        rows, matrix = slice(start, start + max(size, 0)), group - int(group_offset)
        if size > 0 and 0 <= matrix < rhs.shape[0]:
            values[rows], scale[rows] = dot(lhs[rows], rhs[matrix], transposed)
        start = min(rows.stop, len(lhs))
    return Expected(values, scale)


def lora(x, a, b, adapter_ids, scale=1.0):
    values, sizes = np.zeros((len(x), b.shape[2])), np.zeros(len(x))
    for adapter in set(adapter_ids.tolist()) & set(range(len(a))):
        rows, factor = adapter_ids == adapter, np.broadcast_to(scale, len(a))[adapter]
        hidden = dot(x[rows], a[adapter])
        values[rows], size = dot(factor * hidden.values, b[adapter])
        # At low ranks the hidden values themselves may cancel.
        spread = (
            abs(factor) * hidden.scale * np.linalg.norm(f64(b[adapter])) / max(a.shape[2], 1) ** 0.5
        )
        sizes[rows] = np.maximum(size, spread)
    return Expected(values, sizes)
