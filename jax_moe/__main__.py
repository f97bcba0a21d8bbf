"""`python -m jax_moe info`: which kernels run here, and why."""

import argparse

import jax

from jax_moe import _native


def print_info() -> None:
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
    parser.parse_args().run()


if __name__ == "__main__":
    main()
