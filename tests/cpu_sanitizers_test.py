"""Builds cpu/test/stress.cc with each sanitizer, on the model of the AMX kernels, and runs it."""

import os
import subprocess
import tempfile
from pathlib import Path

from absl.testing import parameterized

ROOT = Path(__file__).parents[1]
SOURCES = [
    *(source for source in ROOT.glob("cpu/*.cc") if source.name != "dispatch.cc"),
    ROOT / "cpu/isa/amx_model.cc",
    ROOT / "cpu/test/stress.cc",
]


class SanitizersTest(parameterized.TestCase):
    @parameterized.named_parameters(("thread", "thread"), ("memory", "address,undefined"))
    def test_stress(self, sanitizers):
        program = Path(self.enter_context(tempfile.TemporaryDirectory())) / "stress"
        options = ["-std=c++20", "-Og", "-g1", "-pthread", "-Wno-psabi", f"-I{ROOT}"]
        options += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *options, *SOURCES, "-o", program], check=True)
        process = subprocess.run(
            [program],
            env=os.environ | {"JAX_MOE_NUM_THREADS": "5"},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual((process.returncode, process.stdout), (0, "passed\n"), process.stderr)
