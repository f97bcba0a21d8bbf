"""Runs a function in a new process, for settings and thread pools that last as long as one."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def _set_environment(settings: dict[str, str]) -> None:
    os.environ.update(settings)


def run_apart(function: Callable[..., Result], *args: Any, **settings: str) -> Result:
    """`function(*args)` on the CPU, with `settings` added to the environment."""
    with concurrent.futures.ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_set_environment,
        initargs=({"JAX_PLATFORMS": "cpu", **settings},),
    ) as process:
        return process.submit(function, *args).result()
