"""Times `ragged_dot` on both projections of an expert layer."""

from benchmarks import command
from benchmarks.cases import RaggedCell
from benchmarks.command import CPU, GPU
from benchmarks.workers import Contender

PEERS = {
    "grouped-mm": Contender("torch_gemms:ragged", {"peer": "grouped-mm"}, GPU),
    "deepgemm": Contender("torch_gemms:ragged", {"peer": "deepgemm"}, GPU, processes=2),
    "tokamax": Contender("jax_products:ragged", {"peer": "tokamax"}, GPU, threads=3, processes=3),
    "torch": Contender("torch_gemms:ragged", {"peer": "torch"}, CPU),
}


def main() -> None:
    flags = command.parser(__doc__, PEERS)
    command.add_layer_flags(flags)
    args = flags.parse_args()
    # Neighbouring cells share their weights, which take a CPU longer to make than to time.
    cells = [
        RaggedCell(args.device, args.dtype, *key, projection)
        for projection in ("gate_up", "down")
        for key in command.layer_keys(args)
    ]
    command.compare(args, cells, command.ours("jax_products:our_ragged"), PEERS)


if __name__ == "__main__":
    main()
