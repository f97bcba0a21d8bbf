"""Fast Mixture-of-Experts inference for JAX, on CUDA and AMX."""

import pkgutil

# In a clone's root the sources shadow the installed package, which holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_moe._experts import Activation, Experts
from jax_moe._moe import moe
from jax_moe._routing import Routing, route

__all__ = ["Activation", "Experts", "Routing", "moe", "route"]
