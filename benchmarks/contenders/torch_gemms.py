"""Grouped GEMMs from the PyTorch side, on rows that are already sorted and laid out for them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases import Cell, MoeCell, RaggedCell, Random
from benchmarks.contenders import torch_steps
from benchmarks.formats import FP8_BLOCK, Codes
from benchmarks.timing import Measure, scaled

DEEPGEMM_ROWS = 128


class Gemm(NamedTuple):
    call: Callable[[], Tensor]
    error: Callable[[Tensor], float]


@functools.cache
def _buffer(cell: Cell, width: int, rows: int) -> Tensor:
    return torch.empty(rows, width, dtype=getattr(torch, cell.dtype), device="cuda")


def _gemm(
    cell: Cell, peer: str, matrices: Random | Codes, sizes: np.ndarray, most_rows: int
) -> Gemm:
    """Steps share one array of `most_rows` rows, and use its start. Matrices are `[out, in]`."""
    if peer == "deepgemm":
        sizes = sizes + -sizes % DEEPGEMM_ROWS
        most_rows += min(most_rows, len(sizes)) * DEEPGEMM_ROWS
    ends, owners = sizes.cumsum(dtype=np.int32), np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    like = matrices.values if isinstance(matrices, Codes) else matrices
    _, outputs, inputs = like.shape
    rows = Random((most_rows, inputs), like.dtype, convert=like.convert)
    lhs, rhs, device_ends, device_owners = torch_steps.tensors(cell, [rows, matrices, ends, owners])
    lhs = lhs[: len(owners)]
    if isinstance(rhs, Codes):
        lhs_scales = torch.ones(inputs // FP8_BLOCK, len(lhs), device="cuda").T

    def grouped_mm() -> Tensor:
        return torch._grouped_mm(lhs, rhs.mT, device_ends)

    def deepgemm() -> Tensor:
        import deep_gemm

        out = _buffer(cell, outputs, most_rows)[: len(lhs)]
        if isinstance(rhs, Codes):
            pairs = (lhs, lhs_scales), tuple(rhs)
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*pairs, out, device_owners)
        else:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(lhs, rhs, out, device_owners)
        return out

    def loop() -> Tensor:
        out = lhs.new_empty(len(lhs), outputs)
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < end:
                torch.mm(lhs[start:end], rhs[group].T, out=out[start:end])
        return out

    def error(out: Tensor) -> float:
        picked = torch_steps.sample(len(lhs))
        expected = [
            torch_steps.matrix(rhs, int(owners[row]), torch.float32) @ lhs[row].float()
            for row in picked
        ]
        return torch_steps.relative_error(out[picked], torch.stack(expected))

    return Gemm({"grouped-mm": grouped_mm, "deepgemm": deepgemm, "torch": loop}[peer], error)


def _prepare(cell: Cell, gemms: list[Gemm]) -> Measure:
    return torch_steps.prepare(cell, [gemm.call for gemm in gemms], gemms[0].error)


def both_gemms(cell: MoeCell, peer: str) -> Measure:
    """A layer's two GEMMs alone: no sort, activation or weighted sum."""
    gemms = [
        _gemm(
            cell, peer, matrices, np.bincount(ids.ravel(), minlength=cell.sizes.experts), ids.size
        )
        for _, ids, _, *pair in cell.inputs(transposed=True)
        for matrices in pair
    ]
    return scaled(_prepare(cell, gemms), 2)


def ragged(cell: RaggedCell, peer: str) -> Measure:
    inputs = cell.inputs(transposed=True)
    return _prepare(
        cell, [_gemm(cell, peer, rhs, sizes, lhs.shape[0]) for lhs, rhs, sizes in inputs]
    )
