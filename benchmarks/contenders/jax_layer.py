"""The expert layer in JAX: ours, and as models write it around a ragged dot."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_moe
from benchmarks.cases import MoeCell, RouteCell
from benchmarks.contenders import jax_steps
from benchmarks.contenders.jax_ragged_dots import ragged_dots
from benchmarks.formats import Codes, QuantizedCell
from benchmarks.timing import Measure
from jax_moe import _native
from jax_moe._bench import sort_and_multiply


def _take(stack: Any, ids: Array) -> Array:
    taken = jax.tree.map(lambda array: jnp.asarray(array)[ids], stack)
    return jax_moe.dequantize(taken) if isinstance(stack, jax_moe.Quantized) else taken


def _error(
    transposed: bool, y: Array, x: Array, ids: Array, weights: Array, gate_up: Any, down: Any
) -> Array:
    def token(t: Array) -> Array:
        hidden = jax_steps.product(x[t], _take(gate_up, ids[t]), transposed)
        gate, up = jnp.split(hidden, 2, axis=-1)
        outputs = jax_steps.product(jax.nn.silu(gate) * up, _take(down, ids[t]), transposed)
        return (outputs * weights[t, :, None]).sum(0)

    rows = jax_steps.sample(len(x))
    return jax_steps.relative_error(y[rows], jax.lax.map(token, rows))


def ours(cell: MoeCell, transposed: bool, kernel: str | None = None) -> Measure:
    if kernel:
        _native.MODULES["cuda"].select(kernel)

    def step(x: Array, ids: Array, weights: Array, gate_up: Array, down: Array) -> Array:
        experts = jax_moe.Experts(gate_up=gate_up, down=down, transposed=transposed)
        return jax_moe.moe(x, experts, ids, weights)

    return jax_steps.prepare(step, cell.inputs(transposed), functools.partial(_error, transposed))


def quantized(cell: QuantizedCell) -> Measure:
    """The error is against the weights that the codes stand for."""

    def stacks(gate_up: Codes, down: Codes) -> list[jax_moe.Quantized]:
        return [
            jax_moe.Quantized(*codes, cell.format, transposed=True) for codes in (gate_up, down)
        ]

    def step(x: Array, ids: Array, weights: Array, *codes: Codes) -> Array:
        gate_up, down = stacks(*codes)
        experts = jax_moe.Experts(
            gate_up=gate_up, down=down, transposed=True, quantize_activations=cell.activations
        )
        return jax_moe.moe(x, experts, ids, weights)

    def error(y: Array, x: Array, ids: Array, weights: Array, *codes: Codes) -> Array:
        return _error(True, y, x, ids, weights, *stacks(*codes))

    return jax_steps.prepare(step, cell.inputs(transposed=True), error)


def routed(cell: MoeCell) -> Measure:
    """Our layer with `route` before it."""

    def step(x: Array, logits: Array, gate_up: Array, down: Array) -> Array:
        experts = jax_moe.Experts(gate_up=gate_up, down=down)
        return jax_moe.moe(x, experts, *jax_moe.route(logits, cell.sizes.top_k))

    def error(y: Array, x: Array, _: Array, gate_up: Array, down: Array) -> Array:
        ids, weights = map(jnp.asarray, cell.first_routing())
        return _error(False, y, x, ids, weights, gate_up, down)

    steps = zip(cell.inputs(transposed=False), cell.logits(), strict=True)
    inputs = [(x, logits, gate_up, down) for (x, _, _, gate_up, down), logits in steps]
    return jax_steps.prepare(step, inputs, error)


def routing(cell: RouteCell, ours: bool) -> Measure:
    def step(logits: Array) -> tuple[Array, Array]:
        if ours:
            return jax_moe.route(logits, cell.sizes.top_k)
        best, ids = jax.lax.top_k(logits, cell.sizes.top_k)
        return ids, jax.nn.softmax(best)

    def error(result: tuple[Array, Array], _: Array) -> Array:
        ids, weights = cell.first_routing()
        return jax_steps.relative_error(result[1] * (result[0] == ids), jnp.asarray(weights))

    return jax_steps.prepare(step, cell.laps([(logits,) for logits in cell.logits()]), error)


def sorted_layer(cell: MoeCell, peer: str) -> Measure:
    dots = ragged_dots(peer, cell)
    # XLA compiles each step's sort anew, and these steps are long enough to hide the dispatch.
    inputs = cell.inputs(transposed=False)[: 8 if cell.device == "gpu" else 1]
    steps = [functools.partial(sort_and_multiply, dot) for dot in dots]
    return jax_steps.prepare(steps, inputs, functools.partial(_error, False))
