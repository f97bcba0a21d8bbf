"""Times the Granite example on the CPU beside transformers and llama.cpp, all in bfloat16.

Each reads a prompt of random tokens and then generates, on every core that the process may use.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import processes

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

THREADS = len(os.sched_getaffinity(0))


class Job(NamedTuple):
    folder: Path
    prompt: list[int]
    steps: int
    runs: int


class Phase(NamedTuple):
    """The whole prompt, or one step of decoding."""

    seconds: float
    in_jax_moe: float | None = None


Measure = Callable[[], list[Phase]]


def _time_phases(
    job: Job, start: Callable[[], Iterator[object]], own_clock: Callable[[], float] | None = None
) -> Measure:
    """Warms up now, and later takes the median run. `start()` yields after each token."""

    def phase(tokens: Iterator[object], count: int) -> Phase:
        own, began = own_clock() if own_clock else 0, time.perf_counter()
        for _ in range(count):
            next(tokens)
        seconds = time.perf_counter() - began
        return Phase(seconds / count, (own_clock() - own) / count if own_clock else None)

    def run(steps: int) -> tuple[Phase, Phase]:
        tokens = start()
        return phase(tokens, 1), phase(tokens, steps)

    def measure() -> list[Phase]:
        runs = [run(job.steps) for _ in range(job.runs)]
        return [sorted(phases)[job.runs // 2] for phases in zip(*runs, strict=True)]

    run(1)
    return measure


def ours(job: Job) -> Measure:
    import granite
    import jax_moe

    model = granite.load(job.folder)
    model.config = dataclasses.replace(model.config, eos_token_id=-1)
    generate = granite.Generator(model, len(job.prompt), job.steps + 1)
    return _time_phases(
        job,
        lambda: generate(job.prompt),
        lambda: sum(stage.seconds for stage in jax_moe.cpu_stats().stages.values()),
    )


def transformers(job: Job) -> Measure:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(job.folder, dtype=torch.bfloat16)

    @torch.inference_mode()
    def generate() -> Iterator[object]:
        tokens, cache = torch.tensor([job.prompt]), None
        while True:
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            yield tokens

    return _time_phases(job, generate)


def llama_cpp(job: Job, gguf: Path) -> list[Phase]:
    def seconds(*options: object) -> float:
        command = ["llama-bench", "-m", gguf, "-t", THREADS, "-r", job.runs, "-o", "json", *options]
        report = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout
        # The faster of its two attention kernels.
        return min(statistics.median(test["samples_ns"]) for test in json.loads(report)) * 1e-9

    length, both = len(job.prompt), ("-fa", "0,1")
    return [
        Phase(seconds("-p", length, "-n", 0, *both)),
        Phase(seconds("-p", 0, "-n", job.steps, "-d", length, *both) / job.steps),
    ]


def _print_row(name: str, job: Job, phases: list[Phase]) -> None:
    cells = [name]
    for tokens, (seconds, own) in zip((len(job.prompt), 1), phases, strict=True):
        cells.append(f"{tokens / seconds:,.1f}")
        cells += [f"{own / seconds:.0%}", f"{(seconds - own) * 1e3:,.2f}"] if own else ["", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    import generate
    import granite

    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default=generate.MODEL, help="a Hugging Face name, or a folder")
    flags.add_argument("--gguf", type=Path, help="the same model; adds llama-bench, from PATH")
    flags.add_argument("--no-transformers", action="store_true")
    flags.add_argument(
        "--without-workers",
        action="store_true",
        help="adds a run with jax_moe on one thread, which leaves XLA the cores to itself",
    )
    flags.add_argument("--prompt", type=int, default=512, help="tokens")
    flags.add_argument("--steps", type=int, default=64)
    flags.add_argument("--runs", type=int, default=3)
    args = flags.parse_args()
    if min(args.prompt, args.steps, args.runs) < 1:
        flags.error("--prompt, --steps and --runs must be at least 1")

    folder = generate.find(args.model)
    vocabulary = granite.Config.read(folder / "config.json").vocab_size
    prompt = np.random.default_rng(0).integers(vocabulary, size=args.prompt).tolist()
    job = Job(folder, prompt, args.steps, args.runs)
    print(f"{THREADS} threads, a prompt of {args.prompt} tokens and {args.steps} steps.\n")
    share = "in jax_moe | ms outside it"
    print(f"| | prompt, tokens/s | {share} | decode, tokens/s | {share} |\n|---|{'--:|' * 6}")
    own = functools.partial(ours, job)
    rows: dict[str, processes.Job] = {"ours": (own, {"JAX_MOE_NUM_THREADS": str(THREADS)})}
    if args.without_workers:
        rows["ours, no workers"] = own, {"JAX_MOE_NUM_THREADS": "1"}
    if not args.no_transformers:
        rows["transformers"] = functools.partial(transformers, job), {}
    with processes.prepared(list(rows.values())) as starts:
        for name, start in zip(rows, starts, strict=True):
            _print_row(name, job, start().result())
    if args.gguf:
        _print_row("llama.cpp", job, llama_cpp(job, args.gguf))


if __name__ == "__main__":
    main()
