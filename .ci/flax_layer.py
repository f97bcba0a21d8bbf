"""Runs both Flax blocks of an installed package under `jit`, and compares them with plain JAX."""

import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_moe

assert jax_moe.__file__.startswith(sys.prefix), jax_moe.__file__

x = jax.random.normal(jax.random.key(0), (9, 64))
block = jax_moe.nnx.MoE(64, 32, 8, 2, fused=False, rngs=nnx.Rngs(0))
module = jax_moe.linen.MoE(64, 32, 8, 2, fused=False)
params = nnx.to_pure_dict(nnx.state(block))

best, ids = jax.lax.top_k(x @ params["router"]["kernel"], 2)
gate, up = (jnp.einsum("th,tkhi->tki", x, params["experts"][name][ids]) for name in ("gate", "up"))
hidden = jax.nn.softmax(best)[..., None] * jax.nn.silu(gate) * up
expected = jnp.einsum("tki,tkih->th", hidden, params["experts"]["down"][ids])

for y in jax.jit(lambda block: block(x))(block), jax.jit(module.apply)({"params": params}, x):
    np.testing.assert_allclose(y, expected, atol=1e-4)
print(f"Both blocks are right on Python {platform.python_version()} with jax {jax.__version__}.")
