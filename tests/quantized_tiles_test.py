"""Quantized weights at the sizes that reach each of the GPU's tiles."""

import dataclasses
import functools

import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from harness import BEST, BF16, CUDA, F16, assert_rows_close, assert_same_bits, on
from layers import Layer
from quantized_kernels_test import KINDS, Stack, experts_of, product, rows, stacks_for

# With no GPU, the CPU checks the tests themselves.
KERNELS = CUDA or BEST
FORMATS = {name: KINDS[name] for name in ("int8", "fp8_128", "int4_32", "mxfp4")}
BYTES = {name: kind for name, kind in KINDS.items() if kind.format in ("int8", "fp8")}
EVERY_HEIGHT = np.int32([5, 20, 0, 40, 60, 70, 90, 100, 8000])
TALL = Layer(tokens=2900, experts=5, hidden=416, intermediate=352, matrices="gate_up")


def layer_of(kind, layer):
    """The inputs, and the same with exact weights."""
    stacks, inputs = stacks_for(kind, layer), layer.inputs()
    biases = {
        f"{name}_bias": getattr(inputs.experts, f"{name}_bias") for name in layer.biases.split()
    }
    return [
        inputs._replace(experts=dataclasses.replace(experts_of(stacks, view), **biases))
        for view in (Stack.stored, Stack.exact)
    ]


class TilesTest(parameterized.TestCase):
    def check_layer(self, kernel, kind, layer):
        stored, exact = layer_of(kind, layer)
        y = kernel.run(jax_moe.moe, *stored)
        assert_rows_close(y, oracle.moe(*exact), layer.tolerance(kernel))

    @on(KERNELS, KINDS)
    def test_wide_tiles_of_every_height(self, kernel, kind):
        for depth, dtype in (416, BF16), (1568, F16):
            stack = Stack(kind, len(EVERY_HEIGHT), 300, depth)
            actual, expected = product(
                kernel, rows(EVERY_HEIGHT.sum(), depth, dtype), stack, EVERY_HEIGHT
            )
            assert_rows_close(actual, expected, kernel.tolerance(dtype, depth))

    @on(KERNELS, KINDS)
    def test_narrow_tiles_of_every_height(self, kernel, kind):
        sizes = np.int32([1, 8, 9, 16, 17, 32, 40, *[9] * 73])
        for depth, dtype in (800, BF16), (288, F16):
            stack = Stack(kind, len(sizes), 130, depth)
            actual, expected = product(kernel, rows(sizes.sum(), depth, dtype), stack, sizes)
            assert_rows_close(actual, expected, kernel.tolerance(dtype, depth))

    @on(KERNELS, FORMATS)
    def test_copies_of_a_deep_matrix_agree_on_a_full_card(self, kernel, kind):
        """A stage that is refilled too soon shows only while every SM waits for memory."""
        groups, copies, depth = 8, 32, 14336
        stack, row = Stack(kind, 1, 128, depth), rows(1, depth)
        one = stack.stored()
        arrays = (np.tile(array, (groups, copies, 1)) for array in (one.values, one.scales))
        rhs = jax_moe.Quantized(*arrays, kind.format, block=kind.block, transposed=True)
        actual = kernel.run(
            functools.partial(jax_moe.ragged_dot, transposed=True),
            row.repeat(groups, 0),
            rhs,
            np.ones(groups, np.int32),
        ).reshape(-1, 128)
        expected = oracle.ragged_dot(row, stack.exact(), np.int32([1]), transposed=True)
        assert_rows_close(actual[:1], expected, kernel.tolerance(BF16, depth))
        assert_same_bits(actual, actual[:1].repeat(len(actual), 0))

    @on(KERNELS, KINDS)
    def test_nan_stays_in_its_columns(self, kernel, kind):
        sizes = np.int32([3, 30])
        stack = Stack(kind, len(sizes), 260, 288)
        stack.scales[0, 1, 0] = stack.scales[1, 1, -1] = np.nan
        if kind.format == "fp8":
            stack.codes[:, 3, 286], stack.codes[:, 9, 1] = 0x7F, 0xFF
        for dtype in BF16, F16:
            actual, expected = product(kernel, rows(sizes.sum(), 288, dtype), stack, sizes)
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected.values))

    @on(KERNELS, FORMATS)
    def test_core_path_few_tokens(self, kernel, kind):
        self.check_layer(kernel, kind, Layer(1, 2, 3, 1056, 96, biases="gate up down"))
        self.check_layer(kernel, kind, Layer(90, 2, 5, 160, 288, F16, matrices="up"))

    @on(KERNELS, FORMATS)
    def test_many_tokens(self, kernel, kind):
        self.check_layer(kernel, kind, TALL)
        self.check_layer(kernel, kind, Layer(400, 4, 80, 288, 160))

    @on(KERNELS, BYTES)
    def test_quantized_activations(self, kernel, kind):
        for layer in (
            TALL.but(tokens=4400),
            Layer(9000, 1, 3, 1104, 272, F16, biases="gate up down"),
            Layer(9000, 1, 3, 288, 400, matrices="up"),
        ):
            stored, exact = layer_of(kind, layer)
            for inputs in stored, exact:
                inputs.x[3], inputs.x[5, 7], inputs.ids[9] = 0, np.nan, -1
            allowed = stored._replace(
                experts=dataclasses.replace(stored.experts, quantize_activations=True)
            )
            y = kernel.run(jax_moe.moe, *allowed)
            assert_rows_close(y, oracle.moe(*exact), 0.04 if kind.format == "int8" else 0.09)
            assert_same_bits(kernel.run(jax_moe.moe, *allowed), y)
