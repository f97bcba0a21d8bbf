"""The primitives eagerly and under JAX's transformations."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from formats import DEFAULTS, plain
from harness import BEST, BF16, CPU, F32, PLAIN_JAX, assert_rows_close, custom_calls, normal, on
from layers import Inputs, Layer, both_orientations

LAYER = Layer(tokens=12, experts=8, biases="up down")
STACKED = LAYER.but(stack=(3,))


def in_batches(expected, *shape):
    return oracle.Expected(expected.values.reshape(*shape, -1), expected.scale.reshape(shape))


def split_tokens(inputs, *shape):
    x, ids, weights = (a.reshape(*shape, -1) for a in (inputs.x, inputs.ids, inputs.weights))
    return Inputs(x, inputs.experts, ids, weights)


class CallTest(parameterized.TestCase):
    @on(BEST, {"jit_enabled": False, "jit_disabled": True})
    def test_eager(self, kernel, disable_jit):
        x, experts, *_ = LAYER.inputs()
        logits = normal(np.random.default_rng(0), (12, 8), F32)
        with jax.disable_jit(disable_jit):
            routing = jax_moe.route(logits, 2)
            y = jax_moe.moe(x, experts, *routing)
        self.assertEqual(y.devices(), {kernel.device})
        expected = oracle.moe(x, experts, *oracle.route(logits, 2)[:2])
        assert_rows_close(y, expected, LAYER.tolerance(kernel))

    @on(CPU[:1])
    def test_new_values_do_not_recompile(self, _):
        inputs = STACKED.inputs()
        jax_moe.moe(*inputs, layer=0, expert_offset=1)
        with jax.no_tracing():
            y = jax_moe.moe(*inputs, layer=2, expert_offset=3)
        assert_rows_close(y, oracle.moe(*inputs, layer=2, expert_offset=3), 0.02)

    @on(BEST)
    def test_leading_axes(self, kernel):
        inputs = LAYER.inputs()
        expected, tolerance = oracle.moe(*inputs), LAYER.tolerance(kernel)
        y = kernel.run(jax_moe.moe, *split_tokens(inputs, 2, 3, 2))
        assert_rows_close(y, in_batches(expected, 2, 3, 2), tolerance)
        y = kernel.run(jax_moe.moe, inputs.x[0], inputs.experts, inputs.ids[0], inputs.weights[0])
        assert_rows_close(y[None], oracle.Expected(*(a[:1] for a in expected)), tolerance)

    @on([*BEST, PLAIN_JAX], {"tokens": LAYER.but(tokens=0), "slots": LAYER.but(top_k=0)})
    def test_no(self, kernel, layer):
        self.assertFalse(layer.check(kernel).any())

    @on(BEST)
    def test_no_experts_or_logits(self, kernel):
        inputs = LAYER.inputs()
        LAYER.check(kernel, inputs._replace(experts=jax.tree.map(lambda a: a[:0], inputs.experts)))
        routing = kernel.run(lambda logits: jax_moe.route(logits, 2), np.zeros((3, 0, 8), F32))
        self.assertEqual([array.shape for array in routing], [(3, 0, 2)] * 2)

    @on(CPU[:1], {name: np.dtype(name) for name in ("int8", "uint8", "uint32", "int64", "uint64")})
    def test_ids_of_any_integer_type_do_not_wrap(self, kernel, dtype):
        inputs = LAYER.inputs()
        ids = inputs.ids.astype(dtype)
        ids[::2] = np.iinfo(dtype).max - 1 if dtype.itemsize < 8 else (1 << 32) + 1
        inputs = inputs._replace(ids=ids, weights=inputs.weights.astype(BF16))
        assert_rows_close(jax_moe.moe(*inputs), oracle.moe(*inputs), LAYER.tolerance(kernel))
        with jax.enable_x64():
            LAYER.check(kernel, inputs)

    @on(CPU[:1])
    def test_offsets_do_not_wrap(self, _):
        for offset in (1 << 32, -(1 << 32), np.int64(1 << 32), 1 << 70):
            self.assertFalse(np.asarray(jax_moe.moe(*LAYER.inputs(), expert_offset=offset)).any())

    @on([*BEST, PLAIN_JAX])
    def test_x64(self, kernel):
        x, experts, *_ = STACKED.inputs()
        logits = np.random.default_rng(0).standard_normal((12, 8))
        options = {"score": "sigmoid", "num_groups": 2, "bias": np.linspace(0, 1, 8)}

        def block(x, experts, logits, layer):
            routing = jax_moe.route(logits, 2, **options)
            return routing, jax_moe.moe(x, experts, *routing, layer=layer, expert_offset=1)

        with jax.enable_x64():
            routing, y = kernel.run(block, x, experts, logits, np.int64(1))
        self.assertEqual([a.dtype for a in (*routing, y)], [np.int32, F32, BF16])
        ids, weights, _ = oracle.route(logits, 2, **options)
        expected = oracle.moe(x, experts, ids, weights, expert_offset=1, layer=1)
        assert_rows_close(y, expected, LAYER.tolerance(kernel))

    def test_eval_shape(self):
        y = jax.eval_shape(jax_moe.moe, *split_tokens(LAYER.inputs(), 3, 4))
        self.assertEqual((y.shape, y.dtype), ((3, 4, LAYER.hidden), BF16))

    def test_tpu_lowering_is_plain_jax(self):
        def block(x, experts):
            return jax_moe.moe(x, experts, *jax_moe.route(x[:, :8], 2))

        lowered = jax.jit(block).trace(*LAYER.inputs()[:2]).lower(lowering_platforms=("tpu",))
        self.assertIn("ragged_dot", lowered.as_text())
        self.assertNotIn("custom_call @jax_moe", lowered.as_text())

    @on(CPU[:1])
    def test_grad_around_a_stopped_call(self, _):
        inputs = LAYER.but(dtype=F32).inputs()

        def scaled(scale):
            x = jax.lax.stop_gradient(inputs.x * scale)
            return scale * jax_moe.moe(x, *inputs[1:])[0, 0]

        self.assertAlmostEqual(jax.grad(scaled)(1.0), oracle.moe(*inputs).values[0, 0], places=4)


class VmapTest(parameterized.TestCase):
    @on(BEST)
    def test_tokens_fold_into_one_call(self, kernel):
        inputs = LAYER.inputs()
        inputs.weights[:] = inputs.weights[0]
        x, experts, ids, weights = split_tokens(inputs, 2, 3, 2)
        args = (x.swapaxes(0, 2), experts, ids, weights[0, 0])
        inner = jax.vmap(jax_moe.moe, (1, None, 0, None))
        outer = jax.vmap(inner, (2, None, 0, None))
        run = kernel.compile(outer, *args)
        self.assertEqual(custom_calls(run), 1)
        self.assertNotIn(" while(", run.as_text())
        expected = in_batches(oracle.moe(*inputs), 2, 3, 2)
        assert_rows_close(run(*args), expected, LAYER.tolerance(kernel))

    @on(BEST)
    def test_experts(self, kernel):
        inputs = STACKED.inputs()
        y = kernel.run(jax.vmap(jax_moe.moe, (None, 0, None, None)), *inputs)
        expected = oracle.stack(oracle.moe(*inputs, layer=i) for i in range(3))
        assert_rows_close(y, expected, LAYER.tolerance(kernel))

    @on(BEST)
    def test_experts_and_their_layers(self, kernel):
        x, experts, *routing = LAYER.but(stack=(3, 2)).inputs()
        mapped = jax.vmap(lambda experts, layer: jax_moe.moe(x, experts, *routing, layer=layer))
        y = kernel.run(mapped, experts, np.int32([2, 1, 0]))
        self.assertFalse(y[0].any())
        for member, layer in ((1, 1), (2, 0)):
            own = jax.tree.map(lambda a, member=member: a[member], experts)
            expected = oracle.moe(x, own, *routing, layer=layer)
            assert_rows_close(y[member], expected, LAYER.tolerance(kernel))

    @on(BEST)
    def test_one_bias_and_the_offset(self, kernel):
        x, experts, *routing = LAYER.inputs()
        biases = normal(np.random.default_rng(0), (3, *experts.down_bias.shape), F32)

        def layer(moe, bias, offset):
            biased = jax_moe.Experts(**vars(experts) | {"down_bias": bias})
            return moe(x, biased, *routing, expert_offset=offset)

        y = kernel.run(jax.vmap(functools.partial(layer, jax_moe.moe)), biases, np.arange(3))
        expected = oracle.stack(layer(oracle.moe, bias, i) for i, bias in enumerate(biases))
        assert_rows_close(y, expected, LAYER.tolerance(kernel))

    @on(BEST, {"logits": None, "logits_and_bias": 0})
    def test_route(self, kernel, bias_axis):
        rng = np.random.default_rng(0)
        logits, biases = normal(rng, (5, 3, 16), F32), normal(rng, (3, 16), F32)
        if bias_axis is None:
            biases[:] = biases[0]
        mapped = jax.vmap(lambda a, bias: jax_moe.route(a, 4, bias=bias), (1, bias_axis))
        ids, weights = kernel.run(mapped, logits, biases[0] if bias_axis is None else biases)
        for i, bias in enumerate(biases):
            expected = oracle.route(logits[:, i], 4, bias=bias)
            np.testing.assert_array_equal(ids[i], expected[0])
            np.testing.assert_allclose(weights[i], expected[1], rtol=1e-5)


def every_layer(x, experts, ids, weights, offset=0):
    def step(_, layer):
        return None, jax_moe.moe(x, experts, ids, weights, layer=layer, expert_offset=offset)

    return jax.lax.scan(step, None, jnp.arange(len(experts.down)))[1]


class ShardMapTest(parameterized.TestCase):
    FORMS = {"checked": (True, None), "unchecked": (False, None)} | {
        format: (True, format) for format in DEFAULTS
    }

    @on([*BEST, PLAIN_JAX], FORMS)
    def test_scan_then_psum(self, kernel, form):
        check_vma, format = form
        devices = jax.devices(kernel.device.platform)[:4]
        mesh = jax.sharding.Mesh(np.array(devices), ("experts",))
        x, experts, *_ = STACKED.but(dtype=F32, bias_dtype=F32).inputs()
        experts = jax.device_get(experts.quantize(format)) if format else experts
        logits = normal(np.random.default_rng(0), (12, 8), F32)

        def shard(x, experts, logits):
            offset = jax.lax.axis_index("experts") * experts.down.shape[1]
            y = every_layer(x, experts, *jax_moe.route(logits, 2), offset)
            self.assertEqual(
                jax.typeof(y).manual_axis_type.varying, {"experts"} if check_vma else set()
            )
            return jax.lax.psum(y, "experts")

        specs = (jax.P(), jax.P(None, "experts"), jax.P())
        sharded = jax.shard_map(
            shard, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=check_vma
        )
        routing = oracle.route(logits, 2)[:2]
        expected = oracle.stack(oracle.moe(x, plain(experts), *routing, layer=i) for i in range(3))
        assert_rows_close(kernel.run(sharded, x, experts, logits), expected, kernel.tolerance(F32))

    def test_eager_over_tokens(self):
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("tokens",))
        inputs, rows = LAYER.inputs(), jax.P("tokens")
        specs = (rows, jax.P(), rows, rows)
        y = jax.shard_map(jax_moe.moe, mesh=mesh, in_specs=specs, out_specs=rows)(*inputs)
        assert_rows_close(y, oracle.moe(*inputs), LAYER.tolerance(CPU[0]))


class InPlaceTest(parameterized.TestCase):
    WIDE = Layer(tokens=1, experts=64, hidden=256, intermediate=256)
    WAYS = {
        "call": (WIDE, jax_moe.moe),
        "static_layer": (WIDE.but(stack=(2,)), functools.partial(jax_moe.moe, layer=1)),
        "scan": (WIDE.but(stack=(2,), matrices="gate_up"), every_layer),
        "vmap": (WIDE.but(stack=(2,)), jax.vmap(jax_moe.moe, (None, 0, None, None))),
    }

    @on(BEST, WAYS)
    def test_weights_are_not_copied(self, kernel, way):
        layer, function = way
        for variant in both_orientations({"": layer}).values():
            compiled = kernel.compile(function, *variant.inputs())
            self.assertEqual(custom_calls(compiled), 1)
            makers = re.findall(r"= bf16\[[\d,]*64,\d{3},\d{3}\]\S* ([\w-]+)\(", compiled.as_text())
            self.assertIn("parameter", makers)
            self.assertContainsSubset(makers, ["parameter", "bitcast", "get-tuple-element"])
