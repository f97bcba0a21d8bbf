"""Each quantized format on Granite's real weights: memory, speed, and distance from bfloat16.

The text is the bfloat16 model's own greedy answers, and every format predicts each token of it.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate
import granite

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2.5 hours. How long does it need for 300 km? Show your steps.",
    "Erkläre, wie ein Kühlschrank funktioniert.",
    "Tell a short story about a lighthouse keeper.",
    "What were the causes of the First World War?",
    "Give me a recipe for lentil soup.",
    "Compare TCP with UDP.",
]
TIMED_PROMPT, TIMED_STEPS = 256, 16
# A format, and whether activations are quantized too. The CPU never quantizes those of fp8.
KINDS = [(format, False) for format in (None, *granite.FORMATS)]
KINDS += [(format, True) for format in granite.FORMATS if format != "fp8"]


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def _step(tree: Any, weights: list[Any], tokens: Any, start: Any, cache: Any) -> Any:
    logits, cache = jax.tree.unflatten(tree, weights)(tokens, start, cache)
    return jax.nn.log_softmax(logits), cache


class Reader:
    """Feeds a model one sequence at a time, and gives the next token's log-probabilities."""

    def __init__(self, model: granite.Granite, length: int) -> None:
        self._weights, self._tree = jax.tree.flatten(model)
        self._empty = functools.partial(model.empty_cache, length)
        self.restart()

    def restart(self) -> None:
        self._position, self._cache = 0, self._empty()

    def __call__(self, *tokens: int) -> np.ndarray:
        ids = np.array(tokens, np.int32)
        scores, self._cache = _step(self._tree, self._weights, ids, self._position, self._cache)
        self._position += len(tokens)
        return np.asarray(scores)


def predictions(read: Reader, texts: list[list[int]], starts: list[int], answer: int) -> np.ndarray:
    """For `answer` tokens from each text's start. A text that is too short grows greedily."""
    rows = []
    for text, start in zip(texts, starts, strict=True):
        read.restart()
        for position in range(start + answer - 1):
            scores = read(text[position])
            if position + 1 == len(text):
                text.append(int(scores.argmax()))
            if position + 1 >= start:
                rows.append(scores)
    return np.stack(rows)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def rates(readers: list[Reader], prompt: list[int], runs: int) -> np.ndarray:
    """Tokens a second, for the prompt and for decoding. Formats take turns, to share any noise."""
    times = np.empty((runs + 1, len(readers), 2))
    for run, i in np.ndindex(times.shape[:2]):
        read = readers[i]
        read.restart()
        first = seconds(functools.partial(read, *prompt)) / len(prompt)
        steps = (seconds(functools.partial(read, token)) for token in prompt[:TIMED_STEPS])
        times[run, i] = first, statistics.median(steps)
    return 1 / np.median(times[1:], axis=0)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default=generate.MODEL, help="a Hugging Face name, or a folder")
    flags.add_argument("--answer", type=int, default=96, help="tokens compared for each question")
    flags.add_argument("--runs", type=int, default=5)
    args = flags.parse_args()
    if min(args.answer, args.runs) < 1:
        flags.error("--answer and --runs must be at least 1")

    jax.config.update("jax_platforms", "cpu")
    folder = generate.find(args.model)
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [tokenizer.encode(generate.CHAT.format(question)).ids for question in QUESTIONS]
    starts = list(map(len, texts))
    length = max(max(starts) + args.answer, TIMED_PROMPT + TIMED_STEPS)

    readers, rows, exact = [], [], None
    for format, activations in KINDS:
        name = (format or "bfloat16") + (", activations" if activations else "")
        model = granite.load(folder, format, activations=activations)
        print(f"Comparing {name}...", file=sys.stderr)
        readers.append(Reader(model, length))
        own = predictions(readers[-1], texts, starts, args.answer)
        exact = own if exact is None else exact
        divergence = (np.exp(exact) * (exact - own)).sum(1).mean()
        agreement = (own.argmax(1) == exact.argmax(1)).mean()
        experts, whole = (
            sum(leaf.nbytes for leaf in jax.tree.leaves(part)) / 1e9
            for part in ([block.moe.experts for block in model.blocks], model)
        )
        rows.append(f"| {name} | {experts:.2f} | {whole:.2f} | {divergence:.4f} | {agreement:.1%}")

    prompt = np.resize(np.concatenate(texts), TIMED_PROMPT).tolist()
    print(f"{len(os.sched_getaffinity(0))} cores; {len(texts) * args.answer} tokens compared.\n")
    print("| Format | Experts, GB | Model, GB | KL, nats | Same top token", end=" ")
    print(f"| Prompt, tokens/s | Decode, tokens/s |\n|---|{'--:|' * 6}")
    for row, (prefill, decode) in zip(rows, rates(readers, prompt, args.runs), strict=True):
        print(f"{row} | {prefill:,.0f} | {decode:.1f} |")


if __name__ == "__main__":
    main()
