"""Ragged dots and batches of adapters in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_moe
from benchmarks.cases import LoraCell, RaggedCell, Random
from benchmarks.contenders import jax_steps
from benchmarks.contenders.jax_ragged_dots import ragged_dots
from benchmarks.contenders.jax_steps import product, relative_error, sample
from benchmarks.timing import Measure, scaled


def _ragged_error(transposed: bool, y: Array, lhs: Array, rhs: Array, sizes: Array) -> Array:
    rows = sample(len(lhs))
    groups = (jnp.cumsum(sizes) <= rows[:, None]).sum(1)
    return relative_error(y[rows], product(lhs[rows], rhs[groups], transposed))


def our_ragged(cell: RaggedCell, transposed: bool) -> Measure:
    dot = functools.partial(jax_moe.ragged_dot, transposed=transposed)
    error = functools.partial(_ragged_error, transposed)
    return jax_steps.prepare(dot, cell.inputs(transposed), error)


def ragged(cell: RaggedCell, peer: str) -> Measure:
    error = functools.partial(_ragged_error, False)
    return jax_steps.prepare(ragged_dots(peer, cell), cell.inputs(transposed=False), error)


def _chain(
    cell: LoraCell, step: Callable[..., Any], inputs: tuple[Any, ...], error: Callable[..., Array]
) -> Measure:
    """Feeds each step's result to the next, so that only two arrays leave the `jit`."""

    def chain(x: Any, *rest: Any) -> tuple[Array, Array]:
        first = x = step(x, *rest)
        for _ in range(cell.steps - 1):
            x = step(x, *rest)
        return jax.tree.leaves(first)[0], jax.tree.leaves(x)[0]

    measure = jax_steps.prepare(chain, [inputs], lambda y, *args: error(y[0], *args))
    return scaled(measure, 1 / cell.steps)


def _adapter_error(y: Array, x: Array, a: Array, b: Array) -> Array:
    return relative_error(y, product(product(x, a, False), b, False))


def our_lora(cell: LoraCell) -> Measure:
    def error(y: Array, x: Array, a: Array, b: Array, ids: Array) -> Array:
        rows = sample(len(x))
        return _adapter_error(y[rows], x[rows], a[ids[rows]], b[ids[rows]])

    x = Random((cell.tokens, cell.hidden), cell.dtype)
    return _chain(cell, jax_moe.lora, (x, *cell.factors((cell.adapters,), 0), cell.ids), error)


def our_grouped_gemm(cell: LoraCell) -> Measure:
    def step(x: list[Array], a: list[Array], b: list[Array]) -> list[Array]:
        return jax_moe.grouped_gemm(jax_moe.grouped_gemm(x, a), b)

    def error(y: Array, x: list[Array], a: list[Array], b: list[Array]) -> Array:
        rows = sample(len(y))
        return _adapter_error(y[rows], x[0][rows], a[0], b[0])

    return _chain(cell, step, tuple(map(list, zip(*cell.products(), strict=True))), error)
