"""Varying axes and the token exchange inside `shard_map`, and a mesh across two processes."""

import functools
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jax_moe
import oracle
from harness import BEST, CPU, F32, assert_rows_close, on
from layers import Layer
from meshes import collectives, mesh_of

LAYER = Layer(tokens=320, experts=16, hidden=32, intermediate=16, dtype=F32, biases="up down")


def exchanging(mesh, axis_name="a", check_vma=True, layers=(), **options):
    rows = P(mesh.axis_names)
    return jax.shard_map(
        functools.partial(jax_moe.moe_all_to_all, axis_name=axis_name, **options),
        mesh=mesh,
        in_specs=(rows, P(*layers, axis_name), rows, rows),
        out_specs=rows,
        check_vma=check_vma,
    )


class AllToAllTest(parameterized.TestCase):
    CASES = {
        "default": (LAYER, {}),
        "bfloat16_many_rounds": (LAYER.but(dtype=jnp.bfloat16), {"capacity": 3}),
        "one_round": (LAYER.but(top_k=20), {"capacity": 1000, "check_vma": False}),
        "two_axes": (LAYER, {"axis_name": ("a", "b"), "capacity": 7}),
        "no_tokens": (LAYER.but(tokens=0), {}),
    }

    @on(CPU[:1], CASES)
    def test_matches_the_oracle(self, kernel, case):
        layer, options = case
        inputs = layer.inputs()
        y = kernel.run(exchanging(mesh_of(b=2, a=4), **options), *inputs)
        self.assertEqual(y.dtype, layer.dtype)
        assert_rows_close(y, oracle.moe(*inputs), layer.tolerance(kernel))

    @on(CPU[:1])
    def test_any_routing_with_one_program(self, kernel):
        x, experts, ids, weights = LAYER.inputs()
        run = kernel.compile(exchanging(mesh_of(a=8)), x, experts, ids, weights)
        # Of a device's 40 tokens, 29 have a seat for each device.
        self.assertEqual(max(size for _, size in collectives(run)), 29 * 32)
        self.assertEqual({kind for kind, _ in collectives(run)}, {"all-to-all", "all-reduce"})
        x[5], ids[6:9], weights[6:9] = np.nan, [(-1, 16), (99, -7), (-1, -1)], np.nan
        assert_rows_close(
            run(x, experts, ids, weights),
            oracle.moe(x, experts, ids, weights),
            LAYER.tolerance(kernel),
        )
        for id_ in (-1, 15):
            inputs = LAYER.inputs()._replace(ids=np.full_like(ids, id_))
            assert_rows_close(run(*inputs), oracle.moe(*inputs), LAYER.tolerance(kernel))

    @on(BEST)
    def test_layer_and_leading_axes_in_x64(self, kernel):
        mesh = jax.sharding.Mesh(np.array(jax.devices(kernel.device.platform)[:2]), ("a",))
        inputs, options = LAYER.but(stack=(2,)).inputs(), {"layer": 1, "weight_on_input": True}
        x, ids, weights = (a.reshape(4, 80, -1) for a in (inputs.x, inputs.ids, inputs.weights))
        layer = exchanging(mesh, layers=(None,), capacity=100, **options)
        with jax.enable_x64():
            y = kernel.run(layer, x, inputs.experts, ids.astype(np.int64), weights)
        self.assertEqual(y.shape, x.shape)
        expected = oracle.moe(*inputs, **options)
        assert_rows_close(y.reshape(320, 32), expected, LAYER.tolerance(kernel))

    def test_errors_name_the_argument(self):
        mesh, inputs = mesh_of(a=2), LAYER.inputs()
        with self.assertRaisesRegex(ValueError, "capacity must be at least 1"):
            jax.eval_shape(exchanging(mesh, capacity=0), *inputs)
        with self.assertRaisesRegex(ValueError, r"weights must have shape \(160, 2\)"):
            jax.eval_shape(exchanging(mesh), *inputs._replace(weights=inputs.weights[:, :1]))


class VaryingAxesTest(absltest.TestCase):
    def test_results_vary_as_their_operands_do(self):
        def shard(x, stack):
            ids, sizes = np.zeros((4, 1), np.int32), np.int32([1, 3])
            own = [*jax_moe.route(x, 1), jax_moe.softmax(x), jax_moe.row_sum(x)]
            joint = [
                jax_moe.moe(x, jax_moe.Experts(up=stack, down=stack), ids, ids.astype(F32)),
                jax_moe.ragged_dot(x, stack, sizes),
                jax_moe.lora(x, stack, stack, ids[:, 0]),
                *jax_moe.grouped_gemm([x], [stack[0]]),
            ]
            varying.extend(jax.typeof(y).manual_axis_type.varying for y in own + joint)

        varying, mesh = [], mesh_of(a=2, b=2, c=2)
        mapped = jax.shard_map(shard, mesh=mesh, in_specs=(P("a"), P("b")), out_specs=None)
        jax.eval_shape(mapped, np.zeros((8, 8), F32), np.zeros((4, 8, 8), F32))
        self.assertEqual(varying, [{"a"}] * 4 + [{"a", "b"}] * 4)


class TwoProcessesTest(absltest.TestCase):
    def test_every_form_matches_the_oracle(self):
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            port = unused.getsockname()[1]
        processes = []
        for rank in range(2):
            process = subprocess.Popen(
                [sys.executable, "-m", "distributed_worker", str(port), str(rank)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(self.enterContext(process))
            self.addCleanup(process.kill)
        for process in processes:
            output = process.communicate(timeout=300)[0]
            self.assertEqual(process.returncode, 0, output)
            self.assertEqual(output.count("matches"), 3, output)
