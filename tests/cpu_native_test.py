"""Builds and runs cpu/test/stress.cc: under each sanitizer, and for aarch64."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from absl.testing import absltest, parameterized

ROOT = Path(__file__).parents[1]
SOURCES = [
    *(source for source in ROOT.glob("cpu/*.cc") if source.name != "dispatch.cc"),
    ROOT / "cpu/test/stress.cc",
]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


class StressTest(parameterized.TestCase):
    def check(self, compiler, options, launcher=()):
        program = Path(self.enter_context(tempfile.TemporaryDirectory())) / "stress"
        common = ["-std=c++20", "-pthread", "-Wno-psabi", f"-I{ROOT}"]
        subprocess.run([compiler, *common, *options, *SOURCES, "-o", program], check=True)
        process = subprocess.run(
            [*launcher, program],
            env=os.environ | {"JAX_MOE_NUM_THREADS": "5"},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        self.assertEqual((process.returncode, process.stdout), (0, "passed\n"), process.stderr)

    @parameterized.named_parameters(("thread", "thread"), ("memory", "address,undefined"))
    def test_sanitizer(self, sanitizers):
        options = ["-Og", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        kernels = [ROOT / "cpu/isa/amx_model.cc", "-DJAX_MOE_TEST_KERNELS=kAmxModelKernels"]
        self.check(os.environ.get("CXX", "c++"), options + kernels)

    @absltest.skipUnless(
        shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR),
        f"needs {CROSS_COMPILER} and {EMULATOR}",
    )
    def test_portable_kernels_on_aarch64(self):
        options = ["-O1", "-static", "-Wall", "-Wextra", "-Werror", "-ffp-contract=fast"]
        kernels = [ROOT / "cpu/isa/portable.cc", "-DJAX_MOE_TEST_KERNELS=kPortableKernels"]
        self.check(CROSS_COMPILER, options + kernels, [EMULATOR])
