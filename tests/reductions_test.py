"""`softmax` and `row_sum` against float64."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from scipy import special

import jax_moe
from harness import BEST, BF16, CPU, F16, F32, PLAIN_JAX, assert_same_bits, custom_calls, normal, on
from oracle import f64

KERNELS = [*CPU[1:], *BEST, PLAIN_JAX]
CORE_PATHS = {
    "short": ((300, 8), BF16),
    "odd": ((3, 7, 43), F16),
    "medium": ((70, 1024), F32),
    "long": ((5, 50_001), BF16),
    "one_huge_row": ((600_000,), F32),
}
SHAPES = {
    "one_column": ((1000, 1), F32),
    "many_rows": ((70_000, 3), F32),
    "130": ((33, 130), BF16),
    "4096": ((200, 4096), F16),
    "4099": ((9, 4099), F32),
    "32768": ((140, 32768), BF16),
    "beyond_the_cache": ((70_003, 64), BF16),
    "two_packs_a_lane": ((9001, 88), F16),
    "three_packs_a_lane": ((3001, 200), BF16),
    "a_cluster_a_row": ((300, 20_001), F32),
    "no_rows": ((0, 5), F32),
}


def reductions(x):
    return jax_moe.softmax(x), jax_moe.row_sum(x), jax_moe.row_sum(x, squared=True)


class ReductionsTest(parameterized.TestCase):
    def check(self, x, results):
        softmax, total, squares = results
        self.assertEqual([a.dtype for a in results], [x.dtype, F32, F32])
        self.assertEqual([a.shape for a in results], [x.shape, x.shape[:-1], x.shape[:-1]])
        info, exact = jnp.finfo(x.dtype), f64(x)
        summing = (64 + x.shape[-1] ** 0.5) * np.finfo(F32).eps
        with np.errstate(invalid="ignore"):
            expected = special.softmax(exact, -1)
        smallest = max(float(info.smallest_subnormal), np.finfo(F32).tiny)
        np.testing.assert_allclose(f64(softmax), expected, float(info.eps) + summing, smallest)
        np.testing.assert_allclose(squares, (exact**2).sum(-1), summing)
        # A sum's error follows the size of its terms, not its own.
        size = 1 + np.nan_to_num(np.abs(exact), posinf=0).sum(-1)
        np.testing.assert_allclose(total / size, exact.sum(-1) / size, 0, summing / 8)

    def check_random(self, kernel, shape, dtype):
        x = normal(np.random.default_rng(0), shape, dtype, 3)
        run = kernel.compile(reductions, x, xla_gpu_graph_min_graph_size=1)
        results = jax.device_get(run(x))
        self.check(x, results)
        for again, first in zip(run(x), results, strict=True):
            assert_same_bits(np.ravel(again), np.ravel(first))

    @on(KERNELS, CORE_PATHS)
    def test_core_path(self, kernel, case):
        self.check_random(kernel, *case)

    @on(KERNELS, SHAPES)
    def test_shape(self, kernel, case):
        self.check_random(kernel, *case)

    @on(KERNELS, {"short": 20, "medium": 3000, "long": 100_000})
    def test_extreme_rows(self, kernel, length):
        x = normal(np.random.default_rng(0), (7, length), F32)
        x[0] += 1e4
        x[1] -= 1e4
        x[2, :-3] = x[3] = -np.inf
        x[4, 7], x[5, -1] = np.nan, 200
        self.check(x, kernel.run(reductions, x))

    @on(BEST)
    def test_empty_rows_sum_to_zero(self, kernel):
        softmax, *sums = kernel.run(reductions, np.zeros((3, 0), BF16))
        self.assertEqual(softmax.shape, (3, 0))
        np.testing.assert_array_equal(sums, np.zeros((2, 3)))

    @on(BEST)
    def test_vmap_over_the_last_axis(self, kernel):
        x = normal(np.random.default_rng(0), (4, 9, 3), F32)
        run = kernel.compile(jax.vmap(reductions, 2), x)
        self.assertEqual(custom_calls(run), 3)
        self.check(np.moveaxis(x, 2, 0), jax.device_get(run(x)))
