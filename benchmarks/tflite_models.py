"""Checks .tflite models against the reference kernels, and races LiteRT's default mode.

    python benchmarks/tflite_models.py FOLDER [--inputs 20] [--only NAME]

Every tensor is compared with that of LiteRT's reference kernels, on seeded inputs. The outputs of `arithmetic="micro"`
are compared with TFLite Micro's, if it is installed and runs the model. A timed call sets the inputs, invokes, and gets
the outputs.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row, race

import exact8.tflite


def seeded_inputs(interpreter: Any, count: int) -> Iterator[list[np.ndarray]]:
    """Noise, and between those smooth ramps, which images are more like."""
    random = np.random.default_rng(0)
    for index in range(count):
        arrays = []
        for details in interpreter.get_input_details():
            values = random.random(details["shape"])
            if index % 2 and values.ndim > 2:
                values = np.abs((values - 0.5).cumsum(1).cumsum(2) / 40 % 2 - 1)
            is_float = details["dtype"] == np.float32
            low, span = (-2, 4) if is_float else (np.iinfo(details["dtype"]).min, 255.99)
            arrays.append((low + (values * span if is_float else np.floor(values * span))).astype(details["dtype"]))
        yield arrays


def caller(interpreter: Any) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    interpreter.allocate_tensors()
    inputs, outputs = (
        [each["index"] for each in side] for side in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def against_reference(path: Path, count: int) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        theirs = litert.Interpreter(
            str(path),
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
    ours = exact8.tflite.Interpreter(path, experimental_preserve_all_tensors=True)
    calls = [caller(each) for each in (theirs, ours, exact8.tflite.Interpreter(path), litert.Interpreter(str(path)))]
    tensors = [index for operator in theirs._get_ops_details() for index in operator["outputs"]]
    integers, wrong, float_error, default_error = 0, 0, 0.0, 0.0
    for arrays in seeded_inputs(ours, count):
        expected, _, fused, default = (call(arrays) for call in calls)
        pairs = [(theirs.get_tensor(index), ours.get_tensor(index)) for index in tensors] + list(
            zip(expected, fused, strict=True)
        )
        for wanted, found in pairs:
            if wanted.dtype == np.float32:
                float_error = max(float_error, float(np.abs(found - wanted).max() / (np.abs(wanted).max() or 1)))
            else:
                integers, wrong = integers + 1, wrong + (not np.array_equal(found, wanted))
        default_error = max(
            default_error, *(float(np.abs(a.astype(float) - b).max()) for a, b in zip(expected, default, strict=True))
        )
    return [f"{integers - wrong} of {integers}", f"{float_error:.0e}" if float_error else "0", f"{default_error:.2g}"]


def against_micro(path: Path, count: int) -> str:
    try:
        from tflite_micro.python.tflite_micro import runtime

        theirs = runtime.Interpreter.from_file(str(path), arena_size=1 << 27)
        theirs.invoke()
        theirs.reset()
    except (ImportError, RuntimeError):
        return "not run"
    call, same = caller(ours := exact8.tflite.Interpreter(path, arithmetic="micro")), 0
    for arrays in seeded_inputs(ours, count):
        for index, array in enumerate(arrays):
            theirs.set_input(array, index)
        theirs.invoke()
        pairs = [(result, theirs.get_output(index)) for index, result in enumerate(call(arrays))]
        same += all(np.allclose(a, b, atol=1e-5) if a.dtype == np.float32 else np.array_equal(a, b) for a, b in pairs)
    return f"{same} of {count}"


def speed(path: Path, threads: int, rounds: int) -> tuple[float, float]:
    """Our milliseconds, and our speed over LiteRT's."""
    engines = {
        "ours": exact8.tflite.Interpreter(path, num_threads=threads),
        "theirs": litert.Interpreter(str(path), num_threads=threads),
    }
    *_, arrays = seeded_inputs(engines["ours"], 2)
    calls = {name: functools.partial(caller(each), arrays) for name, each in engines.items()}
    times = race(calls, rounds, SPIN_DOWN_SECONDS * (threads > 1))
    return times.median("ours") * 1e3, times.speedup("ours", "theirs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--inputs", type=int, default=20, help="0 leaves the comparison out")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    paths = [path for path in sorted(options.folder.glob("*.tflite")) if options.only in path.name]
    print(cpu_name())
    if options.inputs:
        print_header(["Model", "Equal integer tensors", "Float error", "LiteRT's default is off by", "Equal to Micro"])
        for path in paths:
            print_row([path.stem, *against_reference(path, options.inputs), against_micro(path, options.inputs)])
    print_header(
        ["Model", *(f"{title}, {threads} thread(s)" for threads in options.threads for title in ("ms", "Speed"))]
    )
    rows = []
    for path in paths:
        rows.append([speed(path, threads, options.rounds) for threads in options.threads])
        print_row([path.stem, *(cell for ms, ratio in rows[-1] for cell in (f"{ms:.3g}", ratio))])
    means = [statistics.geometric_mean(ratio for _, ratio in column) for column in zip(*rows, strict=True)]
    print_row(["Geometric mean", *(cell for mean in means for cell in ("", mean))])


if __name__ == "__main__":
    main()
