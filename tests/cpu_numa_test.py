"""Placement and scheduling on several NUMA nodes, which are injected where there is one."""

import os
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_moe
from cpu_processes import COMPILE_LAYER, LOAD_EXTENSION, MANY_ROWS, output, python, write_files
from harness import CPU, assert_same_bits, on
from jax_moe import _cpu
from layers import Layer

CPUS = sorted(os.sched_getaffinity(0))
FIRST, LAST = CPUS[0], CPUS[-1]
NODE = _cpu.nodes()[0][0]
two_cpus = absltest.skipIf(len(CPUS) < 2, "needs two CPUs")


def inject(nodes):
    return f"from jax_moe import _cpu; _cpu._inject_nodes({nodes})"


class TopologyTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("all", range(12), [(0, [0, 1, 2, 8]), (2, [3, 4, 9, 10, 11])]),
        ("affinity_cuts_nodes", [1, 4, 10], [(0, [1]), (2, [4, 10])]),
        ("affinity_drops_a_node", [3, 4], [(2, [3, 4])]),
        ("undescribed", [6, 7], [(0, [6, 7])]),
    )
    def test_nodes_are_read_from_sysfs(self, cpus, expected):
        root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        # Node 3 has only memory.
        lists = {"node0/cpulist": "0-2,8", "node2/cpulist": "3-4,9-11", "node3/cpulist": ""}
        write_files(root / "sys/devices/system/node", lists | {"online": "0,2-3"})
        self.assertEqual(_cpu._read_nodes(list(cpus), str(root)), expected)

    def test_this_machines_nodes_hold_every_allowed_cpu(self):
        self.assertCountEqual([cpu for _, cpus in _cpu.nodes() for cpu in cpus], CPUS)


class SchedulingTest(parameterized.TestCase):
    @two_cpus
    @parameterized.named_parameters(
        ("one_node", [(0, CPUS)], [CPUS] * 7),
        ("equal", [(0, [FIRST]), (1, [LAST])], [[FIRST]] * 3 + [[LAST]] * 4),
        ("unequal", [(0, [FIRST] * 3), (1, [LAST])], [[FIRST]] * 5 + [[LAST]] * 2),
    )
    def test_workers_are_bound_in_proportion_and_the_caller_is_not(self, nodes, expected):
        source = f"""
            import os, time
            _cpu._inject_nodes({nodes})
            others = set(os.listdir("/proc/self/task"))
            _cpu._run_empty_stages(1)
            while _cpu.stats()["sleeps"] < 7:
                time.sleep(0.01)
            workers = set(os.listdir("/proc/self/task")) - others
            print(sorted(sorted(os.sched_getaffinity(int(worker))) for worker in workers))
            print(sorted(os.sched_getaffinity(0)))
        """
        bound = output(LOAD_EXTENSION, source, JAX_MOE_NUM_THREADS="8")
        self.assertEqual(bound, f"{expected}\n{CPUS}\n")

    @two_cpus
    def test_tasks_belong_to_their_experts_node(self):
        source = f"""
            import os
            x, experts, ids, weights = inputs
            sizes = np.array([0, 0, 40, 40])
            for cpu in {FIRST, LAST}:
                for thread in os.listdir("/proc/self/task"):
                    os.sched_setaffinity(int(thread), [cpu])
                for call in (
                    lambda: layer(x, experts, ids % 2, weights),
                    lambda: jax_moe.ragged_dot(x, experts.up, sizes),
                ):
                    before = jax_moe.cpu_stats()
                    call().block_until_ready()
                    stats = jax_moe.cpu_stats() - before
                    print("local" * bool(stats.local_tasks) + "remote" * bool(stats.remote_tasks))
        """
        nodes = inject([(0, [FIRST]), (1, [LAST])])
        report = output(COMPILE_LAYER, nodes, source, JAX_MOE_NUM_THREADS="1")
        self.assertEqual(report.split(), ["local", "remote", "remote", "local"])

    def test_same_bits_on_any_number_of_nodes(self):
        source = f"""
            from cpu_processes import FEW_ROWS
            from jax_moe import _cpu
            results = set()
            for count in 5, 2, 1:
                _cpu._inject_nodes([(n, [{CPUS}[n % {len(CPUS)}]]) for n in range(count)])
                results.add(run() + np.asarray(jax_moe.moe(*FEW_ROWS.inputs())).tobytes())
            print(len(results))
        """
        self.assertEqual(output(COMPILE_LAYER, source, JAX_MOE_NUM_THREADS="6"), "1\n")


class PlacementTest(parameterized.TestCase):
    @on(CPU[:1], {"one_layer": Layer(), "stacked": Layer(stack=(3,), matrices="gate_up")})
    def test_arrays_keep_their_addresses_and_values(self, kernel, layer):
        original = layer.inputs().experts
        experts = jax.device_put(original, kernel.device)
        arrays = jax.tree.leaves(experts)
        addresses = [array.unsafe_buffer_pointer() for array in arrays]
        placed = jax_moe.place_on_nodes(experts)
        self.assertEqual(sum(placed.values()), sum(array.nbytes for array in arrays))
        self.assertEqual([array.unsafe_buffer_pointer() for array in arrays], addresses)
        jax.tree.map(assert_same_bits, experts, original)

    def test_each_shard_is_placed(self):
        mesh = jax.make_mesh((2,), ("experts",), devices=jax.devices("cpu")[:2])
        sharding = jax.NamedSharding(mesh, jax.P("experts"))
        experts = jax.device_put(MANY_ROWS.inputs().experts, sharding)
        self.assertEqual(sum(jax_moe.place_on_nodes(experts).values()), 3 * experts.up.nbytes)

    def test_each_layers_experts_are_shared_out(self):
        # Every node is the machine's first under another name, so the system call is a real one.
        source = f"""
            import ctypes, mmap
            _cpu._inject_nodes([({NODE}, [0])] * 3)
            pages = mmap.mmap(-1, 2 * 7 * 4 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
            shares = _cpu.place_experts(address, 2, 7, 4 * mmap.PAGESIZE)
            print([share // mmap.PAGESIZE for share in shares])
            print([line.split()[1] for line in open("/proc/self/numa_maps")
                   if line.startswith(f"{{address:x}} ")])
        """
        process = python(LOAD_EXTENSION, source)
        if "not permitted" in process.stderr or "not implemented" in process.stderr:
            self.skipTest("this system does not allow mbind")
        self.assertEqual(process.stdout, f"[24, 16, 16]\n['prefer:{NODE}']\n", process.stderr)

    def test_refusal_is_an_error(self):
        nodes = inject([(1000, [FIRST]), (1001, [LAST])])
        process = python(COMPILE_LAYER, nodes, "jax_moe.place_on_nodes(inputs.experts)")
        self.assertIn("RuntimeError: mbind could not move weights to node 1000: ", process.stderr)

    def test_bad_arguments(self):
        experts = Layer().inputs().experts
        with self.assertRaisesRegex(TypeError, "experts must be a jax_moe.Experts; got tuple"):
            jax_moe.place_on_nodes((experts.up, experts.down))
        with self.assertRaisesRegex(TypeError, "experts.gate must be a JAX array.*got ndarray"):
            jax_moe.place_on_nodes(experts)
        with self.assertRaisesRegex(TypeError, "experts.gate must be a JAX array, outside jit"):
            jax.jit(jax_moe.place_on_nodes)(experts)
        with self.assertRaisesRegex(ValueError, r"experts.gate must have shape \[\.\.\., E, "):
            jax_moe.place_on_nodes(jax.tree.map(lambda a: jax.device_put(np.ravel(a)), experts))
