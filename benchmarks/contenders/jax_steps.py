"""Times a JAX function on a cell's steps, all inside one `jit`."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.cases import Random
from benchmarks.timing import BATCH_SECONDS, Measure, Measurement, seconds_per_call

# Peers are imported, traced and lowered one at a time; only compiling runs in parallel.
TRACING = threading.Lock()
# Configurations get a short trial, and those this close to the best are then timed in full.
TRIAL_SECONDS, TRIAL_MARGIN = 0.003, 1.05


def _compile(function: Callable[..., Any], *args: Any, **options: Any) -> jax.stages.Compiled:
    with TRACING:
        lowered = jax.jit(function, **options).lower(*args)
    return lowered.compile()


# For what is not timed.
_compile_untuned = functools.partial(_compile, compiler_options={"xla_gpu_autotune_level": 0})


@functools.cache
def _repeater(shape: tuple[int, ...], dtype: str, period: int) -> Callable[[np.ndarray], Array]:
    if period == math.prod(shape):
        return lambda values: jax.device_put(values.reshape(shape))

    def repeat(values: Array) -> Array:
        index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return values[index % period]

    return _compile_untuned(repeat, jax.ShapeDtypeStruct((period,), jnp.dtype(dtype)))


@functools.cache
def _zeros(shape: tuple[int, ...], dtype: Any) -> Callable[[], Array]:
    if math.prod(shape) < 1 << 20:
        return lambda: jax.device_put(np.zeros(shape, dtype), may_alias=False)
    return _compile_untuned(lambda: jnp.zeros(shape, dtype))


def _maker(leaf: Random | np.ndarray) -> Callable[[], Array]:
    """Compiles now; takes the device's memory only when called."""
    if not isinstance(leaf, Random):
        return functools.partial(jax.device_put, leaf)
    values = leaf.period().astype(jnp.dtype(leaf.dtype))
    return functools.partial(_repeater(leaf.shape, leaf.dtype, values.size), values)


# The arrays of the last cell measured: the next one usually has the same weights.
_kept: dict[Any, Array] = {}


def _materialize(makers: dict[Any, Callable[[], Array]]) -> list[Array]:
    for key in [key for key in _kept if key not in makers]:
        del _kept[key]
    _kept.update({key: make() for key, make in makers.items() if key not in _kept})
    return [_kept[key] for key in makers]


def sample(rows: int) -> np.ndarray:
    return np.unique(np.linspace(0, rows - 1, 4).astype(np.int32))


def product(rows: Array, matrices: Array, transposed: bool) -> Array:
    """`[..., in]` by `[..., in, out]` in float32, by no matrix unit."""
    rows, matrices = rows.astype(jnp.float32), matrices.astype(jnp.float32)
    return (rows[..., None, :] * (matrices if transposed else matrices.mT)).sum(-1)


def relative_error(actual: Array, expected: Array) -> Array:
    return jnp.linalg.norm(actual.astype(jnp.float32) - expected) / jnp.linalg.norm(expected)


def _after(previous: list[Any], args: Any) -> Any:
    """`args`, the smallest of which is available only once the `previous` results are.

    XLA drops a step whose result meets only one barrier, so each must meet two.
    """
    leaves, tree = jax.tree.flatten(args)
    smallest = min(range(len(leaves)), key=lambda i: leaves[i].size)
    if jax.default_backend() == "gpu":
        leaves[smallest], _ = jax.lax.optimization_barrier((leaves[smallest], previous))
    else:
        # The CPU drops barriers and overlaps independent calls, so it needs a real dependency.
        is_nan = jnp.isnan(jax.tree.leaves(previous[-1])[0].ravel()[0])
        leaves[smallest] += is_nan.astype(leaves[smallest].dtype)
    return jax.tree.unflatten(tree, leaves)


def _survivors(function: Callable[[Any], Any], candidates: Sequence[Any]) -> list[Any]:
    """The results that `function` has; it may refuse all the candidates but one."""
    results, failures = [], []
    for candidate in candidates:
        try:
            results.append(function(candidate))
        except Exception as failure:
            failures.append(failure)
    if not results:
        raise failures[0]
    return results


class _Program(NamedTuple):
    run: jax.stages.Compiled
    output: Any  # The shapes of one step's result.


def prepare(
    step: Callable[..., Any] | Sequence[Callable[..., Any]],
    inputs: Sequence[tuple[Any, ...]],
    error: Callable[..., Array] | None,
    **xla_flags: Any,
) -> Measure:
    """`inputs` has each step's arguments; `error` takes the first step's result, then those.

    Several `step`s are a peer's configurations. The fastest that accepts the shapes counts.
    """
    flat, tree = jax.tree.flatten(inputs)
    keys = [leaf if isinstance(leaf, Random) else id(leaf) for leaf in flat]
    leaves = dict(zip(keys, flat, strict=True))
    shapes = [jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)) for leaf in leaves.values()]

    def arguments(arrays: Sequence[Any]) -> Any:
        by_key = dict(zip(leaves, arrays, strict=True))
        return jax.tree.unflatten(tree, [by_key[key] for key in keys])

    # A model's layers leave no results behind, and each one costs the host time at every call.
    on_gpu, count = jax.default_backend() == "gpu", len(inputs)
    kept = [i for i in range(count) if not on_gpu or i == 0 or i >= count - 2]

    def build(step: Callable[..., Any]) -> _Program:
        one = jax.jit(step)

        def sequence(_: Any, arrays: Sequence[Array]) -> list[Any]:
            outputs: list[Any] = []
            for args in arguments(arrays):
                outputs.append(one(*(_after(outputs[-2:], args) if outputs else args)))
            return [outputs[i] for i in kept]

        with TRACING:
            output = one.eval_shape(*arguments(shapes)[0])
        # Results overwrite the last run's, so that a CUDA graph replays with unchanged addresses.
        options = {"donate_argnums": 0, "keep_unused": True, "compiler_options": xla_flags}
        run = _compile(sequence, [output] * len(kept), shapes, **options)
        if 0 < (run.as_text() or "").count('custom_call_target="jax_moe_') < count:
            raise RuntimeError("XLA dropped some of the steps")
        return _Program(run, output)

    programs = _survivors(build, step if isinstance(step, Sequence) else [step])
    output = programs[0].output
    zeros = jax.tree.map(lambda like: _zeros(like.shape, like.dtype), output)
    judge = error and _compile_untuned(error, output, *arguments(shapes)[0])
    makers = {key: _maker(leaf) for key, leaf in leaves.items()}

    def measure(program: _Program, batch_seconds: float = BATCH_SECONDS) -> Measurement:
        arrays, state = _materialize(makers), [jax.tree.map(lambda f: f(), zeros) for _ in kept]

        def launch() -> None:
            state[:] = program.run(state, arrays)

        seconds = seconds_per_call(launch, lambda: jax.block_until_ready(state[-1]), batch_seconds)
        return Measurement(
            seconds / count, float(judge(state[0], *arguments(arrays)[0])) if judge else None
        )

    def measure_fastest() -> Measurement:
        if len(programs) == 1:
            return measure(programs[0])
        trials = _survivors(lambda own: (measure(own, TRIAL_SECONDS).seconds, own), programs)
        bound = TRIAL_MARGIN * min(seconds for seconds, _ in trials)
        return min(measure(own) for seconds, own in trials if seconds <= bound)

    return measure_fastest
