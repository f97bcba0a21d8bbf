"""Runs Python source in a new process, because the CPU's settings are read once in each."""

import os
import subprocess
import sys
import textwrap

from jax_moe import _cpu
from layers import Layer

# Each gives every thread several tasks; the first is cut along k.
FEW_ROWS = Layer(tokens=2, hidden=1024, intermediate=512)
MANY_ROWS = Layer(tokens=300, hidden=512, intermediate=256)
# Its two products have bands of different heights.
NARROW = Layer(tokens=200, top_k=1, experts=1, hidden=2048, intermediate=8, matrices="up")

# Loads the extension alone, which takes far less time than importing JAX.
LOAD_EXTENSION = f"""
import importlib.util, json
spec = importlib.util.spec_from_file_location("_cpu", {_cpu.__file__!r})
_cpu = importlib.util.module_from_spec(spec)
spec.loader.exec_module(_cpu)
"""
COMPILE_LAYER = f"""
import jax, jax_moe, numpy as np
from layers import Layer
jax.config.update("jax_cpu_enable_async_dispatch", False)
inputs = jax.device_put(Layer(tokens={MANY_ROWS.tokens}, hidden=512, intermediate=256).inputs())
layer = jax.jit(jax_moe.moe).lower(*inputs).compile()
run = lambda: np.asarray(layer(*inputs)).tobytes()
"""


def python(*sources, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_MOE_")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path), **settings}
    return subprocess.run(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, sources))],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def output(*sources, **settings):
    process = python(*sources, **settings)
    assert process.returncode == 0, f"exit code {process.returncode}: {process.stderr}"
    return process.stdout


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
