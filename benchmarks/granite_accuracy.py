"""Compares the example's next-token logits with transformers' on Granite's real weights.

Fails unless, on every prompt, our error against transformers' float32 run is within 1.5 times
that of its own bfloat16 run. Needs torch and transformers.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jax_moe import _native

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate
import granite

ALLOWED_RATIO = 1.5
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "Übersetze ins Englische: Der Zug kommt um acht Uhr an.\nEnglish:",
    generate.CHAT.format("Why is the sky blue? Answer briefly."),
    generate.CHAT.format("A train covers 180 km in 2.5 hours. What is its average speed?"),
]


def transformers_logits(folder: Path, dtype: torch.dtype, prompts: list[list[int]]) -> np.ndarray:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return np.stack([model(torch.tensor([ids])).logits[0, -1].float() for ids in prompts])


def our_logits(folder: Path, prompts: list[list[int]]) -> np.ndarray:
    """Each prompt's last token goes through the cache, as a generated one does."""
    model, step = granite.load(folder), jax.jit(granite.Granite.__call__)
    logits = []
    for ids in map(np.array, prompts):
        _, cache = step(model, ids[:-1], 0, model.empty_cache(max(map(len, prompts))))
        logits.append(step(model, ids[-1:], len(ids) - 1, cache)[0])
    return np.stack(logits)


def main() -> None:
    module = _native.module_for("cuda" if jax.default_backend() == "gpu" else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=generate.MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--kernel", choices=module.kernels(), help="by default, the best here")
    parser.add_argument("--prompts", nargs="+", default=PROMPTS)
    args = parser.parse_args()

    folder = generate.find(args.model)
    prompts = AutoTokenizer.from_pretrained(folder)(args.prompts)["input_ids"]
    exact = transformers_logits(folder, torch.float32, prompts)
    rounded = transformers_logits(folder, torch.bfloat16, prompts)
    module.select(args.kernel)
    ours = our_logits(folder, prompts)

    our_errors, their_errors = (
        np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)
        for logits in (ours, rounded)
    )
    print(f"Relative error of the logits against float32; kernel {module.info()['kernel']}.\n")
    print("| tokens | ours | transformers bf16 | ratio | same top token |\n|--:|--:|--:|--:|--:|")
    agree = ours.argmax(1) == exact.argmax(1)
    for ids, own, theirs, same in zip(prompts, our_errors, their_errors, agree, strict=True):
        print(f"| {len(ids)} | {own:.4f} | {theirs:.4f} | {own / theirs:.2f} | {same} |")
    if not (our_errors <= ALLOWED_RATIO * their_errors).all():
        sys.exit(f"An error is above {ALLOWED_RATIO} times transformers' own.")


if __name__ == "__main__":
    main()
