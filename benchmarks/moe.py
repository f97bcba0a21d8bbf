"""Times one expert layer, given its ids and weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from benchmarks import command
from benchmarks.cases import MoeCell
from benchmarks.command import CPU, GPU
from benchmarks.formats import FORMATS, QuantizedCell
from benchmarks.workers import Contender

ACTIVATIONS = {"off": [False], "on": [True], "both": [False, True]}


def _plain(cell: MoeCell, dtype: str | None = None) -> MoeCell:
    return MoeCell(cell.device, dtype or cell.dtype, cell.layer, cell.tokens, cell.skew)


def _quantized(cell: MoeCell, format: str, activations: bool = False) -> QuantizedCell:
    return QuantizedCell(**dataclasses.asdict(_plain(cell)), format=format, activations=activations)


def _beside(*formats: str) -> Callable[[MoeCell], bool]:
    """A quantized peer is compared with these formats, and with plain weights."""
    return lambda cell: not isinstance(cell, QuantizedCell) or cell.format in formats


# Unless it says otherwise, a peer has plain weights whatever ours are.
_peer = functools.partial(Contender, stand_in=_plain, family=None)
_ours = functools.partial(_peer, "jax_layer:ours", threads=4)


def _jax_peer(peer: str, devices: tuple[str, ...], processes: int = 1) -> Contender:
    return _peer(
        "jax_layer:sorted_layer",
        {"peer": peer},
        devices,
        threads=4,
        processes=processes,
        # `lax.ragged_dot` multiplies every row by every expert, and runs out of memory.
        accepts=lambda cell: peer != "lax" or cell.tokens <= 256,
        family="JAX peer",
    )


def _kt(kind: str, width: float, *formats: str, tolerance: float = 0.02) -> Contender:
    options, accepts = {"kind": kind, "width": width}, _beside(*formats)
    return _peer("kt_layer:layer", options, CPU, tolerance=tolerance, accepts=accepts)


PEERS = {
    "with-route": _peer("jax_layer:routed", threads=4),
    "unquantized": _ours({"transposed": True}),
    "float16": _ours({"transposed": False}, stand_in=lambda cell: _plain(cell, "float16")),
    "mma": _ours({"transposed": True, "kernel": "mma"}, GPU, versus="vllm"),
    "vllm": _peer("vllm_layer:layer", devices=GPU, processes=2),
    "vllm-fp8": _peer(
        "vllm_layer:layer",
        devices=GPU,
        processes=2,
        tolerance=0.1,
        accepts=_beside("int8", "fp8"),
        stand_in=lambda cell: _quantized(cell, "fp8"),
    ),
    "marlin": _peer(
        "vllm_layer:marlin",
        devices=GPU,
        accepts=_beside("int4", "mxfp4"),
        stand_in=lambda cell: _quantized(cell, getattr(cell, "format", "int4")),
    ),
    "cutlass-gemms": _peer("torch_gemms:both_gemms", {"peer": "grouped-mm"}, GPU),
    # DeepGEMM pads every expert to 128 rows, and compiles for seconds in each cell.
    "deepgemm-gemms": _peer(
        "torch_gemms:both_gemms",
        {"peer": "deepgemm"},
        GPU,
        processes=2,
        accepts=lambda cell: cell.tokens > 256,
    ),
    "deepgemm-fp8-gemms": _peer(
        "torch_gemms:both_gemms",
        {"peer": "deepgemm"},
        GPU,
        processes=2,
        accepts=lambda cell: cell.tokens > 256 and _beside("fp8")(cell),
        stand_in=lambda cell: _quantized(cell, "fp8"),
    ),
    "lax": _jax_peer("lax", GPU + CPU),
    "pallas-mgpu": _jax_peer("pallas-mgpu", GPU),
    "tokamax": _jax_peer("tokamax", GPU, processes=2),
    "torch": _peer("torch_layer:layer", devices=CPU),
    "kt-bf16": _kt("AMXBF16_MOE", 2, *FORMATS),
    "kt-int8": _kt("AMXInt8_MOE", 1, "int8", "fp8", tolerance=0.05),
    "kt-int4": _kt("AMXInt4_MOE", 0.5, "int4", "mxfp4", tolerance=0.4),
}


def main() -> None:
    flags = command.parser(__doc__, PEERS)
    command.add_layer_flags(flags)
    flags.add_argument("--format", nargs="+", choices=list(FORMATS), help="of the weights")
    flags.add_argument(
        "--activations",
        nargs="?",
        choices=list(ACTIVATIONS),
        const="on",
        default="off",
        help="whether to quantize activations too",
    )
    args = flags.parse_args()
    cells = [MoeCell(args.device, args.dtype, *key) for key in command.layer_keys(args)]
    if not args.format:
        if args.activations != "off":
            flags.error("--activations needs --format")
        own, usual = command.ours("jax_layer:ours"), ["vllm", "kt-bf16"]
        return command.compare(args, cells, own, PEERS, usual)
    kinds = itertools.product(args.format, ACTIVATIONS[args.activations])
    rows = [_quantized(cell, *kind) for kind in kinds for cell in cells]
    tolerance = 0.02 if args.activations == "off" else 0.1
    own = {"ours": Contender("jax_layer:quantized", threads=4, tolerance=tolerance)}
    usual = ["unquantized", "vllm-fp8", "marlin", "kt-int8", "kt-int4"]
    command.compare(args, rows, own, PEERS, usual)


if __name__ == "__main__":
    main()
