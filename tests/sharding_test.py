"""Sharded operands under `jit`, on 8 host devices."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import jax_moe
import oracle
from harness import CPU, F32, PLAIN_JAX, assert_rows_close, custom_calls, normal, on
from layers import Inputs, Layer
from meshes import AUTO, EXPLICIT, collectives, expert_specs, mesh_of, place

# One device's share of a matrix is larger than anything that tokens need sent.
LAYER = Layer(tokens=8, experts=8, hidden=64, intermediate=48, dtype=F32, biases="gate up down")
FUSED = LAYER.but(matrices="gate_up")
TOLERANCE = LAYER.tolerance(CPU[0])
KINDS = {"auto": AUTO, "explicit": EXPLICIT}
SUM, GATHER = {"all-reduce"}, {"all-gather", "reduce-scatter"}


class Layout(NamedTuple):
    """The mesh axes, among a of 4 devices and b of 2, that divide each axis."""

    sends: set
    tokens: Any = None
    e: Any = None
    i: Any = None
    layer: Layer = LAYER


LAYOUTS = {
    "tokens": Layout(set(), tokens=("a", "b")),
    "experts": Layout(SUM, e=("b", "a")),
    "intermediate": Layout(SUM, i="a"),
    "both_out_in": Layout(SUM, e="a", i="b", layer=LAYER.but(transposed=True)),
    "ungated_weight_on_input": Layout(
        SUM, i="b", layer=LAYER.but(matrices="up", biases="up down", weight_on_input=True)
    ),
    "tokens_beside_experts": Layout(SUM, tokens="b", e="a"),
    "tokens_with_experts": Layout(GATHER, tokens=("a", "b"), e="a"),
    "tokens_with_intermediate": Layout(GATHER | SUM, tokens="b", e="a", i="b"),
    "fused_experts": Layout(SUM, e="a", layer=FUSED),
    "fused_intermediate": Layout(SUM | {"collective-permute"}, e="b", i="a", layer=FUSED),
    "fused_out_in_with_tokens": Layout(
        GATHER | {"collective-permute"}, ("a", "b"), i=("b", "a"), layer=FUSED.but(transposed=True)
    ),
}


def sharded(mesh, inputs, tokens=None, **axes):
    rows = P(tokens)
    return place(mesh, inputs, Inputs(rows, expert_specs(inputs.experts, **axes), rows, rows))


def of_each_kind(cases):
    return {
        f"{name}_{k}": (case, kind) for name, case in cases.items() for k, kind in KINDS.items()
    }


@pytest.mark.filterwarnings("error")
class MoeTest(parameterized.TestCase):
    def check(self, kernel, function, args, expected, sends=None):
        compiled = kernel.compile(function, *args)
        y = compiled(*args)
        assert_rows_close(y, expected, TOLERANCE)
        sent = collectives(compiled)
        self.assertLess(max((size for _, size in sent), default=0), 64 * 48)
        if sends is not None:
            self.assertEqual({kind for kind, _ in sent}, sends)
        return y, compiled

    @on(CPU[:1], of_each_kind(LAYOUTS))
    def test_layout(self, kernel, case):
        (sends, tokens, e, i, layer), kind = case
        inputs, options = layer.inputs(), {"weight_on_input": layer.weight_on_input}
        inputs.ids[0] = -1, 8
        args = sharded(mesh_of(kind, a=4, b=2), inputs, tokens, e=e, i=i)
        function = functools.partial(jax_moe.moe, **options)
        y, compiled = self.check(kernel, function, args, oracle.moe(*inputs, **options), sends)
        self.assertTrue(y.sharding.is_equivalent_to(args.x.sharding, 2))
        self.assertEqual(custom_calls(compiled), 2 if "collective-permute" in sends else 1)
        makers = re.findall(r"= f32\[(?:\d+,){2,}\d+\]\S* ([\w-]+)\(.*", compiled.as_text())
        self.assertNotIn("copy", makers)

    @on([PLAIN_JAX], of_each_kind({"separate": LAYER, "fused": FUSED}))
    def test_plain_jax(self, kernel, case):
        layer, kind = case
        inputs = layer.inputs()
        args = sharded(mesh_of(kind, a=4, b=2), inputs, "a", e="a", i="b")
        self.check(kernel, jax_moe.moe, args, oracle.moe(*inputs))

    @on(CPU[:1], KINDS)
    def test_fused_over_an_odd_number_of_devices(self, kernel, kind):
        inputs = FUSED.inputs()
        args = sharded(mesh_of(kind, a=3), inputs, i="a")
        self.check(kernel, jax_moe.moe, args, oracle.moe(*inputs))

    @on(CPU[:1], KINDS | {"mixed": (EXPLICIT, AUTO)})
    def test_routed_batch_of_sequences_under_set_mesh(self, kernel, kind):
        x, experts, *_ = LAYER.inputs()
        router = normal(np.random.default_rng(0), (64, 8), F32, 0.2)
        y = oracle.moe(x, experts, *oracle.route(x @ router, 2)[:2], expert_offset=1)
        expected = oracle.Expected(y.values.reshape(2, 4, 64), y.scale.reshape(2, 4))
        mesh = mesh_of(kind, a=4, b=2)
        specs = (P("b", "a"), expert_specs(experts, e="a", i="b"), P())
        args = place(mesh, (x.reshape(2, 4, 64), experts, router), specs)

        def block(x, experts, router):
            return jax_moe.moe(x, experts, *jax_moe.route(x @ router, 2), expert_offset=1)

        with jax.set_mesh(mesh):
            self.check(kernel, block, args, expected, GATHER)
            assert_rows_close(block(*args), expected, TOLERANCE)

    @on(
        CPU[:1],
        of_each_kind({"whole": (LAYER, None), "divided": (LAYER, "b"), "fused": (FUSED, None)}),
    )
    def test_scan_over_layers(self, kernel, case):
        (layer, layers), kind = case
        inputs = layer.but(stack=(2,)).inputs()
        args = sharded(mesh_of(kind, a=2, b=2, c=2), inputs, e="a", i="c", layers=(layers,))

        def every_layer(*args):
            return jax.lax.map(lambda layer: jax_moe.moe(*args, layer=layer), jnp.arange(2))

        expected = oracle.stack(oracle.moe(*inputs, layer=layer) for layer in range(2))
        self.check(kernel, every_layer, args, expected)

    @on(CPU[:1], KINDS)
    def test_vmap_over_sharded_tokens(self, kernel, kind):
        inputs = LAYER.inputs()
        args = sharded(mesh_of(kind, a=4, b=2), inputs, "b", e="a")
        mapped = jax.vmap(jax_moe.moe, (0, None, 0, 0))
        self.check(kernel, mapped, args, oracle.moe(*inputs), SUM)

    @on(CPU[:1], KINDS)
    def test_hidden_axis_is_gathered(self, _, kind):
        inputs = LAYER.inputs()
        specs = jax.tree.map(lambda array: P(*[None] * (array.ndim - 1), "a"), inputs)
        args = place(mesh_of(kind, a=2), inputs, specs)
        assert_rows_close(jax_moe.moe(*args), oracle.moe(*inputs), TOLERANCE)

    @on(CPU[:1], {f"seed{seed}": seed for seed in range(8)})
    def test_any_sharding_of_each_operand(self, kernel, seed):
        rng = np.random.default_rng(seed)

        def any_spec(array):
            axes = [() for _ in array.shape]
            for name in rng.permutation(3):
                axis = rng.integers(array.ndim)
                if array.shape[axis] % (2 << len(axes[axis])) == 0:
                    axes[axis] += ("abc"[name],)
            return P(*(names or None for names in axes))

        layer = (LAYER, FUSED)[seed % 2].but(intermediate=6, transposed=seed > 3, stack=(2,))
        inputs, options = layer.inputs(), {"layer": 1, "expert_offset": 1}
        mesh = mesh_of(tuple((AUTO, EXPLICIT)[i] for i in rng.integers(2, size=3)), a=2, b=2, c=2)
        args = place(mesh, inputs, jax.tree.map(any_spec, inputs))
        y = kernel.run(functools.partial(jax_moe.moe, **options), *args)
        assert_rows_close(y, oracle.moe(*inputs, **options), TOLERANCE)

    @on(CPU[:1])
    def test_shardings_named_only_inside_the_program(self, kernel):
        """Neither 7 tokens nor 6 experts divide evenly."""
        inputs = LAYER.but(tokens=7, experts=6).inputs()
        mesh = mesh_of(a=4, b=2)
        specs = Inputs(P("b"), expert_specs(inputs.experts, e="a", i="b"), P("b"), P("b"))
        shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)

        def layer(inputs):
            return jax_moe.moe(*jax.lax.with_sharding_constraint(inputs, shardings))

        assert_rows_close(kernel.run(layer, inputs), oracle.moe(*inputs), TOLERANCE)

    @on(CPU[:1], KINDS)
    def test_nothing_sharded_under_set_mesh(self, kernel, kind):
        with jax.set_mesh(mesh_of(kind, a=2)):
            LAYER.check(kernel)

    def test_options_are_in_the_program(self):
        """The compilation cache may be told to ignore the partitioner's address."""
        texts = set()
        for activation in ("relu", "gelu"):
            args = sharded(mesh_of(a=2), LAYER.but(activation=activation).inputs(), e="a")
            text = jax.jit(jax_moe.moe).lower(*args).as_text()
            texts.add(re.sub(r'backend_config = "\d+"', "", text))
        self.assertLen(texts, 2)


class PartlyManualTest(parameterized.TestCase):
    def compile(self, kind):
        mesh, inputs = mesh_of(kind, a=4, b=2), LAYER.inputs()
        args, rows = sharded(mesh, inputs, "b", e="a"), P("b")
        layer = jax.shard_map(
            jax_moe.moe,
            mesh=mesh,
            in_specs=(rows, P(), rows, rows),
            out_specs=rows,
            axis_names={"b"},
        )
        with jax.set_mesh(mesh):
            compiled = jax.jit(layer).lower(*args).compile()
            assert_rows_close(compiled(*args), oracle.moe(*inputs), TOLERANCE)
        return compiled

    @pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="shard_map itself gathers them")
    def test_explicit_axes_stay_sharded(self):
        self.assertEqual(collectives(self.compile(EXPLICIT)), [("all-reduce", 4 * 64)])

    def test_automatic_axes_warn(self):
        with self.assertWarnsRegex(UserWarning, "jax_moe.moe gathers .* inside shard_map"):
            self.compile(AUTO)


class OtherOperationsTest(parameterized.TestCase):
    def run_sharded(self, kind, function, args, specs, sends):
        args = place(mesh_of(kind, a=4, b=2), args, specs)
        compiled = jax.jit(function).lower(*args).compile()
        self.assertEqual({kind for kind, _ in collectives(compiled)}, sends)
        return compiled(*args)

    @parameterized.named_parameters(KINDS.items())
    def test_rows_stay_where_they_are(self, kind):
        x = normal(np.random.default_rng(0), (4, 2, 16), F32)

        def reduce(x):
            return jax_moe.softmax(x), jax_moe.row_sum(x), jax_moe.route(x, 3).ids

        softmax, sums, ids = self.run_sharded(kind, reduce, (x,), (P("a", "b"),), set())
        np.testing.assert_allclose(softmax, oracle.scores_of(x, "softmax"), rtol=1e-5)
        np.testing.assert_allclose(sums, x.sum(2), atol=1e-5)
        np.testing.assert_array_equal(ids, np.argsort(-x)[..., :3])

    @parameterized.product(kind=[AUTO, EXPLICIT], rhs_spec=[P("a", None, "b"), P("b", "a")])
    def test_ragged_dot(self, kind, rhs_spec):
        rng = np.random.default_rng(0)
        args = normal(rng, (20, 16), F32), normal(rng, (4, 16, 6), F32), np.int32([3, 0, 9, 5])
        y = self.run_sharded(kind, jax_moe.ragged_dot, args, (P(), rhs_spec, P()), SUM)
        assert_rows_close(y, oracle.ragged_dot(*args), TOLERANCE)

    @parameterized.named_parameters(KINDS.items())
    def test_lora(self, kind):
        rng = np.random.default_rng(0)
        shapes = (6, 16), (4, 16, 8), (4, 8, 10), (4,)
        args = (*(normal(rng, shape, F32) for shape in shapes), np.int32([0, 3, -1, 2, 1, 3]))
        specs = P(), P("a", None, "b"), P("a", "b"), P(), P()

        def lora(function, x, a, b, scale, ids):
            return function(x, a, b, ids, scale=scale)

        y = self.run_sharded(kind, functools.partial(lora, jax_moe.lora), args, specs, SUM)
        assert_rows_close(y, lora(oracle.lora, *args), TOLERANCE)

    @parameterized.named_parameters(KINDS.items())
    def test_grouped_gemm_gathers(self, kind):
        a = normal(np.random.default_rng(0), (8, 8), F32)
        specs = [P("a")], [P("b")]
        (y,) = self.run_sharded(kind, jax_moe.grouped_gemm, ([a], [a]), specs, {"all-gather"})
        assert_rows_close(y, oracle.dot(a, a), TOLERANCE)
