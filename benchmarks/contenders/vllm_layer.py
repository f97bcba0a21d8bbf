"""vLLM's expert layer: its sort, its Triton kernels with their tuned tiles, and its sum."""

import functools
import json
from pathlib import Path

import torch
import triton
import triton.language as tl
import vllm_triton_moe as vllm
from torch import Tensor

from benchmarks.cases import MoeCell, RouteCell
from benchmarks.contenders import torch_layer, torch_steps
from benchmarks.timing import Measure

PACKAGE = Path(vllm.__file__).parent / "vllm"
COMPUTE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
torch.ops.load_library(next(PACKAGE.glob("_moe_C*")))


@triton.jit
def _swiglu_kernel(h, out, width: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(h + row * 2 * width + columns, columns < width).to(tl.float32)
    up = tl.load(h + (row * 2 + 1) * width + columns, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


def _swiglu(h: Tensor) -> Tensor:
    """Stands in for vLLM's activation kernel, which comes only with its whole stack."""
    rows, width = h.shape[0], h.shape[1] // 2
    out, block = h.new_empty(rows, width), min(1024, triton.next_power_of_2(width))
    _swiglu_kernel[rows, triton.cdiv(width, block)](h, out, width, block)
    return out


@functools.cache
def _config(tokens: int, top_k: int, experts: int, hidden: int, width: int) -> dict[str, int]:
    """vLLM's tuned tiles for this shape on either Hopper card, else its heuristic."""
    for card in ("H100_80GB_HBM3", "H200"):
        for path in PACKAGE.rglob(f"E={experts},N={width},device_name=NVIDIA_{card}.json"):
            tuned = {int(k): v for k, v in json.loads(path.read_text()).items() if k.isdigit()}
            return tuned[min(tuned, key=lambda size: abs(size - tokens))]
    return vllm.get_default_config(tokens, experts, width, hidden, top_k, None)


def _forward(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    (tokens, top_k), (experts, hidden, width) = ids.shape, down.shape
    config = _config(tokens, top_k, experts, hidden, width)
    block, padded = config["BLOCK_SIZE_M"], ids.new_empty(1)
    if ids.numel() * 4 <= experts:
        order, owners = None, ids.view(-1)
        padded.fill_(ids.numel() * block)
    else:
        order = ids.new_empty(min(ids.numel() + experts * (block - 1), ids.numel() * block))
        owners = ids.new_empty(triton.cdiv(order.numel(), block))
        torch.ops._moe_C.moe_align_block_size(ids, experts, block, order, owners, padded, None)
    h, y = x.new_empty(tokens, top_k, 2 * width), x.new_empty(tokens, top_k, hidden)
    routing = (None, None, weights, order, owners, padded)
    unquantized = (config, COMPUTE_TYPES[x.dtype], *[False] * 5)
    vllm.invoke_fused_moe_triton_kernel(x, gate_up, h, *routing, False, top_k, *unquantized)
    h = _swiglu(h.view(-1, 2 * width))
    vllm.invoke_fused_moe_triton_kernel(h, down, y, *routing, True, 1, *unquantized)
    out = torch.empty_like(x)
    torch.ops._moe_C.moe_sum(y, out)
    return out


def layer(cell: MoeCell) -> Measure:
    inputs = [torch_steps.tensors(cell, step) for step in cell.inputs(transposed=True)]
    calls = [functools.partial(_forward, *step) for step in inputs]
    return torch_steps.prepare(cell, calls, functools.partial(torch_layer.error, inputs[0]))


def routing(cell: RouteCell) -> Measure:
    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(cell.tokens, cell.sizes.top_k)
        ids, slots = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        torch.ops._moe_C.topk_softmax(weights, ids, slots, logits, True, None, None)
        return ids, weights

    def error(result: tuple[Tensor, Tensor]) -> float:
        ids, weights = torch_steps.tensors(cell, cell.first_routing())
        return torch_steps.relative_error(result[1] * (result[0] == ids), weights)

    steps = torch_steps.tensors(cell, list(cell.logits()))
    return torch_steps.prepare(cell, [functools.partial(route, logits) for logits in steps], error)
