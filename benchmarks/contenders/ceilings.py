"""The machine's read bandwidth and dense matrix rate, from which the floor follows."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import jax

from benchmarks import programs
from benchmarks.cases import Cell, Random
from benchmarks.contenders import jax_steps
from benchmarks.table import Ceilings
from jax_moe import _native

SIDE = 8192
# For each CPU kernel, the argument of cpu_ceilings.cc for bfloat16 and for the other dtypes.
UNITS = {
    "amx": ("tiles", "512"),
    "avx512_bf16": ("pairs", "512"),
    "avx512": ("512", "512"),
    "avx2": ("256", "256"),
    "portable": ("128", "128"),
}


def gpu(cell: Cell) -> Callable[[], Ceilings]:
    program = programs.build("gpu_ceilings.cu")
    steps = [(Random((SIDE, SIDE), cell.dtype, copy=i),) * 2 for i in range(2)]
    # cuBLAS's own choice: autotuning beside the other contenders' set-up would be noise.
    flags = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    dense = jax_steps.prepare(lambda a, b: a @ b.T, steps, None, **flags)

    def measure() -> Ceilings:
        (bandwidth,) = programs.run(program)
        rate = 2 * SIDE**3 / dense().seconds
        return Ceilings(jax.devices()[0].device_kind, bandwidth, rate, launch_seconds=2e-6)

    return measure


def cpu(cell: Cell) -> Callable[[], Ceilings]:
    """The rate is that of the unit which our kernel uses for the cell's dtype."""
    info = _native.MODULES["cpu"].info()
    unit = UNITS[info["kernel"]][cell.dtype != "bfloat16"]
    program = programs.build("cpu_ceilings.cc")
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]

    def measure() -> Ceilings:
        os.environ["OMP_NUM_THREADS"] = str(info["threads"])
        bandwidth, rate = programs.run(program, unit)
        machine = f"{info['threads']} threads of {model}, {info['kernel']}"
        return Ceilings(machine, bandwidth, rate or None, launch_seconds=0)

    return measure
