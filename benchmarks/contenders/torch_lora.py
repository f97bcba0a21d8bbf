"""A batch of adapters on tokens that are already sorted, as two lists of products."""

import ctypes
import functools
import importlib.util
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import programs
from benchmarks.cases import LoraCell
from benchmarks.contenders import torch_steps
from benchmarks.timing import Measure, Measurement, seconds_per_call

Call = Callable[[], object]
Multiplier = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Call]
# `Method` in native/grouped_gemm.cu.
METHODS = {"cublas": [0], "cutlass": [1, 2]}


def _measure(cell: LoraCell, multiplier: Multiplier, wait: Call) -> Measurement:
    x, a, b = (torch_steps.tensors(cell, column) for column in zip(*cell.products(), strict=True))
    hidden = [rows.new_empty(len(rows), cell.rank) for rows in x]
    ping, pong = ([torch.empty_like(rows) for rows in x] for _ in range(2))
    first, there, back = (
        [multiplier(source, a, hidden), multiplier(hidden, b, target)]
        for source, target in ((x, ping), (ping, pong), (pong, ping))
    )
    calls = (first + (there + back) * cell.steps)[: 2 * cell.steps]
    seconds = seconds_per_call(lambda: [call() for call in calls], wait) / cell.steps
    for call in first:
        call()
    expected = x[0].float() @ a[0].float() @ b[0].float()
    return Measurement(seconds, torch_steps.relative_error(ping[0], expected))


def loop(cell: LoraCell) -> Measure:
    def multiplier(*operands: Sequence[Tensor]) -> Call:
        return lambda: [torch.mm(a, b, out=c) for a, b, c in zip(*operands, strict=True)]

    return lambda: _measure(cell, multiplier, lambda: None)


def _cutlass_flags() -> list[str]:
    package: Any = importlib.util.find_spec("cutlass_library")
    folders = package.submodule_search_locations if package else []
    return [f"-I{Path(folder) / 'source/include'}" for folder in folders]


@functools.cache
def _grouped_gemm() -> Any:
    flags = ["-shared", "-Xcompiler=-fPIC", "-lcublas", *_cutlass_flags()]
    return ctypes.CDLL(str(programs.build("grouped_gemm.cu", *flags))).GroupedGemm


def _bind(method: int, *operands: Sequence[Tensor]) -> Call:
    sizes = [size for a, b, _ in zip(*operands, strict=True) for size in (len(a), *b.shape[::-1])]
    pointers = [tensor.data_ptr() for tensors in operands for tensor in tensors]
    arrays = (ctypes.c_int * len(sizes))(*sizes), (ctypes.c_void_p * len(pointers))(*pointers)
    call = functools.partial(_grouped_gemm(), method, len(operands[0]), *arrays)
    a, b, c = (tensors[-1] for tensors in operands)
    c.zero_()
    status, error = call(), torch_steps.relative_error(c, a.float() @ b.float())
    if status or not error < torch.finfo(c.dtype).eps:
        raise RuntimeError(f"method {method}: status {status}, error {error} on {a.shape, b.shape}")
    return call


def native(cell: LoraCell, library: str) -> Measure:
    """Not in a CUDA graph: each call uploads its tables, as it must when the batch changes."""
    if cell.dtype != "bfloat16":
        raise ValueError(f"the baseline is built for bfloat16; got {cell.dtype}")

    def burst(call: Call) -> float:
        torch.cuda.synchronize()
        return timeit.timeit(
            lambda: [*(call() for _ in range(10)), torch.cuda.synchronize()], number=1
        )

    def fastest(*operands: Sequence[Tensor]) -> Call:
        return min((_bind(method, *operands) for method in METHODS[library]), key=burst)

    # Loads the libraries before any contender is timed.
    tiny = [torch.ones(8, 8, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
    fastest(*([tensor] for tensor in tiny))
    return lambda: _measure(cell, fastest, torch.cuda.synchronize)
