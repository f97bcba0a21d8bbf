"""The example model."""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from absl.testing import parameterized
from scipy import special

import oracle
from formats import decoded
from harness import BEST, BF16, CPU, assert_rows_close, normal, on
from oracle import f64

pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)

from safetensors.numpy import save_file

import granite
from jax_moe import Experts

TINY = granite.Config(
    vocab_size=50,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    num_experts_per_tok=2,
    attention_multiplier=0.3,
    embedding_multiplier=2.0,
    residual_multiplier=0.7,
    logits_scaling=3.0,
    rms_norm_eps=1e-6,
    rope_theta=100.0,
    eos_token_id=-1,
)


def layer_shapes(hidden=TINY.hidden_size):
    return {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 2, hidden),
        "self_attn.v_proj": (hidden // 2, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "block_sparse_moe.router.layer": (4, hidden),
        "block_sparse_moe.input_linear": (4, 32, hidden),
        "block_sparse_moe.output_linear": (4, hidden, 16),
    }


def write_checkpoint(folder, hidden=TINY.hidden_size, layers=TINY.num_hidden_layers):
    rng = np.random.default_rng(0)
    layer = layer_shapes(hidden)
    shapes = {f"layers.{i}.{name}": s for i in range(layers) for name, s in layer.items()}
    shapes |= {"embed_tokens": (50, hidden), "norm": (hidden,)}
    tensors = {
        name: normal(rng, shape, BF16, shape[-1] ** -0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }
    save_file({f"model.{k}.weight": v for k, v in tensors.items()}, folder / "model.safetensors")
    fixed = {"model_type": "granitemoe", "hidden_act": "silu", "attention_bias": False}
    config = dataclasses.asdict(TINY) | fixed | {"tie_word_embeddings": True}
    config |= {"hidden_size": hidden, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return {name: f64(tensor) for name, tensor in tensors.items()}


def expected_logits(tensors, tokens):
    """Every position's logits, with no cache."""

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + TINY.rms_norm_eps) * scale

    def rotate(heads):
        angles = np.arange(len(tokens))[:, None, None] * TINY.rope_theta ** -(np.arange(4) / 4)
        turned = (heads[..., :4] + 1j * heads[..., 4:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = tensors["embed_tokens"][tokens] * TINY.embedding_multiplier
    for i in range(TINY.num_hidden_layers):
        layer = (tensors[f"layers.{i}.{name}"] for name in layer_shapes())
        attention_scale, moe_scale, *qkv, out, router, gate_up, down = layer
        q, k, v = ((norm(x, attention_scale) @ w.T).reshape(len(x), -1, 8) for w in qkv)
        scores = np.einsum("thd,shd->hts", rotate(q), rotate(k).repeat(2, 1))
        scores = np.where(np.tri(len(x)), scores * TINY.attention_multiplier, -np.inf)
        mixed = np.einsum("hts,shd->thd", special.softmax(scores, -1), v.repeat(2, 1))
        x = x + TINY.residual_multiplier * mixed.reshape(x.shape) @ out.T
        h, experts = norm(x, moe_scale), Experts(gate_up=gate_up, down=down, transposed=True)
        y = oracle.moe(h, experts, *oracle.route(h @ router.T, 2)[:2])
        x = x + TINY.residual_multiplier * y.values
    return norm(x, tensors["norm"]) @ tensors["embed_tokens"].T / TINY.logits_scaling


class GraniteTest(parameterized.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.tensors = write_checkpoint(self.folder)

    @on(BEST)
    def test_logits_through_the_cache(self, kernel):
        def last_two(model, tokens):
            first, cache = model(tokens[:-1], 0, model.empty_cache(9))
            return first, model(tokens[-1:], len(tokens) - 1, cache)[0]

        tokens = np.int32([3, 14, 15, 9, 26, 5])
        logits = np.stack(kernel.run(last_two, granite.load(self.folder), tokens))
        expected = oracle.Expected(expected_logits(self.tensors, tokens)[-2:], 0)
        assert_rows_close(logits, expected, kernel.tolerance(BF16))

    @on(CPU[:1])
    def test_with_quantized_experts(self, kernel):
        model, tokens = granite.load(self.folder, "int4"), np.int32([3, 14, 15, 9])
        for i, block in enumerate(model.blocks):
            experts, name = block.moe.experts(), f"layers.{i}.block_sparse_moe"
            self.tensors[f"{name}.input_linear"] = f64(decoded(experts.gate_up))
            self.tensors[f"{name}.output_linear"] = f64(decoded(experts.down))
        logits = kernel.run(lambda model: model(tokens, 0, model.empty_cache(4))[0][None], model)
        expected = oracle.Expected(expected_logits(self.tensors, tokens)[-1:], 0)
        assert_rows_close(logits, expected, kernel.tolerance(BF16))

    @on(CPU[:1])
    def test_generates_the_likeliest_tokens_until_the_end(self, _):
        model, prompt = granite.load(self.folder), [3, 14, 15]
        generate = granite.Generator(model, len(prompt), max_tokens=5)
        answer = list(generate(prompt))
        logits = expected_logits(self.tensors, prompt + answer)[len(prompt) - 1 : -1]
        np.testing.assert_allclose(logits[range(5), answer], logits.max(1), rtol=0.02)
        model.config = dataclasses.replace(TINY, eos_token_id=answer[2])
        self.assertEqual(list(generate(prompt)), answer[: answer.index(answer[2])])
