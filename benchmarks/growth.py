"""How a routed layer's time and scratch grow with ten times the tokens and the experts."""

import argparse
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_moe
from benchmarks import table
from benchmarks.interfaces import microseconds

TOKENS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 4096, 128, 8, 512, 256


@jax.jit
def _layer(x: Array, logits: Array, experts: jax_moe.Experts) -> Array:
    return jax_moe.moe(x, experts, *jax_moe.route(logits, TOP_K))


def _measure(tokens: int, count: int) -> tuple[float, int]:
    rng = np.random.default_rng(0)

    def repeated(copies: int, *shape: int) -> Array:
        one = (0.05 * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)
        return jnp.asarray(np.broadcast_to(one, (copies, *shape)))

    experts = jax_moe.Experts(
        gate_up=repeated(count, HIDDEN, 2 * INTERMEDIATE),
        down=repeated(count, INTERMEDIATE, HIDDEN),
    )
    args = repeated(tokens, HIDDEN), jnp.asarray(rng.random((tokens, count), np.float32)), experts
    run: Any = _layer.lower(*args).compile()
    return microseconds(run, *args), run.memory_analysis().temp_size_in_bytes


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("device", choices=["gpu", "cpu"])
    jax.config.update("jax_platforms", "cuda,cpu" if flags.parse_args().device == "gpu" else "cpu")
    sizes = itertools.product((TOKENS, 10 * TOKENS), (EXPERTS, 10 * EXPERTS))
    found = {size: _measure(*size) for size in sizes}
    usual_time, usual_scratch = found[TOKENS, EXPERTS]
    rows = [
        {
            "tokens": tokens,
            "experts": count,
            "µs": f"{time:,.0f}",
            "time / usual": f"{time / usual_time:.1f}",
            "scratch, MiB": f"{scratch / 2**20:,.0f}",
            "scratch / usual": f"{scratch / usual_scratch:.1f}",
        }
        for (tokens, count), (time, scratch) in found.items()
    ]
    print(f"{jax.devices()[0].device_kind}. k={TOP_K}, H={HIDDEN}, I={INTERMEDIATE}, bfloat16.\n")
    print(table.markdown(list(rows[0]), rows))


if __name__ == "__main__":
    main()
