"""`moe` and `ragged_dot` on quantized weights: transformations, meshes and errors."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, export

import jax_moe
import oracle
from formats import DEFAULTS, KINDS, OnCpu, plain
from harness import BEST, BF16, CPU, F32, PLAIN_JAX, assert_rows_close, custom_calls, normal, on
from layers import Inputs, Layer
from meshes import AUTO, EXPLICIT, collectives, expert_specs, mesh_of, place

BOTH = [*BEST, PLAIN_JAX]
ODD = Layer(hidden=141, intermediate=75, biases="gate up down")
WIDE = Layer(tokens=4, experts=4, hidden=72, intermediate=256, dtype=F32, biases="up down")
TOLERANCE = WIDE.tolerance(CPU[0])
MESHES = {"auto": AUTO, "explicit": EXPLICIT}
SIZES = np.int32([3, 0, 5, 2])


def quantized(layer, format, block=None):
    inputs = layer.inputs()
    return inputs._replace(experts=jax.device_get(inputs.experts.quantize(format, block=block)))


def expected(inputs, **options):
    return oracle.moe(*plain(inputs, inputs.x.dtype), **options)


def product(format, block=None, stack=(), transposed=False):
    rng = np.random.default_rng(0)
    rhs = normal(rng, (*stack, 4, 256, 256), F32)
    return normal(rng, (11, 256), F32), jax_moe.quantize(
        rhs, format, block=block, transposed=transposed
    )


class TransformsTest(OnCpu):
    @on(BOTH, KINDS)
    def test_moe(self, kernel, kind):
        for layer in ODD, ODD.but(transposed=True, matrices="gate_up", dtype=F32):
            inputs = quantized(layer, *kind)
            y = kernel.run(jax_moe.moe, *inputs)
            self.assertEqual(y.dtype, layer.dtype)
            assert_rows_close(y, expected(inputs), layer.tolerance(kernel))

    @on(BOTH)
    def test_down_may_have_another_format_or_none(self, kernel):
        int4, fp8, none = quantized(ODD, "int4"), quantized(ODD, "fp8"), ODD.inputs()
        for first, second in (int4, fp8), (int4, none), (none, int4):
            experts = dataclasses.replace(first.experts, down=second.experts.down)
            inputs = first._replace(experts=experts)
            y = kernel.run(jax_moe.moe, *inputs)
            assert_rows_close(y, expected(inputs), ODD.tolerance(kernel))

    @on(BOTH, DEFAULTS)
    def test_scan_reads_layers_in_place(self, kernel, kind):
        def layers(inputs):
            return jax.lax.map(lambda i: jax_moe.moe(*inputs, layer=i), np.arange(3))

        inputs = quantized(WIDE.but(stack=(3,)), *kind)
        compiled = kernel.compile(layers, inputs)
        each = oracle.stack(expected(inputs, layer=i) for i in range(3))
        assert_rows_close(compiled(inputs), each, WIDE.tolerance(kernel))
        if kernel != PLAIN_JAX:
            self.assertNotRegex(compiled.as_text(), r"\[3,4,\d+,\d+\]\S* (copy|convert|fusion)\(")

    @on(BOTH)
    def test_vmap_over_experts_and_over_tokens(self, kernel):
        inputs = quantized(WIDE.but(stack=(2,)), "int4")
        y = kernel.run(jax.vmap(jax_moe.moe, (None, 0, None, None)), *inputs)
        assert_rows_close(
            y, oracle.stack(expected(inputs, layer=i) for i in range(2)), WIDE.tolerance(kernel)
        )
        by_token = jax.vmap(functools.partial(jax_moe.moe, layer=1), (0, None, 0, 0))
        assert_rows_close(
            kernel.run(by_token, *inputs), expected(inputs, layer=1), WIDE.tolerance(kernel)
        )

    @on(BOTH, DEFAULTS)
    def test_ragged_dot_and_its_vmap(self, kernel, kind):
        for transposed in False, True:
            lhs, rhs = product(*kind, stack=(2,), transposed=transposed)
            dot = functools.partial(jax_moe.ragged_dot, transposed=transposed)
            y = kernel.run(jax.vmap(dot, (None, 0, None)), lhs, rhs, SIZES)
            matrices = plain(rhs).swapaxes(2, 3) if transposed else plain(rhs)
            each = oracle.stack(oracle.ragged_dot(lhs, own, SIZES) for own in matrices)
            assert_rows_close(y, each, WIDE.tolerance(kernel))

    def test_place_on_nodes_covers_values_and_scales(self):
        experts = WIDE.inputs().experts.quantize("int4")
        matrices = experts.gate, experts.up, experts.down
        size = sum(q.nbytes - q.stamp.nbytes for q in matrices)
        self.assertEqual(sum(jax_moe.place_on_nodes(experts).values()), size)

    def test_result_types(self):
        lhs, rhs = jax.eval_shape(lambda: product("fp8"))
        for preferred, dtype in (None, BF16), (F32, F32):
            dot = functools.partial(jax_moe.ragged_dot, preferred_element_type=preferred)
            y = jax.eval_shape(dot, lhs.update(dtype=BF16), rhs, SIZES)
            self.assertEqual((y.shape, y.dtype), ((11, 256), dtype))

    def test_export_with_a_symbolic_token_count(self):
        pytest.importorskip("flatbuffers")
        inputs = quantized(ODD, "mxfp4")
        specs = export.symbolic_args_specs(tuple(inputs), ("t, _", None, "t, _", "t, _"))
        checks = [export.DisabledSafetyCheck.custom_call("jax_moe_moe")]
        exporter = export.export(
            jax.jit(jax_moe.moe), platforms=("cpu", "tpu"), disabled_checks=checks
        )
        call = export.deserialize(exporter(*specs).serialize()).call
        assert_rows_close(call(*inputs), expected(inputs), ODD.tolerance(CPU[0]))

    def test_errors(self):
        inputs = quantized(WIDE, "int4")
        own, other = inputs.experts, quantized(WIDE, "int4", 64).experts
        for changes, message in (
            ({"transposed": True}, "experts.down must be quantized with transposed=True"),
            ({"up": other.up}, "experts.up must be int4 with block=32 .*; got int4 with block=64"),
            ({"up": WIDE.inputs().experts.up}, "experts.up must be int4 .*; got a plain array"),
            ({"gate": own.down}, r"experts.gate must have shape \(4, 72, 256\)"),
            ({"up_bias": own.up}, "experts.up_bias must be an array; got Quantized"),
            ({"down": jax.tree.map(np.float32, own.down)}, "experts.down.values must be uint8"),
        ):
            experts = dataclasses.replace(own, **changes)
            with self.assertRaisesRegex((TypeError, ValueError), message):
                jax.eval_shape(jax_moe.moe, *inputs._replace(experts=experts))
        lhs, rhs = product("int8")
        with self.assertRaisesRegex(ValueError, "rhs must be quantized with transposed=True"):
            jax_moe.ragged_dot(lhs, rhs, SIZES, transposed=True)
        with self.assertRaisesRegex(TypeError, "lhs must be bfloat16"):
            jax_moe.ragged_dot(lhs.astype(np.int8), rhs, SIZES)


def sharded(mesh, inputs, **axes):
    specs = jax_moe.specs_for(inputs.experts, expert_specs(inputs.experts, **axes))
    return place(mesh, inputs, Inputs(P(), specs, P(), P()))


@pytest.mark.filterwarnings("error")
class MeshTest(OnCpu):
    @parameterized.product(kind=[*DEFAULTS.values()], axes=[AUTO, EXPLICIT], fused=(False, True))
    def test_along_e_and_i_only_tokens_move(self, kind, axes, fused):
        layer = WIDE.but(matrices="gate_up", transposed=True) if fused else WIDE
        inputs = quantized(layer, *kind)
        args = sharded(mesh_of(axes, a=4, b=2), inputs, e="a", i="b")
        compiled = CPU[0].compile(jax_moe.moe, *args)
        assert_rows_close(compiled(*args), expected(inputs), TOLERANCE)
        sent = {name for name, _ in collectives(compiled)}
        self.assertEqual(sent, {"all-reduce", "collective-permute"} if fused else {"all-reduce"})
        self.assertEqual(custom_calls(compiled), 1 + fused)

    @on([CPU[0], PLAIN_JAX], MESHES)
    def test_ragged_dot(self, kernel, axes):
        for format, spec in (
            ("int4", P("a", "b")),
            ("int8", P("a", "b")),
            ("fp8", P("a", None, "b")),
        ):
            lhs, rhs = product(format)
            placed = place(mesh_of(axes, a=4, b=2), rhs, jax_moe.specs_for(rhs, spec))
            compiled = kernel.compile(jax_moe.ragged_dot, lhs, placed, SIZES)
            y = compiled(lhs, placed, SIZES)
            assert_rows_close(y, oracle.ragged_dot(lhs, plain(rhs), SIZES), TOLERANCE)
            self.assertEqual({name for name, _ in collectives(compiled)}, {"all-reduce"})

    @parameterized.product(kind=[*DEFAULTS.values()], axes=[AUTO, EXPLICIT])
    def test_quantize_keeps_the_sharding(self, kind, axes):
        mesh, experts = mesh_of(axes, a=4, b=2), WIDE.inputs().experts
        ours = place(mesh, experts, expert_specs(experts, "a", "b")).quantize(kind[0])
        wanted = sharded(mesh, quantized(WIDE, *kind), e="a", i="b").experts
        for own, other in zip(jax.tree.leaves(ours), jax.tree.leaves(wanted), strict=True):
            np.testing.assert_array_equal(own, other)
            self.assertTrue(own.sharding.is_equivalent_to(other.sharding, own.ndim))
        for q in ours.up, ours.down:
            np.testing.assert_array_equal(jax_moe.dequantize(q), plain(q))

    @parameterized.parameters(*DEFAULTS.values())
    def test_quantize_under_jit_on_automatic_axes(self, format, block):
        mesh = mesh_of(AUTO, a=2, b=2, c=2)
        quantize = jax.jit(lambda w: jax_moe.quantize(w, format, block=block))
        for shape, spec in ((4, 256, 256), P("a", "b", "c")), ((2, 70, 150), P("a")):
            w = normal(np.random.default_rng(0), shape, F32)
            placed = place(mesh, w, spec)
            compiled = quantize.lower(placed).compile()
            q, wanted = compiled(placed), quantize(w)
            self.assertLessEqual({name for name, _ in collectives(compiled)}, {"all-reduce"})
            self.assertEqual(q.values.sharding.spec, P(spec[0], *spec[:0:-1]))
            np.testing.assert_array_equal(q.values, wanted.values)
            np.testing.assert_array_equal(q.scales, wanted.scales)

    def test_inside_shard_map(self):
        inputs, mesh = quantized(WIDE, "int4"), mesh_of(a=4)
        exchange = functools.partial(jax_moe.moe_all_to_all, axis_name="a")
        layer = jax.shard_map(exchange, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
        assert_rows_close(jax.jit(layer)(*inputs), expected(inputs), TOLERANCE)

    @parameterized.parameters(*MESHES.values())
    def test_shards_that_cut_a_block(self, axes):
        """Both the values and the scales of 112 inputs divide by two, but not at the same place."""
        layer, mesh = WIDE.but(intermediate=112, transposed=True), mesh_of(axes, a=2)
        inputs, experts = quantized(layer, "int4"), layer.inputs().experts
        specs = expert_specs(experts, i="a")
        with self.assertRaisesRegex(ValueError, "specs.down must not divide an axis that ends"):
            jax_moe.specs_for(inputs.experts, specs)
        with self.assertRaisesRegex(ValueError, "each shard of experts.down must hold whole"):
            place(mesh, experts, specs).quantize("int4")

        down = place(mesh, inputs.experts.down, P(None, None, "a"))
        args = inputs._replace(experts=dataclasses.replace(inputs.experts, down=down))
        with self.assertWarnsRegex(UserWarning, "int4 values .* are gathered"):
            assert_rows_close(jax.jit(jax_moe.moe)(*args), expected(inputs), TOLERANCE)
        spec = jax.tree.unflatten(jax.tree.structure(down), [P(None, None, "a")] * 2 + [P()])
        local = jax.shard_map(jax_moe.dequantize, mesh=mesh, in_specs=(spec,), out_specs=P("a"))
        with self.assertRaisesRegex(ValueError, "only into whole blocks"):
            local(place(mesh, down, spec))
