"""Each family of models: how its config gives a block's options, and its tensors the parameters."""

from typing import Any, NamedTuple

from jax_moe._experts import Activation
from jax_moe._loader.config import (
    Config,
    Reader,
    activation,
    choice,
    count,
    count_or_zero,
    flag,
    number,
)

# From a tensor's name inside the block to the parameters that share its output axis. A name with
# "{}" is one tensor for each expert. A tensor that holds all the experts is stored as the block
# stores it, and every other matrix is `[out, in]`.
Layout = dict[str, str]


class Family(NamedTuple):
    """What the models of one `model_type` have in common.

    Attributes:
      options: `nnx.MoE`'s, beyond `_COMMON`: each a value or a function of the config.
      layouts: The ways in which checkpoints keep a block.
      modules: The block's names inside a layer.
      requires: Settings that would change the maths, with the one value that the block matches.
      interleaved: Whether parameters that share a tensor alternate, or follow one another.
    """

    options: dict[str, Any]
    layouts: list[Layout]
    modules: tuple[str, ...] = ("mlp",)
    requires: tuple[tuple[str, Any], ...] = ()
    interleaved: bool = False

    def options_for(self, config: Config) -> dict[str, Any]:
        for key, value in self.requires:
            if config.get(key, None) not in (None, value):
                raise ValueError(
                    f"{config.name(key)} is {config.get(key)!r}, but {config.get('model_type')}"
                    f" is supported only with {value!r}"
                )
        options = _COMMON | self.options
        return {name: read(config) if callable(read) else read for name, read in options.items()}


def _mlp(module: str, part: str, names: str = "gate_proj up_proj down_proj") -> Layout:
    pairs = zip(names.split(), ("gate", "up", "down"), strict=True)
    return {f"{module}.{name}.weight": f"{part}.{own}" for name, own in pairs}


def _per_expert_or_fused(rest: Layout) -> list[Layout]:
    return [_PER_EXPERT | rest, _FUSED | rest]


def _shared_experts(default: int) -> Reader:
    """DeepSeek's several shared experts are one wide one."""
    return lambda config: count_or_zero("n_shared_experts", default)(config) * _MOE_SIZE(config)


def _if_group_limited(key: str) -> Reader:
    limited = choice("topk_method", "greedy", {"greedy": False, "group_limited_greedy": True})
    return lambda config: count(key)(config) if limited(config) else 1


def _like_deepseek_v3(scale: float, groups: int, top_groups: int) -> dict[str, Any]:
    return {
        "intermediate_size": _MOE_SIZE,
        "score": "sigmoid",
        "selection_bias": True,
        "renormalize": flag("norm_topk_prob", True),
        "scale": number("routed_scaling_factor", scale),
        "num_groups": count("n_group", default=groups),
        "top_groups": count("topk_group", default=top_groups),
        "shared_size": _shared_experts(1),
    }


def _clamped_swiglu(config: Config) -> Activation:
    alpha, limit = number("swiglu_alpha", 1.702), number("swiglu_limit", 7.0)
    return Activation("silu", alpha=alpha(config), limit=limit(config), up_offset=1.0)


# Every default here is transformers'.
_COMMON = {
    "hidden_size": count("hidden_size"),
    "intermediate_size": count("intermediate_size"),
    "num_experts": count("num_experts", "num_local_experts", "n_routed_experts"),
    "top_k": count("num_experts_per_tok"),
    "activation": activation("hidden_act", "silu"),
    "transposed": True,
    "fused": False,
}
_MOE_SIZE = count("moe_intermediate_size")
_QWEN = {"intermediate_size": _MOE_SIZE, "renormalize": flag("norm_topk_prob", False)}
_QWEN2 = _QWEN | {"shared_size": count("shared_expert_intermediate_size"), "shared_gate": True}
_NO_AUX = ("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")

_GATE_UP = "experts.gate experts.up"
_PER_EXPERT = _mlp("experts.{}", "experts")
_FUSED = {"experts.gate_up_proj": _GATE_UP, "experts.down_proj": "experts.down"}
_GATE = {"gate.weight": "router.kernel", "gate.e_score_correction_bias": "selection_bias"}
_ROUTER = {"router.weight": "router.kernel", "router.bias": "router.bias"}
_SHARED = _mlp("shared_expert", "shared_expert")
_QWEN2_REST = _GATE | _SHARED | {"shared_expert_gate.weight": "shared_gate.kernel"}
_DEEPSEEK_REST = _GATE | _mlp("shared_experts", "shared_expert")
_NEMOTRON_REST = _DEEPSEEK_REST | {
    "fc1_latent_proj.weight": "to_latent.kernel",
    "fc2_latent_proj.weight": "from_latent.kernel",
}
_DEEPSEEK_V3 = Family(
    _like_deepseek_v3(2.5, 8, 4), _per_expert_or_fused(_DEEPSEEK_REST), requires=_NO_AUX
)

FAMILIES = {
    "deepseek_v2": Family(
        {
            "intermediate_size": _MOE_SIZE,
            "renormalize": False,
            "scale": number("routed_scaling_factor", 1.0),
            "num_groups": _if_group_limited("n_group"),
            "top_groups": _if_group_limited("topk_group"),
            "group_score": "max",
            "shared_size": _shared_experts(2),
        },
        _per_expert_or_fused(_DEEPSEEK_REST),
        # transformers ignores the first two here, though they name other maths.
        requires=(("scoring_func", "softmax"), ("norm_topk_prob", False), ("mlp_bias", False)),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe": _DEEPSEEK_V3._replace(options=_like_deepseek_v3(1.0, 1, 1)),
    "gpt_oss": Family(
        {"activation": _clamped_swiglu, "transposed": False, "use_bias": True, "router_bias": True},
        [
            {
                **_FUSED,
                **_ROUTER,
                "experts.gate_up_proj_bias": "experts.gate_bias experts.up_bias",
                "experts.down_proj_bias": "experts.down_bias",
            }
        ],
        requires=(("hidden_act", "silu"),),
        interleaved=True,
    ),
    "granitemoe": Family(
        {},
        [
            {
                "input_linear.weight": _GATE_UP,
                "output_linear.weight": "experts.down",
                "router.layer.weight": "router.kernel",
            },
            _FUSED | _ROUTER,
        ],
        modules=("block_sparse_moe",),
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "llama4_text": Family(
        {
            "score": "sigmoid",
            "renormalize": False,
            "weight_on_input": True,
            "shared_size": count("intermediate_size"),
            "transposed": False,
        },
        [_FUSED | _ROUTER | _SHARED],
        modules=("feed_forward",),
    ),
    "mixtral": Family(
        {},
        [_mlp("experts.{}", "experts", "w1 w3 w2") | _GATE, _FUSED | _GATE],
        modules=("block_sparse_moe", "mlp"),
    ),
    "nemotron_h": Family(
        {
            **_like_deepseek_v3(1.0, 1, 1),
            "gated": False,
            "activation": activation("mlp_hidden_act", "relu2"),
            "shared_size": count("moe_shared_expert_intermediate_size"),
            "latent_size": count_or_zero("moe_latent_size", None),
        },
        [
            _PER_EXPERT | _NEMOTRON_REST,
            {"experts.up_proj": "experts.up", "experts.down_proj": "experts.down"} | _NEMOTRON_REST,
        ],
        modules=("mixer",),
        requires=(*_NO_AUX, ("mlp_bias", False), ("n_shared_experts", 1)),
    ),
    "olmoe": Family({"renormalize": flag("norm_topk_prob", False)}, _per_expert_or_fused(_GATE)),
    "qwen2_moe": Family(_QWEN2, _per_expert_or_fused(_QWEN2_REST)),
    "qwen3_moe": Family(_QWEN, _per_expert_or_fused(_GATE)),
    "qwen3_next": Family(
        _QWEN2 | {"renormalize": flag("norm_topk_prob", True)}, _per_expert_or_fused(_QWEN2_REST)
    ),
}
