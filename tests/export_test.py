"""`jax.export`, with a symbolic number of tokens."""

import itertools

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, export

import jax_moe
import oracle
from harness import BEST, BF16, CPU, F32, assert_rows_close, normal, on
from jax_moe import _native
from layers import Inputs, Layer
from meshes import AUTO, EXPLICIT, collectives, expert_specs, mesh_of, place

LAYER = Layer(experts=8, biases="down", activation=jax_moe.Activation("silu", limit=2))
CHECKS = [export.DisabledSafetyCheck.custom_call(name) for name in _native.MODULES["cpu"].handlers]


def exported(function, args, shapes, platforms):
    pytest.importorskip("flatbuffers")
    specs = export.symbolic_args_specs(args, shapes)
    result = export.export(jax.jit(function), platforms=platforms, disabled_checks=CHECKS)(*specs)
    return export.deserialize(result.serialize())


def block(x, experts, logits):
    routing = jax_moe.route(logits, 2, num_groups=2)
    return jax_moe.moe(x, experts, *routing), routing


def block_inputs(tokens):
    x, experts, *_ = LAYER.but(tokens=tokens).inputs()
    return x, experts, normal(np.random.default_rng(0), (tokens, 8), F32)


class ExportTest(parameterized.TestCase):
    @on(BEST)
    def test_one_export_for_every_platform_and_length(self, kernel):
        shapes, platforms = ("t, _", None, "t, _"), ("cpu", "tpu", *{"cuda"} & {*_native.MODULES})
        call = exported(block, block_inputs(1), shapes, platforms).call
        for tokens in (1, 7, 1500):
            x, experts, logits = block_inputs(tokens)
            y, routing = call(x, experts, logits)
            ids, weights, _ = oracle.route(logits, 2, num_groups=2)
            self.assertEqual(y.devices(), {kernel.device})
            np.testing.assert_array_equal(routing.ids, ids)
            assert_rows_close(y, oracle.moe(x, experts, ids, weights), LAYER.tolerance(kernel))

    @on(BEST)
    def test_other_operations(self, kernel):
        rng = np.random.default_rng(0)
        x, stack = normal(rng, (9, 16), BF16), normal(rng, (2, 16, 16), BF16)
        sizes, ids = np.int32([4, 3]), np.arange(9, dtype=np.int32) % 2

        def products(library, x, stack, ids):
            return library.ragged_dot(x, stack, sizes), library.lora(x, stack, stack, ids)

        def everything(x, stack, ids):
            dots = jax_moe.grouped_gemm([x], [stack[0]])
            return *products(jax_moe, x, stack, ids), *dots, jax_moe.softmax(x), jax_moe.row_sum(x)

        shapes, platforms = ("t, _", None, "t"), (kernel.platform, "tpu")
        call = exported(everything, (x, stack, ids), shapes, platforms).call
        *results, softmax, sums = call(x, stack, ids)
        expected = *products(oracle, x, stack, ids), oracle.dot(x, stack[0])
        for y, wanted in zip(results, expected, strict=True):
            assert_rows_close(y, wanted, kernel.tolerance(BF16))
        x = oracle.f64(x)
        np.testing.assert_allclose(oracle.f64(softmax), oracle.scores_of(x, "softmax"), rtol=0.01)
        np.testing.assert_allclose(sums, x.sum(1), atol=1e-5)

    def test_tpu_is_plain_jax_and_needs_no_opt_in(self):
        specs = export.symbolic_args_specs(block_inputs(1), ("t, _", None, "t, _"))
        text = export.export(jax.jit(block), platforms=["tpu"])(*specs).mlir_module()
        self.assertNotIn("custom_call @jax_moe", text)
        with self.assertRaisesRegex(ValueError, "jax_moe_moe"):
            export.export(jax.jit(block), platforms=["cpu"])(*specs)

    def test_only_tokens_are_symbolic(self):
        with self.assertRaisesRegex(ValueError, "only the number of rows .* got length=n"):
            exported(jax_moe.softmax, (np.zeros((2, 3), F32),), "t, n", ["cpu"])

    @parameterized.parameters(list(_native.MODULES))
    def test_symbolic_scratch_is_enough_and_stays_near_the_need(self, platform):
        module, (n,) = _native.MODULES[platform], export.symbolic_shape("n")
        counts = np.unique(np.geomspace(1, 1 << 22, 300).astype(int))
        cases = [
            (module.reduce_rows_scratch_bytes, "rows", {"length": 1 << i}) for i in (0, 16, 24)
        ]
        for dtype, top_k, experts, (hidden, inner) in itertools.product(
            (0, 2), (1, 8), (8, 16384), ((1, 1), (1024, 512), (4096, 14336))
        ):
            sizes = {"dtype": dtype, "top_k": top_k, "experts": experts, "gated": True}
            sizes |= {"hidden": hidden, "intermediate": inner, "output": hidden}
            cases.append((module.moe_scratch_bytes, "tokens", sizes))
        for measure, rows, sizes in cases:
            length, width = _native.scratch_for_rows(measure, rows, **sizes, **{rows: n})
            needs = [measure(**sizes, **{rows: count}) for count in counts.tolist()]
            self.assertTrue(((counts + int(length - n)) * width >= needs).all(), sizes)
            self.assertLessEqual(width, measure(**sizes, **{rows: 2048}) / 2048 * 1.1 + 1, sizes)


class MeshTest(parameterized.TestCase):
    def sharded(self, kind):
        inputs, rows = LAYER.but(tokens=8).inputs(), P("b")
        specs = Inputs(rows, expert_specs(inputs.experts, e="a"), rows, rows)
        return inputs, place(mesh_of(kind, a=4, b=2), inputs, specs)

    @on(CPU[:1])
    def test_explicit_axes_stay_sharded(self, kernel):
        inputs, args = self.sharded(EXPLICIT)
        specs = jax.tree.map(jax.typeof, args)  # On an abstract mesh.
        layer = export.export(jax.jit(jax_moe.moe), platforms=["cpu"], disabled_checks=CHECKS)
        with jax.set_mesh(args.x.sharding.mesh):
            run = jax.jit(layer(*specs).call).lower(*args).compile()
        self.assertEqual(collectives(run), [("all-reduce", 4 * 128)])
        assert_rows_close(run(*args), oracle.moe(*inputs), LAYER.tolerance(kernel))

    @on(CPU[:1])
    def test_automatic_axes_warn(self, kernel):
        inputs, args = self.sharded(AUTO)
        with self.assertWarnsRegex(UserWarning, "jax_moe.moe gathers .* exported"):
            layer = export.export(jax.jit(jax_moe.moe), platforms=["cpu"], disabled_checks=CHECKS)
            y = layer(*args).call(*args)
        assert_rows_close(y, oracle.moe(*inputs), LAYER.tolerance(kernel))
