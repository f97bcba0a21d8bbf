import re
import subprocess
import sys
from pathlib import Path

from absl.testing import absltest

from harness import CPU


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

    def test_core_does_not_import_flax(self):
        self.assertEqual(
            python("-c", "import sys, jax_moe; print('flax' in sys.modules)"), "False\n"
        )

    def test_readme_example_runs(self):
        readme, names = (Path(__file__).parents[1] / "README.md").read_text(), {}
        exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
        self.assertEqual(names["y"].shape, (16, names["H"]))
        self.assertTrue(names["y"].any())
