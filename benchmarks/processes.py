"""Measures in new processes, for settings and thread pools that last as long as one."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

# What prepares a measurement and returns it as a function, and additions to the environment.
Job = tuple[Callable[[], Callable[[], Any]], Mapping[str, str]]

_measure: Callable[[], Any]


def _prepare(job: Job) -> None:
    global _measure
    prepare, settings = job
    os.environ.update(JAX_PLATFORMS="cpu", **settings)
    _measure = prepare()


def _run() -> Any:
    return _measure()


@contextlib.contextmanager
def prepared(jobs: Sequence[Job]) -> Iterator[list[Callable[[], Future[Any]]]]:
    """Prepares all the jobs at once, a process each, and yields what starts each measurement."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in jobs]
        for ready in [pool.submit(_prepare, job) for pool, job in zip(pools, jobs, strict=True)]:
            ready.result()
        yield [functools.partial(pool.submit, _run) for pool in pools]
