"""vLLM's expert layer: its sort, its Triton or Marlin kernels, and its sum."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
import vllm_triton_moe as vllm
from torch import Tensor

from benchmarks.cases import Layer, MoeCell, RouteCell
from benchmarks.contenders import torch_layer, torch_steps
from benchmarks.formats import FP8_BLOCK, Codes, QuantizedCell
from benchmarks.timing import Measure

PACKAGE = Path(vllm.__file__).parent / "vllm"
CONFIGS = PACKAGE / "model_executor/layers/fused_moe/configs"
# The ids of vLLM's scalar types uint4b8 and float4_e2m1f.
MARLIN_TYPES = {"int4": 0x4000000100400, "mxfp4": 0x2000000010102}
COMPUTE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
torch.ops.load_library(next(PACKAGE.glob("_moe_C*")))


@triton.jit
def _rows_kernel(h, out, scales, width: tl.constexpr, gated: tl.constexpr, group: tl.constexpr, groups: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202, E501  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    mine = tl.program_id(1) * groups + tl.arange(0, groups)
    columns = mine[:, None] * group + tl.arange(0, group)[None, :]
    if gated:
        gate = tl.load(h + row * 2 * width + columns, columns < width, 0).to(tl.float32)
        up = tl.load(h + (row * 2 + 1) * width + columns, columns < width, 0).to(tl.float32)
        values = gate * tl.sigmoid(gate) * up
    else:
        values = tl.load(h + row * width + columns, columns < width, 0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
        tl.store(scales + row * ((width + group - 1) // group) + mine, scale, mine * group < width)
        values = values * (1 / scale)[:, None]
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), columns < width)


def _rows(h: Tensor, gated: bool, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """SwiGLU, rounding to fp8, or both: vLLM's own kernels come only with its whole stack."""
    if not gated and not fp8:
        return h, None
    rows, width = h.shape[0], h.shape[1] // (2 if gated else 1)
    count = triton.cdiv(width, FP8_BLOCK)
    out = h.new_empty(rows, width, dtype=torch.float8_e4m3fn if fp8 else h.dtype)
    scales = h.new_empty(rows, count, dtype=torch.float32) if fp8 else None
    groups = min(8, triton.next_power_of_2(count))
    _rows_kernel[rows, triton.cdiv(count, groups)](h, out, scales, width, gated, FP8_BLOCK, groups)
    return out, scales


@functools.cache
def _config(tokens: int, sizes: Layer, fp8: bool) -> dict[str, int]:
    """vLLM's tuned tiles for this shape on either Hopper card, else its heuristic."""
    experts, top_k, hidden, width = sizes
    kind = ",dtype=fp8_w8a8,block_shape=[128,128]" if fp8 else ""
    for card in ("H100_80GB_HBM3", "H200"):
        path = CONFIGS / f"E={experts},N={width},device_name=NVIDIA_{card}{kind}.json"
        if path.exists():
            tuned = {int(k): v for k, v in json.loads(path.read_text()).items() if k.isdigit()}
            return tuned[min(tuned, key=lambda size: abs(size - tokens))]
    scheme = ("fp8_w8a8", [FP8_BLOCK] * 2) if fp8 else (None,)
    return vllm.get_default_config(tokens, experts, width, hidden, top_k, *scheme)


def _sort(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    order = ids.new_empty(min(ids.numel() + experts * (block - 1), ids.numel() * block))
    owners, padded = ids.new_empty(triton.cdiv(order.numel(), block)), ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, order, owners, padded, None)
    return order, owners, padded


def _sum(y: Tensor) -> Tensor:
    out = y.new_empty(len(y), y.shape[-1])
    torch.ops._moe_C.moe_sum(y, out)
    return out


def _triton(
    sizes: Layer, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Any, down: Any
) -> Tensor:
    fp8 = isinstance(down, Codes)
    config = _config(len(x), sizes, fp8)
    block = config["BLOCK_SIZE_M"]
    if ids.numel() * 4 <= sizes.experts:
        sorting: Any = None, ids.view(-1), ids.new_full((1,), ids.numel() * block)
    else:
        sorting = _sort(ids, sizes.experts, block)

    def multiply(h: Tensor, stack: Any, width: int, second: bool) -> Tensor:
        rows, row_scales = _rows(h, second, fp8)
        values, scales = stack if fp8 else (stack, None)
        out = x.new_empty(*ids.shape, width)
        operands = rows, values, out, row_scales, scales, weights, *sorting
        scheme = COMPUTE_TYPES[x.dtype], fp8, *[False] * 4, [FP8_BLOCK] * 2 if fp8 else None
        top_k = 1 if second else sizes.top_k
        vllm.invoke_fused_moe_triton_kernel(*operands, second, top_k, config, *scheme)
        return out

    h = multiply(x, gate_up, 2 * sizes.intermediate, False)
    return _sum(multiply(h.flatten(0, 1), down, sizes.hidden, True))


def layer(cell: MoeCell) -> Measure:
    """In the cell's dtype, or if it is quantized, with fp8 weights and activations."""
    inputs = [torch_steps.tensors(cell, step) for step in cell.inputs(transposed=True)]
    calls = [functools.partial(_triton, cell.sizes, *step) for step in inputs]
    return torch_steps.prepare(cell, calls, functools.partial(torch_layer.error, inputs[0]))


def marlin(cell: QuantizedCell) -> Measure:
    """Marlin reads our codes' bits as its own layout, so its result has no reference."""
    if cell.dtype != "bfloat16":
        raise ValueError(f"Marlin is given bfloat16 scales; got {cell.dtype}")
    experts, top_k, hidden, width = cell.sizes
    block = next((b for b in (8, 16, 32, 48) if cell.tokens * top_k / experts < 0.9 * b), 64)
    sms = torch.cuda.get_device_properties().multi_processor_count
    locks = torch.zeros(4 * sms, dtype=torch.int32, device="cuda")

    def forward(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Codes, down: Codes) -> Tensor:
        sorting = _sort(ids, experts, block)

        def multiply(rows: Tensor, stack: Codes, outputs: int, second: bool) -> Tensor:
            out = x.new_empty(ids.numel(), outputs)
            values = stack.values.view(torch.int32).view(experts, -1, 2 * outputs)
            scales = stack.scales.view(experts, -1, outputs)
            scales = scales.view(torch.float8_e8m0fnu) if cell.format == "mxfp4" else scales
            operands = rows, out, values, None, scales, None, None, locks, *sorting, weights
            options = block, 1 if second else top_k, second, MARLIN_TYPES[cell.format]
            shape, defaults = (len(rows), outputs, rows.shape[1]), (False, True, False, -1, -1, -1)
            return torch.ops._moe_C.moe_wna16_marlin_gemm(*operands, *options, *shape, *defaults)

        h, _ = _rows(multiply(x, gate_up, 2 * width, False), gated=True, fp8=False)
        return _sum(multiply(h, down, hidden, True).view(*ids.shape, hidden))

    inputs = [torch_steps.tensors(cell, step) for step in cell.inputs(transposed=True)]
    calls = [functools.partial(forward, *step) for step in inputs]
    return torch_steps.prepare(cell, calls, lambda y: None if y.isfinite().all() else math.inf)


def routing(cell: RouteCell) -> Measure:
    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(cell.tokens, cell.sizes.top_k)
        ids, slots = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        torch.ops._moe_C.topk_softmax(weights, ids, slots, logits, True, None, None)
        return ids, weights

    def error(result: tuple[Tensor, Tensor]) -> float:
        ids, weights = torch_steps.tensors(cell, cell.first_routing())
        return torch_steps.relative_error(result[1] * (result[0] == ids), weights)

    steps = cell.laps(torch_steps.tensors(cell, list(cell.logits())))
    return torch_steps.prepare(cell, [functools.partial(route, logits) for logits in steps], error)
