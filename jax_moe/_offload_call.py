"""The primitive behind `moe` on offloaded experts, and its choice to stream (see ffi/offload.h)."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_moe import _arguments as arguments
from jax_moe import _native, _reference
from jax_moe._experts import MATRICES, Experts, check_experts
from jax_moe._offload import Offloaded, bytes_of
from jax_moe._operands import Held, Tokens
from jax_moe._primitive import Operation, Results
from jax_moe._quantized import without_stamps

_CPU = _native.MODULES["cpu"]
if "cuda" in _native.MODULES:
    _native.MODULES["cuda"].connect_worker(_CPU.open_mailbox)

# Fixed estimates. Where an expert runs decides its rounding, which no timing may change.
_THREAD_BYTES, _MEMORY_BYTES = 8e9, 200e9
_THREAD_FLOPS = {"amx": 450e9, "avx512_bf16": 100e9, "avx512": 50e9, "avx2": 25e9}
_LEAST_FLOPS = 5e9
# The share of the link's rate that is left while the CPU waits for the same memory.
_CROWDED_LINK = 0.5
# Streaming costs a call about half of this, which the CPU must be spared.
_LEAST_GAIN_SECONDS = 15e-6
# A chunk's copy takes long enough to hide the launches of the one before.
_CHUNK_BYTES = 64 << 20
# The wait for the CPU ends after this, plus its work at a rate that any machine beats.
_PATIENCE_SECONDS, _PATIENCE_RATE = 30.0, 1e9


class Placed(NamedTuple):
    """All the experts, and the fields of `Offloaded` with a layer axis."""

    held: Held
    hot: Experts | None
    hot_index: Array | None


class Plan(NamedTuple):
    """The handler's attributes; see common/offload.h."""

    chunks: int
    chunk_size: int
    read_cost: float
    row_cost: float
    patience: float


def with_hot(held: Held, offloaded: Offloaded, x: Array) -> Placed:
    """Checks the rest of `offloaded`, whose host experts are `held`."""
    host, hot, index = offloaded.host, offloaded.hot, offloaded.hot_index
    if hot is None:
        return Placed(held, None, None)
    check_experts(hot, x, stacked=held.layer is not None)
    if _form(hot) != _form(host):
        raise ValueError("experts.hot must be some of experts.host; got other shapes or formats")
    arguments.check_array("experts.hot_index", index)
    arguments.check_shape("experts.hot_index", index, host.down.shape[:-2], "one for each expert")
    rest = without_stamps(hot), arguments.to_int32("experts.hot_index", index)
    return Placed(held, *(jax.tree.map(lambda a: a[None], rest) if held.layer is None else rest))


def _form(experts: Experts) -> Any:
    """Everything but their number."""
    axis = experts.down.ndim - 3
    leaves, tree = jax.tree.flatten(experts)
    return tree, [(a.dtype, a.shape[:axis], a.shape[axis + 1 :]) for a in leaves]


def _expert_bytes(experts: Experts) -> int:
    return bytes_of(experts) // (experts.down.shape[0] * experts.down.shape[1])


def plan(link_bytes: float | None, tokens: Tokens, placed: Placed) -> Plan:
    """`link_bytes` a second reach the device from the host; None if they are one memory."""
    experts, slots = placed.held.experts, tokens.ids.size
    count, size = experts.down.shape[1], _expert_bytes(experts)
    matrices = [w for name in MATRICES if (w := getattr(experts, name)) is not None]
    row_flops = sum(2 * w.shape[-2] * w.shape[-1] for w in matrices)
    patience = _PATIENCE_SECONDS + slots * row_flops / _PATIENCE_RATE
    in_place = Plan(0, 1, 0.0, 0.0, patience)
    on_host = count - (0 if placed.hot is None else placed.hot.down.shape[1])
    cold = min(on_host, slots)
    if link_bytes is None or cold <= 0:
        return in_place

    info = _CPU.info()
    flops = _THREAD_FLOPS.get(info["kernel"], _LEAST_FLOPS)
    if tokens.x.dtype != jnp.bfloat16:
        flops = min(flops, _THREAD_FLOPS["avx512"])
    read_bytes = min(info["threads"] * _THREAD_BYTES, _MEMORY_BYTES)
    read_cost = link_bytes / read_bytes
    row_cost = row_flops / (info["threads"] * flops) * link_bytes / size
    streamed = cold
    if read_cost <= 1 and max(slots / count, 1) * row_cost < read_cost / 2:
        read_cost, row_cost = _CROWDED_LINK * read_cost, _CROWDED_LINK * row_cost
        # As many as can be copied while the CPU reads the others.
        streamed = math.ceil((cold * read_cost - 1) / (1 + read_cost))
        usually_cold = min(on_host, slots * on_host / count)
        if usually_cold * read_cost <= 1 or streamed * size / read_bytes < _LEAST_GAIN_SECONDS:
            return in_place
    chunk_size = max(1, min(_CHUNK_BYTES // size, streamed))
    return Plan(-(-streamed // chunk_size), chunk_size, read_cost, row_cost, patience)


def _call_kernel(
    call_moe: Callable[..., Any],
    module: ModuleType,
    results: Sequence[jax.ShapeDtypeStruct],
    tokens: Tokens,
    placed: Placed,
    **options: bool,
) -> Results:
    """`call_moe` is the lowering of plain `moe`, which here only encodes its call."""
    if any(map(jax.export.is_symbolic_dim, tokens.x.shape)):
        raise ValueError(f"offloaded experts need x of a fixed shape; got {tokens.x.shape}")

    def encode(experts: Experts) -> Any:
        held = placed.held._replace(experts=experts)
        return call_moe(module, results, tokens, held, _Encoded.of, **options)

    link_bytes = None if module is _CPU else module.link_bytes()
    experts, chosen = placed.held.experts, plan(link_bytes, tokens, placed)
    calls = [encode(own) for own in (experts, placed.hot) if own is not None]
    scratch = [call.scratch for call in calls[1:]]
    if chosen.chunks:
        chunk = (1, chosen.chunk_size)
        staged = jax.tree.map(lambda a: jax.ShapeDtypeStruct(chunk + a.shape[2:], a.dtype), experts)
        scratch.append(encode(staged).scratch)
    own_scratch = _CPU.offload_scratch_bytes(
        *tokens.ids.shape,
        experts=experts.down.shape[1],
        output=results[0].shape[1],
        chunks=chosen.chunks,
        chunk_size=chosen.chunk_size,
        expert_bytes=_expert_bytes(experts),
    )
    operands = [a for call in calls for a in (*call.operands, *call.optional)] + [placed.hot_index]
    optional = [a for call in calls for a in call.optional]
    return _native.call(
        "offloaded_moe",
        [*results, *results, jax.ShapeDtypeStruct((own_scratch,), jnp.uint8)],
        [a for a in operands if a is not None],
        scratch=max(scratch, default=1),
        present=sum((a is not None) << i for i, a in enumerate(optional)),
        has_hot=placed.hot is not None,
        **chosen._asdict(),
        **calls[0].attributes,
    )[:1]


class _Encoded(NamedTuple):
    """The arguments of a `_native.call`."""

    operands: Sequence[Array]
    optional: Sequence[Array | None]
    scratch: int
    attributes: dict[str, Any]

    @classmethod
    def of(cls, _name: str, _results: Any, *arrays: Any, scratch: int, **rest: Any) -> "_Encoded":
        operands, optional = arrays
        return cls(operands, optional, scratch, rest)


def _in_plain_jax(tokens: Tokens, placed: Placed, **options: bool) -> Results:
    return _reference.moe(tokens, jax.device_put(placed.held, jax.memory.Space.Device), **options)


def offloaded_operation(results: Callable[..., Any], call_moe: Callable[..., Any]) -> Operation:
    """From the shape rule and the lowering of plain `moe`."""
    return Operation(
        "offloaded_moe",
        lambda tokens, placed, **options: results(tokens, placed.held, **options),
        functools.partial(_call_kernel, call_moe),
        _in_plain_jax,
    )
