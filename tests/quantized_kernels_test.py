"""The weight decoders on random codes and scales, which NumPy decodes for the oracle."""

import functools
import hashlib

import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from cpu_processes import output
from harness import (
    BF16,
    CPU,
    DTYPES,
    F32,
    NATIVE,
    assert_rows_close,
    assert_same_bits,
    normal,
    on,
)
from layers import Layer
from stacks import KINDS, VALUES, Stack, stacks_for

# Every number of rows that a stream takes at once, two turns of it, and short and tall panels.
GROUPS = np.array([1, 2, 3, 4, 0, 5, 8, 9, 35], np.int32)


def product(kernel, lhs, stack, sizes=GROUPS, offset=0):
    """The result in float32, and the oracle's."""
    function = functools.partial(jax_moe.ragged_dot, preferred_element_type=F32, transposed=True)
    actual = kernel.run(
        lambda *a: function(*a[:3], group_offset=a[3]), lhs, stack.stored(), sizes, np.int32(offset)
    )
    return actual, oracle.ragged_dot(lhs, stack.exact(), sizes, offset, transposed=True)


def rows(count, width, dtype=BF16):
    return normal(np.random.default_rng(1), (count, width), dtype)


def experts_of(stacks, view):
    matrices = {name: view(stack) for name, stack in stacks.items()}
    return jax_moe.Experts(**matrices, transposed=True)


def digest_of_results():
    digest = hashlib.sha256()
    for kind in KINDS.values():
        rhs = Stack(kind, len(GROUPS), 403, 700).stored()
        result = jax_moe.ragged_dot(rows(GROUPS.sum(), 700), rhs, GROUPS, transposed=True)
        digest.update(np.asarray(result).tobytes())
    return digest.hexdigest()


class ProductTest(parameterized.TestCase):
    def check(self, kernel, kind, outputs, inputs, dtype, sizes=GROUPS):
        stack = Stack(kind, len(sizes), outputs, inputs)
        actual, expected = product(kernel, rows(sizes.sum(), inputs, dtype), stack, sizes)
        assert_rows_close(actual, expected, kernel.tolerance(dtype, inputs))

    @on(NATIVE, KINDS)
    def test_every_code_is_exact(self, kernel, kind):
        stack = Stack(kind, len(GROUPS), 256, 160)
        stack.round_scales()
        finite = np.flatnonzero(np.isfinite(VALUES[kind.format]))
        stack.codes[:] = finite[np.add.outer(np.arange(256), np.arange(160)) % len(finite)]
        for dtype in DTYPES:
            one_hot = np.eye(160, dtype=dtype)[np.arange(GROUPS.sum()) * 7 % 160]
            actual, expected = product(kernel, one_hot, stack)
            np.testing.assert_array_equal(actual, expected.values)

    @on(NATIVE, KINDS)
    def test_partial_blocks_in_every_dtype(self, kernel, kind):
        for dtype in DTYPES:
            self.check(kernel, kind, 131, 301, dtype)

    @on(NATIVE, KINDS)
    def test_sizes(self, kernel, kind):
        for outputs, inputs in [(1, 1), (5, 33), (64, 256), (35, 2880)]:
            self.check(kernel, kind, outputs, inputs, BF16)

    @on(NATIVE, KINDS)
    def test_rows_too_deep_to_pack_at_once(self, kernel, kind):
        self.check(kernel, kind, 5, 33_001, F32, np.array([6, 13], np.int32))

    @on(NATIVE, KINDS)
    def test_nan_stays_in_its_columns(self, kernel, kind):
        stack = Stack(kind, len(GROUPS), 260, 161)
        stack.scales[::2, 1, 0] = stack.scales[1::2, 1, -1] = np.nan
        if kind.format == "fp8":
            for i in range(8):
                stack.codes[:, 2 * i + 3, 153 + i] = 0x7F if i < 4 else 0xFF
        for dtype in (BF16, F32):
            actual, expected = product(kernel, rows(GROUPS.sum(), 161, dtype), stack)
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected.values))

    @on(NATIVE)
    def test_padding_that_would_overflow_is_ignored(self, kernel):
        stack = Stack(KINDS["mxfp4"], len(GROUPS), 3, 33)
        stack.scales[..., 1], stack.codes[..., 32] = 2.0**127, 0
        actual, expected = product(kernel, rows(GROUPS.sum(), 33), stack)
        assert_rows_close(actual, expected, kernel.tolerance(BF16, 33))

    @on(NATIVE, KINDS)
    def test_group_offset(self, kernel, kind):
        actual, expected = product(
            kernel, rows(GROUPS.sum(), 70), Stack(kind, 5, 130, 70), offset=3
        )
        assert_rows_close(actual, expected, kernel.tolerance(BF16, 70))

    def test_same_bits_with_any_number_of_threads(self):
        source = f"import {__name__} as test; print(test.digest_of_results())"
        digests = {output(source, JAX_MOE_NUM_THREADS=count) for count in ("1", "7")}
        with CPU[0].selected():
            self.assertEqual(digests, {digest_of_results() + "\n"})


class LayerTest(parameterized.TestCase):
    def check(self, kernel, shape, stacks, **traced):
        x, _, ids, weights = shape.inputs()
        y = kernel.run(
            lambda a, traced: jax_moe.moe(*a, **traced),
            (x, experts_of(stacks, Stack.stored), ids, weights),
            traced,
        )
        expected = oracle.moe(x, experts_of(stacks, Stack.exact), ids, weights, **traced)
        assert_rows_close(y, expected, shape.tolerance(kernel))
        return y

    @on(NATIVE, KINDS)
    def test_matrices(self, kernel, kind):
        # With an intermediate size of 75, a block of 128 rows holds both gate and up.
        for matrices in ("gate up", "gate_up", "up"):
            layer = Layer(tokens=17, hidden=141, intermediate=75, matrices=matrices)
            self.check(kernel, layer, stacks_for(kind, layer))

    @on(NATIVE, KINDS)
    def test_only_the_layer_and_experts_in_use_are_read(self, kernel, kind):
        layer = Layer(tokens=17, hidden=130, intermediate=67, matrices="gate_up", stack=(3,))
        stacks, traced = stacks_for(kind, layer), {"layer": 1, "expert_offset": 1}
        clean = self.check(kernel, layer, stacks, **traced)
        for stack in stacks.values():
            stack.scales[::2] = stack.scales[1, -1] = np.nan
        assert_same_bits(self.check(kernel, layer, stacks, **traced), clean)

    @on(CPU[:1], {name: KINDS[name] for name in ("fp8_128", "int4_32")})
    def test_a_wave_of_columns_that_starts_inside_a_block(self, kernel, kind):
        layer = Layer(tokens=2048, hidden=2100, intermediate=40, dtype=F32, matrices="up")
        self.check(kernel, layer, stacks_for(kind, layer))
