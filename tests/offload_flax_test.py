"""Offloaded experts in the NNX block, the loader and the example."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_moe
from harness import BEST, BF16, F32, assert_rows_close, normal, on
from oracle import Expected, f64

pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)

from flax import nnx
from safetensors.numpy import save_file

import granite
from granite_test import write_checkpoint
from loader_test import CONFIG, layer_tensors

X = normal(np.random.default_rng(0), (9, 64), BF16)
FORMATS = {"plain": None, "int4": "int4"}


def make(**options):
    options = {"param_dtype": BF16, "use_bias": True, "shared_size": 32} | options
    init = nnx.initializers.normal(0.3)
    return jax_moe.nnx.MoE(64, 32, 8, 2, bias_init=init, rngs=nnx.Rngs(0), **options)


def assert_close(kernel, actual, expected):
    assert_rows_close(actual, Expected(f64(expected), 0), kernel.tolerance(BF16))


def memory_kinds(module):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(module)}


class OffloadedBlockTest(parameterized.TestCase):
    @on(BEST, FORMATS)
    def test_block(self, kernel, format):
        block = make(quantize=format)
        (expected, counts), params = block(X, return_counts=True), nnx.state(block, nnx.Param)
        traces = []

        @jax.jit
        def call(block, x):
            traces.append(x)
            return block(x)

        half = sum(leaf.nbytes for leaf in jax.tree.leaves(block.experts)) // 2
        for on_gpu in ((), [0, 1, 2, 3], jax_moe.hot_experts(counts, block.experts(), half)):
            block.offload(on_gpu=on_gpu)
            assert_close(kernel, call(block, X), expected)
        self.assertLen(traces, 2)
        self.assertEqual(memory_kinds(block.experts), {"pinned_host"})
        self.assertEqual(memory_kinds((block.offloaded, block.shared_expert)), {"device"})
        self.assertEqual(*map(jax.tree.structure, (params, nnx.state(block, nnx.Param))))
        assert_close(kernel, nnx.merge(*nnx.split(block))(X), expected)

    @on(BEST)
    def test_stack_under_nnx_transforms(self, kernel):
        @jax.jit
        @nnx.scan(in_axes=(None, None, 0), out_axes=0)
        def every_layer(stack, x, layer):
            return stack(x, layer=layer)

        stack = make(num_layers=2)
        expected = every_layer(stack, X, np.arange(2))
        stack.offload(on_gpu=[[1, 2], [0, 7]])
        assert_close(kernel, every_layer(stack, X, np.arange(2)), expected)
        self.assertEqual(memory_kinds(stack.experts), {"pinned_host"})

    def test_refusals(self):
        with self.assertRaisesRegex(ValueError, "param_dtype must be bfloat16.*got float32"):
            make(param_dtype=F32, dtype=BF16).offload()
        block = make()
        block.offload()
        with self.assertRaisesRegex(ValueError, "quantize it before"):
            block.quantize("int8")

    def folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    @on(BEST, FORMATS)
    def test_loading_puts_only_the_hot_experts_on_the_device(self, kernel, format):
        folder, config = self.folder(), CONFIG | {"hidden_size": 64, "moe_intermediate_size": 32}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(layer_tensors(0, config) | layer_tensors(1, config), folder / "model.safetensors")
        options = {"quantize": format, "param_dtype": BF16}
        placed, put = [], jax.device_put

        def record(*args):
            placed.append(put(*args))
            return placed[-1]

        with mock.patch.object(jax, "device_put", record):
            block = jax_moe.load_moe(folder, [0, 1], on_gpu=[3], **options)
        stacks = {(a.shape[1], a.sharding.memory_kind) for a in placed if a.ndim == 4}
        self.assertEqual(stacks, {(4, "pinned_host"), (1, "device")})
        expected = jax_moe.load_moe(folder, 1, **options)(X)
        assert_close(kernel, block(X, layer=1), expected)
        with self.assertRaisesRegex(ValueError, "on_gpu must be from 0 to 3"):
            jax_moe.load_moe(folder, 1, on_gpu=[4])
        with self.assertRaisesRegex(ValueError, "sharding must be None with on_gpu"):
            jax_moe.load_moe(folder, 1, on_gpu=(), sharding=("ep", None, None))

    @on(BEST)
    def test_example(self, _):
        write_checkpoint(folder := self.folder())
        whole, offloaded = (granite.load(folder, gpu_experts=count) for count in (None, 1))
        self.assertEqual(memory_kinds(offloaded.blocks[1].moe.experts), {"pinned_host"})
        self.assertEqual(*(list(granite.Generator(m, 3, 4)([1, 2, 3])) for m in (whole, offloaded)))
