"""Builds and runs the programs in benchmarks/native, which print numbers."""

import hashlib
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
BUILT = Path(__file__).parents[1] / "build" / "benchmarks"
COMPILERS = {
    ".cc": ["g++", "-O2", "-fopenmp", "-march=native"],
    ".cu": ["nvcc", "-O3", "-arch=sm_90", "--expt-relaxed-constexpr"],
}


def build(name: str, *flags: str) -> Path:
    source = SOURCES / name
    program = BUILT / f"{source.stem}-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    # A CUDA program is slow to compile and portable; a `-march=native` one is neither.
    if source.suffix == ".cc" or not program.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial = program.with_suffix(f".{os.getpid()}")
        command = [*COMPILERS[source.suffix], "-std=c++20", str(source), *flags]
        subprocess.run([*command, "-o", partial], check=True)
        partial.rename(program)
    return program


def run(program: Path, *arguments: str) -> list[float]:
    output = subprocess.run([program, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    return [float(word) for word in output.stdout.split()]
