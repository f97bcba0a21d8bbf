"""IBM's GraniteMoE in Flax NNX, for one sequence, with its expert blocks on jax_moe."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from safetensors import safe_open

import jax_moe
from jax_moe.nnx import MoE

# For each layer, the keys and the values so far: two `[kv heads, length, head size]` arrays.
Cache = list[tuple[Array, Array]]
# Matrices, their inputs and the cache have this dtype. The residual stream is float32.
DTYPE = jnp.bfloat16
FORMATS = ("int8", "fp8", "int4", "mxfp4")


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a checkpoint's config.json that the model reads."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @classmethod
    def read(cls, path: Path) -> "Config":
        fields = json.loads(path.read_text())
        assumed = {
            "model_type": "granitemoe",
            "hidden_act": "silu",
            "attention_bias": False,
            "rope_scaling": None,
            "tie_word_embeddings": True,
        }
        for name, value in assumed.items():
            if fields.get(name) != value:
                raise ValueError(f"{path}: {name} must be {value}; got {fields.get(name)}")
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def multiply(rows: Array, matrices: Array, *, transposed: bool) -> Array:
    """`[batch, m, in]` by `[batch, in, out]`, or by its transpose, summed in float32."""

    def xla(rows: Array, matrices: Array) -> Array:
        matrices = matrices.mT if transposed else matrices
        return jnp.matmul(rows, matrices, preferred_element_type=jnp.float32)

    def ours(rows: Array, matrices: Array) -> Array:
        batch, m, size = rows.shape
        return jax_moe.ragged_dot(
            rows.reshape(-1, size),
            matrices,
            np.full(batch, m, np.int32),
            preferred_element_type=jnp.float32,
            transposed=transposed,
        ).reshape(batch, m, -1)

    # On the CPU, XLA would convert the matrices to float32 on every call.
    return jax.lax.platform_dependent(rows.astype(DTYPE), matrices, cpu=ours, default=xla)


class Dense(nnx.Module):
    """`x @ weight.T`, in float32."""

    def __init__(self, size_in: int, size_out: int, rngs: nnx.Rngs) -> None:
        values = jax.random.normal(rngs.params(), (size_out, size_in), DTYPE)
        self.weight = nnx.Param(values * size_in**-0.5)

    def __call__(self, x: Array) -> Array:
        return multiply(x[None], self.weight[...][None], transposed=True)[0]


def rms_norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)


@functools.cache
def rotations(length: int, half: int, theta: float) -> np.ndarray:
    """Cosines and sines, `[2, length, half]`. XLA would compute them again for every head."""
    angles = np.outer(np.arange(length), theta ** -(np.arange(half) / half))
    return np.stack([np.cos(angles), np.sin(angles)], dtype=np.float32)


def rotate(heads: Array, start: Array, length: int, theta: float) -> Array:
    """Rotary position embedding of `[heads, tokens, head size]`, among `length` positions."""
    first, second = jnp.split(heads, 2, axis=-1)
    _, tokens, half = first.shape
    cos, sin = jax.lax.dynamic_slice_in_dim(rotations(length, half, theta), start, tokens, axis=1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        heads = config.num_attention_heads + 2 * config.num_key_value_heads
        self.qkv = Dense(config.hidden_size, heads * config.head_size, rngs)
        self.out = Dense(config.hidden_size, config.hidden_size, rngs)

    def __call__(
        self, x: Array, start: Array, cache: tuple[Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        config, (tokens, _), (kv_heads, length, size) = self.config, x.shape, cache[0].shape
        positions = start + jnp.arange(tokens)
        heads = self.qkv(x).reshape(tokens, -1, size).swapaxes(0, 1)
        rotated = rotate(heads[:-kv_heads], start, length, config.rope_theta)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new[-kv_heads:].astype(DTYPE), start, axis=1)
            for old, new in zip(cache, (rotated, heads), strict=True)
        )

        queries = rotated[:-kv_heads].reshape(kv_heads, -1, size) * config.attention_multiplier
        scores = multiply(queries, keys, transposed=True).reshape(-1, tokens, length)
        scores = jnp.where(jnp.arange(length) <= positions[:, None], scores, -jnp.inf)
        shares = jax_moe.softmax(scores).reshape(kv_heads, -1, length)
        mixed = multiply(shares, values, transposed=False).reshape(-1, tokens, size)
        return self.out(mixed.swapaxes(0, 1).reshape(x.shape)), (keys, values)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.multiplier = config.residual_multiplier
        self.attention_norm, self.moe_norm = rms_norm(config, rngs), rms_norm(config, rngs)
        self.attention = Attention(config, rngs)
        self.moe = MoE(
            config.hidden_size,
            config.intermediate_size,
            config.num_local_experts,
            config.num_experts_per_tok,
            transposed=True,
            param_dtype=DTYPE,
            rngs=rngs,
        )

    def __call__(
        self, x: Array, start: Array, cache: tuple[Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        attended, cache = self.attention(self.attention_norm(x), start, cache)
        x += self.multiplier * attended
        return x + self.multiplier * self.moe(self.moe_norm(x)).astype(x.dtype), cache


class Granite(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Dense(config.hidden_size, config.vocab_size, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = rms_norm(config, rngs)

    def empty_cache(self, length: int) -> Cache:
        shape = (self.config.num_key_value_heads, length, self.config.head_size)
        return [(jnp.zeros(shape, DTYPE), jnp.zeros(shape, DTYPE)) for _ in self.blocks]

    def __call__(self, tokens: Array, start: Array, cache: Cache) -> tuple[Array, Cache]:
        """Appends `tokens` at position `start`, and gives the logits of the token after them."""
        x = self.embedding.weight[...][tokens].astype(jnp.float32)
        x, updated = x * self.config.embedding_multiplier, []
        for block, layer_cache in zip(self.blocks, cache, strict=True):
            x, layer_cache = block(x, start, layer_cache)
            updated.append(layer_cache)
        return self.embedding(self.norm(x[-1:]))[0] / self.config.logits_scaling, updated


def load(
    folder: Path,
    quantize: str | None = None,
    gpu_experts: int | None = None,
    *,
    activations: bool = False,
) -> Granite:
    """Reads a Hugging Face folder's config.json and model.safetensors.

    Experts take `quantize` and `activations`. With `gpu_experts`, only that many of each layer's
    stay on the GPU.
    """
    config = Config.read(folder / "config.json")
    model = nnx.eval_shape(lambda: Granite(config, nnx.Rngs(0)))
    with safe_open(folder / "model.safetensors", "np") as checkpoint:

        def read(name: str) -> np.ndarray:
            return checkpoint.get_tensor(f"model.{name}.weight")

        def fill(param: Any, values: np.ndarray) -> None:
            param.set_value(jax.device_put(values.astype(param.dtype, copy=False)))

        fill(model.embedding.weight, read("embed_tokens"))
        fill(model.norm.scale, read("norm"))
        for i, block in enumerate(model.blocks):
            attention, moe = f"layers.{i}.self_attn", f"layers.{i}.block_sparse_moe"
            qkv = np.concatenate([read(f"{attention}.{name}_proj") for name in "qkv"])
            fill(block.attention_norm.scale, read(f"layers.{i}.input_layernorm"))
            fill(block.attention.qkv.weight, qkv)
            fill(block.attention.out.weight, read(f"{attention}.o_proj"))
            fill(block.moe_norm.scale, read(f"layers.{i}.post_attention_layernorm"))
            fill(block.moe.router.kernel, read(f"{moe}.router.layer").T)
            fill(block.moe.experts.gate_up, read(f"{moe}.input_linear"))
            fill(block.moe.experts.down, read(f"{moe}.output_linear"))
            if quantize:
                block.moe.quantize(quantize, activations=activations)
                jax.block_until_ready(block.moe)  # Frees this layer's bfloat16 before the next.
            if gpu_experts is not None:
                block.moe.offload(on_gpu=range(gpu_experts))
    return model


class Generator:
    """Greedy decoding, compiled for one prompt length and a limit on the answer's."""

    def __init__(self, model: Granite, prompt_length: int, max_tokens: int) -> None:
        # Flat weights: walking the module tree on every token would cost more than the step.
        self._weights, tree = jax.tree.flatten(model)
        self._model, self._max_tokens = model, max_tokens
        self._length = prompt_length + max_tokens

        def step(weights: list[Array], tokens: Array, start: Array, cache: Cache) -> Any:
            logits, cache = jax.tree.unflatten(tree, weights)(tokens, start, cache)
            return logits.argmax(keepdims=True).astype(jnp.int32), start + len(tokens), cache

        cache = jax.eval_shape(lambda: model.empty_cache(self._length))
        self._prefill, self._decode = (
            jax.jit(step, donate_argnames="cache")
            .lower(self._weights, np.zeros(count, np.int32), np.int32(0), cache)
            .compile()
            for count in (prompt_length, 1)
        )

    def __call__(self, prompt: Sequence[int]) -> Iterator[int]:
        cache = self._model.empty_cache(self._length)
        state = self._prefill(self._weights, np.array(prompt, np.int32), np.int32(0), cache)
        for remaining in reversed(range(self._max_tokens)):
            token = state[0]
            if remaining:  # The next step runs while this token is read and printed.
                state = self._decode(self._weights, *state)
            if token.item() == self._model.config.eos_token_id:
                return
            yield token.item()
