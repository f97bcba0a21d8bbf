"""Streams Granite's answer to a prompt: `python examples/generate.py "Why is the sky blue?"`."""

import argparse
import sys
import time
from pathlib import Path

import jax
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import granite

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = (
    "<|start_of_role|>system<|end_of_role|>You are Granite, developed by IBM."
    " You are a helpful AI assistant.<|end_of_text|>\n"
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)


def find(model: str) -> Path:
    """A local folder, or the download of a Hugging Face name."""
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Streams Granite's answer to a prompt.")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue? Answer briefly.")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--quantize", choices=granite.FORMATS, help="the experts' format")
    parser.add_argument("--activations", action="store_true", help="quantize their inputs too")
    parser.add_argument(
        "--gpu-experts", type=int, help="of each layer's experts; the others stay in host memory"
    )
    args = parser.parse_args()
    if args.activations and not args.quantize:
        parser.error("--activations needs --quantize")
    if args.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1; got {args.max_tokens}")

    folder = find(args.model)
    experts = granite.Config.read(folder / "config.json").num_local_experts
    if not 0 <= (args.gpu_experts or 0) <= experts:
        parser.error(f"--gpu-experts must be from 0 to {experts}; got {args.gpu_experts}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(CHAT.format(args.prompt)).ids
    print(f"Loading and compiling for {jax.devices()[0].device_kind}...", file=sys.stderr)
    model = granite.load(folder, args.quantize, args.gpu_experts, activations=args.activations)
    generate = granite.Generator(model, len(prompt), args.max_tokens)

    stream, start, times = DecodeStream(skip_special_tokens=True), time.perf_counter(), []
    for token in generate(prompt):
        times.append(time.perf_counter() - start)
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print("\n")
    if times:
        print(f"prompt: {len(prompt)} tokens, {len(prompt) / times[0]:.1f} tokens a second")
    if len(times) > 1:
        rate = (len(times) - 1) / (times[-1] - times[0])
        print(f"answer: {len(times)} tokens, {rate:.1f} tokens a second")


if __name__ == "__main__":
    main()
