"""Arrays and intermediates of more than 2**31 elements, on the kernels fast enough for them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from draws import in_format
from harness import BF16, CPU, CUDA, assert_rows_close, normal, on
from layers import Layer, skewed_routing
from stacks import FORMATS, Stack

FAST = CUDA + [kernel for kernel in CPU if kernel.name == "amx"]
# Prime, so that an offset that wraps at a power of two lands on other values.
PERIOD = 7


class Periodic:
    """An array whose leading axis repeats `base`; only the device ever holds all of it."""

    def __init__(self, base, length):
        self.base, self.shape = base, (length, *base.shape[1:])

    def __getitem__(self, index):
        return self.base[index % PERIOD]

    def expand(self, base):
        return base[jnp.arange(self.shape[0]) % PERIOD]


class LargeTest(parameterized.TestCase):
    @on(FAST, {"plain": None, **FORMATS})
    def test_slots_times_hidden(self, kernel, kind):
        layer = Layer(PERIOD, 8, 16, 7168, 64, transposed=True)
        (base, experts, *_), exact = in_format(layer, kind)
        x = Periodic(base, 56_000)
        ids, weights = skewed_routing(np.random.default_rng(0), 56_000, 8, 16)
        sample = np.r_[0:56_000:1999, 55_990:56_000]
        y = kernel.run(
            lambda base, *rest: jax_moe.moe(x.expand(base), *rest)[sample],
            *(base, experts, ids, weights),
        )
        expected = oracle.moe(x[sample], exact, ids[sample], weights[sample])
        assert_rows_close(y, expected, layer.tolerance(kernel))

    def check_many_experts(self, kernel, base, exact, count, transposed):
        """`count` square matrices, which repeat `base`; `exact` is `base` for the oracle."""
        rng, stack = np.random.default_rng(0), Periodic(exact, count)
        x = normal(rng, (1100, stack.shape[1]), BF16)
        ids = rng.choice([0, 4100, 8191, 8192, 8250, count - 1], (len(x), 2)).astype(np.int32)
        weights = np.ones(ids.shape, np.float32)

        def experts(array):
            return jax_moe.Experts(gate=array, up=array, down=array, transposed=transposed)

        def few_and_many(base, *tokens):
            held = experts(jax.tree.map(stack.expand, base))
            few = jax.tree.map(lambda array: array[:9], tokens)
            return [jax_moe.moe(x, held, *routing) for x, *routing in (few, tokens)]

        expected = oracle.moe(x, experts(stack), ids, weights)
        for y in kernel.run(few_and_many, base, x, ids, weights):
            prefix = oracle.Expected(*(array[: len(y)] for array in expected))
            assert_rows_close(y, prefix, kernel.tolerance(BF16))

    @on(FAST, {"in_out": False, "out_in": True})
    def test_experts_times_matrix(self, kernel, transposed):
        base = normal(np.random.default_rng(1), (PERIOD, 512, 512), BF16, 512**-0.5)
        self.check_many_experts(kernel, base, base, 8300, transposed)

    @on(FAST, FORMATS)
    def test_quantized_experts_times_matrix(self, kernel, kind):
        """Even at 4 bits, the last experts lie beyond 2**31 bytes."""
        stack = Stack(kind, PERIOD, 640, 640)
        self.check_many_experts(kernel, stack.stored(), stack.exact(), 11_000, transposed=True)

    @on(FAST)
    def test_ragged_rows_times_width(self, kernel):
        rng, rows, width = np.random.default_rng(0), 300_000, 7200
        lhs = Periodic(normal(rng, (PERIOD, width), BF16), rows)
        rhs = normal(rng, (2, width, 64), BF16, width**-0.5)
        sizes, sample = np.int32([rows - 5, 5]), np.r_[0:rows:29_989, rows - 10 : rows]

        def there_and_back(base, rhs, sizes):
            narrow = jax_moe.ragged_dot(lhs.expand(base), rhs, sizes)
            return narrow[sample], jax_moe.ragged_dot(narrow, rhs, sizes, transposed=True)[sample]

        narrow, wide = kernel.run(there_and_back, lhs.base, rhs, sizes)
        sizes, tolerance = np.int32([len(sample) - 5, 5]), kernel.tolerance(BF16)
        assert_rows_close(narrow, oracle.ragged_dot(lhs[sample], rhs, sizes), tolerance)
        assert_rows_close(wide, oracle.ragged_dot(narrow, rhs, sizes, transposed=True), tolerance)
