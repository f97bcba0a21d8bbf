"""Times one expert layer, given its ids and weights."""

from benchmarks import command
from benchmarks.cases import MoeCell
from benchmarks.command import CPU, GPU
from benchmarks.workers import Contender


def _jax_peer(peer: str, devices: tuple[str, ...], processes: int = 1) -> Contender:
    return Contender(
        "jax_layer:sorted_layer",
        {"peer": peer},
        devices,
        threads=4,
        processes=processes,
        # `lax.ragged_dot` multiplies every row by every expert, and runs out of memory.
        accepts=lambda cell: (
            peer != "lax" or cell.tokens <= (4096 if cell.device == "gpu" else 256)
        ),
    )


PEERS = {
    "with-route": Contender("jax_layer:routed", threads=4),
    "vllm": Contender("vllm_layer:layer", devices=GPU, processes=2),
    "cutlass-gemms": Contender("torch_gemms:both_gemms", {"peer": "grouped-mm"}, GPU),
    "deepgemm-gemms": Contender("torch_gemms:both_gemms", {"peer": "deepgemm"}, GPU, processes=2),
    "lax": _jax_peer("lax", GPU + CPU),
    "pallas-mgpu": _jax_peer("pallas-mgpu", GPU),
    "tokamax": _jax_peer("tokamax", GPU, processes=2),
    "torch": Contender("torch_layer:layer", devices=CPU),
    "kt-bf16": Contender("kt_layer:layer", {"kind": "AMXBF16_MOE", "width": 2}, CPU),
    "kt-int8": Contender(
        "kt_layer:layer", {"kind": "AMXInt8_MOE", "width": 1}, CPU, tolerance=0.05
    ),
    "kt-int4": Contender(
        "kt_layer:layer", {"kind": "AMXInt4_MOE", "width": 0.5}, CPU, tolerance=0.4
    ),
}


def main() -> None:
    flags = command.parser(__doc__, PEERS)
    command.add_layer_flags(flags)
    args = flags.parse_args()
    cells = [MoeCell(args.device, args.dtype, *key) for key in command.layer_keys(args)]
    command.compare(args, cells, command.ours("jax_layer:ours"), PEERS, ["vllm", "kt-bf16"])


if __name__ == "__main__":
    main()
