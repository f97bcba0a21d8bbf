"""Times PyTorch calls back to back; on the GPU, in a CUDA graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases import Cell, Random
from benchmarks.formats import FP8_BLOCK, Codes
from benchmarks.timing import Measure, Measurement, seconds_per_call


@functools.cache
def _repeat(spec: Random, device: str) -> Tensor:
    period = torch.from_numpy(spec.period()).to(device, getattr(torch, spec.dtype))
    size = math.prod(spec.shape)
    return period.repeat(math.ceil(size / len(period)))[:size].view(spec.shape)


def tensors(cell: Cell, leaves: Sequence[Random | Codes | np.ndarray]) -> list[Any]:
    device = "cuda" if cell.device == "gpu" else "cpu"

    def tensor(leaf: Random | Codes | np.ndarray) -> Any:
        if isinstance(leaf, Codes):
            return Codes(*map(tensor, leaf))
        if isinstance(leaf, Random):
            return _repeat(leaf, device)
        return torch.tensor(leaf, device=device)

    return list(map(tensor, leaves))


def matrix(stack: Tensor | Codes, index: int, dtype: torch.dtype) -> Tensor:
    """One matrix of a stack, which may be in fp8."""
    if not isinstance(stack, Codes):
        return stack[index].to(dtype)
    values, scales = stack.values[index], stack.scales[index]
    scales = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    return (values.float() * scales[: len(values), : values.shape[1]]).to(dtype)


def sample(rows: int) -> list[int]:
    return sorted({0, rows // 2, rows - 1})


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected).norm() / expected.norm()).item()


def prepare(
    cell: Cell, calls: Sequence[Callable[[], Any]], error: Callable[[Any], float | None]
) -> Measure:
    """`error` takes the first call's result."""

    def sequence() -> None:
        for call in calls:
            call()

    def measure_cpu() -> Measurement:
        return Measurement(seconds_per_call(sequence, lambda: None) / len(calls), error(calls[0]()))

    if cell.device == "cpu":
        return measure_cpu

    first_error = error(calls[0]())
    sequence()  # Compiles the kernels.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()

    def measure_gpu() -> Measurement:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            sequence()
        seconds = seconds_per_call(graph.replay, torch.cuda.synchronize)
        return Measurement(seconds / len(calls), first_error)

    return measure_gpu
