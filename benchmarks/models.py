"""Races whole models against ONNX Runtime, on the same files.

    python benchmarks/models.py --images DIR --sentences TSV {peers,floats,speed,accuracy,footprint}

peers: int8 models beside the fastest peer. floats: float32 models beside ONNX Runtime. speed: every file beside it.
accuracy: signal to noise against the float model. footprint: load time, memory, and growth with the batch.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
from peers import int8_peers, onnxruntime_session
from probe import probe
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row, race
from workloads import VARIANTS, load_images, load_sentences, model_path, tokenize

import exact8

TEXT_MODELS = ("distilbert", "minilm")
FLOAT_VARIANTS = ("float", "optimized")
TEXT_SHAPES = {"distilbert": [(1, 128)], "minilm": [(1, 16), (1, 128)]}
ACCURACY_INPUTS = 50
HEADLINE = {
    "ResNet-50": ("resnet50", "qdq", 1, None),
    "MobileNetV2": ("mobilenetv2", "qdq", 1, None),
    "DistilBERT, 128 tokens": ("distilbert", "dynamic", 1, 128),
    "MiniLM, 16 tokens": ("minilm", "dynamic", 1, 16),
    "MiniLM, 128 tokens": ("minilm", "dynamic", 1, 128),
    "MiniLM, 32 sentences": ("minilm", "dynamic", 32, None),
}
FOOTPRINT = [
    ("resnet50", "qdq"),
    ("resnet50", "float"),
    ("mobilenetv2", "qdq"),
    ("distilbert", "dynamic"),
    ("minilm", "dynamic"),
]
# The engines round a few ties differently, and a deep network amplifies that to about its quantization noise.
MIN_AGREEMENT_DB = 15


class Data:
    def __init__(self, options: argparse.Namespace) -> None:
        self.images, self.sentences, self.only = options.images, load_sentences(options.sentences)[0], options.only

    def files(self) -> list[tuple[str, str]]:
        return [(name, variant) for name in VARIANTS for variant in VARIANTS[name] if self.only in f"{name} {variant}"]

    def path(self, name: str, variant: str) -> Path:
        return model_path(name, variant, self.images)

    def batch(self, name: str, size: int, length: int | None = None) -> dict[str, np.ndarray]:
        if name in TEXT_MODELS:
            return tokenize(name, self.sentences[:size], length)
        return {"pixel_values": load_images(self.images, size, **({"mean": 0.5, "std": 0.5} if name == "vit" else {}))}

    def singles(self, name: str, count: int) -> list[dict[str, np.ndarray]]:
        if name in TEXT_MODELS:
            return [tokenize(name, [sentence]) for sentence in self.sentences[:count]]
        return [{"pixel_values": image[None]} for image in self.batch(name, count)["pixel_values"]]


def decibels(result: np.ndarray, reference: np.ndarray) -> float:
    noise = np.square(result.astype(np.float64) - reference).sum()
    return float(10 * np.log10(np.square(reference.astype(np.float64)).sum() / noise)) if noise else np.inf


def peers(data: Data, rounds: int) -> None:
    names = {"default": "vs ONNX Runtime", "exact": "vs its exact mode", "openvino": "vs OpenVINO"}
    print_header(["Model", "Threads", "exact8, ms", *names.values(), "vs the fastest"])
    lowest = []
    for threads in (1, 2):
        for title, (name, variant, batch, length) in HEADLINE.items():
            if data.only not in f"{name} {variant}":
                continue
            path, feeds = data.path(name, variant), data.batch(name, batch, length)
            ours = functools.partial(exact8.InferenceSession(path, threads=threads).run, None, feeds)
            engines = {"exact8": ours} | int8_peers(path, feeds, threads)
            if decibels(ours()[0], engines["exact"]()[0]) < MIN_AGREEMENT_DB:
                raise SystemExit(f"{title}: exact8 and ONNX Runtime's exact mode disagree")
            times = race(engines, rounds, SPIN_DOWN_SECONDS * (threads > 1))
            ratios = [times.speedup("exact8", peer) for peer in names]
            lowest.append(min(ratios))
            print_row([title, threads, f"{times.median('exact8') * 1e3:.1f}", *ratios, min(ratios)])
    print_row(["**Geometric mean**", "", "", "", "", "", statistics.geometric_mean(lowest)])


def floats(data: Data, rounds: int) -> None:
    print_header(["Float32 model", "ms, 1 thread", "vs ONNX Runtime", "ms, 2 threads", "vs ONNX Runtime"])
    for name in (name for name, variant in data.files() if variant == "float"):
        for batch, length in TEXT_SHAPES.get(name, [(1, None)]):
            path, feeds, cells = data.path(name, "float"), data.batch(name, batch, length), []
            for threads in (1, 2):
                sessions = exact8.InferenceSession(path, threads=threads), onnxruntime_session(path, threads)
                ours, theirs = (functools.partial(session.run, None, feeds) for session in sessions)
                times = race({"exact8": ours, "peer": theirs}, rounds, SPIN_DOWN_SECONDS * (threads > 1))
                cells += [f"{times.median('exact8') * 1e3:.1f}", times.speedup("exact8", "peer")]
            print_row([name + (f", {length} tokens" if length else ""), *cells])


def speed(data: Data, rounds: int) -> None:
    print_header(["Model", "ms, 1 thread", "vs exact", "vs default", "ms, 2 threads", "vs exact", "vs default", "dB"])
    for name, variant in data.files():
        for batch, length in TEXT_SHAPES.get(name, [(1, None)]):
            path, feeds, cells = data.path(name, variant), data.batch(name, batch, length), []
            for threads in (1, 2):
                sessions = {"exact8": exact8.InferenceSession(path, threads=threads)}
                sessions["exact"] = onnxruntime_session(path, threads, exact=True)
                if variant not in FLOAT_VARIANTS:
                    sessions["default"] = onnxruntime_session(path, threads)
                engines = {key: functools.partial(session.run, None, feeds) for key, session in sessions.items()}
                times = race(engines, rounds, SPIN_DOWN_SECONDS * (threads > 1))
                ratios = [times.speedup("exact8", peer) if peer in engines else "" for peer in ("exact", "default")]
                cells += [f"{times.median('exact8') * 1e3:.1f}", *ratios]
            agreement = decibels(engines["exact8"]()[0], engines["exact"]()[0])
            print_row([f"{name} {variant}" + (f", {length} tokens" if length else ""), *cells, f"{agreement:.0f}"])


def accuracy(data: Data, rounds: int) -> None:
    print_header(["Model", "exact8, dB", "ONNX Runtime exact, dB", "ONNX Runtime default, dB", "NumPy steps"])

    @functools.cache
    def reference(name: str) -> tuple[list[dict[str, np.ndarray]], np.ndarray]:
        feeds = data.singles(name, ACCURACY_INPUTS)
        return feeds, pooled(onnxruntime_session(data.path(name, "float"), 2), feeds)

    def pooled(session: exact8.InferenceSession, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
        return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds])

    for name, variant in data.files():
        path, (feeds, expected) = data.path(name, variant), reference(name)
        if variant != "float":
            ours = exact8.InferenceSession(path)
            sessions = [ours, onnxruntime_session(path, 2, exact=True), onnxruntime_session(path, 2)]
            on_host = sum(step.kind == "numpy" for step in ours.explain(feeds[0]))
            print_row(
                [f"{name} {variant}", *(f"{decibels(pooled(s, feeds), expected):.1f}" for s in sessions), on_host]
            )


def footprint(data: Data, rounds: int) -> None:
    peaks = ["Peak MB, cold", "Warm", "Mapped, cold", "Mapped, warm", "ONNX Runtime's"]
    print_header(["Model", "Load cold, s", "Load warm, s", *peaks])
    for name, variant in FOOTPRINT:
        path, feeds = data.path(name, variant), data.batch(name, 1, 128)
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (probe("exact8", path, feeds, {"EXACT8_CACHE": cache}) for _ in range(2))
        with tempfile.TemporaryDirectory() as cache:
            mapped = [probe("exact8", path, feeds, {"EXACT8_CACHE": cache}, "memory_map") for _ in ("cold", "warm")]
        peer = probe("onnxruntime", path, feeds, {})
        megabytes = [round(run["peak"]) for run in (cold, warm, *mapped, peer)]
        print_row([f"{name} {variant}", cold["load"], warm["load"], *megabytes])

    print_header(["Model", "Time for a batch of 10 over a batch of 1"])
    for name, variant in [("resnet50", "qdq"), ("minilm", "dynamic")]:
        run = exact8.InferenceSession(data.path(name, variant), threads=1).run
        times = race({str(size): functools.partial(run, None, data.batch(name, size, 128)) for size in (1, 10)}, rounds)
        print_row([f"{name} {variant}", times.speedup("1", "10")])


def main() -> None:
    benchmarks = {function.__name__: function for function in (peers, floats, speed, accuracy, footprint)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--images", type=Path, required=True, help="a folder of photographs")
    parser.add_argument("--sentences", type=Path, required=True, help="the SST-2 validation set")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="only the models with this in their name")
    options = parser.parse_args()
    print(cpu_name())
    benchmarks[options.benchmark](Data(options), options.rounds)


if __name__ == "__main__":
    main()
