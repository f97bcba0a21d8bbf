"""One of the two processes, with two devices each, that `shard_map_test` starts."""

import functools
import sys

import jax
from jax import P

import jax_moe


def main(port, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}"
    )
    # These start the backend, which has to come second.
    import oracle
    from harness import CPU, F32, assert_rows_close
    from layers import Inputs, Layer
    from meshes import AUTO, EXPLICIT, expert_specs, mesh_of, place

    layer = Layer(tokens=16, experts=8, dtype=F32, biases="down")
    inputs, both = layer.inputs(), ("hosts", "local")
    expected, rows = oracle.moe(*inputs), P(both)
    exchange = jax.shard_map(
        functools.partial(jax_moe.moe_all_to_all, axis_name=both, capacity=2), out_specs=rows
    )
    for kind, function, axes in (
        (AUTO, jax_moe.moe, {"e": "hosts", "i": "local"}),
        (EXPLICIT, jax_moe.moe, {"e": "local", "i": "hosts"}),
        (EXPLICIT, exchange, {"e": both}),
    ):
        mesh = mesh_of(kind, hosts=2, local=2)
        args = place(mesh, inputs, Inputs(rows, expert_specs(inputs.experts, **axes), rows, rows))
        with jax.set_mesh(mesh):
            y = jax.jit(function)(*args)
        assert len(y.addressable_shards) == 2
        for shard in y.addressable_shards:
            own = oracle.Expected(*(array[shard.index[0]] for array in expected))
            assert_rows_close(shard.data, own, layer.tolerance(CPU[0]))
        print("matches")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
