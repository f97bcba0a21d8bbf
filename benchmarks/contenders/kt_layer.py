"""KTransformers' kt-kernel on one expert layer."""

import functools
import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import COLD_BYTES, Layer, MoeCell
from benchmarks.contenders import torch_layer, torch_steps
from benchmarks.timing import Measure, Measurement

# kt-kernel's caller spins while it waits, so it is fastest with a core left free for it.
THREADS = int(os.environ.get("KT_THREADS", max(1, len(os.sched_getaffinity(0)) - 1)))
# The peer is held to our instruction set.
ISA = os.environ.get("JAX_MOE_CPU_ISA") or "amx"
# Filled while cells are prepared: a layer is loaded once, with room for its longest batch.
_batches: set[int] = set()


@functools.cache
def _runtime() -> tuple[Any, Any]:
    """The extension module, without the package around it, and its thread pool."""
    tiles = ISA == "amx" and "amx_bf16" in Path("/proc/cpuinfo").read_text()
    isa = "amx" if tiles else "avx512_bf16"
    package: Any = importlib.util.find_spec("kt_kernel")
    library = next(Path(package.submodule_search_locations[0]).glob(f"_kt_kernel_ext_{isa}.*"))
    spec: Any = importlib.util.spec_from_file_location("kt_kernel_ext", library)
    kt = importlib.util.module_from_spec(spec)
    workers = kt.WorkerPoolConfig()
    workers.subpool_count, workers.subpool_numa_map = 1, [0]
    workers.subpool_thread_count = [THREADS]
    return kt, kt.CPUInfer(workers)


@functools.cache
def _split(gate_up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
    """Gate, up, down, and the map from physical to logical experts."""
    return *(half.contiguous() for half in gate_up.chunk(2, 1)), down, torch.arange(len(down))


@functools.cache
def _load(kind: str, sizes: Layer, gate_up: Tensor, down: Tensor, _copy: int) -> Any:
    kt, pool = _runtime()
    config = kt.moe.MOEConfig(*sizes, 0)
    config.pool = pool.backend_
    config.max_len = math.ceil(max(_batches) / 32) * 32  # Its int4 kernels take whole tiles.
    config.gate_proj, config.up_proj, config.down_proj, config.physical_to_logical_map = (
        tensor.data_ptr() for tensor in _split(gate_up, down)
    )
    moe = getattr(kt.moe, kind)(config)
    pool.submit(moe.load_weights_task())
    pool.sync()
    return moe


def layer(cell: MoeCell, kind: str, width: float) -> Measure:
    """`width` is the bytes that a weight takes in kt-kernel's own copy."""
    if cell.dtype != "bfloat16":
        raise ValueError(f"kt-kernel takes bfloat16; got {cell.dtype}")
    if ISA not in ("amx", "avx512"):
        if kind != "AMXBF16_MOE":
            raise ValueError(f"{kind} cannot be held to {ISA}")
        kind = "AVX2BF16_MOE"
    _batches.add(cell.tokens)
    first = torch_steps.tensors(cell, cell.inputs(transposed=True)[0])
    x, _, _, gate_up, down = first
    _split(gate_up, down)
    copies = math.ceil(COLD_BYTES["cpu"] / (cell.sizes.experts * cell.sizes.expert_params * width))
    count, y = torch.tensor([cell.tokens], dtype=torch.int32), torch.empty_like(x)
    routings = [torch_steps.tensors(cell, step) for step in zip(*cell.routings, strict=True)]

    def forward(moe: Any, ids: Tensor, weights: Tensor) -> Tensor:
        pool, pointers = _runtime()[1], [tensor.data_ptr() for tensor in (ids, weights, x, y)]
        pool.submit(moe.forward_task(count.data_ptr(), cell.sizes.top_k, *pointers, False))
        pool.sync()
        return y

    # Loading waits for this process's turn: the pool spins on every core.
    def measure() -> Measurement:
        calls = [
            functools.partial(
                forward, _load(kind, cell.sizes, gate_up, down, step % copies), ids.long(), weights
            )
            for step, (ids, weights) in enumerate(routings)
        ]
        torch.set_num_threads(1)  # Or PyTorch's idle threads would spin against the pool.
        return torch_steps.prepare(cell, calls, functools.partial(torch_layer.error, first))()

    return measure
