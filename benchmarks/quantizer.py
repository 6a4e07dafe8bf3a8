"""Quantizes ResNet-50, DistilBERT and MiniLM with default options, and measures the results.

    python benchmarks/quantizer.py --images DIR --sentences TSV

Each model gets 64 calibration samples. ResNet-50 is judged on the other photographs, and the text models on all
sentences. Speed is that of our file over that of the file from ONNX Runtime's quantizer, both in exact8.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from models import decibels
from peers import onnxruntime_session
from timing import cpu_name, print_header, print_row, race
from workloads import load_images, load_sentences, model_path, tokenize

import exact8

SAMPLES, BATCH = 64, 8
RIVALS = {"distilbert": "dynamic", "minilm": "dynamic", "resnet50": "qdq"}

Feed = dict[str, np.ndarray]


def spread(total: int) -> list[int]:
    return sorted({index * total // SAMPLES for index in range(SAMPLES)})


def batches(name: str, sentences: list[str]) -> list[Feed]:
    return [tokenize(name, sentences[first : first + BATCH]) for first in range(0, len(sentences), BATCH)]


def answers(session: exact8.InferenceSession, feeds: list[Feed]) -> np.ndarray:
    """Logits, or the mean over a sentence's tokens."""
    rows = []
    for feed in feeds:
        output = session.run(None, feed)[0]
        if output.ndim == 3:
            mask = feed["attention_mask"][..., None]
            output = (output * mask).sum(1) / mask.sum(1)
        rows.append(output)
    return np.concatenate(rows)


def accuracy(name: str, path: Path, feeds: list[Feed]) -> None:
    expected = answers(onnxruntime_session(model_path(name, "float"), 2), feeds)
    for engine, session in (("exact8", exact8.InferenceSession(path)), ("ONNX Runtime", onnxruntime_session(path, 2))):
        result = answers(session, feeds)
        if name == "minilm":
            cosines = (result * expected).sum(1) / np.linalg.norm(result, axis=1) / np.linalg.norm(expected, axis=1)
            figure = f"mean cosine {cosines.mean():.5f}"
        else:
            changed = int((result.argmax(1) != expected.argmax(1)).sum())
            figure = f"{changed} of {len(result)} answers changed, {1 - changed / len(result):.1%} agree"
        print_row([name, engine, f"{figure}, {decibels(result, expected):.1f} dB"])


def independence(path: Path, sentences: list[str]) -> None:
    session, same = exact8.InferenceSession(path), 0
    padded = [session.run(None, tokenize("minilm", sentences, length))[0] for length in (None, 128, 301)]
    for index, sentence in enumerate(sentences):
        alone = session.run(None, tokenize("minilm", [sentence]))[0][0]
        same += all(batch[index, : len(alone)].tobytes() == alone.tobytes() for batch in padded)
    print_row(["minilm", "exact8", f"{same} of {len(sentences)} sentences bit-identical alone and in padded batches"])


def size_and_speed(name: str, path: Path, feed: Feed, options: argparse.Namespace) -> None:
    files = {"ours": path, "rival": model_path(name, RIVALS[name], options.images)}
    sessions = {key: exact8.InferenceSession(file, threads=1) for key, file in files.items()}
    times = race({key: functools.partial(session.run, None, feed) for key, session in sessions.items()}, options.rounds)
    size = path.stat().st_size / model_path(name, "float").stat().st_size
    figure = (
        f"{size:.3f} of the float size, {times.median('ours') * 1e3:.1f} ms, speed {times.speedup('ours', 'rival'):.2f}"
    )
    print_row([name, "exact8", figure])


def cost(images: Path, count: int, path: Path) -> str:
    """For a fresh process on Linux. The same photographs repeat, so that loading them adds nothing to the peak."""
    feeds = [{"pixel_values": image[None]} for image in load_images(images, SAMPLES)]
    start = time.perf_counter()
    exact8.quantize_model(model_path("resnet50", "float"), path, itertools.islice(itertools.cycle(feeds), count))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return f"{count} images: quantized in {time.perf_counter() - start:.0f} s, peak {peak:.0f} MB"


def image_model(path: Path, options: argparse.Namespace) -> None:
    for count in (10 * SAMPLES, SAMPLES):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print_row(["resnet50", "exact8", process.submit(cost, options.images, count, path).result()])
    images = load_images(options.images)
    feeds = [{"pixel_values": image[None]} for image in np.delete(images, spread(len(images)), axis=0)]
    accuracy("resnet50", path, feeds)
    size_and_speed("resnet50", path, feeds[0], options)


def text_model(name: str, path: Path, options: argparse.Namespace) -> None:
    sentences = load_sentences(options.sentences)[0]
    calibration = batches(name, [sentences[index] for index in spread(len(sentences))])
    exact8.quantize_model(model_path(name, "float"), path, calibration)
    accuracy(name, path, batches(name, sorted(sentences, key=len)))
    if name == "minilm":
        independence(path, sentences[:32])
    size_and_speed(name, path, tokenize(name, sentences[:1], 128), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of photographs")
    parser.add_argument("--sentences", type=Path, required=True, help="the SST-2 validation set")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=RIVALS)
    options = parser.parse_args()
    print(cpu_name())
    print_header(["Model", "Engine", "Result"])
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.only] if options.only else RIVALS:
            measure = image_model if name == "resnet50" else functools.partial(text_model, name)
            measure(Path(folder, f"{name}.onnx"), options)


if __name__ == "__main__":
    main()
