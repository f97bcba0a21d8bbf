"""`load_moe`'s files, options, memory and errors. `families_test` has its maths."""

import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_moe
from harness import BF16, CPU, F16, F32, assert_same_bits, normal, on
from meshes import AUTO, EXPLICIT, mesh_of

pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)

from huggingface_hub.errors import EntryNotFoundError
from safetensors.numpy import save_file

from jax_moe._loader import files, load

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 16,
    "moe_intermediate_size": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.experts.2.up_proj.weight"
V2, V3 = {"model_type": "deepseek_v2"}, {"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1}
PEAK = """
import re, sys, jax_moe
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
kept = [jax_moe.load_moe(sys.argv[1], 1)]
for folder in sys.argv[2:]:
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    kept.append(jax_moe.load_moe(folder, 1))
    print(peak() - before)
assert "torch" not in sys.modules
"""


def layer_tensors(layer, config=CONFIG, fused=False, draw=None):
    hidden, inner, count = config["hidden_size"], config["moe_intermediate_size"], 4
    shapes = {"gate.weight": (count, hidden)}
    if fused:
        shapes["experts.gate_up_proj"] = count, 2 * inner, hidden
        shapes["experts.down_proj"] = count, hidden, inner
    else:
        matrices = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        shapes |= {f"experts.{e}.{n}_proj.weight": matrices[n] for e in range(4) for n in matrices}
    draw = draw or functools.partial(normal, np.random.default_rng(layer))
    return {f"model.layers.{layer}.mlp.{name}": draw(s, BF16) for name, s in shapes.items()}


class CheckpointCase(parameterized.TestCase):
    def write(self, settings=(), tensors=(), layers=None):
        """A shard for each layer. A setting or a tensor of layer 1 that is `...` is left out."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        config = {
            key: value for key, value in (CONFIG | dict(settings)).items() if value is not ...
        }
        (folder / "config.json").write_text(json.dumps(config))
        shard_of = {}
        for i, own in (layers or {i: layer_tensors(i) for i in range(3)}).items():
            own = {k: v for k, v in (own | dict(tensors if i == 1 else ())).items() if v is not ...}
            save_file(own, folder / f"{i}.safetensors")
            shard_of |= dict.fromkeys(own, f"{i}.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))
        return folder

    def assert_is_layer(self, block, layer):
        wanted = layer_tensors(layer)[UP.replace("layers.1", f"layers.{layer}")]
        assert_same_bits(block.experts.up[...][2], wanted)


class LoadTest(CheckpointCase):
    def test_needs_only_the_layers_shard_and_runs_no_code(self):
        folder = self.write({"auto_map": {"AutoConfig": "custom.Config"}})
        (folder / "custom.py").write_text("raise AssertionError")
        (folder / "0.safetensors").unlink()
        (folder / "2.safetensors").write_bytes(b"")
        self.assert_is_layer(jax_moe.load_moe(str(folder), np.int64(1)), 1)

    def test_a_multi_token_head_is_not_taken_for_a_layer(self):
        head = {
            name.replace("model.layers.2", "mtp.layers.1"): t
            for name, t in layer_tensors(2).items()
        }
        self.assert_is_layer(jax_moe.load_moe(self.write(tensors=head), 1), 1)

    @parameterized.parameters(True, False)
    def test_a_name_downloads_only_what_it_needs(self, sharded):
        hub, asked = self.write(), []
        snapshot = Path(self.enterContext(tempfile.TemporaryDirectory())) / "commit"
        snapshot.mkdir()
        if not sharded:
            (hub / INDEX).unlink()
            (hub / "1.safetensors").rename(hub / "model.safetensors")

        def download(name, file, revision):
            asked.append((name, file, revision))
            if not (hub / file).exists():
                raise EntryNotFoundError(file)
            return shutil.copy(hub / file, snapshot)

        with mock.patch.object(files, "hf_hub_download", download):
            self.assert_is_layer(jax_moe.load_moe("some/model", 1, revision="tag"), 1)
        shard = "1.safetensors" if sharded else "model.safetensors"
        wanted = ("config.json", "tag"), (INDEX, "commit"), (shard, "commit")
        self.assertEqual(asked, [("some/model", *request) for request in wanted])

    def test_several_layers_are_a_stack(self):
        folder = self.write()
        stack = jax_moe.load_moe(folder, [2, 0])
        for i, layer in enumerate([2, 0]):
            singles = jax.tree.leaves(jax_moe.load_moe(folder, layer))
            for stacked, single in zip(jax.tree.leaves(stack), singles, strict=True):
                assert_same_bits(np.asarray(stacked)[i], single)
        self.assertEqual(stack.options.num_layers, 2)

    def test_param_dtype_converts_the_experts_alone(self):
        up = layer_tensors(1)[UP].astype(F16)
        block = jax_moe.load_moe(self.write(tensors={UP: up}), 1, param_dtype=jnp.float32)
        assert_same_bits(block.experts.up[...][2], up.astype(F32))
        self.assertEqual((block.experts.down.dtype, block.router.kernel.dtype), (F32, BF16))

    @on(CPU[:1], {"auto": AUTO, "explicit": EXPLICIT})
    def test_onto_a_mesh(self, kernel, kind):
        folder, x = self.write(), normal(np.random.default_rng(0), (5, 16), F32)
        run = jax.jit(lambda block: block(x))
        expected = np.asarray(run(jax_moe.load_moe(folder, 1, param_dtype=F32)))
        with jax.set_mesh(mesh_of(kind, ep=4, tp=2)):
            block = jax_moe.load_moe(folder, 1, param_dtype=F32, sharding=("ep", None, "tp"))
            self.assertEqual(block.experts.down[...].addressable_data(0).shape, (1, 16, 4))
            np.testing.assert_allclose(run(block), expected, atol=1e-3)

    def test_progress_shows_only_when_the_load_is_long(self):
        for seconds, shown in (1000, False), (0, True):
            with (
                mock.patch.object(load, "_QUIET_SECONDS", seconds),
                mock.patch.object(sys, "stderr", io.StringIO()) as stderr,
            ):
                jax_moe.load_moe(self.write(), 1)
            self.assertEqual("Loading layer 1: 100%" in stderr.getvalue(), shown)

    @pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="no peak to reset")
    def test_peak_memory_is_near_the_layers_size_and_torch_is_not_imported(self):
        config = CONFIG | {"hidden_size": 2048, "moe_intermediate_size": 2048}
        size = 4 * 3 * 2048 * 2048 * 2
        folders = [
            self.write(config, layers={1: layer_tensors(1, config, fused, np.ones)})
            for fused in (False, True)
        ]
        peaks = subprocess.check_output(
            [sys.executable, "-c", PEAK, self.write(), *folders],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
        ).split()
        self.assertLen(peaks, 2)
        for peak in peaks:
            self.assertBetween(int(peak) / size, 0.8, 1.5)


class ErrorsTest(CheckpointCase):
    @parameterized.parameters(
        ({"model_type": "dbrx"}, "model_type in .*config.json must be one of .*mixtral.*'dbrx'"),
        ({"model_type": ...}, "config.json has no model_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method must be .*; got 'awq'"),
        (
            {"text_config": CONFIG, "quantization_config": {"quant_method": "compressed-tensors"}},
            "format must be 'pack-quantized'; got None",
        ),
        ({"quantization": {"bits": 4}}, "quantization in .*config.json cannot be loaded"),
        ({"hidden_act": "mish"}, "hidden_act in .* must be one of .*; got 'mish'"),
        ({"num_experts": ...}, "has no num_experts or num_local_experts or n_routed_experts"),
        ({"num_local_experts": 8}, "contradicts itself: .*'num_local_experts': 8"),
        ({"num_experts_per_tok": 5}, "describes no valid block: top_k must be at most the 4"),
        ({"num_experts_per_tok": "2"}, "num_experts_per_tok in .* must be a Python integer"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob in .* must be True or False"),
        ({"moe_intermediate_size": 9}, r"gate_proj.weight must have shape \(9, 16\), by .*json"),
        (V2 | {"norm_topk_prob": True}, "norm_topk_prob in .* is True, but deepseek_v2 is"),
        (V2 | {"mlp_bias": True}, "mlp_bias in .* is True"),
        (V2 | {"topk_method": "noaux_tc"}, "topk_method in .*; got 'noaux_tc'"),
        (V3 | {"scoring_func": "softmax"}, "scoring_func in .* is 'softmax'"),
        (V3, "has no tensor model.layers.1.mlp.gate.e_score_correction_bias, "),
    )
    def test_config(self, settings, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            jax_moe.load_moe(self.write(settings), 1)

    @parameterized.parameters(
        ({UP: ...}, f"has no tensor {UP}$"),
        ({UP: ..., f"{UP}_packed": np.ones(1, np.int32)}, f"no tensor {UP}; it has {UP}_packed"),
        ({f"{UP}_scale_inv": np.ones(1, F32)}, f"has {UP}_scale_inv, which .* would ignore"),
        ({"layers.1.mlp.other": np.ones(1, F32)}, "has layers.1.mlp.other, which .* would ignore"),
        ({UP: np.ones((8, 16), jnp.float8_e4m3fn)}, f"{UP} in .* is F8_E4M3"),
        ({UP: np.ones((16, 8), BF16)}, rf"{UP} must have shape \(8, 16\).*; got \(16, 8\)"),
        ({UP: np.ones((8, 16), F16)}, f"{UP} is float16. Pass param_dtype"),
    )
    def test_tensors(self, tensors, message):
        with self.assertRaisesRegex(ValueError, message):
            jax_moe.load_moe(self.write(tensors=tensors), 1)

    @parameterized.parameters(
        ("1.safetensors", "has no 1.safetensors"),
        ("config.json", "has no config.json"),
        (INDEX, f"has no model.safetensors or {INDEX}"),
    )
    def test_missing_or_truncated_file(self, file, message):
        path = self.write() / file
        whole = path.read_bytes()
        for length in 0, len(whole) - 1, *np.random.default_rng(0).integers(len(whole), size=4):
            path.write_bytes(whole[:length])
            with self.assertRaisesRegex(ValueError, f"{file} is truncated"):
                jax_moe.load_moe(path.parent, 1)
        path.unlink()
        with self.assertRaisesRegex(FileNotFoundError, message):
            jax_moe.load_moe(path.parent, 1)

    @parameterized.parameters(
        ("0.safetensors", f"0.safetensors is truncated or damaged: .*{UP}"),
        ("../1.safetensors", f"must put {UP} in a file beside it"),
    )
    def test_index_names_the_wrong_file(self, shard, message):
        index = self.write() / INDEX
        shard_of = json.loads(index.read_text())["weight_map"]
        index.write_text(json.dumps({"weight_map": shard_of | {UP: shard}}))
        with self.assertRaisesRegex(ValueError, message):
            jax_moe.load_moe(index.parent, 1)

    @parameterized.parameters(
        ({"layer": 3}, ValueError, "layer 3 of .* does not exist.* with experts are: 0, 1, 2$"),
        ({"layer": -1}, ValueError, "layer -1 of .* does not exist"),
        ({"layer": "1"}, TypeError, "layer must be an integer"),
        ({"layer": []}, TypeError, "layer must be an integer"),
        ({"param_dtype": jnp.int8}, ValueError, "param_dtype must be one of"),
        ({"sharding": ("ep",)}, ValueError, r"sharding must name the three axes"),
        ({"revision": "main"}, ValueError, "revision is for a model's name"),
        ({"checkpoint": "./no/such"}, FileNotFoundError, "must be a folder or .*; got ./no/such"),
    )
    def test_arguments(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            jax_moe.load_moe(**{"checkpoint": self.write(), "layer": 1} | changes)
