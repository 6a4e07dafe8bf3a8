"""Quantizes a language model to 4 and to 8 bits, and compares each file with PyTorch's float model on a text.

    python benchmarks/language_quantizer.py TEXT [--bits 4] [--source FOLDER] [--keep FOLDER] [--others FOLDER ...]

The model calibrates on its own writing, so TEXT plays no part in that. Peak memory is read from Linux's /proc.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from language_files import checkpoint
from numpy.typing import NDArray
from timing import cpu_name, print_header, print_row

import exact8
from exact8.generation.folder import ModelFolder
from exact8.generation.text import Tokenizer
from exact8.quantizer.language import write_language_model


def quantize(source: Path, target: Path, bits: int, threads: int | None) -> list[str]:
    """For a process of its own."""
    target.mkdir(parents=True)
    start = time.perf_counter()
    result = write_language_model(ModelFolder(source), target, bits=bits, threads=threads)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return [f"{result.divergence:.4f}", f"{time.perf_counter() - start:.0f}", f"{peak / 1e6:.0f}"]


def passages(source: Path, text: Path, count: int, length: int) -> NDArray[np.int64]:
    """Spread evenly over the text."""
    content = text.read_text("utf-8", "replace")
    tokens = Tokenizer(ModelFolder(source), len(content)).encode(content, adds_special_tokens=False)
    if len(tokens) < count * length:
        raise SystemExit(f"{text} has {len(tokens):,} tokens, and {count * length:,} are needed")
    return np.array([tokens[at * (len(tokens) // count) :][:length] for at in range(count)])


def agreement(source: Path, folder: Path, rows: NDArray[np.int64], threads: int | None) -> list[str]:
    """The mean KL divergence, and the share of equal likeliest tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model, divergences, matches = exact8.LanguageModel(folder, threads), [], []
    contexts = [model.new_context() for _ in rows]
    with torch.no_grad():
        states = reference.model(torch.tensor(rows)).last_hidden_state
        for position, column in enumerate(rows.T):
            wanted = reference.lm_head(states[:, position]).double().log_softmax(1)
            found = torch.tensor(np.stack(model.feed_many(contexts, column[:, None].tolist()))).double().log_softmax(1)
            divergences.append(float((wanted.exp() * (wanted - found)).sum(1).mean()))
            matches.append(float((wanted.argmax(1) == found.argmax(1)).double().mean()))
    return [f"{np.mean(divergences):.4f}", f"{np.mean(matches):.1%}"]


def megabytes(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.glob('model.onnx*')) / 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--bits", type=int, nargs="*", default=[4, 8])
    parser.add_argument("--source", type=Path, help="a folder of safetensors, by default SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, help="where to leave the results")
    parser.add_argument("--others", type=Path, nargs="+", default=[], help="folders of the same model to compare")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    source, threads = arguments.source or checkpoint(), arguments.threads
    rows = passages(source, arguments.text, arguments.passages, arguments.length)
    print(f"{cpu_name()}, {len(rows)} passages of {arguments.length} tokens\n")
    print_header(["File", "MB", "KL", "Top-1", "KL in its report", "Seconds", "Peak MB"])
    with tempfile.TemporaryDirectory() as scratch:
        for bits in arguments.bits:
            folder = Path(arguments.keep or scratch, f"{bits}-bits")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                making = process.submit(quantize, source, folder, bits, threads).result()
            print_row([f"{bits} bits", megabytes(folder), *agreement(source, folder, rows, threads), *making])
    for folder in arguments.others:
        print_row([folder.name, megabytes(folder), *agreement(source, folder, rows, threads), "", "", ""])


if __name__ == "__main__":
    main()
