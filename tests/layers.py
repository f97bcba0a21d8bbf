"""Seeded expert layers with unit-scale outputs, made in NumPy."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_moe
import oracle
from harness import BF16, assert_rows_close, normal


class Inputs(NamedTuple):
    x: Any
    experts: Any
    ids: Any
    weights: Any


@dataclasses.dataclass(frozen=True)
class Layer:
    tokens: int = 19
    top_k: int = 2
    experts: int = 4
    hidden: int = 128
    intermediate: int = 64
    dtype: Any = BF16
    transposed: bool = False
    matrices: str = "gate up"
    biases: str = ""
    bias_dtype: Any = BF16
    activation: Any = "silu"
    weight_on_input: bool = False
    full_precision: bool = False
    stack: tuple = ()
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def inputs(self):
        """Arrays that the caller may change."""
        return jax.tree.map(np.copy, _draw(self))

    def tolerance(self, kernel):
        return kernel.tolerance(self.dtype, self.hidden + self.intermediate, self.full_precision)

    def check(self, kernel, inputs=None, **traced):
        """Compares `moe` with the oracle, on this layer's own inputs unless others are given."""
        options = {"weight_on_input": self.weight_on_input}
        if inputs is None and not traced:
            inputs, expected = _draw(self), _expected(self)
        else:
            inputs = inputs or _draw(self)
            expected = oracle.moe(*inputs, **options, **traced)
        with jax.default_matmul_precision("highest" if self.full_precision else "default"):
            y = kernel.run(lambda a, traced: jax_moe.moe(*a, **options, **traced), inputs, traced)
        assert y.dtype == self.dtype
        assert_rows_close(y, expected, self.tolerance(kernel))
        return y


def skewed_routing(rng, tokens, top_k, experts):
    merit = 0.7 * rng.standard_normal(experts) + rng.gumbel(size=(tokens, experts))
    ids = np.argsort(-merit)[:, np.arange(top_k) % experts].astype(np.int32)
    return ids, (rng.uniform(0.5, 1.5, ids.shape) / max(top_k, 1) ** 0.5).astype(np.float32)


# A layer's tests on the several kernels run one after another.
@functools.lru_cache(maxsize=2)
def _draw(layer):
    rng = np.random.default_rng(layer.seed)
    stack, h, i = (*layer.stack, layer.experts), layer.hidden, layer.intermediate
    shapes = {"gate": (h, i), "up": (h, i), "gate_up": (h, 2 * i), "down": (i, h)}
    arrays = {}
    for name in [*layer.matrices.split(), "down"]:
        shape = shapes[name][:: -1 if layer.transposed else 1]
        arrays[name] = normal(rng, stack + shape, layer.dtype, shapes[name][0] ** -0.5)
    for name in layer.biases.split():
        arrays[f"{name}_bias"] = normal(rng, (*stack, shapes[name][1]), layer.bias_dtype, 0.5)
    return Inputs(
        normal(rng, (layer.tokens, h), layer.dtype),
        jax_moe.Experts(**arrays, activation=layer.activation, transposed=layer.transposed),
        *skewed_routing(rng, layer.tokens, layer.top_k, layer.experts),
    )


@functools.lru_cache(maxsize=2)
def _expected(layer):
    return oracle.moe(*_draw(layer), weight_on_input=layer.weight_on_input)


def both_orientations(layers):
    return {
        f"{name}_{'out_in' if transposed else 'in_out'}": layer.but(transposed=transposed)
        for name, layer in layers.items()
        for transposed in (False, True)
    }


def few_and_many(layers):
    """Each layer on both sides of the 2,048 slots near which the GPU changes kernels."""
    return {
        f"{name}_{size}": layer.but(tokens=tokens)
        for name, layer in layers.items()
        for size, tokens in (("few", 19), ("many", 2600 // layer.top_k + 1))
    }
