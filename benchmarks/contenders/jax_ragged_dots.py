"""The ragged dots that JAX users have today, each in the tilings worth trying."""

import functools
import sys
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.cases import MoeCell
from benchmarks.contenders.jax_steps import TRACING

RaggedDot = Callable[[Array, Array, Array], Array]


def _pallas(few_rows: bool) -> list[RaggedDot]:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    def dot(tile: tuple[int, ...], lhs: Array, rhs: Array, sizes: Array) -> Array:
        m, n, k, stages = tile
        padded = jnp.pad(lhs, ((0, -len(lhs) % m), (0, 0)))
        return ragged_dot(
            padded,
            rhs,
            group_sizes=sizes,
            block_m=m,
            block_n=n,
            block_k=k,
            max_concurrent_steps=stages,
            grid_block_n=8,
        )[: len(lhs)]

    small, large = [(64, 128, 128, 4), (64, 64, 128, 6)], [(128, 128, 64, 6), (128, 128, 64, 4)]
    return [functools.partial(dot, tile) for tile in (small if few_rows else large)]


def _tokamax(few_rows: bool) -> list[RaggedDot]:
    for profiler in ("xprof", "xprof.cli", "xprof.cli.tools", "xprof.convert"):
        sys.modules.setdefault(profiler, mock.MagicMock())  # Imported, but only to benchmark.
    import tokamax
    from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu as mosaic

    small, large = [(64, 64, 128, 4), (64, 128, 64, 4)], [(128, 128, 64, 4), (192, 128, 64, 3)]
    config = functools.partial(mosaic.Config, split_k=1, persistent=True, grid_tile_width=4)
    tuned = [
        mosaic.PallasMosaicGpuRaggedDot(
            config=config(block_m=m, block_n=n, block_k=k, num_stages=stages)
        )
        for m, n, k, stages in (small if few_rows else large)
    ]
    return [
        functools.partial(tokamax.ragged_dot, implementation=[implementation])
        for implementation in ("mosaic", "triton", *tuned)
    ]


def ragged_dots(peer: str, cell: MoeCell) -> list[RaggedDot]:
    if peer == "lax":
        return [jax.lax.ragged_dot]
    rows_per_group = cell.tokens * cell.sizes.top_k / cell.sizes.experts
    with TRACING:
        return {"pallas-mgpu": _pallas, "tokamax": _tokamax}[peer](rows_per_group < 96)
