"""Quantizes ResNet-50, DistilBERT and MiniLM with default options, and measures the results.

    python benchmarks/quantizer.py --images DIR --sentences TSV [--only MODEL] [--skip-accuracy] [--growth 6 64]

Each model gets 64 calibration samples. ResNet-50 is judged on the other photographs, and the text models on all
sentences. Speed is that of our file over that of the file from ONNX Runtime's quantizer, both in exact8.
"""

from __future__ import annotations

import argparse
import functools
import itertools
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

SAMPLES, BATCH = 64, 8
RIVALS = {"distilbert": "dynamic", "minilm": "dynamic", "resnet50": "qdq"}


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
            figure = f"{changed} of {len(result)} answers changed, {1 - changed / len(result):.2%} agree"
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


def cost(source: Path, images: Path, count: int, path: Path) -> tuple[float, float]:
    """Seconds and peak megabytes, for a fresh process on Linux. Photographs repeat, so that all counts load as many."""
    feeds = [{"pixel_values": image[None]} for image in load_images(images, SAMPLES)]
    start = time.perf_counter()
    exact8.quantize_model(source, path, itertools.islice(itertools.cycle(feeds), count))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return time.perf_counter() - start, peak


def image_model(path: Path, options: argparse.Namespace) -> None:
    source, peaks, (few, many) = model_path("resnet50", "float"), {}, options.growth
    for count in dict.fromkeys((SAMPLES, few, many)):
        target = path if count == SAMPLES else path.with_stem("growth")
        seconds, peaks[count] = in_fresh_process(cost, source, options.images, count, target)
        print_row(["resnet50", "exact8", f"{count} images: quantized in {seconds:.0f} s, peak {peaks[count]:.0f} MB"])
    print_row(["resnet50", "exact8", f"peak memory {peaks[many] / peaks[few] - 1:+.1%} from {few} to {many} images"])
    size_and_speed("resnet50", path, {"pixel_values": load_images(options.images, 1)}, options)
    if not options.skip_accuracy:
        images = load_images(options.images)
        others = sorted(set(range(len(images))) - set(spread(len(images))))
        accuracy("resnet50", path, [{"pixel_values": images[index, None]} for index in others])


def text_model(name: str, path: Path, options: argparse.Namespace) -> None:
    sentences = load_sentences(options.sentences)[0]
    calibration = batches(name, [sentences[index] for index in spread(len(sentences))])
    source = model_path(name, "float")
    start = time.perf_counter()
    exact8.quantize_model(source, path, calibration)
    print_row([name, "exact8", f"quantized in {time.perf_counter() - start:.0f} s"])
    size_and_speed(name, path, tokenize(name, sentences[:1], 128), options)
    if not options.skip_accuracy:
        accuracy(name, path, batches(name, sorted(sentences, key=len)))
        if name == "minilm":
            independence(path, sentences[:32])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of photographs, for ResNet-50")
    parser.add_argument("--sentences", type=Path, help="the SST-2 validation set, for the text models")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=RIVALS, help="run one model")
    parser.add_argument("--skip-accuracy", action="store_true", help="measure only time, size, speed and memory")
    parser.add_argument(
        "--growth", type=int, nargs=2, default=(SAMPLES, 10 * SAMPLES), metavar="N", help="image counts for peak memory"
    )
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
            measure = image_model if name == "resnet50" else functools.partial(text_model, name)
            measure(Path(folder, f"{name}.onnx"), options)


if __name__ == "__main__":
    main()
