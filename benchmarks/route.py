"""Times `route`: softmax scores from float32 logits, renormalized over the top k."""

from benchmarks import command
from benchmarks.cases import RouteCell
from benchmarks.command import GPU
from benchmarks.workers import Contender

PEERS = {
    "vllm": Contender("vllm_layer:routing", devices=GPU),
    "xla": Contender("jax_layer:routing", {"ours": False}, threads=4),
}


def main() -> None:
    flags = command.parser(__doc__, PEERS, ["float32"])
    command.add_layer_flags(flags)
    args = flags.parse_args()
    cells = [RouteCell(args.device, args.dtype, *key) for key in command.layer_keys(args)]
    ours = Contender("jax_layer:routing", {"ours": True}, threads=4)
    command.compare(args, cells, {"ours": ours}, PEERS)


if __name__ == "__main__":
    main()
