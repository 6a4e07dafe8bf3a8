"""Races each operator against ONNX Runtime on layers of ResNet-50, DistilBERT and MiniLM.

    python benchmarks/operators.py [--threads 2] [--only conv]

Both engines are called from Python, allocate their result, and include input packing and the output stage.
ONNX Runtime's convolutions stand between transposes that cancel its own, so it pays for no change of layout.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import no_telemetry  # noqa: F401
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.helper import make_node
from peers import onnxruntime_session, small_model
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row, race
from workloads import model_path

import exact8
from exact8 import Quantization

RANDOM = np.random.default_rng(0)
DENSE_LAYERS = {"distilbert": [(768, 768), (768, 3072), (3072, 768)], "minilm": [(384, 384), (384, 1536), (1536, 384)]}
# (side of the image, kernel, input channels, output channels)
CONVOLUTIONS = [
    layer
    for side, width in ((56, 64), (28, 128), (14, 256), (7, 512))
    for layer in ((side, 1, width, 4 * width), (side, 1, 4 * width, width), (side, 3, width, width))
]
CONTRIB = "com.microsoft"
LARGE_OPERATIONS = 2e8


@dataclass(frozen=True)
class Case:
    name: str
    layer: exact8.Layer
    feeds: dict[str, np.ndarray]
    model: bytes
    operations: int = 0
    comparable: bool = True
    """Whether the peer computes the same function, so that the outputs can be compared."""


@functools.cache
def float_weights(model: str) -> list[np.ndarray]:
    return [numpy_helper.to_array(tensor) for tensor in onnx.load(model_path(model, "float")).graph.initializer]


def real_weights(model: str, shape: tuple[int, ...], channel_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle layer of that shape, quantized per channel."""
    layers = [weights for weights in float_weights(model) if weights.shape == shape]
    weights = layers[len(layers) // 2]
    others = tuple(axis for axis in range(len(shape)) if axis != channel_axis)
    scales = np.maximum(np.abs(weights).max(others, keepdims=True), 1e-12) / 127
    return np.rint(weights / scales).astype(np.int8), scales.ravel().astype(np.float32)


def codes(*shape: int) -> np.ndarray:
    return RANDOM.integers(0, 256, shape, dtype=np.uint8)


def matmuls() -> Iterator[Case]:
    for model, shapes in DENSE_LAYERS.items():
        for depth, columns in shapes:
            weights, scales = real_weights(model, (depth, columns), 1)
            bias, scale, zero = RANDOM.normal(size=columns).astype(np.float32), np.float32(0.02), np.uint8(120)
            constants = {
                "w": weights,
                "as": scale,
                "ws": scales,
                "az": zero,
                "wz": np.zeros(columns, np.int8),
                "b": bias,
            }
            node = make_node("MatMulIntegerToFloat", ["a", *constants], ["y"], domain=CONTRIB)
            operator = exact8.MatMul(
                a_quant=Quantization(scale, zero), b_quant=Quantization(scales), out_dtype="float32"
            )
            for rows in (1, 16, 128):
                feeds = {"a": codes(rows, depth)}
                layer, peer = operator.configure(feeds["a"], weights, bias), small_model([node], feeds, constants)
                yield Case(f"matmul {rows} x {depth} x {columns}", layer, feeds, peer, 2 * rows * weights.size)


def convolutions() -> Iterator[Case]:
    for side, kernel, inputs, outputs in CONVOLUTIONS:
        weights, scales = real_weights("resnet50", (outputs, inputs, kernel, kernel), 0)
        feeds = {"x": codes(1, side, side, inputs), "summand": codes(1, side, side, outputs)}
        bias = RANDOM.integers(-1000, 1000, outputs, dtype=np.int32)
        step = np.float32(np.sqrt(np.square(weights * scales[:, None, None, None]).sum() / outputs) * 0.1)
        constants = {
            "xs": np.float32(0.02), "zero": np.uint8(0), "w": weights, "ws": scales, "wz": np.zeros(outputs, np.int8),
            "cs": step, "cz": np.uint8(128), "b": bias, "ss": step * np.float32(0.7), "ys": step * np.float32(1.3),
        }  # fmt: skip
        pads = [kernel // 2] * 4
        nodes = [
            make_node("Transpose", ["x"], ["xt"], perm=[0, 3, 1, 2]),
            make_node("Transpose", ["summand"], ["st"], perm=[0, 3, 1, 2]),
            make_node("QLinearConv", ["xt", "xs", "zero", "w", "ws", "wz", "cs", "cz", "b"], ["c"], pads=pads),
            make_node("QLinearAdd", ["c", "cs", "cz", "st", "ss", "zero", "ys", "zero"], ["yt"], domain=CONTRIB),
            make_node("Transpose", ["yt"], ["y"], perm=[0, 2, 3, 1]),
        ]  # fmt: skip
        layer = exact8.Conv2D(
            x_quant=Quantization(constants["xs"]), weight_quant=Quantization(scales), padding="SAME", relu=True,
            presum_quant=Quantization(step, 128), summand_quant=Quantization(constants["ss"]),
            out_quant=Quantization(constants["ys"]),
        ).configure(feeds["x"], weights.transpose(2, 3, 1, 0), bias, feeds["summand"])  # fmt: skip
        name = f"conv {kernel} x {kernel} + sum, {side} x {side}, {inputs} to {outputs}"
        yield Case(name, layer, feeds, small_model(nodes, feeds, constants), 2 * side * side * weights.size)


def elementwise() -> Iterator[Case]:
    constants = {"s": np.float32(0.02), "z": np.uint8(120), "ys": np.float32(0.03)}
    node = make_node("QLinearMul", ["a", "s", "z", "b", "s", "z", "ys", "z"], ["y"], domain=CONTRIB)
    operand, result = Quantization(constants["s"], 120), Quantization(constants["ys"], 120)
    for a, b in [((1, 56, 56, 256),) * 2, ((1, 14, 14, 1024), (1, 1, 1, 1024)), ((128, 3072),) * 2, ((16, 384),) * 2]:
        feeds = {"a": codes(*a), "b": codes(*b)}
        layer = exact8.Multiply(a_quant=operand, b_quant=operand, out_quant=result).configure(*feeds.values())
        yield Case(f"multiply {a} by {b}", layer, feeds, small_model([node], feeds, constants))
    for shape in [(1, 768), (16, 384), (128, 768), (128, 3072)]:
        feeds = {"x": RANDOM.normal(size=shape).astype(np.float32)}
        peer = small_model([make_node("DynamicQuantizeLinear", ["x"], ["y", "s", "z"])], feeds, {})
        layer = exact8.QuantizeSymmetric().configure(feeds["x"])
        yield Case(f"symmetric quantization {shape}", layer, feeds, peer, comparable=False)


def ours(case: Case, threads: int) -> Callable[[], np.ndarray]:
    return functools.partial(case.layer.run, *case.feeds.values(), threads=threads)


def wrong_share(result: np.ndarray, reference: np.ndarray) -> float:
    """The share of outputs that differ by more than the engines' different float roundings explain."""
    tolerance = 1e-5 * np.abs(reference).max() if reference.dtype == np.float32 else 1
    return float(np.mean(np.abs(result.astype(np.float64) - reference) > tolerance))


def race_peers(cases: list[Case], threads: int, rounds: int) -> None:
    print_header(["Layer", "exact8, µs", "GOP/s", "vs exact mode", "vs default mode", "Default mode's wrong outputs"])
    ratios = []
    for case in cases:
        engines = {"exact8": ours(case, threads)}
        for mode in ("exact", "default"):
            session = onnxruntime_session(case.model, threads, exact=mode == "exact")
            engines[mode] = functools.partial(session.run, None, case.feeds)
        wrong = ""
        if case.comparable:
            result = engines["exact8"]()
            if wrong_share(result, engines["exact"]()[0]):
                raise SystemExit(f"{case.name}: exact8 and ONNX Runtime's exact mode disagree")
            wrong = f"{wrong_share(engines['default']()[0], result):.0%}"
        times = race(engines, rounds, SPIN_DOWN_SECONDS * (threads > 1))
        ratios.append((times.speedup("exact8", "exact"), times.speedup("exact8", "default")))
        seconds = times.median("exact8")
        print_row([case.name, round(seconds * 1e6), round(case.operations / seconds / 1e9) or "", *ratios[-1], wrong])
    if ratios:
        print_row(["**Geometric mean**", "", "", *map(statistics.geometric_mean, zip(*ratios, strict=True)), ""])


def race_threads(cases: list[Case], rounds: int) -> None:
    print_header(["Layer", "Two threads vs one"])
    for case in cases:
        if case.operations >= LARGE_OPERATIONS:
            print_row([case.name, race({"1": ours(case, 1), "2": ours(case, 2)}, 3 * rounds, 0.003).speedup("2", "1")])


def fixed_costs(rounds: int) -> None:
    print_header(["Fixed cost", "exact8", "ONNX Runtime"])
    node = make_node("MatMulInteger", ["a", "w"], ["y"])
    feeds, tiny = {"a": codes(1, 16)}, codes(16, 16).view(np.int8)
    layer = exact8.MatMul().configure(feeds["a"], tiny)
    session = onnxruntime_session(small_model([node], feeds, {"w": tiny}), 1)
    times = race({"exact8": lambda: layer.run(feeds["a"]), "peer": lambda: session.run(None, feeds)}, rounds)
    print_row(["Call of a 1 x 16 x 16 matmul, µs", times.median("exact8") * 1e6, times.median("peer") * 1e6])

    feeds, weights = {"a": codes(128, 768)}, real_weights("distilbert", (768, 3072), 1)[0]
    model, configure = (
        small_model([node], feeds, {"w": weights}),
        lambda: exact8.MatMul().configure(feeds["a"], weights),
    )
    times = race({"exact8": configure, "peer": lambda: onnxruntime_session(model, 1)}, rounds)
    print_row(
        ["Packing 768 x 3072 (the peer: a session), ms", times.median("exact8") * 1e3, times.median("peer") * 1e3]
    )
    print_row(["Packed size over the weights' size", configure().weight_bytes / weights.nbytes, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", help="race only the layers with this in their name")
    options = parser.parse_args()
    print(f"{cpu_name()}, {options.threads} thread(s), ONNX Runtime {onnxruntime.__version__}")
    products = [case for case in (*matmuls(), *convolutions()) if options.only in case.name]
    race_peers(products, options.threads, options.rounds)
    if not options.only:
        race_peers(list(elementwise()), options.threads, options.rounds)
        race_threads(products, options.rounds)
        fixed_costs(options.rounds)


if __name__ == "__main__":
    main()
