"""`load_moe` against transformers' own block, on small checkpoints that transformers saves."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_moe
import oracle
from harness import BEST, BF16, CPU, F32, assert_rows_close, normal, on

torch = pytest.importorskip("torch", exc_type=ModuleNotFoundError)
transformers = pytest.importorskip("transformers", exc_type=ModuleNotFoundError)

import safetensors.torch  # noqa: E402
from transformers.integrations import finegrained_fp8, mxfp4  # noqa: E402

from jax_moe._loader.families import FAMILIES  # noqa: E402

# The sizes all differ, so that no axis can stand in for another.
SMALL = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
LOCAL = {"num_local_experts": 8}
QWEN = {"num_experts": 8, "moe_intermediate_size": 20, "mlp_only_layers": [0]}
QWEN2 = QWEN | {"shared_expert_intermediate_size": 28}
ROUTED = {"n_routed_experts": 16, "moe_intermediate_size": 20, "routed_scaling_factor": 1.7}
DEEPSEEK = ROUTED | {"first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
GROUPS = {"n_group": 4, "topk_group": 2}
NEMOTRON = ROUTED | {
    "hybrid_override_pattern": "-E",
    "moe_shared_expert_intermediate_size": 28,
}
LLAMA4 = LOCAL | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 8}
MODELS = {
    "deepseek_v2": ("deepseek_v2", DEEPSEEK | GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek_v2_greedy": ("deepseek_v2", DEEPSEEK | GROUPS | {"n_shared_experts": 1}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | GROUPS | {"n_shared_experts": 2}),
    "glm4_moe": ("glm4_moe", ROUTED | {"norm_topk_prob": False, "n_shared_experts": 0}),
    "gpt_oss": ("gpt_oss", LOCAL),
    "granitemoe": ("granitemoe", LOCAL | {"hidden_act": "gelu_pytorch_tanh"}),
    "llama4_text": ("llama4_text", LLAMA4),
    "mixtral": ("mixtral", LOCAL),
    "nemotron_h": ("nemotron_h", NEMOTRON | GROUPS),
    "nemotron_h_latent": ("nemotron_h", NEMOTRON | {"moe_latent_size": 12}),
    "olmoe": ("olmoe", {"num_experts": 8, "hidden_act": "quick_gelu"}),
    "qwen2_moe": ("qwen2_moe", QWEN2),
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "hidden_act": "gelu"}),
    "qwen3_next": ("qwen3_next", QWEN2 | {"layer_types": ["full_attention"] * 2}),
}
# Large enough for gpt-oss's clamp at 7 to bite.
X = normal(np.random.default_rng(0), (2, 20, 32), F32, 4)


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.2, generator=generator)
    return model.eval()


def model_of(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    auto = transformers.AutoModelForCausalLM
    return randomized(auto.from_config(config, experts_implementation="eager"))


def their_block(model, x):
    names = tuple(f"layers.1.{n}" for n in ("mlp", "block_sparse_moe", "feed_forward", "mixer"))
    (block,) = (m for name, m in model.named_modules() if name.endswith(names))
    with torch.no_grad():
        y = block(torch.from_numpy(x))
    y = oracle.f64(y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    return oracle.Expected(y, np.linalg.norm(y, axis=-1).mean())


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
class FamilyTest(parameterized.TestCase):
    def save(self, model, **options):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        model.save_pretrained(folder, **options)
        return folder

    def check(self, kernel, model, *folders, x=X, dtype=F32, **options):
        run, expected = jax.jit(lambda block, x: block(x)), their_block(model, x)
        for folder in folders:
            with jax.default_matmul_precision("highest"):
                y = run(jax_moe.load_moe(folder, 1, **options), x)
            self.assertEqual((y.dtype, y.devices()), (dtype, {kernel.device}))
            assert_rows_close(y, expected, kernel.tolerance(dtype, full_precision=True))

    @on(BEST, MODELS)
    def test_sharded_as_published_and_single_as_held_in_memory(self, kernel, case):
        model = model_of(*case)
        published = self.save(model, max_shard_size="20KB")
        self.assertGreater(len(list(published.glob("*.safetensors"))), 1)
        self.check(kernel, model, published, self.save(model, save_original_format=False))

    def test_no_family_is_left_out(self):
        self.assertCountEqual(FAMILIES, {"kimi_k2", *(name for name, _ in MODELS.values())})

    @on(BEST)
    def test_kimi_k2_in_bfloat16_keeps_its_float32_router(self, kernel):
        model = model_of("deepseek_v3", DEEPSEEK | {"n_group": 1, "topk_group": 1})
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data if ".gate." in name else parameter.data.bfloat16()
        folder = self.save(model)
        config = json.loads((folder / "config.json").read_text())
        config |= {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        (folder / "config.json").write_text(json.dumps(config))
        self.check(kernel, model.float(), folder, x=X.astype(BF16).astype(F32), dtype=BF16)
        router = model.model.layers[1].mlp.gate.weight.detach().numpy().T
        np.testing.assert_array_equal(jax_moe.load_moe(folder, 1).router.kernel[...], router)

    @on(CPU[:1])
    def test_llama4_with_its_vision_tower(self, kernel):
        sizes = "hidden_size", "intermediate_size", "vision_output_dim", "projector_input_dim"
        vision = dict.fromkeys((*sizes, "projector_output_dim"), 8)
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
        config = transformers.Llama4Config(text_config=SMALL | LLAMA4, vision_config=vision)
        model = randomized(transformers.Llama4ForConditionalGeneration(config))
        self.check(kernel, model, self.save(model), self.save(model, save_original_format=False))

    @on(CPU[:1])
    def test_gpt_oss_reads_its_activation(self, kernel):
        model = model_of("gpt_oss", LOCAL | {"swiglu_limit": 2.0, "swiglu_alpha": 1.2})
        experts = model.model.layers[1].mlp.experts
        experts.limit, experts.alpha = 2.0, 1.2  # Older transformers do not read them.
        self.check(kernel, model, self.save(model))

    def rewrite(self, model, quantization, convert):
        """Saves the model, with `convert(name, tensor)` in place of each routed expert's matrix."""
        folder = self.save(model)
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        for name in [n for n in tensors if ".experts." in n and not n.endswith("bias")]:
            tensors |= convert(name, tensors.pop(name))
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config |= {"quantization_config": quantization.to_dict()} if quantization else {}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @on(CPU[:1])
    def test_mxfp4_as_transformers_decodes_it(self, kernel):
        model = model_of("gpt_oss", LOCAL | {"intermediate_size": 64})
        generator = torch.Generator().manual_seed(0)

        def convert(name, tensor):
            shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 125, shape, dtype=torch.uint8, generator=generator)
            weights = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.state_dict()[name].copy_(weights)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}

        folder = self.rewrite(model, transformers.Mxfp4Config(), convert)
        self.check(kernel, model, folder, param_dtype=F32)

    @on(CPU[:1])
    def test_block_fp8_as_transformers_decodes_it(self, kernel):
        model = model_of("qwen3_moe", QWEN | {"hidden_size": 256, "moe_intermediate_size": 384})
        generator = torch.Generator().manual_seed(0)

        def convert(name, tensor):
            values = tensor.to(torch.float8_e4m3fn)
            scales = 0.1 + 0.3 * torch.rand([n // 128 for n in tensor.shape], generator=generator)
            weights[name] = decode(values, scales, torch.float32)
            return {name: values, f"{name}_scale_inv": scales}

        decode, weights = finegrained_fp8.Fp8Dequantize(None)._dequantize_one, {}
        folder = self.rewrite(model, transformers.FineGrainedFP8Config(), convert)
        exact = self.rewrite(model, None, lambda name, _: {name: weights[name]})
        theirs = type(model).from_pretrained(exact, experts_implementation="eager")
        x = normal(np.random.default_rng(0), (2, 20, 256), F32)
        self.check(kernel, theirs, folder, x=x, param_dtype=F32)

    @parameterized.parameters("deepseek_v3", "llama4_text", "nemotron_h", "qwen3_moe")
    def test_dense_layers(self, name):
        with self.assertRaisesRegex(ValueError, "layer 0 of .* is dense.* with experts are: 1$"):
            jax_moe.load_moe(self.save(model_of(*MODELS[name])), 0)
