"""The documented limits, sizes far above the usual, and running out of memory."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_moe
import oracle
from cpu_processes import COMPILE_LAYER, output
from errors_test import array
from harness import BEST, BF16, F32, assert_rows_close, normal, on
from layers import Layer

WIDEST, MOST_EXPERTS = 1 << 27, 16384


def layer_of(tokens=4, top_k=2, experts=4, hidden=8, intermediate=8, layers=1):
    """A call and its arguments' shapes."""
    stack = (layers, experts)
    held = jax_moe.Experts(
        gate_up=array(*stack, hidden, 2 * intermediate), down=array(*stack, intermediate, hidden)
    )
    routing = array(tokens, top_k, dtype=np.int32), array(tokens, top_k, dtype=F32)
    return lambda *inputs: jax_moe.moe(*inputs, layer=0), array(tokens, hidden), held, *routing


def lora_of(adapters=2, rank=8, outputs=8):
    a, b = array(adapters, 8, rank), array(adapters, rank, outputs)
    return jax_moe.lora, array(4, 8), a, b, array(4, dtype=np.int32)


def ragged_dot_of(rows=4, inputs=8, outputs=8, groups=2):
    operands = array(rows, inputs), array(2, inputs, outputs), array(groups, dtype=np.int32)
    return lambda *arrays: jax_moe.ragged_dot(*arrays, group_offset=0), *operands


def grouped_gemm_of(outputs):
    return jax_moe.grouped_gemm, [array(4, 8)], [array(8, outputs)]


def route_of(experts):
    return lambda logits: jax_moe.route(logits, experts), array(4, experts)


class LimitsTest(parameterized.TestCase):
    @parameterized.parameters(
        (layer_of, "experts", MOST_EXPERTS),
        (layer_of, "hidden", WIDEST),
        (layer_of, "intermediate", WIDEST),
        (layer_of, "tokens", (2**31 - 1) // 2),
        (layer_of, "top_k", (2**31 - 1) // 4),
        (layer_of, "layers", (2**31 - 1) // 4),
        (lora_of, "adapters", MOST_EXPERTS),
        (lora_of, "rank", WIDEST),
        (lora_of, "outputs", WIDEST),
        (ragged_dot_of, "rows", 2**31 - 1),
        (ragged_dot_of, "groups", 2**31 - 1),
        (ragged_dot_of, "inputs", WIDEST),
        (ragged_dot_of, "outputs", WIDEST),
        (grouped_gemm_of, "outputs", WIDEST),
        (route_of, "experts", MOST_EXPERTS),
    )
    def test_one_past_the_limit_is_refused_while_tracing(self, call_of, size, limit):
        jax.eval_shape(*call_of(**{size: limit}))
        with self.assertRaisesRegex(ValueError, r"may have at most \d+ .*; got \d+"):
            jax.eval_shape(*call_of(**{size: limit + 1}))


class TenTimesTest(parameterized.TestCase):
    @on(BEST)
    def test_scratch_grows_with_the_slots_and_not_with_tokens_times_experts(self, kernel):
        def scratch(tokens, experts):
            compiled = kernel.compile(*layer_of(tokens, 8, experts, 2048, 768))
            return compiled.memory_analysis().temp_size_in_bytes

        usual = scratch(8192, 256)
        self.assertLess(scratch(81920, 256), 10.1 * usual)
        self.assertLess(scratch(8192, 2560), 1.5 * usual)
        self.assertLess(scratch(81920, 2560), 10.5 * usual)

    @on(BEST)
    def test_ten_times_the_usual_tokens_and_experts(self, kernel):
        rng, tokens, count = np.random.default_rng(0), 81_920, 2560
        layer = Layer(1, 8, count, 32, 16)
        experts, x = layer.inputs().experts, normal(rng, (tokens, layer.hidden), BF16)
        ids = rng.integers(count, size=(tokens, 8), dtype=np.int32)
        weights, sample = np.full(ids.shape, 0.35, F32), np.r_[0:tokens:499, tokens - 1]
        y = kernel.run(jax_moe.moe, x, experts, ids, weights)
        expected = oracle.moe(x[sample], experts, ids[sample], weights[sample])
        assert_rows_close(y[sample], expected, layer.tolerance(kernel))

    @on(
        BEST,
        {
            "most_experts_few": Layer(3, 8, MOST_EXPERTS, 16, 8),
            "most_experts_many": Layer(300, 8, MOST_EXPERTS, 16, 8),
            "top_3000": Layer(2, 3000, 64, 64, 16),
            "top_1000_of_one_token": Layer(1, 1000, 1000, 64, 16),
        },
    )
    def test_far_more_than_any_model(self, kernel, layer):
        layer.check(kernel)


class OutOfMemoryTest(parameterized.TestCase):
    @on(BEST)
    def test_a_result_beyond_any_memory_is_an_error(self, kernel):
        side = 1 << 24
        operands = np.ones((side, 1), BF16), np.ones((1, 1, side), BF16), np.int32([side])
        with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "(?i)exhausted|out of memory"):
            kernel.compile(jax_moe.ragged_dot, *operands)(*operands).block_until_ready()
        Layer().check(kernel)


class ExhaustedProcessTest(absltest.TestCase):
    def test_a_pool_that_cannot_get_memory_fails_the_call_and_recovers(self):
        source = """
            import re, resource
            jax.jit(lambda x: x + 1)(inputs.x).block_until_ready()
            used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
            before = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (used + (24 << 20), before[1]))
            try:
                run()
            except jax.errors.JaxRuntimeError:
                print("refused")
            resource.setrlimit(resource.RLIMIT_AS, before)
            print(run() == run() and np.frombuffer(run(), np.uint8).any())
        """
        printed = output(COMPILE_LAYER, source, JAX_MOE_NUM_THREADS="64")
        self.assertEqual(printed.split(), ["refused", "True"])
