"""The CPU's choice of kernels and its thread pool."""

import concurrent.futures
import ctypes
import json
import mmap
import struct
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_moe
from cpu_processes import (
    COMPILE_LAYER,
    FEW_ROWS,
    LOAD_EXTENSION,
    MANY_ROWS,
    output,
    python,
    write_files,
)
from harness import CPU, F32, assert_same_bits, on
from jax_moe import _cpu
from layers import Layer, both_orientations

AMX = [kernel for kernel in CPU if kernel.name == "amx"]


def info(prelude="", **settings):
    return json.loads(output(prelude, LOAD_EXTENSION, "print(json.dumps(_cpu.info()))", **settings))


class KernelChoiceTest(parameterized.TestCase):
    def test_default_is_the_best_that_the_cpu_has(self):
        flags = set(Path("/proc/cpuinfo").read_text().split())
        needs = {"amx": "amx_bf16", "avx512_bf16": "avx512_bf16", "avx512": "avx512bw"}
        expected = [name for name, flag in (needs | {"avx2": "avx2"}).items() if flag in flags]
        self.assertEqual(_cpu.kernels(), [*expected, "portable", "amx_model"])
        default = info()
        self.assertEqual(default["kernel"], _cpu.kernels()[0])
        if "avx2" in flags:
            self.assertEqual("no AMX" in default["reason"], "amx_bf16" not in flags)

    @parameterized.parameters("amx", "avx512", "avx512f", "avx2", "portable")
    def test_setting(self, isa):
        named = ["avx512"] if isa == "avx512f" else [isa, f"{isa}_bf16"]
        usable = [name for name in _cpu.kernels() if name in named]
        if usable:
            chosen = info(JAX_MOE_CPU_ISA=isa)
            self.assertEqual(chosen["kernel"], usable[0])
            self.assertEqual(chosen["reason"], f"set by JAX_MOE_CPU_ISA={isa}")
        else:
            process = python(LOAD_EXTENSION, "_cpu.info()", JAX_MOE_CPU_ISA=isa)
            self.assertIn(f"ValueError: JAX_MOE_CPU_ISA={isa} cannot be used: ", process.stderr)

    @parameterized.parameters(
        *(("JAX_MOE_CPU_ISA", value) for value in ("sse", "amx_model")),
        *(("JAX_MOE_NUM_THREADS", value) for value in ("0", "-2", "4x", "1.5", "99999999999")),
    )
    def test_bad_setting(self, name, value):
        process = python(LOAD_EXTENSION, "_cpu.info()", **{name: value})
        self.assertIn(f"ValueError: {name}={value} is ", process.stderr)

    def test_bad_setting_fails_the_call(self):
        process = python(COMPILE_LAYER, "run()", JAX_MOE_NUM_THREADS="many")
        self.assertIn("jax_moe_moe: JAX_MOE_NUM_THREADS=many is not a whole", process.stderr)

    def test_select(self):
        default = _cpu.info()
        self.addCleanup(_cpu.select, None)
        _cpu.select("amx_model")
        with self.assertRaisesRegex(ValueError, "no kernel named neon"):
            _cpu.select("neon")
        self.assertEqual(_cpu.info()["kernel"], "amx_model")
        _cpu.select(None)
        self.assertEqual(_cpu.info(), default)

    @absltest.skipUnless(AMX, "needs AMX")
    def test_amx_permission_refused(self):
        # Linux refuses while a thread's signal stack is too small for the tiles.
        chosen = info("""
            import ctypes, struct
            stack = ctypes.create_string_buffer(8192)
            description = struct.pack("PiN", ctypes.addressof(stack), 0, len(stack))
            assert ctypes.CDLL(None).sigaltstack(description, None) == 0
        """)
        self.assertEqual(chosen["kernel"], "avx512_bf16")
        self.assertIn("AMX permission refused", chosen["reason"])

    @on(AMX)
    def test_foreign_tile_configuration(self, kernel):
        code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        code.write(bytes.fromhex("c4e2784907c3"))  # ldtilecfg (%rdi); ret
        address = ctypes.addressof(ctypes.c_char.from_buffer(code))
        load_configuration = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)

        def shrink_tiles(y):
            load_configuration(struct.pack("B15x16H16B", 1, *[4] * 8, *[0] * 8, *[1] * 8, *[0] * 8))
            return y

        def two_layers(between, x, *rest):
            y = jax_moe.moe(x, *rest)
            return jax_moe.moe(jax.pure_callback(between, y, y), *rest)

        inputs = MANY_ROWS.inputs()
        assert_same_bits(
            kernel.run(lambda *a: two_layers(shrink_tiles, *a), *inputs),
            kernel.run(lambda *a: two_layers(np.asarray, *a), *inputs),
        )


class ThreadCountTest(parameterized.TestCase):
    def test_affinity(self):
        one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
        self.assertEqual(info(one_core)["threads"], 1)
        self.assertEqual(info(one_core, JAX_MOE_NUM_THREADS="5")["threads"], 5)

    @parameterized.named_parameters(
        ("v2", "0::/a/b", {"a/b/cpu.max": "200000 100000"}, 2),
        ("v2_parent", "0::/a/b", {"a/b/cpu.max": "400 100", "a/cpu.max": "150 100"}, 1.5),
        ("v2_unlimited", "0::/", {"cpu.max": "max 100000"}, None),
        ("no_files", "", {}, None),
        *(
            (
                f"v1_container_{name}",
                "5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/",
                {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "1000"},
                cores,
            )
            for name, quota, cores in (("limited", "3000", 3), ("unlimited", "-1", None))
        ),
    )
    def test_cgroup_quota(self, membership, files, cores):
        root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        write_files(root, files | {"proc/self/cgroup": membership})
        self.assertEqual(_cpu._cgroup_quota(str(root)), cores)


class PoolTest(parameterized.TestCase):
    def test_same_bits_on_any_number_of_threads(self):
        source = """
            import hashlib, harness, jax_moe, layers
            from cpu_processes import FEW_ROWS, MANY_ROWS, NARROW
            for layer in layers.both_orientations({1: FEW_ROWS, 2: MANY_ROWS, 3: NARROW}).values():
                for kernel, dtype in (harness.CPU[0], harness.F32), (harness.CPU[-1], layer.dtype):
                    with kernel.selected():
                        y = kernel.run(jax_moe.moe, *layer.but(dtype=dtype).inputs())
                    print(hashlib.sha1(y.tobytes()).hexdigest())
        """
        one, many = (output(source, JAX_MOE_NUM_THREADS=threads) for threads in ("1", "13"))
        self.assertLen(set(one.split()), 12)
        self.assertEqual(one, many)

    @on(CPU[:1])
    def test_eight_callers_with_small_and_large_layers(self, kernel):
        layers = both_orientations(
            {"one_task": Layer(tokens=1), "few": FEW_ROWS, "many": MANY_ROWS}
        )
        inputs = [jax.device_put(layer.inputs(), kernel.device) for layer in layers.values()]
        moe = jax.jit(jax_moe.moe)
        alone = [moe(*arguments) for arguments in inputs]

        def call(number):
            which = number % len(inputs)
            device = jax.devices("cpu")[number % jax.device_count("cpu")]
            assert_same_bits(moe(*jax.device_put(inputs[which], device)), alone[which])

        with concurrent.futures.ThreadPoolExecutor(8) as callers:
            list(callers.map(call, range(200)))

    @on(CPU[:1])
    def test_every_thread_flushes_subnormals(self, kernel):
        tiny = np.full((512, 1024), 1e-20, F32)
        np.testing.assert_array_equal(
            kernel.run(lambda x: jax_moe.row_sum(x, squared=True), tiny), 0
        )

    def test_small_calls_start_no_threads_and_idle_threads_sleep(self):
        source = """
            import pathlib, time

            def states():
                threads = pathlib.Path("/proc/self/task").glob("*/stat")
                fields = [thread.read_text().split() for thread in threads]
                return [state for _, name, state, *_ in fields if name == "(jax_moe)"]

            jax.block_until_ready(jax_moe.route(np.zeros((1, 64), np.float32), 8))
            assert states() == []
            for round in (1, 2):
                run()
                while states() != ["S"] * 3 or jax_moe.cpu_stats().sleeps < 3 * round:
                    time.sleep(0.01)
            stats = jax_moe.cpu_stats()
            assert stats.sleeps == stats.wakeups.times + 3 and stats.wakeups.seconds > 0, stats
            print(stats.stages["route"].times, stats.stages["multiply"].times)
        """
        self.assertEqual(output(COMPILE_LAYER, source, JAX_MOE_NUM_THREADS="4"), "1 2\n")

    @on(CPU[:1])
    def test_stats_count_the_calls_in_between(self, kernel):
        kernel.run(jax_moe.softmax, np.ones((3, 5), F32))
        before = jax_moe.cpu_stats()
        kernel.run(jax_moe.moe, *MANY_ROWS.inputs())
        stats = jax_moe.cpu_stats() - before
        ran = {name: tally.times for name, tally in stats.stages.items() if tally.seconds > 0}
        self.assertEqual(ran, {"sort": 1, "multiply": 1, "combine": 1})
        self.assertGreaterEqual(stats.local_tasks + stats.remote_tasks, 2 * MANY_ROWS.experts)

    def test_two_crowded_processes_on_one_core(self):
        one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
        source = "import zlib; print({zlib.crc32(run()) for _ in range(20)})"

        def checksums(threads):
            return output(one_core, COMPILE_LAYER, source, JAX_MOE_NUM_THREADS=threads)

        with concurrent.futures.ThreadPoolExecutor(2) as processes:
            first, second = processes.map(checksums, ["8", "64"])
        self.assertRegex(first, r"^{\d+}$")
        self.assertEqual(first, second)

    def test_fork(self):
        source = """
            import os, signal
            expected = run()
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(0 if run() == expected and len(os.listdir("/proc/self/task")) == 4 else 1)
            print(os.wait()[1], run() == expected)
        """
        self.assertEqual(output(COMPILE_LAYER, source, JAX_MOE_NUM_THREADS="4"), "0 True\n")

    def test_exit_during_a_call(self):
        source = """
            import ctypes, threading
            running = threading.Event()

            def keep_calling():
                while run():
                    running.set()

            threading.Thread(target=keep_calling, daemon=True).start()
            running.wait()
            ctypes.CDLL(None).exit(7)  # Runs static destructors while the calls go on.
        """
        self.assertEqual(python(COMPILE_LAYER, source, JAX_MOE_NUM_THREADS="4").returncode, 7)
