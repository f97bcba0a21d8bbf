"""Many mixed calls from several threads at once."""

import concurrent.futures
import re
import threading
from pathlib import Path

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
from draws import EFFORT, in_format
from harness import BEST, BF16, F32, normal, on
from layers import Layer
from stacks import KINDS

THREADS = 8
CALLS = 2000 * EFFORT
# Above the allocator's own drift. In 100,000 calls, a leak of 200 bytes a call would exceed it.
MEMORY_SLACK = 16 << 20


def mixed_calls(kernel):
    """`checked` calls: inline, pooled, offloaded, and each GPU path."""
    rng = np.random.default_rng(0)
    x, stack = normal(rng, (70, 128), BF16), normal(rng, (5, 128, 128), BF16, 0.1)
    layers = [
        (Layer(1, 4, 8, 512, 256), None),
        (Layer(19, dtype=F32, hidden=43, intermediate=21), None),
        (Layer(1100, hidden=64, transposed=True), None),
        (Layer(5, hidden=256, intermediate=128), KINDS["int4_32"]),
        (Layer(40), KINDS["fp8_128"]),
    ]

    def routed_twice(x, experts, *_):
        for _ in range(2):
            x = jax_moe.moe(x, experts, *jax_moe.route(x[:, :4], 2))
        return x

    def placed(leaf):
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf, kernel.device)

    short = Layer(3, experts=8).inputs()
    calls = [
        (jax_moe.moe, *short._replace(experts=jax_moe.offload(short.experts, on_gpu=[1, 2]))),
        *((jax_moe.moe, *in_format(*layer)[0]) for layer in layers),
        (routed_twice, *Layer().inputs()),
        (jax_moe.ragged_dot, x, stack, np.int32([30, 0, 1, 33, 2])),
        (lambda x, stack: jax_moe.grouped_gemm([x, x[:3]], [*stack[:2]])[0], x, stack),
        (jax_moe.lora, x, stack[..., :16], stack[:, :16], rng.integers(-1, 5, 70, np.int32)),
        (jax_moe.softmax, normal(rng, (2, 40_000), BF16)),
        (jax_moe.row_sum, x),
    ]
    return [checked(kernel, function, jax.tree.map(placed, args)) for function, *args in calls]


def checked(kernel, function, args):
    """Runs the call, and adds one to its argument unless the result has the bits that it has alone.

    The device compares them: reading each result back would take longer than all the calls.
    """

    def bits(*args):
        return function(*args).view(np.uint8)

    def count(wrong, expected, *args):
        return wrong + (bits(*args) != expected).any()

    alone = kernel.compile(bits, *args)(*args)
    run = kernel.compile(count, np.int32(0), alone, *args)
    assert run(np.int32(0), alone ^ 1, *args) == 1
    return lambda wrong: run(wrong, alone, *args)


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class StressTest(parameterized.TestCase):
    @on(BEST)
    def test_threads_get_the_same_bits_and_nothing_grows(self, kernel):
        calls = mixed_calls(kernel)
        together = threading.Barrier(THREADS)

        def wrong_results(seed, count):
            together.wait()
            wrong = [np.int32(0)] * len(calls)
            for index in np.random.default_rng(seed).integers(len(calls), size=count).tolist():
                # A thread has at most one call of each kind in flight.
                wrong[index] = calls[index](jax.block_until_ready(wrong[index]))
            return np.flatnonzero(jax.device_get(wrong)).tolist()

        def usage_after(pool, total):
            jobs = [pool.submit(wrong_results, seed, total // THREADS) for seed in range(THREADS)]
            self.assertEqual([job.result(timeout=600) for job in jobs], [[]] * THREADS)
            on_device = (kernel.device.memory_stats() or {}).get("bytes_in_use", 0)
            return status("Threads"), 1024 * status("VmRSS") + on_device

        with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
            threads, memory = usage_after(pool, max(2000, CALLS // 10))
            threads_after, memory_after = usage_after(pool, CALLS)
        self.assertLessEqual(threads_after, threads)
        self.assertLess(memory_after - memory, MEMORY_SLACK)
