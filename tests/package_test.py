import subprocess
import sys

import jax
from absl.testing import absltest

import oracle
from harness import CPU, assert_rows_close
from jax_moe import _bench
from layers import Layer


def python(*args):
    return subprocess.run(
        [sys.executable, *args], check=True, capture_output=True, text=True
    ).stdout


class PackageTest(absltest.TestCase):
    def test_info_names_the_kernels(self):
        report = python("-m", "jax_moe", "info")
        self.assertIn("available: " + ", ".join(kernel.name for kernel in CPU), report)
        self.assertIn("reason: ", report)
        self.assertIn("cuda:", report)

    def test_bench_compares_with_the_fastest_plain_form(self):
        shape = "--experts 5 --top-k 2 --hidden 40 --intermediate 24 --tokens 30"
        *_, header, row = python("-m", "jax_moe", "bench", *shape.split()).splitlines()
        found = dict(zip(header.split(), row.replace(",", "").split(), strict=True))
        best = min(float(found[form]) for form in ("ragged_dot", "gathered", "dense"))
        ratio = best / float(found["jax_moe"])
        self.assertAlmostEqual(float(found["speedup"]), ratio, delta=0.01 + 0.05 * ratio)
        self.assertBetween(float(found["difference"].rstrip("%")), 0.01, 2)

    def test_every_plain_form_of_bench_is_the_layer(self):
        layer = Layer(matrices="gate_up")
        x, experts, *routing = inputs = layer.inputs()
        for form in _bench.PLAIN_FORMS.values():
            y = jax.jit(form)(x, *routing, experts.gate_up, experts.down)
            assert_rows_close(y, oracle.moe(*inputs), layer.tolerance(CPU[0]))

    def test_core_does_not_import_flax(self):
        self.assertEqual(
            python("-c", "import sys, jax_moe; print('flax' in sys.modules)"), "False\n"
        )
