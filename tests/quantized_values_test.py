"""The routings, sizes and values that break kernels, in every quantized format."""

import dataclasses

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from draws import INT32, ROUNDED_ACTIVATIONS, hard_routings, in_format
from harness import BEST, BF16, CUDA, NATIVE, assert_rows_close, on
from layers import Layer
from quantized_kernels_test import rows
from stacks import FORMATS, Stack

# The CPU's instruction sets share the code that reads the routing.
KERNELS = [*BEST[:1], *CUDA]
GRAPH = {"xla_gpu_graph_min_graph_size": 1}


class QuantizedValuesTest(parameterized.TestCase):
    @on(KERNELS, FORMATS)
    def test_one_program_on_hard_routings(self, kernel, kind):
        for tokens in (19, 300, 1100):
            layer = Layer(tokens, 4, 8, 128, 128, biases="down")
            inputs, exact = in_format(layer, kind)
            run = kernel.compile(jax_moe.moe, *inputs, **GRAPH)
            for x, *routing in hard_routings(inputs, layer.experts):
                y = run(x, inputs.experts, *routing)
                assert_rows_close(y, oracle.moe(x, exact, *routing), layer.tolerance(kernel))

    @on(KERNELS, FORMATS)
    def test_hard_routings_with_rounded_activations(self, kernel, kind):
        for tokens in (19, 1100):
            layer = Layer(tokens, 4, 8, 128, 128)
            inputs, exact = in_format(layer, kind)
            experts = dataclasses.replace(inputs.experts, quantize_activations=True)
            run = kernel.compile(jax_moe.moe, *inputs._replace(experts=experts), **GRAPH)
            for x, *routing in hard_routings(inputs, layer.experts):
                expected = oracle.moe(x, exact, *routing)
                assert_rows_close(run(x, experts, *routing), expected, ROUNDED_ACTIVATIONS)

    @on(CUDA, FORMATS)
    def test_graph_replays_with_new_weights(self, kernel, kind):
        for tokens in (19, 1100):
            layers = [Layer(tokens, 2, 4, 128, 128, seed=seed) for seed in range(2)]
            cases = [in_format(layer, kind) for layer in layers]
            placed = jax.device_put([inputs for inputs, _ in cases])
            run = kernel.compile(jax_moe.moe, *placed[0], **GRAPH)
            for i in (0, 0, 1, 0):
                inputs, exact = cases[i]
                expected = oracle.moe(*inputs._replace(experts=exact))
                assert_rows_close(run(*placed[i]), expected, layers[i].tolerance(kernel))

    @on(KERNELS, FORMATS)
    def test_nan_scales_of_unused_experts(self, kernel, kind):
        for tokens in (19, 1300):
            layer = Layer(tokens, 2, 6, 160, 96)
            (x, experts, ids, weights), exact = in_format(layer, kind)
            for q in (experts.gate, experts.up, experts.down):
                q.scales[1::2] = 255 if kind.format == "mxfp4" else np.nan
            y = kernel.run(jax_moe.moe, x, experts, ids & ~1, weights)
            assert_rows_close(y, oracle.moe(x, exact, ids & ~1, weights), layer.tolerance(kernel))

    @on(KERNELS, FORMATS)
    def test_odd_sizes_of_published_models(self, kernel, kind):
        for hidden, intermediate in (96, 96), (64, 176), (160, 704), (43, 1856), (2880, 32), (1, 8):
            for tokens in (5, 1040):
                layer = Layer(tokens, 2, 3, hidden, intermediate)
                (x, experts, *routing), exact = in_format(layer, kind)
                y = kernel.run(jax_moe.moe, x, experts, *routing)
                assert_rows_close(y, oracle.moe(x, exact, *routing), layer.tolerance(kernel))

    @on(BEST, FORMATS)
    def test_no_tokens_and_no_groups(self, kernel, kind):
        inputs, _ = in_format(Layer(tokens=0), kind)
        self.assertEqual(kernel.run(jax_moe.moe, *inputs).shape, (0, 128))
        none = jax.tree.map(lambda array: array[:0], inputs.experts.up)
        y = kernel.run(jax_moe.ragged_dot, rows(5, 128), none, np.int32([]))
        np.testing.assert_array_equal(y, np.zeros((5, 64)))

    @on(NATIVE, FORMATS)
    def test_any_group_sizes(self, kernel, kind):
        stack = Stack(kind, 2000, 8, 32)
        stack.scales[1::2] = np.nan
        rhs, exact = stack.stored(), stack.exact()
        for count in (45, 2700):
            sizes = np.zeros(2000, np.int32)
            run = kernel.compile(
                lambda *a: jax_moe.ragged_dot(*a, transposed=True), rows(count, 32), rhs, sizes
            )
            for some in [0] * 3, [3, 0, count // 2], [count - 1, 9, INT32.max], [-7, 5, INT32.min]:
                lhs, sizes[[0, 300, 1998]] = rows(count, 32), some
                lhs[sizes.clip(0).sum(dtype=np.int64) :] = np.nan
                expected = oracle.ragged_dot(lhs, exact, sizes, transposed=True)
                assert_rows_close(run(lhs, rhs, sizes), expected, kernel.tolerance(BF16, 32))
