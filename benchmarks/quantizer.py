"""Quantizes ResNet-50, DistilBERT and MiniLM with default options, and measures the results.

    python benchmarks/quantizer.py --images DIR --sentences TSV [--only MODEL] [--other CHECKOUT] [--growth 6 64]

Each figure is the mean over three calibration sets of 64 samples, which share none. ResNet-50 is calibrated on every
second photograph and judged on the others. The text models are judged on all sentences.

Speed is that of our file over that of the file from ONNX Runtime's quantizer, both in exact8. With --other, another
checkout of exact8 quantizes the same data, and its files are the rival.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from models import decibels
from peers import onnxruntime_session
from remote import in_fresh_process
from timing import cpu_name, print_header, print_row, race
from traffic import Feed
from workloads import load_images, load_sentences, model_path, tokenize

import exact8

SAMPLES, SETS, BATCH = 64, 3, 8
RIVALS = {"distilbert": "dynamic", "minilm": "dynamic", "resnet50": "qdq"}
QUANTIZE = "import exact8, pickle, sys; exact8.quantize_model(*sys.argv[1:], pickle.load(sys.stdin.buffer))"


def calibration_sets(total: int) -> list[list[int]]:
    spread = [index * total // (SAMPLES * SETS) for index in range(SAMPLES * SETS)]
    return [spread[first::SETS] for first in range(SETS)]


def quantize(checkout: Path, source: Path, path: Path, feeds: list[Feed]) -> float:
    """The seconds that it takes in a fresh process."""
    environment, start = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}, time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", QUANTIZE, source, path], input=pickle.dumps(feeds), env=environment, check=True
    )
    return time.perf_counter() - start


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


def accuracy(name: str, results: list[np.ndarray], expected: np.ndarray) -> str:
    def mean_and_each(values: list[float], digits: int) -> str:
        return f"{statistics.mean(values):.{digits or 1}f} ({', '.join(f'{value:.{digits}f}' for value in values)})"

    sqnr = f"{mean_and_each([float(decibels(result, expected)) for result in results], 1)} dB"
    if name == "minilm":
        lengths = np.linalg.norm(expected, axis=1)
        cosines = [
            float(((each * expected).sum(1) / np.linalg.norm(each, axis=1) / lengths).mean()) for each in results
        ]
        return f"mean cosine {mean_and_each(cosines, 5)}, {sqnr}"
    changed = [int((result.argmax(1) != expected.argmax(1)).sum()) for result in results]
    return f"{mean_and_each(changed, 0)} of {len(expected)} answers changed, {sqnr}"


def independence(path: Path, sentences: list[str]) -> None:
    session, same = exact8.InferenceSession(path), 0
    padded = [session.run(None, tokenize("minilm", sentences, length))[0] for length in (None, 128, 301)]
    for index, sentence in enumerate(sentences):
        alone = session.run(None, tokenize("minilm", [sentence]))[0][0]
        same += all(batch[index, : len(alone)].tobytes() == alone.tobytes() for batch in padded)
    print_row(["minilm", "exact8", f"{same} of {len(sentences)} sentences bit-identical alone and in padded batches"])


def speed(ours: Path, rival: Path, feed: Feed, rounds: int) -> float:
    sessions = {key: exact8.InferenceSession(file, threads=1) for key, file in (("ours", ours), ("rival", rival))}
    times = race({key: functools.partial(session.run, None, feed) for key, session in sessions.items()}, rounds)
    return times.speedup("ours", "rival")


def cost(source: Path, images: Path, count: int, path: Path) -> tuple[float, float]:
    """Seconds and peak megabytes, for a fresh process on Linux. Photographs repeat, so that all counts load as many."""
    feeds = [{"pixel_values": image[None]} for image in load_images(images, SAMPLES)]
    start = time.perf_counter()
    exact8.quantize_model(source, path, itertools.islice(itertools.cycle(feeds), count))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return time.perf_counter() - start, peak


def growth(path: Path, options: argparse.Namespace) -> None:
    for count in options.growth:
        seconds, peak = in_fresh_process(cost, model_path("resnet50", "float"), options.images, count, path)
        print_row(["resnet50", "exact8", f"{count} images: quantized in {seconds:.0f} s, peak {peak:.0f} MB"])


def data_for(name: str, options: argparse.Namespace) -> tuple[list[list[Feed]], list[Feed], Feed]:
    """The calibration sets, the feeds to judge on, and one to time."""
    if name == "resnet50":
        feeds = [{"pixel_values": image[None]} for image in load_images(options.images)]
        known, others = feeds[::2], feeds[1::2]
        return [[known[index] for index in chosen] for chosen in calibration_sets(len(known))], others, others[0]
    texts = load_sentences(options.sentences)[0]
    sets = [batches(name, [texts[index] for index in chosen]) for chosen in calibration_sets(len(texts))]
    return sets, batches(name, sorted(texts, key=len)), tokenize(name, [" ".join(texts[:20])], 128)


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    source, (sets, feeds, timed) = model_path(name, "float"), data_for(name, options)
    expected, files = answers(onnxruntime_session(source, 2), feeds), {}
    for label, checkout in {"exact8": Path(__file__).parents[1], "other": options.other}.items():
        if checkout:
            paths = files[label] = [folder / f"{label}-{index}.onnx" for index in range(SETS)]
            seconds = statistics.mean(quantize(checkout, source, *job) for job in zip(paths, sets, strict=True))
            size = paths[0].stat().st_size / source.stat().st_size
            print_row([name, label, f"quantized in {seconds:.0f} s, to {size:.3f} of the float size"])
            print_row(
                [name, label, accuracy(name, [answers(exact8.InferenceSession(p), feeds) for p in paths], expected)]
            )
    ours = files["exact8"]
    print_row(
        [name, "in ONNX Runtime", accuracy(name, [answers(onnxruntime_session(p, 2), feeds) for p in ours], expected)]
    )
    rivals = files.get("other") or [model_path(name, RIVALS[name], options.images)] * SETS
    ratios = [speed(own, rival, timed, options.rounds) for own, rival in zip(ours, rivals, strict=True)]
    print_row([name, "exact8", f"speed {statistics.mean(ratios):.3f} ({', '.join(f'{each:.3f}' for each in ratios)})"])
    if name == "minilm":
        independence(ours[0], load_sentences(options.sentences)[0][:32])
    elif name == "resnet50":
        growth(folder / "growth.onnx", options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of photographs, for ResNet-50")
    parser.add_argument("--sentences", type=Path, help="the SST-2 validation set, for the text models")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--only", choices=RIVALS, help="run one model")
    parser.add_argument("--other", type=Path, help="another checkout of exact8, to compare with")
    parser.add_argument("--growth", type=int, nargs=2, default=(), metavar="N", help="image counts for peak memory")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the quantized files")
    options = parser.parse_args()
    names = [options.only] if options.only else list(RIVALS)
    if "resnet50" in names and not (options.images and options.images.is_dir()):
        parser.error("ResNet-50 needs --images, a folder")
    if names != ["resnet50"] and not (options.sentences and options.sentences.is_file()):
        parser.error("the text models need --sentences, a file")
    print(cpu_name())
    print_header(["Model", "Engine", "Result"])
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            (home := Path(options.keep or folder, name)).mkdir(parents=True, exist_ok=True)
            measure(name, home, options)


if __name__ == "__main__":
    main()
