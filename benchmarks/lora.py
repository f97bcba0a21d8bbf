"""Times a batch of LoRA adapters: through `lora`, or as two calls of `grouped_gemm`."""

import itertools

from benchmarks import command
from benchmarks.cases import LoraCell
from benchmarks.command import CPU, GPU
from benchmarks.workers import Contender

PEERS = {
    "cublas": Contender("torch_lora:native", {"library": "cublas"}, GPU),
    "cutlass": Contender("torch_lora:native", {"library": "cutlass"}, GPU),
    "torch": Contender("torch_lora:loop", devices=CPU),
}


def main() -> None:
    flags = command.parser(__doc__, PEERS)
    flags.add_argument("--through", choices=["lora", "grouped_gemm"], default="lora")
    flags.add_argument("--ranks", nargs="+", type=int, default=[1, 8, 32, 128])
    flags.add_argument("--adapters", nargs="+", type=int, default=[1, 16, 256])
    flags.add_argument("--tokens", nargs="+", type=int, default=[1, 256, 8192])
    args = flags.parse_args()
    cells = [
        LoraCell(args.device, args.dtype, rank, adapters, tokens)
        for rank, adapters, tokens in itertools.product(args.ranks, args.adapters, args.tokens)
        if adapters <= tokens
    ]
    if not cells:
        flags.error("no count of --adapters is at most a count of --tokens")
    ours = Contender(f"jax_products:our_{args.through}", threads=4)
    command.compare(args, cells, {"ours": ours}, PEERS)


if __name__ == "__main__":
    main()
