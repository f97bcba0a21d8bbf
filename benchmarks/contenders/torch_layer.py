"""The expert layer as a PyTorch loop over experts: a CPU peer, and the others' reference."""

import functools

import torch
from torch import Tensor

from benchmarks.cases import MoeCell
from benchmarks.contenders import torch_steps
from benchmarks.timing import Measure


def forward(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Multiplies in the dtype of `x`. Matrices are `[out, in]`."""
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ torch_steps.matrix(gate_up, expert, x.dtype).T).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up
        outputs = hidden @ torch_steps.matrix(down, expert, x.dtype).T
        y.index_add_(0, rows, outputs * weights[rows, slots, None])
    return y


def error(inputs: list[Tensor], y: Tensor) -> float:
    (x, ids, weights, *matrices), rows = inputs, torch_steps.sample(len(y))
    expected = forward(x[rows].float(), ids[rows], weights[rows], *matrices)
    return torch_steps.relative_error(y[rows], expected)


def layer(cell: MoeCell) -> Measure:
    inputs = [torch_steps.tensors(cell, step) for step in cell.inputs(transposed=True)]
    calls = [functools.partial(forward, *step) for step in inputs]
    return torch_steps.prepare(cell, calls, functools.partial(error, inputs[0]))
