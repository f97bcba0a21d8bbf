"""Runs the Python of the README and of every page, in order, with the names that it assumes."""

import contextlib
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_moe
import oracle
from harness import BF16, CPU, assert_rows_close, normal
from layers import Layer
from meshes import mesh_of

ROOT = Path(__file__).parents[1]
LAYER = Layer(tokens=16, experts=8, hidden=128, intermediate=128)
TOLERANCE = LAYER.tolerance(CPU[0])


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def steps(page, names):
    """Runs each example in `names`, and yields what it assigned."""
    for example in examples(page):
        before = dict(names)
        exec(compile(example, page, "exec"), names)
        yield {name: value for name, value in names.items() if before.get(name) is not value}


def usual_names():
    inputs, rng = LAYER.inputs(), np.random.default_rng(0)
    x, experts, ids, _ = inputs
    names = {"jax": jax, "jax_moe": jax_moe, **inputs._asdict(), "top_k": 2}
    names |= {"router": normal(rng, (128, 8), BF16), "logits": normal(rng, (16, 8), BF16)}
    names |= {"lhs": x, "rhs": experts.up, "group_sizes": np.int32([2] * 8)}
    names |= {"lhs_list": [x, x[:3]], "rhs_list": list(experts.up[:2])}
    return names | {"a": experts.up, "b": experts.down, "adapter_ids": ids[:, 0]}


def expected_layer(names):
    return oracle.moe(*jax.device_get([names[n] for n in ("x", "experts", "ids", "weights")]))


class DocsTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jax.default_device(jax.devices("cpu")[0]))

    def use_a_small_granite(self):
        """`load_moe` takes a folder of the model's name before the hub's model."""
        pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)
        from granite_test import write_checkpoint

        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
        folder = Path("ibm-granite/granite-3.1-1b-a400m-instruct")
        folder.mkdir(parents=True)
        write_checkpoint(folder, hidden=1024, layers=4)

    def test_every_page_with_python_has_a_test(self):
        for page in ROOT.glob("docs/*.md"):
            if examples(page):
                self.assertTrue(hasattr(self, f"test_{page.stem}"), page)

    def test_links_lead_somewhere(self):
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
            for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name}: {path}")
                if anchor:
                    titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                    anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                    self.assertIn(anchor, anchors, f"{page.name}: {path}")

    def test_readme(self):
        made, *_ = steps("README.md", {})
        self.assertEqual(made["y"].shape, (16, made["H"]))
        self.assertTrue(made["y"].any())

    def test_api(self):
        names = usual_names()
        _, layer, ragged, products, adapted = steps("docs/api.md", names)
        x, experts = names["x"], names["experts"]
        for y, expected in (
            (layer["y"], expected_layer(names)),
            (ragged["y"], oracle.ragged_dot(x, experts.up, names["group_sizes"])),
            (products["ys"][0], oracle.dot(x, experts.up[0])),
            (adapted["y"], oracle.lora(x, experts.up, experts.down, names["adapter_ids"])),
        ):
            assert_rows_close(y, expected, TOLERANCE)

    def test_ragged_dot(self):
        lax, *ours = (made["y"] for made in steps("docs/ragged_dot.md", {}))
        np.testing.assert_allclose(ours, [lax] * 2, atol=1e-5 * np.abs(lax).max())

    def test_flax(self):
        pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)
        names = {}
        for made in steps("docs/flax.md", names):
            self.assertEqual(made["y"].shape, names["x"].shape)
            self.assertTrue(made["y"].any())

    def test_quantization(self):
        names = usual_names() | {"mesh": mesh_of(ep=4, tp=2)}
        list(steps("docs/quantization.md", names))
        expected = oracle.ragged_dot(names["lhs"], names["w"], names["group_sizes"])
        assert_rows_close(names["y"], expected, TOLERANCE)
        self.assertEqual(names["small"].up.values.addressable_data(0).shape, (2, 64, 64))

    def test_sharding(self):
        if jax.default_backend() != "cpu":
            self.skipTest("the page's mesh needs 8 devices")
        names = usual_names()
        inputs, expected = LAYER.inputs(), expected_layer(names)
        names["block"] = lambda x, router, experts: jax_moe.moe(
            x, experts, *jax_moe.route(x @ router, 2)
        )
        page = steps("docs/sharding.md", names)
        assert_rows_close(next(page)["y"], expected, TOLERANCE)
        with jax.set_mesh(mesh_of(ep=4)):
            for _ in range(2):
                assert_rows_close(jax.jit(next(page)["layer"])(*inputs), expected, TOLERANCE)
        names["experts"] = inputs.experts
        (exported,) = page
        direct = jax.jit(names["block"])(inputs.x, names["router"], inputs.experts)
        np.testing.assert_array_equal(exported["y"], direct)

    def test_cpu(self):
        names = usual_names() | jax.device_put(LAYER.inputs())._asdict()
        names["step"] = lambda x: jax_moe.moe(x, names["experts"], names["ids"], names["weights"])
        list(steps("docs/cpu.md", names))
        self.assertGreater(names["spent"].stages["multiply"].times, 0)

    def test_checkpoints(self):
        self.use_a_small_granite()
        (made,) = steps("docs/checkpoints.md", {})
        self.assertEqual(made["y"].shape, (16, 1024))
        self.assertTrue(made["y"].any())

    def test_offload(self):
        self.use_a_small_granite()
        names = {}
        page = steps("docs/offload.md", names)
        assert_rows_close(next(page)["y"], expected_layer(names), TOLERANCE)
        *_, last = page
        self.assertEqual(last["y"].shape, names["tokens"].shape)
        self.assertTrue(last["y"].any())
