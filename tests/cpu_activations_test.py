"""The CPU's kernels for `quantize_activations`, on random codes and scales."""

import dataclasses
import hashlib

import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from cpu_processes import output
from harness import BF16, CPU, DTYPES, F32, assert_rows_close, assert_same_bits, on
from layers import Layer
from quantized_kernels_test import GROUPS, KINDS, Stack, experts_of, stacks_for

ROUNDING = [kernel for kernel in CPU if kernel.name != "portable"]
INTEGERS = {name: kind for name, kind in KINDS.items() if kind.format != "fp8"}
# With a few rows on some experts, and two strips and more on others.
LAYER = Layer(tokens=45, experts=9, hidden=270, intermediate=160, matrices="gate_up")
# Three roundings of normal values to 8 bits, and two of 4-bit weights.
TOLERANCE = 0.04


def rounding(experts):
    return dataclasses.replace(experts, quantize_activations=True)


def layer_inputs(kind, layer=LAYER):
    x, _, ids, weights = layer.inputs()
    ids[:, 0] = 0
    return x, rounding(experts_of(stacks_for(kind, layer), Stack.stored)), ids, weights


def digest_of_results():
    layer, digest = Layer(tokens=300, experts=2, hidden=7168, intermediate=96), hashlib.sha256()
    for name in ("int8", "int4_32"):
        digest.update(np.asarray(jax_moe.moe(*layer_inputs(KINDS[name], layer))).tobytes())
    return digest.hexdigest()


class ActivationsTest(parameterized.TestCase):
    def check_exact(self, kernel, kind, outputs, inputs, dtype, sizes=GROUPS):
        """One product, whose rows and weights both have exact bytes."""
        rng, up = np.random.default_rng(0), Stack(kind, len(sizes), outputs, inputs)
        up.round_scales()
        if kind.format == "int4":  # Only blocks of one size, and codes of -8 and 0, are exact.
            up.scales = up.scales[..., :1] * rng.choice([-1, 0, 1], up.scales.shape)
            up.codes &= 8
        x = rng.integers(-127, 128, (sizes.sum(), inputs))
        x[np.arange(len(x)), rng.integers(inputs, size=len(x))] = -127
        x = (x * 2.0 ** rng.integers(-9, -5, (len(x), 1))).astype(dtype)
        # The layer's output is its hidden values, and then zeros.
        down = np.tile(np.eye(inputs, outputs, dtype=dtype), (len(sizes), 1, 1))
        ids = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[:, None]
        experts = jax_moe.Experts(up=up.exact(), down=down, activation="identity", transposed=True)
        stored = rounding(dataclasses.replace(experts, up=up.stored()))
        weights = np.ones(ids.shape, F32)
        y = kernel.run(jax_moe.moe, x, stored, ids, weights)
        assert_rows_close(y, oracle.moe(x, experts, ids, weights), kernel.tolerance(dtype, inputs))

    @on(ROUNDING, INTEGERS)
    def test_exact_bytes_give_exact_sums(self, kernel, kind):
        for outputs, inputs in [(1, 1), (5, 33), (64, 256), (67, 321), (35, 2880)]:
            self.check_exact(kernel, kind, outputs, inputs, F32)

    @on(ROUNDING, {name: KINDS[name] for name in ("int8", "int4_32")})
    def test_rows_too_deep_to_pack_at_once(self, kernel, kind):
        self.check_exact(kernel, kind, 5, 44_001, F32, np.array([3, 19], np.int32))

    @on(ROUNDING[:1])
    def test_rows_too_deep_for_integer_sums(self, kernel):
        self.check_exact(kernel, KINDS["int8"], 2, 70_000, F32, np.array([5], np.int32))

    @on(ROUNDING, INTEGERS)
    def test_layer_in_every_dtype(self, kernel, kind):
        exact = experts_of(stacks_for(kind, LAYER), Stack.exact)
        for dtype in DTYPES:
            x, experts, ids, weights = layer_inputs(kind, LAYER.but(dtype=dtype))
            y = kernel.run(jax_moe.moe, x, experts, ids, weights)
            expected = oracle.moe(x, exact, ids, weights)
            assert_rows_close(y, expected, TOLERANCE)
        if kind.format == "int8" and kernel.name in ("avx2", "avx512"):
            return
        with self.assertRaises(AssertionError):  # The rows were indeed rounded.
            assert_rows_close(y, expected, LAYER.but(dtype=dtype).tolerance(kernel))

    @on(ROUNDING, INTEGERS)
    def test_a_token_affects_no_other(self, kernel, kind):
        x, *others = layer_inputs(kind)
        run = kernel.compile(jax_moe.moe, x, *others)
        clean = np.asarray(run(x, *others))
        x[0, -1], x[1, 0], x[2], x[3], x[4] = np.nan, -np.inf, 0, x[3] * 1e9, x[4] * 1e-37
        y = np.asarray(run(x, *others))
        self.assertTrue(np.isnan(y[:2]).all())
        np.testing.assert_array_equal(y[2], 0)
        self.assertTrue(np.isfinite(y[3:5]).all())
        assert_same_bits(y[5:], clean[5:])

    @on(ROUNDING, INTEGERS)
    def test_a_nan_scale_stays_in_its_column(self, kernel, kind):
        x, experts, ids, weights = layer_inputs(kind)
        down = stacks_for(kind, LAYER)["down"]
        down.scales[1:, 17, -1] = np.nan
        experts = dataclasses.replace(experts, down=down.stored())
        expected = (ids > 0).any(1)[:, None] & (np.arange(LAYER.hidden) == 17)
        y = kernel.run(jax_moe.moe, x, experts, ids, weights)
        np.testing.assert_array_equal(np.isnan(y), expected)

    @on(CPU)
    def test_without_a_faster_kernel_nothing_is_rounded(self, kernel):
        kind = KINDS["fp8_128" if kernel in ROUNDING else "int8"]
        x, experts, ids, weights = layer_inputs(kind, LAYER.but(dtype=BF16))
        unrounded = dataclasses.replace(experts, quantize_activations=False)
        assert_same_bits(
            *(kernel.run(jax_moe.moe, x, e, ids, weights) for e in (experts, unrounded))
        )

    @on(ROUNDING[:1], {"int8": ("int8", 0.03), "int4": ("int4", 0.18)})
    def test_error_against_unquantized_weights(self, kernel, case):
        (format, bound), layer = case, Layer(tokens=24, hidden=1024, intermediate=512)
        x, experts, ids, weights = layer.inputs()
        y = kernel.run(jax_moe.moe, x, experts.quantize(format, activations=True), ids, weights)
        expected = oracle.moe(x, experts, ids, weights).values
        self.assertLess(np.linalg.norm(oracle.f64(y) - expected), bound * np.linalg.norm(expected))

    def test_same_bits_with_any_number_of_threads(self):
        source = f"import {__name__} as test; print(test.digest_of_results())"
        self.assertEqual(output(source, JAX_MOE_NUM_THREADS="7"), digest_of_results() + "\n")
