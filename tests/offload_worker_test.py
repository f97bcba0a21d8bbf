"""The worker behind `offload`: concurrent calls, failures, rest and exit."""

import concurrent.futures

import jax
from absl.testing import parameterized

import jax_moe
from cpu_processes import output, python
from harness import BEST, CUDA, assert_same_bits, on
from layers import Layer

SETUP = """
import time
import jax, jax_moe
from jax_moe import _cpu, _offload_call
from layers import Layer
x, experts, ids, weights = Layer(experts=8).inputs()
experts = jax_moe.offload(experts, on_gpu=[1, 2])
run = lambda: jax_moe.moe(x, experts, ids, weights).block_until_ready()
run()
"""


def platform_of(kernel):
    return {"JAX_PLATFORMS": kernel.platform}


class WorkerTest(parameterized.TestCase):
    @on(BEST)
    def test_concurrent_calls_keep_their_own_results(self, kernel):
        def prepare(seed):
            inputs = Layer(experts=8, tokens=(3, 700)[seed // 2 % 2], seed=seed).inputs()
            inputs = inputs._replace(experts=jax_moe.offload(inputs.experts, on_gpu=[seed]))
            # Graphs and direct launches share one stream.
            options = {"xla_gpu_graph_min_graph_size": 1} if kernel in CUDA and seed % 2 else {}
            compiled = kernel.compile(jax_moe.moe, *inputs, **options)
            return compiled, inputs, jax.device_get(compiled(*inputs))

        def repeat(compiled, inputs, expected):
            for y in [compiled(*inputs) for _ in range(30)]:
                assert_same_bits(y, expected)

        jobs = [prepare(seed) for seed in range(4)]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for result in [pool.submit(repeat, *job) for job in 2 * jobs]:
                result.result()

    @on(BEST, {"failure": (1, 30, "injected fault"), "silence": (2, 1, "did not answer in time")})
    def test_the_wait_ends_with_an_error(self, kernel, case):
        fault, patience, message = case
        source = f"""
        _cpu._inject_fault({fault})
        _offload_call._PATIENCE_SECONDS = {patience}
        jax.clear_caches()
        try:
            run()
        except Exception:
            print("raised", flush=True)
            raise
        """
        process = python(SETUP, source, **platform_of(kernel))
        self.assertEqual(process.stdout, "raised\n", process.stderr)
        self.assertIn(message, process.stderr)

    @on(BEST)
    def test_rests_when_idle_and_exits_during_calls(self, kernel):
        source = """
        from pathlib import Path
        def state():
            tasks = Path("/proc/self/task").iterdir()
            (task,) = [t for t in tasks if (t / "comm").read_text() == "jax_moe_offload\\n"]
            return (task / "stat").read_text().split()[2]
        time.sleep(0.3)
        print(sum(time.sleep(0.001) or state() == "S" for _ in range(50)))
        run()
        pending = [jax_moe.moe(x, experts, ids, weights) for _ in range(30)]
        """
        self.assertGreater(int(output(SETUP, source, **platform_of(kernel))), 10)
