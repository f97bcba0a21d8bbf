"""The Flax blocks with quantized experts."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import jax_moe
from formats import DEFAULTS, OnCpu, decoded
from harness import BF16, F32, assert_same_bits, normal
from meshes import AUTO, EXPLICIT, collectives, mesh_of

nnx = pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)

import orbax.checkpoint as ocp  # noqa: E402
from flax import linen as nn  # noqa: E402
from flax import serialization  # noqa: E402

from jax_moe import linen  # noqa: E402
from jax_moe.nnx import MoE  # noqa: E402

SIZES = 40, 64, 4, 2
OPTIONS = {"shared_size": 64, "fused": False}
X = normal(np.random.default_rng(0), (6, 40), F32)
KEY = jax.random.key(0)
run = jax.jit(lambda block: block(X))


def make(**options):
    return MoE(*SIZES, **OPTIONS | options, rngs=nnx.Rngs(0))


def params_of(block):
    return nnx.to_pure_dict(nnx.state(block))


def plain_result(params, **options):
    """Of an ordinary block that holds the same weights."""

    def is_stored(node):
        return isinstance(node, dict) and "scales" in node

    def weights(node):
        return decoded(jax_moe.Quantized.from_dict(node)) if is_stored(node) else node

    params = {"params": jax.tree.map(weights, params, is_leaf=is_stored)}
    return linen.MoE(*SIZES, **OPTIONS | options).apply(params, X)


class NnxTest(OnCpu):
    def test_activations_reach_the_experts(self):
        block = make()
        wanted = block.experts().quantize("int8", activations=True)
        block.quantize("int8", activations=True)
        jax.tree.map(assert_same_bits, block.experts(), wanted)

    @parameterized.parameters(*DEFAULTS)
    def test_quantized_later_is_quantized_from_the_start(self, format):
        later, first = make(use_bias=True), make(use_bias=True, quantize=format)
        wanted = later.experts().quantize(format)
        later.quantize(format)
        jax.tree.map(assert_same_bits, later.experts(), wanted)
        jax.tree.map(assert_same_bits, params_of(later), params_of(first))
        self.assertEqual(later.options, first.options)
        y = plain_result(params_of(later), use_bias=True)
        np.testing.assert_allclose(run(nnx.merge(*nnx.split(later))), y, atol=1e-5)
        np.testing.assert_array_equal(later.experts(F32).down, decoded(wanted.down))

    def test_a_stack_with_a_plain_shared_expert_computes_in_its_param_dtype(self):
        stack = make(num_layers=2, param_dtype=BF16, transposed=True)
        stack.quantize("int4", block=64, shared=False)
        self.assertEqual((stack.experts().up.block, stack.shared_expert().up.dtype), (64, BF16))
        y, second = stack(X, layer=1), jax.tree.map(lambda a: a[1], params_of(stack))
        self.assertEqual(y.dtype, BF16)
        wanted = plain_result(second, transposed=True, dtype=F32)
        np.testing.assert_allclose(y.astype(F32), wanted, atol=0.05)

    @parameterized.product(axes=[AUTO, EXPLICIT], later=[False, True])
    @pytest.mark.filterwarnings("error::UserWarning")
    def test_partitioning(self, axes, later):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("ep", None, "tp"))
        with jax.set_mesh(mesh_of(axes, ep=4, tp=2)):
            block = make(kernel_init=init, quantize=None if later else "int4")
            if later:
                block.quantize("int4")
            y, sent = np.asarray(run(block)), collectives(run.lower(block).compile())
        self.assertEqual({name for name, _ in sent}, {"all-reduce"})
        self.assertEqual(block.experts.down.values[...].addressable_data(0).shape, (1, 40, 16))
        specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(block)))
        self.assertEqual(specs["experts"]["up"]["scales"], P("ep", "tp", None))
        np.testing.assert_allclose(y, plain_result(jax.device_get(params_of(block))), atol=1e-5)

    def test_orbax_restores_only_the_same_layout(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "block"
        block, saver = make(quantize="int4"), self.enterContext(ocp.StandardCheckpointer())
        saver.save(folder, nnx.state(block))
        saver.wait_until_finished()

        def restore(format):
            graph, state = nnx.split(make(quantize=format))
            return nnx.merge(graph, saver.restore(folder, jax.tree.map(lambda a: a * 0, state)))

        assert_same_bits(run(restore("int4")), run(block))
        with self.assertRaisesRegex(ValueError, "v1_int4_32_in_out"):
            restore("mxfp4")

    @parameterized.parameters(
        (lambda: make(quantize="int5"), "quantize must be one of int8"),
        (lambda: make(quantize_block=64), "quantize must be one of .*; got None"),
        (lambda: make(quantize="fp8", quantize_block=64), "quantize_block must be 128 or"),
        (lambda: make().quantize(None), "format must be one of"),
        (lambda: make(quantize="int8").quantize("int4"), "already quantized, as int8"),
    )
    def test_errors(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            call()


class LinenTest(OnCpu):
    def test_init_and_quantize_params_agree_and_keep_axis_names(self):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), ("ep", None, "tp"))
        ordinary = linen.MoE(*SIZES, **OPTIONS, kernel_init=init)
        module = ordinary.clone(quantize="int8")
        params = module.quantize_params(ordinary.init(KEY, X)["params"])
        jax.tree.map(assert_same_bits, params, module.init(KEY, X)["params"])
        self.assertEqual(params["experts"]["down"]["values"].names, ("ep", None, "tp"))
        self.assertEqual(params["experts"]["down"]["scales"].names, ("ep", None, None))
        y = module.apply({"params": params}, X)
        np.testing.assert_allclose(y, plain_result(nn.unbox(params)), atol=1e-5)

    def test_takes_the_nnx_blocks_parameters_and_no_other_layouts(self):
        block = make(quantize="fp8")
        params = serialization.msgpack_restore(serialization.to_bytes({"params": params_of(block)}))
        module = linen.MoE(*SIZES, **OPTIONS, quantize="fp8")
        np.testing.assert_allclose(module.apply(params, X), run(block), atol=1e-6)
        params = {"params": params_of(make(quantize="int4"))}
        with self.assertRaisesRegex(ValueError, "experts.gate must be v1_mxfp4.*; got v1_int4"):
            module.clone(quantize="mxfp4").apply(params, X)
