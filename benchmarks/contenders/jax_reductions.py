"""Row reductions: ours, and XLA's with the same float32 arithmetic."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jax_moe
from benchmarks.cases import RowsCell
from benchmarks.contenders import jax_steps
from benchmarks.timing import Measure


def _ours(operation: str, x: Array) -> Array:
    if operation == "softmax":
        return jax_moe.softmax(x)
    return jax_moe.row_sum(x, squared=operation == "row_sum_squared")


def _xla(operation: str, x: Array) -> Array:
    values = x.astype(jnp.float32)
    if operation == "softmax":
        return jax.nn.softmax(values).astype(x.dtype)
    return (jnp.square(values) if operation == "row_sum_squared" else values).sum(-1)


def reduction(cell: RowsCell, ours: bool) -> Measure:
    def error(y: Array, x: Array) -> Array:
        rows = jax_steps.sample(len(x))
        return jax_steps.relative_error(y[rows], _xla(cell.operation, x[rows].astype(jnp.float32)))

    step = functools.partial(_ours if ours else _xla, cell.operation)
    return jax_steps.prepare(step, cell.inputs(), error)
