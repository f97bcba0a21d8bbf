"""`python -m jax_moe`: which kernels run here, and how fast."""

import argparse

import jax

from jax_moe import _bench, _native


def print_info(_: argparse.Namespace) -> None:
    print(f"jax {jax.__version__}, default backend {jax.default_backend()}")
    for platform in _native.PLATFORMS:
        module = _native.MODULES.get(platform)
        if module is None:
            print(f"{platform}: {_native.NOT_BUILT}")
            continue
        print(f"{platform}:")
        for key, value in {**module.info(), "available": ", ".join(module.kernels())}.items():
            print(f"  {key}: {value or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_moe")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("info", help="which kernels run here, and why").set_defaults(run=print_info)
    bench = commands.add_parser(
        "bench",
        help="time an expert layer beside plain JAX",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    _bench.add_flags(bench)
    bench.set_defaults(run=_bench.run)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
