"""`ragged_dot` against the oracle, and against `jax.lax.ragged_dot`."""

import functools
import itertools

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from harness import (
    BEST,
    BF16,
    CPU,
    CUDA,
    DTYPES,
    EVERY,
    F16,
    F32,
    NATIVE,
    PLAIN_JAX,
    assert_rows_close,
    custom_calls,
    normal,
    on,
)

INT32 = np.iinfo(np.int32)
ROWS = {"few": 45, "many": 2700}


def with_orientations(cases):
    return {
        f"{name}_{'nk' if transposed else 'kn'}": (*case, transposed)
        for name, case in cases.items()
        for transposed in (False, True)
    }


# Rows, groups, K, N, dtype and options.
CORE_PATHS = with_orientations(
    {
        f"{name}_{size}": (rows, 5, *case)
        for size, rows in ROWS.items()
        for name, case in {
            "bf16": (192, 136, BF16, {}),
            "f16_to_f32": (64, 128, F16, {"preferred_element_type": F32}),
            "f32": (64, 72, F32, {}),
            "f32_highest": (64, 72, F32, {"precision": "highest"}),
            "unaligned": (21, 43, BF16, {}),
        }.items()
    }
)
SHAPES = with_orientations(
    {
        "one_row": (1, 3, 512, 256, BF16, {}),
        "30_rows_each": (240, 8, 256, 160, BF16, {}),
        "700_rows_each": (2100, 3, 320, 264, BF16, {}),
        "k1": (70, 3, 1, 160, BF16, {}),
        "n1": (2100, 3, 96, 1, BF16, {"preferred_element_type": F32}),
        "k4096_n8": (100, 4, 4096, 8, BF16, {}),
        "k8_n4096": (100, 4, 8, 4096, BF16, {}),
        "2000_groups_few": (50, 2000, 32, 24, BF16, {}),
        "2000_groups_many": (5000, 2000, 32, 24, F16, {}),
        "20000_groups": (300, 20000, 8, 8, BF16, {}),
    }
)


@functools.lru_cache(maxsize=2)
def draw(rows, groups, k, n, dtype=BF16, transposed=False, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.multinomial(rows, rng.dirichlet(np.ones(groups))).astype(np.int32)
    rhs = normal(rng, (groups, n, k) if transposed else (groups, k, n), dtype, k**-0.5)
    return normal(rng, (rows, k), dtype), rhs, sizes


def with_offset(lhs, rhs, sizes, offset, **options):
    return jax_moe.ragged_dot(lhs, rhs, sizes, group_offset=offset, **options)


class RaggedDotTest(parameterized.TestCase):
    def check(self, kernel, rows, groups, k, n, dtype, options, transposed):
        operands = draw(rows, groups, k, n, dtype, transposed)
        dot = functools.partial(jax_moe.ragged_dot, transposed=transposed, **options)
        y = kernel.run(dot, *operands)
        self.assertEqual(y.dtype, options.get("preferred_element_type", dtype))
        # 16-bit operands multiply exactly, so a float32 result has float32's accuracy.
        tolerance = kernel.tolerance(y.dtype, k, dtype != F32 or "precision" in options)
        assert_rows_close(y, oracle.ragged_dot(*operands, transposed=transposed), tolerance)

    @on(EVERY, CORE_PATHS)
    def test_core_path(self, kernel, case):
        self.check(kernel, *case)

    @on(NATIVE, SHAPES)
    def test_shape(self, kernel, case):
        self.check(kernel, *case)

    @on(EVERY, ROWS)
    def test_any_sizes_and_offsets(self, kernel, rows):
        lhs, rhs, _ = draw(rows, 3, 72, 40)
        fifth, options = rows // 5, {"xla_gpu_graph_min_graph_size": 1}
        run = kernel.compile(with_offset, lhs, rhs, np.zeros(5, np.int32), np.int32([0]), **options)
        for sizes, offset in itertools.product(
            (
                [fifth] * 5,
                [0] * 5,
                [3, 0, fifth, 0, 1],
                [fifth, 3 * fifth, 3 * fifth, 2, 2],
                [-7, fifth, INT32.min, 9, fifth],
                [2, INT32.max, INT32.max, INT32.max, 5],
            ),
            (0, 1, 4, 5, -2, INT32.max, INT32.min),
        ):
            y = run(lhs, rhs, np.int32(sizes), np.int32([offset]))
            expected = oracle.ragged_dot(lhs, rhs, np.int32(sizes), offset)
            assert_rows_close(y, expected, kernel.tolerance(BF16))

    # Not on plain JAX: the CPU's `lax.ragged_dot` multiplies every matrix by masked rows.
    @on(NATIVE, with_orientations({name: (rows,) for name, rows in ROWS.items()}))
    def test_nan_in_unused_rows_and_groups(self, kernel, case):
        rows, transposed = case
        lhs, rhs, _ = map(np.copy, draw(rows, 5, 72, 40, transposed=transposed))
        sizes = np.int32([0, rows // 3, 0, rows // 3, 0])
        lhs[sizes.sum() :] = rhs[::2] = lhs[4, 0] = np.nan
        dot = functools.partial(jax_moe.ragged_dot, transposed=transposed)
        expected = oracle.ragged_dot(lhs, rhs, sizes, transposed=transposed)
        self.assertEqual(np.isnan(expected.values).any(1).sum(), 1)
        assert_rows_close(kernel.run(dot, lhs, rhs, sizes), expected, kernel.tolerance(BF16))

    @on(BEST, {"rows": (0, 3, 8), "groups": (5, 0, 8), "depth": (5, 3, 0)})
    def test_no(self, kernel, sizes):
        rows, groups, k = sizes
        lhs, rhs = np.ones((rows, k), BF16), np.ones((groups, k, 4), BF16)
        y = kernel.run(jax_moe.ragged_dot, lhs, rhs, np.ones(groups, np.int32))
        np.testing.assert_array_equal(y, np.zeros((rows, 4), BF16), strict=True)

    @on(CPU[:1])
    def test_matches_lax_in_values_and_dtype(self, kernel):
        lhs, rhs, sizes = draw(20, 3, 16, 8, F32)
        mixes = [*itertools.product(DTYPES, DTYPES, [None]), (BF16, np.int8, None)]
        for left, right, preferred in [*mixes, (BF16, BF16, F32), (F32, F32, BF16)]:
            operands = (lhs.astype(left), (8 * rhs).astype(right), sizes // 2, None, preferred)
            y, theirs = jax_moe.ragged_dot(*operands), jax.lax.ragged_dot(*operands)
            self.assertEqual(y.dtype, theirs.dtype, (left, right, preferred))
            assert_rows_close(y, oracle.Expected(oracle.f64(theirs), 0), kernel.tolerance(BF16))

    @on(CPU[:1], {name: np.dtype(name) for name in ("uint8", "int16", "uint32", "int64")})
    def test_sizes_of_any_integer_type(self, kernel, dtype):
        lhs, rhs, _ = draw(300, 3, 16, 8)
        sizes = np.array([100, min(np.iinfo(dtype).max, 1 << 32), 7], dtype)
        expected = oracle.ragged_dot(lhs, rhs, sizes)
        assert_rows_close(jax_moe.ragged_dot(lhs, rhs, sizes), expected, kernel.tolerance(BF16))

    @on(CUDA[:1])
    def test_every_way_to_ask_for_full_precision(self, kernel):
        highest, preset = jax.lax.Precision.HIGHEST, jax.lax.DotAlgorithmPreset.F32_F32_F32
        for precision in (
            highest,
            ("default", "float32"),
            preset,
            jax.lax.DotAlgorithm(F32, F32, F32),
        ):
            self.check(kernel, 45, 5, 64, 72, F32, {"precision": precision}, False)

    @on(BEST, {"lhs": (0, None, None), "lhs_and_sizes": (0, None, 0), "rhs": (None, 0, None)})
    def test_vmap_is_one_call(self, kernel, axes):
        members = [[*draw(20, 4, 16, 8, seed=seed), np.int32(seed)] for seed in range(3)]
        axes = (*axes, axes[2])
        for member in members:
            member[:] = (
                a if axis == 0 else b for a, b, axis in zip(member, members[0], axes, strict=True)
            )
        columns = zip(*members, strict=True)
        operands = [
            np.stack(c) if axis == 0 else c[0] for c, axis in zip(columns, axes, strict=True)
        ]
        run = kernel.compile(jax.vmap(with_offset, axes), *operands)
        self.assertEqual(custom_calls(run), 1)
        expected = oracle.stack(oracle.ragged_dot(*member) for member in members)
        assert_rows_close(run(*operands), expected, kernel.tolerance(BF16))

    @on([*BEST, PLAIN_JAX])
    def test_shards_of_groups_sum_to_the_whole(self, kernel):
        def shard(lhs, rhs, sizes):
            offset = jax.lax.axis_index("groups") * len(rhs)
            return jax.lax.psum(with_offset(lhs, rhs, sizes, offset), "groups")

        mesh = jax.sharding.Mesh(np.array(jax.devices(kernel.device.platform)[:4]), ("groups",))
        specs = (jax.P(), jax.P("groups"), jax.P())
        operands = draw(45, 8, 16, 8, F32)
        y = kernel.run(
            jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=jax.P()), *operands
        )
        assert_rows_close(y, oracle.ragged_dot(*operands), kernel.tolerance(F32))
