"""Times `softmax` and `row_sum` beside XLA's."""

from benchmarks import command
from benchmarks.cases import RowsCell
from benchmarks.workers import Contender

OPERATIONS = ["softmax", "row_sum", "row_sum_squared"]
SHAPES = ["16x128", "16384x256", "1048576x64", "32768x4096", "1024x131072", "8x131072"]
PEERS = {"xla": Contender("jax_reductions:reduction", {"ours": False}, threads=4)}


def main() -> None:
    flags = command.parser(__doc__, PEERS)
    flags.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    flags.add_argument("--shapes", nargs="+", default=SHAPES, metavar="ROWSxLENGTH")
    args = flags.parse_args()
    cells = [
        RowsCell(args.device, args.dtype, operation, *map(int, shape.split("x")))
        for operation in args.operations
        for shape in args.shapes
    ]
    ours = Contender("jax_reductions:reduction", {"ours": True}, threads=4)
    command.compare(args, cells, {"ours": ours}, PEERS)


if __name__ == "__main__":
    main()
