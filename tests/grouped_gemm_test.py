"""`grouped_gemm` against the oracle."""

import functools

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from harness import (
    BEST,
    BF16,
    CUDA,
    EVERY,
    F16,
    F32,
    NATIVE,
    assert_rows_close,
    custom_calls,
    normal,
    on,
)

# M, K and N of each product.
MIXED = [
    (1, 64, 64),
    (300, 128, 264),
    (17, 21, 43),
    (0, 8, 8),
    (5, 0, 3),
    (70, 1, 160),
    (9, 130, 1),
]
LISTS = {
    "skinny": [(33, 4096, 8), (33, 8, 4096), (2, 4096, 1), (3, 2, 4100)],
    "aligned": [(700, 256, 384), (64, 512, 128), (129, 64, 256)],
    "600_products": [(1 + i % 5, 8 + i % 3, 4 + i % 7) for i in range(600)],
    "none": [],
    "all_empty": [(0, 4, 4), (4, 4, 0)],
}
# Dtype, result dtype, transposed, precision.
CORE_PATHS = {
    f"{name}_{'nk' if transposed else 'kn'}": (dtype, result, transposed, precision)
    for transposed in (False, True)
    for name, (dtype, result, precision) in {
        "bf16": (BF16, None, "default"),
        "f16_to_f32": (F16, F32, "default"),
        "f32_to_f16": (F32, F16, "default"),
        "f32_highest": (F32, None, "highest"),
    }.items()
}


def draw(shapes, dtype=BF16, transposed=False, seed=0):
    rng = np.random.default_rng(seed)
    return (
        [normal(rng, (m, k), dtype) for m, k, _ in shapes],
        [normal(rng, (n, k) if transposed else (k, n), dtype, 0.1) for _, k, n in shapes],
    )


def assert_products_close(results, operands, tolerance, transposed=False):
    for y, lhs, rhs in zip(results, *operands, strict=True):
        assert_rows_close(y, oracle.dot(lhs, rhs, transposed), tolerance)


class GroupedGemmTest(parameterized.TestCase):
    @on(EVERY, CORE_PATHS)
    def test_core_path(self, kernel, case):
        dtype, preferred, transposed, precision = case
        operands = draw(MIXED, dtype, transposed)
        options = {"transposed": transposed, "preferred_element_type": preferred}
        with jax.default_matmul_precision(precision):
            results = kernel.run(functools.partial(jax_moe.grouped_gemm, **options), *operands)
        result = dtype if preferred is None else preferred
        self.assertEqual({y.dtype for y in results}, {result})
        exact = dtype != F32 or precision == "highest"
        tolerance = kernel.tolerance(result, 130, True) + kernel.tolerance(F32, 0, exact)
        assert_products_close(results, operands, tolerance, transposed)

    @on(NATIVE, LISTS)
    def test_list(self, kernel, shapes):
        operands = draw(shapes)
        results = kernel.run(jax_moe.grouped_gemm, *operands)
        assert_products_close(results, operands, kernel.tolerance(BF16))

    @on(CUDA)
    def test_graph_replays_with_new_buffers(self, kernel):
        run = kernel.compile(jax_moe.grouped_gemm, *draw(MIXED), xla_gpu_graph_min_graph_size=1)
        for operands in [jax.device_put(draw(MIXED, seed=seed)) for seed in range(3)] * 2:
            assert_products_close(run(*operands), operands, kernel.tolerance(BF16))

    @on(BEST, {"left": None, "both": 0})
    def test_vmap(self, kernel, rhs_axis):
        members = [draw([(3, 16, 8), (5, 8, 24)], seed=seed) for seed in range(3)]
        for lhs, rhs in members:
            lhs[1] = members[0][0][1]
            rhs[:] = rhs if rhs_axis == 0 else members[0][1]
        lhs, rhs = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
        operands = ([lhs[0], lhs[1][0]], rhs if rhs_axis == 0 else members[0][1])
        run = kernel.compile(jax.vmap(jax_moe.grouped_gemm, ([0, None], rhs_axis)), *operands)
        self.assertEqual(custom_calls(run), 1)
        results = jax.device_get(run(*operands))
        for i, member in enumerate(members):
            assert_products_close([y[i] for y in results], member, kernel.tolerance(BF16))
