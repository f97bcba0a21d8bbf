"""Runs contenders in processes of their own: all compile at once, then each is timed alone.

A contender that raises, crashes or hangs loses only its own cells.
"""

import dataclasses
import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import programs
from benchmarks.cases import Cell


@dataclasses.dataclass(frozen=True)
class Contender:
    """`function`, in benchmarks/contenders, prepares a cell and returns what measures it.

    Attributes:
      accepts: Says which of a table's rows it takes part in; by default all.
      stand_in: Gives the cell that it is measured on for a row. Rows may share one.
      family: A table has a ratio for the best of each family of several.
      versus: Whose time divides its own in a table.
    """

    function: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    devices: tuple[str, ...] = ("gpu", "cpu")
    threads: int = 1  # That prepare cells, in each process.
    processes: int = 1  # For each group of cells.
    tolerance: float = 0.02
    accepts: Callable[[Any], bool] | None = None
    stand_in: Callable[[Any], Cell] = lambda cell: cell
    family: str | None = "peer"
    versus: str = "ours"


def _attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function's result, or a string that says how it failed."""
    try:
        return function(*args, **kwargs)
    except Exception as failure:
        place = traceback.extract_tb(failure.__traceback__)[-1]
        return f"{failure!r:.400} at {os.path.basename(place.filename)}:{place.lineno}"


def _serve(
    pipe: Connection, function: str, options: dict[str, Any], threads: int, cells: list[Cell]
) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is the table's.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if cells[0].device == "gpu" else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if cells[0].device == "gpu":  # Contenders have many programs in common, and so have runs.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(programs.BUILT / "xla")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    prepare = pkgutil.resolve_name(f"benchmarks.contenders.{function}")
    with ThreadPoolExecutor(threads) as pool:
        spread = pool.map if threads > 1 else map
        prepared = list(spread(lambda cell: _attempt(prepare, cell, **options), cells))
    pipe.send(sum(os.times()[:4]))
    pipe.recv()
    for measure in prepared:
        pipe.send(measure if isinstance(measure, str) else _attempt(measure))


class _Worker:
    def __init__(self, name: str, contender: Contender, cells: list[Cell]) -> None:
        self.name, self.cells, self._failure = name, cells, ""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        job = (theirs, contender.function, dict(contender.options), contender.threads, cells)
        self._process = context.Process(target=_serve, args=job)
        self._process.start()
        theirs.close()

    def receive(self, timeout: float) -> Any:
        try:
            if not self._failure and self._pipe.poll(max(timeout, 0)):
                return self._pipe.recv()
            self._failure = self._failure or "its process timed out"
        except (EOFError, ConnectionError):
            self._failure = "its process died"
        self.stop()
        return self._failure

    def measure(self, timeout: float) -> Iterator[tuple[Cell, Any]]:
        if not self._failure:
            self._pipe.send("go")
        for cell in self.cells:
            yield cell, self.receive(timeout)
        self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _shares(contender: Contender, cells: Sequence[Cell]) -> Iterator[list[Cell]]:
    for group in dict.fromkeys(cell.group for cell in cells):
        members = [cell for cell in cells if cell.group == group]
        for first in range(min(contender.processes, len(members))):
            yield members[first :: contender.processes]


def _seconds(times: Mapping[str, float]) -> str:
    return ", ".join(f"{seconds:.1f} s ({name})" for name, seconds in times.items())


def run(
    contenders: Mapping[str, Contender], cells: Sequence[Cell], setup_timeout: float, timeout: float
) -> Iterator[tuple[str, Cell, Any]]:
    """Yields each contender's name with a cell and its result, a string where it failed."""
    workers: list[_Worker] = []
    rows: dict[str, dict[Cell, list[Cell]]] = {name: {} for name in contenders}
    start = time.monotonic()
    try:
        for name, contender in contenders.items():
            for row in filter(contender.accepts, cells):
                rows[name].setdefault(contender.stand_in(row), []).append(row)
            shares = _shares(contender, list(rows[name]))
            workers += [_Worker(name, contender, share) for share in shares]
        busy, taken = (dict.fromkeys(contenders, 0.0) for _ in range(2))
        for worker in workers:
            seconds = worker.receive(start + setup_timeout - time.monotonic())
            busy[worker.name] += 0 if isinstance(seconds, str) else seconds
        elapsed = time.monotonic() - start
        print(f"prepared in {elapsed:.1f} s, with CPU times of {_seconds(busy)}", file=sys.stderr)
        # Those that are compared run close together, as a host's speed drifts.
        groups = [cell.group for cell in cells]
        for worker in sorted(workers, key=lambda worker: groups.index(worker.cells[0].group)):
            start = time.monotonic()
            for cell, result in worker.measure(timeout):
                yield from ((worker.name, row, result) for row in rows[worker.name][cell])
            taken[worker.name] += time.monotonic() - start
        print(f"measured in {_seconds(taken)}", file=sys.stderr)
    finally:
        for worker in workers:
            worker.stop()
