"""`offload`: its results wherever each expert runs, its arguments, and `hot_experts`."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from draws import hard_routings
from formats import DEFAULTS, plain
from harness import (
    BEST,
    CPU,
    CUDA,
    F16,
    F32,
    PLAIN_JAX,
    assert_rows_close,
    assert_same_bits,
    custom_calls,
    on,
)
from jax_moe import _offload_call
from jax_moe._operands import Held, Tokens
from layers import Layer

LAYER = Layer(experts=8)
STACK = LAYER.but(stack=(3,), biases="up down")
HOT = [5, 0, 2]
# Chunks, their size, and the CPU's costs of an expert and of a row.
STREAMS = {"cpu": (0, 1, 0.0, 0.0), "shared": (3, 2, 0.5, 0.1), "streamed": (4, 2, 9.0, 0.0)}
FORMS = {
    "fused_biased": LAYER.but(matrices="gate_up", biases="gate up down", dtype=F16),
    "fused_transposed": LAYER.but(matrices="gate_up", transposed=True, weight_on_input=True),
    "odd_ungated": LAYER.but(matrices="up", hidden=37, intermediate=19, top_k=1, biases="up"),
    "float32": LAYER.but(dtype=F32, hidden=50, biases="down", bias_dtype=F32),
    "one_token": LAYER.but(tokens=1, top_k=4),
    "long": LAYER.but(tokens=2500, hidden=256),
}


@contextlib.contextmanager
def streaming(name):
    """Overrides the choice, which on a CPU is never to stream."""
    choose = _offload_call.plan

    def plan(*args):
        return _offload_call.Plan(*STREAMS[name], choose(*args).patience)

    with mock.patch.object(_offload_call, "plan", plan):
        yield


def offloaded(layer, on_gpu=HOT):
    inputs = layer.inputs()
    return inputs._replace(experts=jax_moe.offload(inputs.experts, on_gpu=on_gpu))


def check(kernel, layer, inputs, /, **traced):
    options = {"weight_on_input": layer.weight_on_input}
    y = kernel.run(lambda a, traced: jax_moe.moe(*a, **options, **traced), inputs, traced)
    experts = plain(jax.device_get(inputs.experts.host))
    expected = oracle.moe(*inputs._replace(experts=experts), **options, **traced)
    assert y.dtype == layer.dtype
    assert_rows_close(y, expected, layer.tolerance(kernel))
    return y


class ResultsTest(parameterized.TestCase):
    @on(BEST, {name: name for name in STREAMS})
    def test_core_path_with_none_some_or_all_hot(self, kernel, stream):
        for on_gpu in ((), HOT, range(8)):
            with streaming(stream):
                check(kernel, LAYER, offloaded(LAYER, on_gpu))

    @on(BEST, FORMS)
    def test_forms(self, kernel, layer):
        check(kernel, layer, inputs := offloaded(layer))
        with streaming("shared"):
            check(kernel, layer, inputs)

    @on(BEST, DEFAULTS)
    def test_quantized(self, kernel, kind):
        layer = LAYER.but(matrices="gate_up", hidden=256, intermediate=192)
        inputs = layer.inputs()
        with jax.default_device(CPU[0].device):  # Which compiles `quantize` sooner.
            quantized = jax.device_get(inputs.experts.quantize(kind[0]))
        experts = jax_moe.offload(quantized, on_gpu=HOT)
        for stream in ("cpu", "shared"):
            with streaming(stream):
                check(kernel, layer, inputs._replace(experts=experts))

    @on([PLAIN_JAX])
    def test_without_kernels(self, kernel):
        check(kernel, LAYER, offloaded(LAYER))

    @on(BEST, {name: name for name in STREAMS})
    def test_a_layer_and_an_offset(self, kernel, stream):
        inputs = offloaded(STACK, [[0, 1], [7, 3], [2, 1]])
        with streaming(stream):
            check(kernel, STACK, inputs, layer=np.int32(1), expert_offset=np.int32(2))
            y = kernel.run(lambda a, layer: jax_moe.moe(*a, layer=layer), inputs, np.int32(3))
        np.testing.assert_array_equal(y, 0)

    @on(BEST)
    def test_padding_nans_and_a_bad_index_stay_in_their_places(self, kernel):
        inputs = offloaded(LAYER)
        inputs.ids[:3], inputs.ids[3, 0] = -1, 99
        inputs.x[[0, 5]], inputs.weights[1] = np.nan, np.inf
        index = jnp.asarray([3, -7, 2, 2**30, -1, 0, -1, -1])
        experts = dataclasses.replace(inputs.experts, hot_index=index)
        with streaming("shared"):
            check(kernel, LAYER, inputs._replace(experts=experts))

    @on(BEST, {name: name for name in STREAMS})
    def test_one_program_on_hard_routings(self, kernel, stream):
        for tokens in (10, 300):
            layer = LAYER.but(tokens=tokens, top_k=4)
            inputs, exact = offloaded(layer), layer.inputs().experts
            with streaming(stream):
                run = kernel.compile(jax_moe.moe, *inputs, xla_gpu_graph_min_graph_size=1)
            for x, *routing in hard_routings(inputs, layer.experts):
                y = run(x, inputs.experts, *routing)
                assert_rows_close(y, oracle.moe(x, exact, *routing), layer.tolerance(kernel))

    @on(BEST)
    def test_hot_experts_are_read_from_their_copies(self, kernel):
        inputs = offloaded(LAYER)
        marked = jax.tree.map(lambda array: array * np.nan, inputs.experts.hot)
        experts = dataclasses.replace(inputs.experts, hot=marked)
        y = kernel.run(jax_moe.moe, *inputs._replace(experts=experts))
        np.testing.assert_array_equal(np.isnan(y).any(1), np.isin(inputs.ids, HOT).any(1))

    @on(BEST)
    def test_streamed_experts_never_reach_the_worker(self, kernel):
        def cpu_calls(stream):
            before = jax_moe.cpu_stats()
            with streaming(stream):
                check(kernel, LAYER, offloaded(LAYER, ()))
            return (jax_moe.cpu_stats() - before).stages["sort"].times

        # On a CPU each chunk is one more call of them.
        self.assertEqual(cpu_calls("cpu"), 1)
        self.assertEqual(cpu_calls("streamed"), 0 if kernel in CUDA else 5)

    @on(BEST)
    def test_new_hot_experts_keep_the_host_memory_and_the_program(self, kernel):
        inputs = offloaded(LAYER)
        compiled = kernel.compile(jax_moe.moe, *inputs)
        again = inputs._replace(experts=jax_moe.offload(inputs.experts, on_gpu=[1, 7, 4]))
        self.assertIs(again.experts.host.down, inputs.experts.host.down)
        self.assertEqual(again.experts.host.down.sharding.memory_kind, "pinned_host")
        assert_same_bits(again.experts.hot.down, LAYER.inputs().experts.down[[1, 7, 4]])
        assert_rows_close(compiled(*again), oracle.moe(*LAYER.inputs()), LAYER.tolerance(kernel))

    @on(BEST, {name: name for name in STREAMS})
    def test_a_scan_reads_the_weights_in_place(self, kernel, stream):
        layer = STACK.but(experts=32, hidden=256, intermediate=256)
        inputs = offloaded(layer)

        def every_layer(inputs):
            return jax.lax.map(lambda n: jax_moe.moe(*inputs, layer=n), jnp.arange(3))

        with streaming(stream):
            compiled = kernel.compile(every_layer, inputs)
        expected = oracle.stack(oracle.moe(*layer.inputs(), layer=n) for n in range(3))
        assert_rows_close(compiled(inputs), expected, layer.tolerance(kernel))
        temporary = compiled.memory_analysis().temp_size_in_bytes
        self.assertLess(temporary, inputs.experts.host.down.nbytes // 3)

    @on(BEST)
    def test_vmap_is_one_call_and_eager_calls_agree(self, kernel):
        x, experts, ids, weights = offloaded(LAYER.but(tokens=20))
        batched = [array.reshape(4, 5, -1) for array in (x, ids, weights)]
        mapped = jax.vmap(lambda e, x, *routing: jax_moe.moe(x, e, *routing), (None, 0, 0, 0))
        compiled = kernel.compile(mapped, experts, *batched)
        self.assertEqual(custom_calls(compiled), 1)
        eager = jax_moe.moe(x, experts, ids, weights)
        assert_same_bits(compiled(experts, *batched).reshape(x.shape), eager)

    @on(BEST)
    def test_no_tokens(self, kernel):
        self.assertEqual(kernel.run(jax_moe.moe, *offloaded(LAYER.but(tokens=0))).shape, (0, 128))

    @on(CUDA[:1], {name: name for name in STREAMS})
    def test_a_graph_replays_with_new_tokens(self, kernel, stream):
        inputs = offloaded(LAYER)
        with streaming(stream):
            compiled = kernel.compile(jax_moe.moe, *inputs, xla_gpu_graph_min_graph_size=1)
        for seed in range(5):
            new = LAYER.but(seed=seed).inputs()._replace(experts=LAYER.inputs().experts)
            y = compiled(*new._replace(experts=inputs.experts))
            assert_rows_close(y, oracle.moe(*new), LAYER.tolerance(kernel))

    @on(CUDA[:1])
    def test_host_experts_that_moved_to_the_device_are_an_error(self, kernel):
        inputs = LAYER.inputs()
        moved = jax_moe.Offloaded(jax.device_put(inputs.experts))
        with self.assertRaisesRegex(Exception, "left pinned host memory"):
            kernel.run(jax_moe.moe, *inputs._replace(experts=moved))


class PlanTest(parameterized.TestCase):
    @parameterized.parameters(
        ("amx", 16, 1, 0, 1),
        ("amx", 16, 1, 64, 0),
        ("amx", 32, 1, 0, 0),
        ("amx", 16, 256, 0, 3),
        ("amx", 16, 4096, 0, 19),
        ("amx", 16, 4096, 64, 10),
        ("amx", 16, 4096, 128, 0),
        ("avx2", 16, 256, 0, 19),
        ("amx", 2, 1, 0, 2),
    )
    def test_streams_when_the_cpu_is_the_limit(self, kernel, threads, tokens, hot, chunks):
        def array(*shape):
            return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

        def qwen(count):
            return jax_moe.Experts(
                gate_up=array(1, count, 2048, 1536), down=array(1, count, 768, 2048)
            )

        placed = _offload_call.Placed(Held(qwen(128)), qwen(hot) if hot else None, None)
        rows = Tokens(array(tokens, 2048), array(tokens, 8), None)
        machine = {"kernel": kernel, "threads": threads}
        with mock.patch.object(_offload_call._CPU, "info", return_value=machine):
            self.assertEqual(_offload_call.plan(48e9, rows, placed).chunks, chunks)
            self.assertEqual(_offload_call.plan(None, rows, placed).chunks, 0)


class ArgumentsTest(parameterized.TestCase):
    @parameterized.parameters(
        (LAYER, [8], ValueError, "from 0 to 7; got 8"),
        (LAYER, [-1], ValueError, "from 0 to 7; got -1"),
        (STACK, [[0, 1], [2, 2], [0, 1]], ValueError, "once; got 2 twice"),
        (LAYER, 3, ValueError, r"shape \[n\]; got \(\)"),
        (STACK, [[0], [1]], ValueError, r"\[n\] or \[3, n\]; got \(2, 1\)"),
        (LAYER, [True] * 8, TypeError, "integers.*got bool"),
    )
    def test_bad_indices(self, layer, on_gpu, error, message):
        with self.assertRaisesRegex(error, f"on_gpu must .*{message}"):
            offloaded(layer, on_gpu)

    def test_bad_experts(self):
        experts = LAYER.inputs().experts
        with self.assertRaisesRegex(TypeError, "must be a jax_moe.Experts; got dict"):
            jax_moe.offload({})
        with self.assertRaisesRegex(ValueError, r"experts.up must start with the axes \(8,\)"):
            jax_moe.offload(dataclasses.replace(experts, up=experts.up[:4]))
        with self.assertRaisesRegex(TypeError, "outside jit"):
            jax.jit(jax_moe.offload)(experts)

    def test_hot_experts_of_another_form(self):
        inputs = offloaded(LAYER)
        other = offloaded(LAYER.but(intermediate=32)).experts.hot
        with self.assertRaisesRegex(ValueError, "experts.hot must be some of experts.host"):
            jax_moe.moe(*inputs._replace(experts=dataclasses.replace(inputs.experts, hot=other)))

    def test_the_limit_on_pinned_memory_is_named(self):
        full = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory")
        with (
            mock.patch.object(jax, "device_put", side_effect=full),
            self.assertRaisesRegex(MemoryError, "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"),
        ):
            offloaded(LAYER)

    @on(CPU[:1])
    def test_export(self, kernel):
        inputs = tuple(offloaded(LAYER))
        exported = jax.export.export(
            jax.jit(jax_moe.moe),
            platforms=["cpu"],
            disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jax_moe_offloaded_moe")],
        )(*inputs)
        restored = jax.export.deserialize(exported.serialize())
        assert_same_bits(restored.call(*inputs), kernel.run(jax_moe.moe, *inputs))

    def test_hot_experts_are_the_busiest_that_fit(self):
        experts, size = LAYER.inputs().experts, 3 * 128 * 64 * 2
        counts = np.array([1, 9, 0, 4, 9, 0, 5, 0], np.uint32)
        for budget, expected in ((size - 1, []), (3.5 * size, [1, 4, 6])):
            self.assertEqual(jax_moe.hot_experts(counts, experts, budget).tolist(), expected)
        self.assertLen(jax_moe.hot_experts(counts, experts, 1e12), 8)

        shapes = jax.eval_shape(
            lambda e: e.quantize("int4"), LAYER.but(stack=(2,)).inputs().experts
        )
        chosen = jax_moe.hot_experts(np.stack([counts, counts[::-1]]), shapes, 1.2 * size)
        self.assertEqual(chosen.tolist(), [[1, 4], [3, 6]])
        with self.assertRaisesRegex(ValueError, r"counts must have shape \(2, 8\)"):
            jax_moe.hot_experts(counts, shapes, size)
        with self.assertRaisesRegex(ValueError, "budget must be at least 0"):
            jax_moe.hot_experts(counts, experts, -1)
