"""Races the fused matmuls, the fused convolution and QuantizedMul against TensorFlow, on one thread.

    python benchmarks/tensorflow_operators.py [--python PYTHON_WITH_TENSORFLOW] [--only Conv]

TensorFlow writes each graph, with constant weights and ranges. Both engines run it from Python, and time themselves.
The weights are random and use all 8 bits. Without VNNI, TensorFlow's sums can then saturate, so the outputs are
compared on inputs of 7 bits. Its signed sum stops at 127, so the range of that output is twice what it needs.

Race tensorflow-cpu 2.21. On AVX2, 2.22 runs the matmuls in oneDNN's reference code, which takes seconds for a call.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tensorflow_peer import Recipe, add_python_option, tensorflow
from timing import cpu_name, print_header, print_row, race_timers, time_calls

import exact8

RANDOM = np.random.default_rng(0)
# (rows, inputs, outputs)
MATMULS = [(1, 768, 768), (128, 768, 768), (128, 768, 3072), (128, 3072, 768)]
# (side of the image, kernel, input channels, output channels)
CONVOLUTIONS = [(56, 3, 64, 64), (28, 3, 128, 128), (14, 3, 256, 256), (7, 3, 512, 512), (56, 1, 64, 256)]
PRODUCTS = [((1, 56, 56, 64), (64,)), ((128, 768), (128, 768))]


class Case(NamedTuple):
    op: str
    size: str
    feeds: dict[str, np.ndarray]
    arguments: dict[str, Any]


def activations(*shape: int) -> np.ndarray:
    return RANDOM.integers(0, 128, shape, np.uint8)


def weights(*shape: int) -> np.ndarray:
    """Bell-shaped, as trained weights are."""
    return np.clip(np.rint(RANDOM.normal(0, 32, shape)), -127, 127).astype(np.int8)


def cases() -> Iterator[Case]:
    dequantize = {"min_freezed_output": 0.0, "max_freezed_output": 1.0, "Toutput": "float32"}
    for stage, more in (("AndRelu", {}), ("AndDequantize", dequantize)):
        for rows, depth, columns in MATMULS:
            arguments = {"b": weights(depth, columns), "bias": RANDOM.standard_normal(columns, np.float32)}
            arguments |= {"min_a": 0.0, "max_a": 4.0, "min_b": -0.2, "max_b": 0.2, **more}
            size = f"{rows} x {depth} x {columns}"
            yield Case(f"QuantizedMatMulWithBias{stage}", size, {"a": activations(rows, depth)}, arguments)
    for side, kernel, inputs, outputs in CONVOLUTIONS:
        reach = RANDOM.uniform(0.02, 0.04, outputs).astype(np.float32)
        arguments = {
            "filter": weights(kernel, kernel, inputs, outputs), "bias": RANDOM.standard_normal(outputs, np.float32),
            "min_input": 0.0, "max_input": 4.0, "min_filter": -reach, "max_filter": reach, "min_summand": -2.0,
            "max_summand": 2.0, "min_freezed_output": 0.0, "max_freezed_output": 16.0, "strides": [1, 1, 1, 1],
            "padding": "SAME",
        }  # fmt: skip
        feeds = {"input": activations(1, side, side, inputs), "summand": weights(1, side, side, outputs)}
        size = f"{side} x {side}, {kernel} x {kernel}, {inputs} to {outputs}"
        yield Case("QuantizedConv2DWithBiasSignedSumAndReluAndRequantize", size, feeds, arguments)
    for x, y in PRODUCTS:
        arguments = {"y": activations(*y), "min_x": -1.0, "max_x": 3.0, "min_y": -0.5, "max_y": 2.0}
        yield Case("QuantizedMul", f"{list(x)} by {list(y)}", {"x": activations(*x)}, arguments)


def recipe_of(case: Case) -> Recipe:
    """TensorFlow overwrites the summand, and crashes if it was fed, so it gets a copy. exact8 is fed past that."""
    recipe = Recipe()
    fed = {
        name: recipe.add("Placeholder", name, dtype=f"q{array.dtype}", shape=array.shape)[0]
        for name, array in case.feeds.items()
    }
    if "summand" in fed:
        plain = recipe.add("Bitcast", "plain", input=fed["summand"], type="int8")[0]
        fed["summand"] = recipe.add("Bitcast", "copy", input=recipe.add("DeepCopy", "new", x=plain)[0], type="qint8")[0]
    recipe.add(case.op, "result", **fed, **case.arguments)
    return recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_python_option(parser)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--only", default="", help="only the operators with this in their name")
    options = parser.parse_args()
    with tensorflow(options.python) as ask:
        print(f"{cpu_name()}, TensorFlow {ask('version')}")
        print_header(["Operator", "Size", "exact8, µs", "TensorFlow, µs", "Speed-up", "Largest difference"])
        for case in (case for case in cases() if options.only in case.op):
            feeds = {f"{name}:0": array for name, array in case.feeds.items()}
            ours = {"copy" if name == "summand" else name: array for name, array in case.feeds.items()}
            graph = ask("build", recipe_of(case).calls)
            session = exact8.InferenceSession(graph, threads=1, inputs=ours, outputs=["result"])
            run = functools.partial(session.run, None, ours)
            difference = np.abs(run()[0].astype(np.float64) - ask("run", feeds, "result:0")).max()
            timers = {"exact8": functools.partial(time_calls, run), "TensorFlow": functools.partial(ask, "time")}
            times = race_timers(timers, options.rounds)
            medians = [round(times.median(engine) * 1e6) for engine in timers]
            print_row([case.op, case.size, *medians, times.speedup("exact8", "TensorFlow"), f"{difference:.2g}"])


if __name__ == "__main__":
    main()
