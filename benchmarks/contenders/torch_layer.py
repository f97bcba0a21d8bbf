"""The expert layer as a PyTorch loop over experts: a CPU peer, and the others' reference."""

import functools
import os

import torch
from torch import Tensor

from benchmarks.cases import MoeCell
from benchmarks.contenders import torch_steps
from benchmarks.timing import Measure

# For each value of JAX_MOE_CPU_ISA, what holds PyTorch's libraries to the same instruction set.
ISA_SETTINGS = "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"
ISA_LIMITS = {
    "avx512": ("avx512", "AVX512_CORE_BF16", "AVX512_E3"),
    "avx512f": ("avx512", "AVX512_CORE", "AVX512"),
    "avx2": ("avx2", "AVX2", "AVX2"),
}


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
    if limits := ISA_LIMITS.get(os.environ.get("JAX_MOE_CPU_ISA", "")):
        os.environ.update(zip(ISA_SETTINGS, limits, strict=True))  # Each is read at its first use.
    # Its steps are slow, so it takes few, although a cache may then hold some of their weights.
    inputs = [torch_steps.tensors(cell, step) for step in cell.inputs(transposed=True)[:8]]
    calls = [functools.partial(forward, *step) for step in inputs]
    return torch_steps.prepare(cell, calls, functools.partial(error, inputs[0]))
