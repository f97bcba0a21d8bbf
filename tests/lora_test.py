"""`lora` against the oracle."""

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from harness import BEST, BF16, EVERY, F16, F32, NATIVE, assert_rows_close, custom_calls, normal, on

# Tokens, adapters, H, rank, N, dtype.
CORE_PATHS = {
    "bf16_few": (19, 4, 256, 16, 136, BF16),
    "bf16_many": (2600, 4, 128, 16, 72, BF16),
    "bf16_rank24_many": (1100, 40, 72, 24, 1096, BF16),
    "f16_unaligned_few": (19, 4, 128, 3, 43, F16),
    "f32_unaligned_many": (2600, 4, 64, 2, 160, F32),
}
SHAPES = (
    {f"rank{rank}": (40, 3, 256, rank, 192, BF16) for rank in (1, 2, 4, 7, 8, 12, 33, 64, 130, 256)}
    | {
        "one_token": (1, 1, 4096, 8, 4096, BF16),
        "wide": (24, 5, 4096, 8, 4096, BF16),
        "rank1_many": (2200, 3, 512, 1, 512, BF16),
        "rank4_many": (2200, 40, 256, 4, 320, F16),
        "rank128_many": (2200, 3, 128, 128, 256, BF16),
        "rank40_deep_many": (1100, 3, 4096, 40, 64, BF16),
        "3000_adapters_few": (100, 3000, 32, 4, 24, BF16),
        "3000_adapters_many": (4000, 3000, 32, 4, 24, BF16),
        "rank0": (5, 3, 32, 0, 24, BF16),
    }
    | {
        f"rank{rank}_own_adapters": (150, 140, 136, rank, 2120, F16)
        for rank in (1, 3, 8, 12, 17, 32)
    }
)


def draw(tokens, adapters, hidden, rank, width, dtype):
    rng = np.random.default_rng(0)
    x = normal(rng, (tokens, hidden), dtype)
    ids = rng.integers(adapters, size=tokens).astype(np.int32)
    ids[3::7], ids[5::7], x[3::7] = -1, adapters, np.nan
    a = normal(rng, (adapters, hidden, rank), dtype, hidden**-0.5)
    b = normal(rng, (adapters, rank, width), dtype, max(rank, 1) ** -0.5)
    return (x, a, b, ids), rng.uniform(0.5, 2, adapters).astype(F32)


def scaled(operands, scale):
    return jax_moe.lora(*operands, scale=scale)


class LoraTest(parameterized.TestCase):
    @on(EVERY, CORE_PATHS)
    def test_core_path(self, kernel, case):
        operands, scales = draw(*case)
        for scale in (scales, -0.75):
            y = kernel.run(scaled, operands, scale)
            self.assertEqual(y.dtype, case[-1])
            assert_rows_close(y, oracle.lora(*operands, scale), kernel.tolerance(y.dtype))

    @on(NATIVE, SHAPES)
    def test_shape(self, kernel, case):
        operands, scales = draw(*case)
        y = kernel.run(scaled, operands, scales)
        assert_rows_close(y, oracle.lora(*operands, scales), kernel.tolerance(y.dtype))

    @on(BEST)
    def test_leading_axes_and_vmap(self, kernel):
        (x, a, b, ids), _ = draw(24, 3, 32, 4, 16, BF16)
        operands = (x.reshape(2, 3, 4, -1), a, b, ids.reshape(2, 3, 4))
        run = kernel.compile(jax.vmap(jax_moe.lora, (0, None, None, 0)), *operands)
        self.assertEqual(custom_calls(run), 1)
        y = np.asarray(run(*operands))
        self.assertEqual(y.shape, (2, 3, 4, 16))
        assert_rows_close(y.reshape(24, 16), oracle.lora(x, a, b, ids), kernel.tolerance(BF16))
