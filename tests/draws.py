"""Seeded choices of sizes, hostile integers, and layers in any format."""

import dataclasses
import os

import numpy as np

import jax_moe
from harness import BF16, DTYPES
from layers import Layer
from stacks import KINDS, Stack, stacks_for

# Multiplies the seeds of the property tests and the calls of the stress test.
EFFORT = int(os.environ.get("JAX_MOE_TEST_EFFORT", "1"))
INT32 = np.iinfo(np.int32)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "identity")
# The tolerance for three roundings to fp8, the coarser of the formats that activations take.
ROUNDED_ACTIVATIONS = 0.15


def seeds(count):
    return {f"seed{seed}": seed for seed in range(count * EFFORT)}


class Draw:
    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def size(self, limit):
        return int(np.exp(self.rng.uniform(0, np.log(limit))))

    def width(self):
        return self.pick(self.size(200), 8 * self.size(25), 64 * self.size(4), 128 * self.size(6))

    def dtype(self):
        return self.pick(BF16, *DTYPES)

    def kind(self):
        """A quantized format, or half of the time None."""
        return self.pick(*KINDS.values()) if self.chance(0.5) else None

    def strays(self, count, shape=()):
        """int32 values at and beyond the ends of `range(count)`, some of which wrap into it."""
        edges = [-1, -2, -count, count, count + 1, 256, 1 << 16, 1 << 30, INT32.min, INT32.max]
        return self.rng.choice(np.int32(edges), shape)[()]

    def spoil(self, array, count):
        """Replaces none, a few or most of an array's integers with strays."""
        chosen = self.rng.random(array.shape) < self.pick(0, 0.02, 0.3, 0.9)
        return np.where(chosen, self.strays(count, array.shape), array).astype(np.int32)

    def layer(self):
        matrices = self.pick("gate up", "gate_up", "up")
        biases = ["up", "down"] if matrices == "up" else ["gate", "up", "down"]
        return Layer(
            tokens=self.pick(1, self.size(64), self.size(1200), 500 + self.size(2000)),
            top_k=self.size(10),
            experts=self.size(70),
            hidden=self.width(),
            intermediate=self.width(),
            dtype=self.dtype(),
            transposed=self.chance(0.5),
            matrices=matrices,
            biases=" ".join(name for name in biases if self.chance(0.3)),
            bias_dtype=self.dtype(),
            activation=jax_moe.Activation(self.pick(*ACTIVATIONS), limit=self.pick(None, 2.0)),
            weight_on_input=self.chance(0.3),
            full_precision=self.chance(0.5),
            stack=(self.size(4),),
            seed=self.seed,
        )


def hard_routings(inputs, experts):
    """Each as `(x, ids, weights)`."""
    x, _, ids, weights = inputs
    rng = np.random.default_rng(0)
    yield x, np.repeat(ids[:, :1], ids.shape[1], 1), weights
    yield x, np.full_like(ids, experts - 1), weights
    yield np.full_like(x, np.nan), np.full_like(ids, -1), weights * np.nan
    stray = (rng.random(ids.shape) < 0.3) | (np.arange(len(x)) % 5 == 0)[:, None]
    strays = rng.choice(np.int32([-1, experts, INT32.min, INT32.max]), ids.shape)
    spoiled = x.copy()
    spoiled[::5] = np.nan
    yield spoiled, np.where(stray, strays, ids), np.where(stray, np.nan, weights)
    lopsided = np.full_like(ids, -1)
    lopsided.flat[: experts + 32] = [*range(experts), *[5] * 32]
    yield x, lopsided, weights


def stored_and_exact(stack, transposed):
    """A `Stack` as a `Quantized` and as float64, both standing for the same orientation."""
    q, exact = Stack.stored(stack), stack.exact()
    if transposed:
        return q, exact
    q = jax_moe.Quantized(q.values, q.scales, q.format, block=q.block, in_size=q.in_size)
    return q, exact.swapaxes(-1, -2)


def in_format(layer, kind):
    """The layer's inputs with matrices of that kind, and the experts that the oracle reads."""
    inputs = layer.inputs()
    if kind is None:
        return inputs, inputs.experts
    pairs = {
        name: stored_and_exact(stack, layer.transposed)
        for name, stack in stacks_for(kind, layer).items()
    }
    stored, exact = (
        dataclasses.replace(inputs.experts, **{name: pair[side] for name, pair in pairs.items()})
        for side in (0, 1)
    )
    return inputs._replace(experts=stored), exact
