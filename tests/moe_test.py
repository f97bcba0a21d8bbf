"""`moe` against the oracle, over shapes, dtypes and options."""

import numpy as np
from absl.testing import parameterized

from draws import ACTIVATIONS, Draw
from harness import BF16, EVERY, F16, F32, NATIVE, on
from jax_moe import Activation
from layers import Layer, both_orientations, few_and_many

GPT_OSS = Activation("silu", alpha=1.702, limit=1.5, up_offset=1.0)
ODD = Layer(hidden=43, intermediate=21, biases="gate up down")

# Few and small, yet reaching each kernel of a backend: the set to run under a sanitizer.
CORE_PATHS = both_orientations(
    few_and_many(
        {
            "bf16": Layer(hidden=192, intermediate=136),
            "f16": Layer(dtype=F16, matrices="gate_up", biases="gate up down"),
            "f32": Layer(dtype=F32),
            "f32_highest": Layer(dtype=F32, full_precision=True),
            "ungated": Layer(matrices="up"),
            "unaligned": ODD,
        }
    )
    | {
        "one_token_deep": Layer(1, 3, 8, 2120, 72, biases="gate up down"),
        "one_expert_deep": Layer(11, 1, 1, 2120, 72),
    }
)

# Tokens, top k, experts, hidden, intermediate.
SHAPES = both_orientations(
    {
        "one_token": Layer(1, 8, 16, 512, 256),
        "one_token_one_expert": Layer(1, 1, 1, 1024, 512),
        "one_token_many_parts": Layer(1, 10, 12, 136, 840, dtype=F16, matrices="gate_up"),
        "one_token_weight_on_input": Layer(1, 2, 4, 72, 72, weight_on_input=True, biases="down"),
        "one_token_20_experts": Layer(1, 20, 24, 72, 584, biases="down"),
        "one_row_each": Layer(4, 8, 96, 128, 128),
        "12_rows_each": Layer(24, 4, 8, 256, 384),
        "30_rows_each": Layer(60, 4, 8, 384, 128),
        "64_rows_each": Layer(256, 8, 32, 128, 128),
        "2049_slots": Layer(683, 3, 11, 128, 64),
        "170_rows_each": Layer(1000, 2, 12, 256, 128),
        "700_rows_each": Layer(1400, 2, 4, 320, 192),
        "9000_tokens": Layer(9000, 2, 24, 64, 64),
        "every_expert": Layer(70, 40, 40, 64, 64),
        "2000_experts_few": Layer(9, 4, 2000, 32, 16),
        "2000_experts_many": Layer(900, 4, 2000, 32, 16),
        "2000_experts_counted": Layer(4500, 4, 2000, 16, 16),
        "5000_experts": Layer(1500, 4, 5000, 16, 8),
        "h96_i96": Layer(33, 2, 4, 96, 96),
        "i176": Layer(1100, 2, 5, 72, 176),
        "i704": Layer(7, 2, 3, 160, 704),
        "i1856": Layer(40, 2, 3, 64, 1856),
        "i1856_many": Layer(2100, 1, 3, 16, 1856),
        "h2880": Layer(5, 2, 3, 2880, 64),
        "h2880_many": Layer(1040, 2, 3, 2880, 16),
        "top1_i1": Layer(90, 1, 5, 72, 1),
        "top1_i5_weight_on_input": Layer(1100, 1, 5, 600, 5, weight_on_input=True, biases="up"),
        "top1_i16": Layer(1100, 1, 5, 72, 16, matrices="gate_up", biases="gate up"),
        "top1_i27": Layer(90, 1, 80, 600, 27, dtype=F16),
        "h1": Layer(37, 2, 3, 1, 40),
        "i1": Layer(37, 2, 3, 40, 1),
        "h1_i1_many": Layer(1100, 2, 3, 1, 1),
        "h130_i66": Layer(150, 2, 3, 130, 66),
        "h132_i68_many": Layer(1100, 2, 3, 132, 68),
    }
    | few_and_many(
        {
            "fused_i100": Layer(intermediate=100, matrices="gate_up"),
            "fused_i72": Layer(intermediate=72, matrices="gate_up"),
            "f16_odd": ODD.but(dtype=F16, matrices="gate_up"),
            "f32_odd": ODD.but(dtype=F32, full_precision=True),
        }
    )
)

OPTIONS = few_and_many(
    {kind: Layer(activation=kind, dtype=F16) for kind in ACTIVATIONS[1:]}
    | {
        "gpt_oss": Layer(activation=GPT_OSS, matrices="gate_up", biases="gate up down"),
        "ungated_relu2": Layer(activation="relu2", matrices="up", biases="up down"),
        "ungated_limit": Layer(activation=Activation("silu", limit=0.75), matrices="up"),
        "gate_bias_f16": Layer(biases="gate", bias_dtype=F16, transposed=True),
        "up_bias_f32": Layer(biases="up", bias_dtype=F32),
        "down_bias_bf16": Layer(biases="down", bias_dtype=BF16, dtype=F32),
        "weight_on_input": Layer(weight_on_input=True, biases="gate up down", transposed=True),
        "weight_on_input_top1": Layer(weight_on_input=True, top_k=1, matrices="up"),
    }
)


RANDOM = {f"seed{seed}": Draw(seed).layer() for seed in range(100, 108)} | {
    f"one_token_seed{seed}": Draw(seed).layer().but(tokens=1, hidden=264, intermediate=8 * seed)
    for seed in range(24, 32)
}


class MoeTest(parameterized.TestCase):
    @on(EVERY, CORE_PATHS)
    def test_core_path(self, kernel, layer):
        layer.check(kernel)

    @on(NATIVE, SHAPES)
    def test_shape(self, kernel, layer):
        layer.check(kernel)

    @on(EVERY, OPTIONS)
    def test_option(self, kernel, layer):
        layer.check(kernel)

    @on(EVERY, RANDOM)
    def test_random(self, kernel, layer):
        rng = np.random.default_rng(layer.seed)
        inputs, offset = layer.inputs(), int(rng.integers(-1, 4))
        stray = rng.random(inputs.ids.shape) < 0.1
        inputs.ids[stray] = rng.integers(-3, layer.experts + 6, stray.sum())
        layer.check(kernel, inputs, expert_offset=offset, layer=int(rng.integers(layer.stack[0])))
