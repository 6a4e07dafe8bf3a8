"""Races stacks of one kind of layer, as QDQ files, over odd and round sizes.

    python benchmarks/stacks.py {sweep,cliffs} [--threads 2] [--only dense]

sweep: against the fastest int8 peer, with Gaussian weights and with weights drawn from ResNet-50's and
DistilBERT's, calibrated by ONNX Runtime's quantizer. "Saturating" has Gaussian weights and one fixed scale,
which the sums outgrow, so that their codes fill the range. cliffs: awkward layers against ONNX Runtime's float32.
"""

from __future__ import annotations

import argparse
import functools
import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from onnx.helper import make_node
from operators import RANDOM, float_weights
from peers import int8_peers, onnxruntime_session, small_model
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row, race
from workloads import calibrate

import exact8

LAYERS, SAMPLES = 6, 4
STEP = np.float32(1 / 32)


class Stack:
    """Builds a model whose activations stay near 1. `scheme` is uint8, int8, dynamic or float."""

    def __init__(self, weights: str, scheme: str) -> None:
        self.kind, self.scheme, self.nodes, self.constants = weights, scheme, [], {}

    def constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def node(self, op: str, *inputs: str, outputs: int = 1, **attributes: object) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(make_node(op, inputs, [name + "." * index for index in range(outputs)], **attributes))
        return name

    def quantized(self, x: str, relu: bool = False) -> str:
        if self.scheme in ("float", "dynamic"):
            return self.node("Relu", x) if relu else x
        zero_point = np.dtype(self.scheme).type((0 if relu else 128) - (128 if self.scheme == "int8" else 0))
        parameters = self.constant(STEP), self.constant(zero_point)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *parameters), *parameters)

    def weights(self, outputs: int, *rest: int) -> np.ndarray:
        """Real ones are the leading corner of the smallest pretrained layer that is large enough."""
        depth = int(np.prod(rest))
        values = RANDOM.standard_normal((outputs, depth), np.float32)
        if self.kind == "real":
            layers = [w.T for w in float_weights("distilbert") if w.ndim == 2 and len(w) != 30522 and len(rest) == 1]
            layers += [w.reshape(len(w), -1) for w in float_weights("resnet50") if w.ndim == 4 and len(rest) > 1]
            fitting = [w for w in layers if len(w) >= outputs and w.shape[1] >= depth]
            values = min(fitting, key=np.size)[:outputs, :depth]
        return (values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)).reshape(outputs, *rest)

    def layer(self, op: str, x: str, weights: np.ndarray, **attributes: object) -> str:
        bias = RANDOM.normal(0, 0.1, len(weights)).astype(np.float32)
        if self.scheme == "float":
            return self.node(op, x, self.constant(weights), self.constant(bias), **attributes)
        scales = np.maximum(np.abs(weights).reshape(len(weights), -1).max(1), 1e-6) / np.float32(127)
        if self.scheme == "dynamic":
            codes = self.node("DynamicQuantizeLinear", x, outputs=3)
            filters = self.constant(np.rint(weights / scales.max()).astype(np.int8))
            sums = self.node("Cast", self.node("ConvInteger", codes, filters, codes + "..", **attributes), to=1)
            return self.node("Mul", sums, self.node("Mul", codes + ".", self.constant(scales.max())))
        parts = [
            (np.rint(weights.T / scales).T.astype(np.int8), scales, np.zeros(len(scales), np.int8)),
            (np.rint(bias / (scales * STEP)).clip(-1e6, 1e6).astype(np.int32), scales * STEP),
        ]
        inputs = [self.node("DequantizeLinear", *map(self.constant, part), axis=0) for part in parts]
        return self.node(op, x, *inputs, **attributes)

    def conv(self, x: str, inputs: int, outputs: int, side: int = 1, group: int = 1, dilation: int = 1) -> str:
        weights, pads = self.weights(outputs, inputs // group, side, side), [side // 2 * dilation] * 4
        return self.layer("Conv", x, weights, pads=pads, group=group, dilations=[dilation] * 2)


Block = Callable[[Stack, str, int], str]


def dense(stack: Stack, x: str, width: int) -> str:
    return stack.quantized(stack.layer("Gemm", x, stack.weights(width, width), transB=1), relu=True)


def conv_with_sum(stack: Stack, x: str, width: int, **geometry: int) -> str:
    return stack.quantized(stack.node("Add", stack.quantized(stack.conv(x, width, width, **geometry)), x), relu=True)


def inverted_residual(stack: Stack, x: str, width: int) -> str:
    wide = stack.quantized(stack.conv(x, width, 6 * width), relu=True)
    mixed = stack.quantized(stack.conv(wide, 6 * width, 6 * width, 3, group=6 * width), relu=True)
    return stack.quantized(stack.node("Add", stack.quantized(stack.conv(mixed, 6 * width, width)), x))


def gate(stack: Stack, x: str, width: int) -> str:
    opened = stack.quantized(stack.layer("Gemm", x, stack.weights(width, width), transB=1))
    return stack.quantized(stack.node("Mul", opened, x))


def build(block: Block, shape: tuple[int, ...], weights: str, scheme: str) -> tuple[bytes, dict[str, np.ndarray]]:
    stack, feeds = Stack(weights, scheme), {"x": RANDOM.standard_normal(shape, np.float32)}
    x = stack.quantized("x")
    for _ in range(LAYERS):
        x = block(stack, x, shape[1])
    return small_model(stack.nodes, feeds, stack.constants), feeds


def build_calibrated(block: Block, shape: tuple[int, ...], weights: str) -> tuple[bytes, dict[str, np.ndarray]]:
    model, feeds = build(block, shape, weights, "float")
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(model)
        calibrate(source, target, ({"x": RANDOM.standard_normal(shape, np.float32)} for _ in range(SAMPLES)))
        return target.read_bytes(), feeds


def sweep_cases() -> Iterator[tuple[str, Block, tuple[int, ...]]]:
    for rows, width in [(1, 333), (1, 768), (97, 333), (128, 768)]:
        yield f"dense, {rows} x {width}", dense, (rows, width)
    for side in (1, 3):
        for size, width in [(56, 64), (29, 100), (14, 256)]:
            block = functools.partial(conv_with_sum, side=side)
            yield f"{side} x {side} with sum, {size} x {size} x {width}", block, (1, width, size, size)
    for size, width in [(56, 24), (15, 75)]:
        yield f"inverted residual, {size} x {size} x {width}", inverted_residual, (1, width, size, size)
    for rows, width in [(100, 200), (64, 512)]:
        yield f"gate, {rows} x {width}", gate, (rows, width)


def cliff_cases() -> Iterator[tuple[str, Block, tuple[int, ...], str]]:
    def conv(**geometry: int) -> Block:
        return functools.partial(conv_with_sum, **{"side": 3} | geometry)

    yield "signed activations", conv(), (1, 64, 28, 28), "int8"
    yield "dilation 2", conv(dilation=2), (1, 64, 28, 28), "uint8"
    for group in (4, 32, 128):
        yield f"128 channels in {group} groups", conv(group=group), (1, 128, 28, 28), "uint8"
    yield "dynamic convolution", conv(), (1, 64, 28, 28), "dynamic"
    for width, size in [(3, 112), (17, 56)]:
        yield f"3 x 3, {width} channels", conv(), (1, width, size, size), "uint8"
    yield "depthwise, 17 channels", conv(group=17), (1, 17, 56, 56), "uint8"
    yield "1 x 1, 1,000 channels", conv(side=1), (1, 1000, 7, 7), "uint8"
    yield "dense, 17 channels", dense, (1000, 17), "uint8"


def ours(model: bytes, feeds: dict[str, np.ndarray], threads: int) -> Callable[[], list[np.ndarray]]:
    run = functools.partial(exact8.InferenceSession(model, threads=threads).run, None, feeds)
    result, expected = run()[0], onnxruntime_session(model, 1, exact=True).run(None, feeds)[0]
    if np.linalg.norm(result - expected) > 0.05 * np.linalg.norm(expected):
        raise SystemExit("exact8 and ONNX Runtime's exact mode disagree")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["sweep", "cliffs"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizer's advice on every file.
    print(cpu_name())

    def speedup(model: bytes, feeds: dict[str, np.ndarray], threads: int, peers: dict[str, Callable]) -> float:
        times = race({"exact8": ours(model, feeds, threads)} | peers, options.rounds, SPIN_DOWN_SECONDS * (threads > 1))
        return min(times.speedup("exact8", peer) for peer in peers)

    rows = []
    if options.benchmark == "sweep":
        kinds = [(kind, threads) for kind in ("real", "Gaussian", "saturating") for threads in options.threads]
        print_header(["Stack, vs the fastest peer", *(f"{kind}, {threads} thread(s)" for kind, threads in kinds)])
        for name, block, shape in (case for case in sweep_cases() if options.only in case[0]):
            models = {kind: build_calibrated(block, shape, kind) for kind in ("real", "Gaussian")}
            models["saturating"] = build(block, shape, "Gaussian", "uint8")
            rows.append([speedup(*models[kind], count, int8_peers(*models[kind], count)) for kind, count in kinds])
            print_row([name, *rows[-1]])
    else:
        print_header(["Stack, vs ONNX Runtime's float32", *(f"{threads} thread(s)" for threads in options.threads)])
        for name, block, shape, scheme in (case for case in cliff_cases() if options.only in case[0]):
            (model, feeds), real = build(block, shape, "Gaussian", scheme), build(block, shape, "Gaussian", "float")[0]
            floats = {n: functools.partial(onnxruntime_session(real, n).run, None, feeds) for n in options.threads}
            rows.append([speedup(model, feeds, count, {"float": floats[count]}) for count in options.threads])
            print_row([name, *rows[-1]])
    print_row(["**Geometric mean**", *map(statistics.geometric_mean, zip(*rows, strict=True))])


if __name__ == "__main__":
    main()
