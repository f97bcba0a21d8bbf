"""`load_moe` on quantized checkpoints, and with `quantize=`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_moe
from formats import KINDS, OnCpu, plain
from harness import BF16, F32, assert_same_bits, normal
from meshes import EXPLICIT, mesh_of

pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)

from loader_test import UP, V3, CheckpointCase, layer_tensors

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
GROUP = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
SIZES = {"hidden_size": 140, "moe_intermediate_size": 128}
PREFIX = "model.layers.1.mlp."


def int4(**changes):
    groups = {"group_0": {"weights": GROUP | changes, "input_activations": None}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def fp8_matrix(rng, shape):
    """A matrix's tensors by suffix, and its weights."""
    values = normal(rng, shape, jnp.float8_e4m3fn, 50)
    scales = rng.uniform(1e-3, 2e-3, (*shape[:-2], *(-(-n // 128) for n in shape[-2:]))).astype(F32)
    spread = scales.repeat(128, -1).repeat(128, -2)[..., : shape[-2], : shape[-1]]
    return {"": values, "_scale_inv": scales}, values.astype(F32) * spread


def int4_matrix(rng, shape):
    rows, columns = shape
    values = rng.integers(-8, 8, (rows, -(-columns // 8), 8))
    packed = ((values + 8) << 4 * np.arange(8)).sum(2).astype(np.uint32).view(np.int32)
    scales = rng.uniform(0.01, 0.03, (rows, -(-columns // 32))).astype(BF16)
    weights = values.reshape(rows, -1)[:, :columns] * scales.astype(F32).repeat(32, 1)[:, :columns]
    return {"_packed": packed, "_scale": scales, "_shape": np.int32(shape)}, weights.astype(F32)


def mxfp4_matrix(rng, shape):
    """gpt-oss's plain matrices are `[in, out]`, and its quantized ones are not."""
    count, inputs, outputs = shape
    codes = rng.integers(16, size=(count, outputs, inputs // 32, 32), dtype=np.uint8)
    scales = rng.integers(120, 124, codes.shape[:3], dtype=np.uint8)
    weights = codes.view(jnp.float4_e2m1fn).astype(F32) * 2.0 ** (scales[..., None] - 127.0)
    tensors = {"_blocks": codes[..., ::2] + 16 * codes[..., 1::2], "_scales": scales}
    return tensors, weights.reshape(count, outputs, inputs).swapaxes(1, 2).astype(F32, order="C")


def shapes_of(fused=False):
    return {name: t.shape for name, t in layer_tensors(1, SIZES, fused).items()}


SHARED = {
    f"{PREFIX}gate.e_score_correction_bias": (4,),
    f"{PREFIX}shared_experts.gate_proj.weight": (128, 140),
    f"{PREFIX}shared_experts.up_proj.weight": (128, 140),
    f"{PREFIX}shared_experts.down_proj.weight": (140, 128),
}
GPT_OSS = {
    f"{PREFIX}router.weight": (4, 64),
    f"{PREFIX}router.bias": (4,),
    f"{PREFIX}experts.gate_up_proj": (4, 64, 192),
    f"{PREFIX}experts.gate_up_proj_bias": (4, 192),
    f"{PREFIX}experts.down_proj": (4, 96, 64),
    f"{PREFIX}experts.down_proj_bias": (4, 64),
}
# The config, its quantization, the plain shapes, which are quantized, and how.
CHECKPOINTS = {
    "deepseek_v3": (SIZES | V3, FP8, shapes_of() | SHARED, "experts.", fp8_matrix),
    "qwen3_fused": (SIZES, FP8, shapes_of(fused=True), ".experts.", fp8_matrix),
    "kimi_k2": (SIZES | V3, int4(), shapes_of() | SHARED, ".experts.", int4_matrix),
    "gpt_oss": (
        {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 96},
        {"quant_method": "mxfp4"},
        GPT_OSS,
        ".experts.",
        mxfp4_matrix,
    ),
}


class QuantizedLoadTest(OnCpu, CheckpointCase):
    def pair(self, name, settings=(), tensors=()):
        """A quantized checkpoint, and a float32 one of the same weights."""
        config, quantization, shapes, marker, matrix = CHECKPOINTS[name]
        rng, stored, weights = np.random.default_rng(0), {}, {}
        for tensor, shape in shapes.items():
            if marker in tensor and not tensor.endswith("bias"):
                parts, weights[tensor] = matrix(rng, shape)
                stored |= {tensor + suffix: part for suffix, part in parts.items()}
            else:
                stored[tensor] = weights[tensor] = normal(rng, shape, F32, 0.1)
        quantized = config | {"quantization_config": quantization} | dict(settings)
        return self.write(quantized, tensors, {1: stored}), self.write(config, (), {1: weights})

    @parameterized.parameters(*CHECKPOINTS)
    def test_stays_quantized_with_no_loss(self, name):
        ours, exact = (jax_moe.load_moe(folder, 1, param_dtype=F32) for folder in self.pair(name))
        self.assertIsInstance(ours.experts().gate, jax_moe.Quantized)
        jax.tree.map(np.testing.assert_array_equal, plain(ours.experts()), exact.experts())
        if ours.options.shared_size:
            shared = ours.shared_expert()
            self.assertEqual(isinstance(shared.up, jax_moe.Quantized), name == "deepseek_v3")
            jax.tree.map(np.testing.assert_array_equal, plain(shared), exact.shared_expert())
        x = normal(np.random.default_rng(0), (5, ours.options.hidden_size), F32)
        np.testing.assert_allclose(ours(x), exact(x), atol=1e-4)

    def test_a_stack_onto_a_mesh_in_bfloat16(self):
        folder, _ = self.pair("gpt_oss")
        x, single = np.ones((2, 64), F32), jax_moe.load_moe(folder, 1, quantize="mxfp4")
        expected = np.asarray(single(x), F32)
        with jax.set_mesh(mesh_of(EXPLICIT, ep=2, tp=3)):
            stack = jax_moe.load_moe(folder, [1, 1], sharding=("ep", None, "tp"))
            self.assertEqual(stack.experts().down.scales.addressable_data(0).shape, (2, 2, 64, 1))
            y = stack(x, layer=1)
        self.assertEqual(y.dtype, BF16)
        np.testing.assert_allclose(np.asarray(y, F32), expected, atol=0.02 * abs(expected).max())

    @parameterized.parameters(
        *(("deepseek_v3", *kind) for kind in KINDS.values()), ("gpt_oss", "int4", None)
    )
    def test_quantize_while_loading_is_quantize_after(self, name, format, block):
        load = functools.partial(jax_moe.load_moe, self.pair(name)[1], 1)
        rounds = format == "int4"
        during, after = (
            load(quantize=format, quantize_block=block, quantize_activations=rounds),
            load(),
        )
        after.quantize(format, block=block, activations=rounds)
        self.assertEqual(during.options, after.options)
        for own, other in zip(jax.tree.leaves(during), jax.tree.leaves(after), strict=True):
            assert_same_bits(own, other)

    @parameterized.parameters(
        (FP8 | {"weight_block_size": None}, r"weight_block_size must be \[128, 128\]; got None"),
        (FP8 | {"fmt": "e5m2"}, "fmt must be 'e4m3' or None; got 'e5m2'"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme must be"),
        (int4(symmetric=False), "symmetric must be True; got False"),
        (int4(num_bits=8), "num_bits must be 4; got 8"),
        (int4(group_size=16), "group_size must be 32 or 64 or 128; got 16"),
        (int4(actorder="group"), "actorder must be"),
        (int4(group_size=64), r"weight_scale must have shape \(128, 3\)"),
        (int4() | {"config_groups": None}, "num_bits must be 4; got None"),
    )
    def test_settings_that_are_refused(self, quantization, message):
        with self.assertRaisesRegex(ValueError, message):
            jax_moe.load_moe(self.pair("kimi_k2", {"quantization_config": quantization})[0], 1)

    @parameterized.parameters(
        ("deepseek_v3", {f"{UP}_scale_inv": ...}, f"has no tensor {UP}_scale_inv"),
        ("deepseek_v3", {UP: np.ones((128, 140), BF16)}, f"{UP} in .* is BF16; .* needs F8_E4M3"),
        ("kimi_k2", {f"{UP}_zero_point": np.ones(1, np.int8)}, "zero_point, which .* would ignore"),
        ("kimi_k2", {f"{UP}_shape": np.int32([128, 139])}, rf"{UP}_shape must be \[128, 140\]"),
    )
    def test_tensors_that_are_refused(self, name, tensors, message):
        with self.assertRaisesRegex(ValueError, message):
            jax_moe.load_moe(self.pair(name, tensors=tensors)[0], 1)

    def test_no_second_quantization_and_no_block_across_gate_and_up(self):
        with self.assertRaisesRegex(ValueError, "quantize must be None or 'mxfp4'"):
            jax_moe.load_moe(self.pair("gpt_oss")[0], 1, quantize="int8")
        with self.assertRaisesRegex(ValueError, "gate_up_proj has a block of scales across"):
            jax_moe.load_moe(self.pair("qwen3_fused", {"moe_intermediate_size": 64})[0], 1)
