"""Fast Mixture-of-Experts inference for JAX, on CUDA and AMX."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# In a clone's root the sources shadow the installed package, which holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_moe import _export  # noqa: F401
from jax_moe._all_to_all import moe_all_to_all
from jax_moe._cpu_runtime import CpuStats, cpu_stats, place_on_nodes
from jax_moe._experts import Activation, Experts
from jax_moe._grouped_gemm import grouped_gemm
from jax_moe._lora import lora
from jax_moe._moe import moe
from jax_moe._offload import Offloaded, hot_experts, offload
from jax_moe._quantize import dequantize, quantize
from jax_moe._quantized import Quantized, specs_for
from jax_moe._ragged_dot import ragged_dot
from jax_moe._reductions import row_sum, softmax
from jax_moe._routing import Routing, route

if TYPE_CHECKING:
    from jax_moe import linen as linen
    from jax_moe import nnx as nnx
    from jax_moe._loader.load import load_moe as load_moe

__all__ = [
    "Activation",
    "CpuStats",
    "Experts",
    "Offloaded",
    "Quantized",
    "Routing",
    "cpu_stats",
    "dequantize",
    "grouped_gemm",
    "hot_experts",
    "lora",
    "moe",
    "moe_all_to_all",
    "offload",
    "place_on_nodes",
    "quantize",
    "ragged_dot",
    "route",
    "row_sum",
    "softmax",
    "specs_for",
]


def __getattr__(name: str) -> Any:
    """Imports what needs an extra only when it is used."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jax_moe.{name}")
    if name == "load_moe":
        return importlib.import_module("jax_moe._loader.load").load_moe
    raise AttributeError(f"module 'jax_moe' has no attribute {name!r}")
