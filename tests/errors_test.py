"""Bad calls fail while tracing, and the error names the argument."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
from harness import BF16, F16, F32
from jax_moe import Activation, Experts, _native


def array(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


EXPERTS = Experts(gate=array(4, 16, 8), up=array(4, 16, 8), down=array(4, 8, 16))
STACKED = jax.tree.map(lambda a: array(3, *a.shape), EXPERTS)
MOE = {
    "x": array(5, 16),
    "experts": EXPERTS,
    "ids": array(5, 2, dtype=np.int32),
    "weights": array(5, 2, dtype=F32),
}


def experts(**changes):
    return {"experts": dataclasses.replace(EXPERTS, **changes)}


def trace(function, arguments):
    """Traces the arguments that hold arrays, and passes the others as they are."""
    traced = {
        name: value
        for name, value in arguments.items()
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value))
    }
    return jax.jit(lambda traced: function(**arguments | traced)).trace(traced)


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"x": array(5, 16, dtype=np.int32)}, "x must be bfloat16, float16 or float32; got int32"),
        ({"x": array(5, 16, dtype=F32)}, "experts.down must have the dtype of x, float32; got bf"),
        ({"x": array()}, r"x must have shape \[..., H\]; got \(\)"),
        ({"x": array(5, 17)}, r"experts.down must have shape \(4, 8, 17\).*H from x.*\(4, 8, 16\)"),
        ({"experts": {"up": array(4, 16, 8)}}, "experts must be a jax_moe.Experts; got dict"),
        (experts(up=None), r"experts must have gate and up.*got \['gate'\]"),
        (experts(gate_up=array(4, 16, 16)), "experts must have gate and up, gate_up alone"),
        (experts(down=None), "experts.down must be an array"),
        (experts(up=array(4, 16, 8, dtype=F16)), "experts.up must have the dtype of x"),
        (experts(gate=array(3, 16, 8)), r"experts.gate must have shape \(4, 16, 8\)"),
        (experts(gate=None, up=None, gate_up=array(4, 16, 8)), r"gate_up must.*\(4, 16, 16\)"),
        (experts(transposed=True), "experts.down must have shape.*transposed=True"),
        (experts(down=array(4, 0, 16)), "experts.down must have an I of at least 1"),
        (experts(down_bias=array(4, 8)), r"experts.down_bias must have shape \(4, 16\)"),
        (experts(up_bias=array(4, 8, dtype=np.int8)), "experts.up_bias must be bfloat16"),
        (experts(gate=None, gate_bias=array(4, 8)), "experts.gate_bias needs gated experts"),
        (experts(gate=None, activation=Activation("silu", up_offset=1)), "up_offset needs gated"),
        (experts(down=array(16385, 8, 16)), "experts.down may have at most 16384 experts"),
        ({"ids": array(5, 2, dtype=F32)}, "ids must have an integer dtype; got float32"),
        ({"ids": [[0, 1]] * 5}, "ids must be an integer or an array; got list"),
        ({"ids": array(4, 2, dtype=np.int32)}, r"ids must have shape \(5, 2\).*got \(4, 2\)"),
        ({"weights": array(5, 3)}, r"weights must have shape \(5, 2\).*got \(5, 3\)"),
        ({"weights": array(5, 2, dtype=np.int32)}, "weights must have a floating-point dtype"),
        ({"expert_offset": 1.0}, "expert_offset must be an integer"),
        ({"expert_offset": array(2, dtype=np.int32)}, r"expert_offset must have shape \(\)"),
        ({"layer": 0}, r"with layer=, experts.down must have shape \[L, E, I, H\]"),
        ({"experts": STACKED}, r"without layer=, experts.down must have shape \[E, I, H\]"),
        ({"experts": STACKED, "layer": 3}, "layer must be from 0 to 2; got 3"),
        ({"experts": STACKED, "layer": -1}, "layer must be from 0 to 2; got -1"),
        ({"weight_on_input": "yes"}, "weight_on_input must be True or False; got 'yes'"),
        (
            {
                "x": array(1 << 30, 16),
                "ids": array(1 << 30, 2, dtype=np.int32),
                "weights": array(1 << 30, 2),
            },
            "ids may have at most 2147483647 elements",
        ),
    )
    def test_moe(self, changes, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            trace(jax_moe.moe, MOE | changes)

    @parameterized.parameters(
        ({"logits": array(5, 8, dtype=np.int32)}, "logits must have a floating-point dtype"),
        ({"logits": array()}, r"logits must have shape \[..., E\]"),
        ({"logits": array(5, 16385)}, "logits may have at most 16384 experts; got 16385"),
        ({"top_k": 0}, "top_k must be at least 1; got 0"),
        ({"top_k": 9}, "top_k must be at most the 8 experts.*got 9"),
        ({"top_k": array(dtype=np.int32)}, "top_k must be a Python integer"),
        ({"top_k": 3, "num_groups": 4}, "top_k must be at most the 2 experts"),
        ({"score": "tanh"}, "score must be one of softmax, sigmoid, sqrt_softplus; got 'tanh'"),
        ({"group_score": "sum"}, "group_score must be one of top2, max"),
        ({"renormalize": None}, "renormalize must be True or False"),
        ({"bias": array(7)}, r"bias must have shape \(8,\).*got \(7,\)"),
        ({"scale": array()}, "scale must be a Python number"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"num_groups": 3}, "num_groups must divide the 8 experts; got 3"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups must be at most num_groups, 2; got 3"),
    )
    def test_route(self, changes, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            trace(jax_moe.route, {"logits": array(5, 8), "top_k": 2} | changes)

    @parameterized.parameters(
        ({"kind": "swish"}, "activation kind must be one of silu, .*got 'swish'"),
        ({"kind": "gelu", "alpha": 2}, "alpha must be 1 for gelu"),
        ({"kind": "silu", "limit": 0}, "limit must be positive or None; got 0"),
        ({"kind": "silu", "up_offset": None}, "up_offset must be a Python number"),
    )
    def test_activation(self, arguments, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            Activation(**arguments)

    @parameterized.parameters(
        ({"lhs": array(2, 9, 16)}, r"lhs must have shape \[M, K\]; got \(2, 9, 16\)"),
        ({"rhs": array(16, 8)}, r"rhs must have shape \[G, K, N\]"),
        ({"rhs": array(4, 15, 8)}, r"rhs must have shape \(4, 16, 8\).*K from lhs"),
        ({"transposed": True}, r"rhs must have shape \(4, 16, 16\).*transposed=True"),
        ({"lhs": array(9, 16, dtype="float8_e5m2")}, "lhs and rhs must be bfloat16.*float8_e5m2"),
        ({"group_sizes": array(5, dtype=np.int32)}, r"group_sizes must have shape \(4,\)"),
        ({"group_sizes": array(4)}, "group_sizes must have an integer dtype"),
        ({"group_offset": array(2, dtype=np.int32)}, r"group_offset must have shape \(\) or"),
        ({"preferred_element_type": np.int32}, "preferred_element_type must be a floating"),
        ({"precision": "exact"}, "Precision argument must be"),
        ({"lhs": array(1 << 31, 16)}, "lhs may have at most 2147483647 rows"),
    )
    def test_ragged_dot(self, changes, message):
        sizes = array(4, dtype=np.int32)
        good = {"lhs": array(9, 16), "rhs": array(4, 16, 8), "group_sizes": sizes}
        with self.assertRaisesRegex((TypeError, ValueError), message):
            trace(jax_moe.ragged_dot, good | changes)

    @parameterized.parameters(
        ([array(5, 2)], "equally long; got 2 and 1, so product 1 lacks an operand"),
        (array(2, 5, 2), "rhs_list must be a list or tuple"),
        ([array(5, 2), array(7)], r"rhs_list\[1\] must have shape \[K, N\]"),
        ([array(5, 2), array(6, 3)], r"rhs_list\[1\] must have shape \(7, 3\)"),
        ([array(5, 2), array(7, 3, dtype=F16)], r"rhs_list\[1\] must have the dtype of lhs_list"),
    )
    def test_grouped_gemm(self, rhs_list, message):
        operands = {"lhs_list": [array(3, 5), array(4, 7)], "rhs_list": rhs_list}
        with self.assertRaisesRegex((TypeError, ValueError), message):
            trace(jax_moe.grouped_gemm, operands)

    @parameterized.parameters(
        ({"a": array(3, 16, 4, dtype=F32)}, "a must have the dtype of x"),
        ({"a": array(16, 4)}, r"a must have shape \[L, H, R\]"),
        ({"a": array(3, 15, 4)}, r"a must have shape \(3, 16, 4\)"),
        ({"b": array(3, 5, 8)}, r"b must have shape \(3, 4, 8\)"),
        ({"a": array(16385, 16, 4)}, "a may have at most 16384 adapters"),
        ({"adapter_ids": array(5, 1, dtype=np.int32)}, r"adapter_ids must have shape \(5,\)"),
        ({"scale": array(5)}, r"scale must have shape \(3,\)"),
    )
    def test_lora(self, changes, message):
        ids = array(5, dtype=np.int32)
        good = {"x": array(5, 16), "a": array(3, 16, 4), "b": array(3, 4, 8), "adapter_ids": ids}
        with self.assertRaisesRegex((TypeError, ValueError), message):
            trace(jax_moe.lora, good | changes)

    @parameterized.parameters((jax_moe.softmax,), (jax_moe.row_sum,))
    def test_reductions(self, function):
        with self.assertRaisesRegex(TypeError, "x must be bfloat16, float16 or float32; got int32"):
            trace(function, {"x": array(3, dtype=np.int32)})
        with self.assertRaisesRegex(ValueError, r"x must have shape \[..., N\]; got \(\)"):
            trace(function, {"x": array()})

    def test_grad(self):
        def total(x, **others):
            return jax.grad(lambda x: jax_moe.moe(x, **others).sum())(x)

        with self.assertRaisesRegex(NotImplementedError, "jax_moe.moe .* has no derivative"):
            trace(total, MOE)
        with self.assertRaisesRegex(NotImplementedError, "jax_moe.route .* has no derivative"):
            jax.jacfwd(lambda a: jax_moe.route(a, 1).weights)(np.ones(4, F32))

    def test_cuda_without_its_module(self):
        traced = trace(functools.partial(jax_moe.moe, weight_on_input=True), MOE)
        with (
            mock.patch.dict(_native.MODULES, {"cpu": _native.MODULES["cpu"]}, clear=True),
            self.assertRaisesRegex(RuntimeError, "JAX_MOE_CUDA=ON pip install"),
        ):
            traced.lower(lowering_platforms=("cuda",))
