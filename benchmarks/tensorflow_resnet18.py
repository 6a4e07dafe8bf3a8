"""Runs a pretrained ResNet-18 that TensorFlow wrote as a frozen int8 graph, beside the same network in ONNX.

    python benchmarks/tensorflow_resnet18.py FOLDER [--python PYTHON_WITH_TENSORFLOW] [--steps]

It prints how often each agrees with the float network on the folder's photographs, and their times in exact8.
The files are calibrated on some of those photographs, and kept with the other benchmarks' models.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnx.helper import make_node
from peers import onnxruntime_session, small_model
from safetensors.numpy import load_file
from tensorflow_peer import Recipe, add_python_option, tensorflow
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row, race
from workloads import cache_folder

import exact8

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet18 import CALIBRATION_PHOTOGRAPHS, FloatNetwork, load_photograph, quantize_weights, resnet18

IMAGE_SHAPE = (1, 224, 224, 3)


class Calibration(FloatNetwork):
    def classify(self, x):
        self.observe("features", x.mean(axis=(1, 2)))
        return super().classify(x)

    def reach(self, name):
        """The fused operators have no zero point, so only the largest magnitude counts."""
        return max(map(abs, self.ranges[name]))

    def is_signed(self, name):
        return self.ranges[name][0] < 0

    def quantized_classifier(self):
        """The fused matmul has one scale for all its weights."""
        weights, bias = self.classifier
        codes, scales = quantize_weights(weights.reshape(-1, 1))
        return codes.reshape(weights.shape), scales[0], bias


class FrozenNetwork:
    """For `resnet18`. A tensor is the names of its codes and of the two ends of their range."""

    def __init__(self, source):
        self.source, self.recipe, self.signed = source, Recipe(), set()

    def ends(self, name):
        return -self.source.reach(name) * self.source.is_signed(name), self.source.reach(name)

    def quantize(self, name, x):
        (low, high), is_signed = self.ends(name), self.source.is_signed(name)
        return self.recipe.add(
            "QuantizeV2", name, input=x, min_range=low, max_range=high, T="qint8" if is_signed else "quint8",
            mode="SCALED", narrow_range=is_signed,
        )  # fmt: skip

    def input(self, image):
        return self.quantize("input", self.recipe.add("Placeholder", image, dtype="float32", shape=IMAGE_SHAPE)[0])

    def conv(self, name, x, stride=1, relu=True, summand=None):
        weights, bias = self.source.convolutions[name]
        (codes, scales), (low, high) = quantize_weights(weights), self.ends(name)
        added = dict(zip(("summand", "min_summand", "max_summand"), summand or (), strict=False))
        stages = ("SignedSum" if summand in self.signed else "Sum" if summand else "") + "AndRelu" * relu
        y = self.recipe.add(
            f"QuantizedConv2DWithBias{stages}AndRequantize", name, input=x[0], filter=codes, bias=bias, min_input=x[1],
            max_input=x[2], min_filter=-127 * scales, max_filter=127 * scales, min_freezed_output=low,
            max_freezed_output=high, strides=[1, stride, stride, 1], padding="VALID",
            padding_list=[0, 0, *[len(weights) // 2] * 4, 0, 0], **added,
        )  # fmt: skip
        if not relu:
            self.signed.add(y)
        return y

    def max_pool(self, x):
        """SAME would pad only after the image, and this network pads before it."""
        padded = self.recipe.add("Pad", "pad", input=x[0], paddings=[[0, 0], [1, 0], [1, 0], [0, 0]])[0]
        window = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
        return self.recipe.add("QuantizedMaxPool", "pool", input=padded, min_input=x[1], max_input=x[2], **window)

    def classify(self, x):
        real = self.recipe.add("Dequantize", "real", input=x[0], min_range=x[1], max_range=x[2], mode="SCALED")[0]
        a, low, high = self.quantize("features", self.recipe.add("Mean", "mean", input=real, axis=[1, 2])[0])
        codes, scale, bias = self.source.quantized_classifier()
        self.recipe.add(
            "QuantizedMatMulWithBiasAndDequantize", "logits", a=a, b=codes, bias=bias, min_a=low, max_a=high,
            min_b=-127 * float(scale), max_b=127 * float(scale), min_freezed_output=0.0, max_freezed_output=1.0,
            Toutput="float32", input_quant_mode="SCALED",
        )  # fmt: skip
        return self.recipe


class OnnxNetwork:
    """For `resnet18`, in QDQ form with the same codes and scales. A tensor is the name of its dequantized values."""

    def __init__(self, source):
        self.source, self.nodes, self.constants = source, [], {}

    def add(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{index}" for index, x in enumerate(inputs)]
        self.constants |= {key: x for key, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        self.nodes.append(make_node(op, names, [name], name, **attributes))
        return name

    def quantize(self, name, x):
        zero = np.int8(0) if self.source.is_signed(name) else np.uint8(0)
        scale = np.float32(self.source.reach(name) / np.iinfo(zero.dtype).max)
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, scale, zero), scale, zero)

    def filters(self, weights):
        codes, scales = quantize_weights(weights)
        return self.add("DequantizeLinear", codes.transpose(3, 2, 0, 1), scales, axis=0)

    def classifier(self):
        codes, scale, bias = self.source.quantized_classifier()
        return self.add("DequantizeLinear", codes, scale), bias

    def input(self, image):
        return self.quantize("input", self.add("Transpose", image, perm=[0, 3, 1, 2]))

    def conv(self, name, x, stride=1, relu=True, summand=None):
        weights, bias = self.source.convolutions[name]
        y = self.add("Conv", x, self.filters(weights), bias, strides=[stride] * 2, pads=[len(weights) // 2] * 4)
        y = self.add("Add", y, summand) if summand else y
        return self.quantize(name, self.add("Relu", y) if relu else y)

    def max_pool(self, x):
        return self.quantize("conv1", self.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))

    def classify(self, x):
        features = self.quantize("features", self.add("ReduceMean", x, axes=[2, 3], keepdims=0))
        self.add("Gemm", features, *self.classifier())
        return small_model(self.nodes, {"image": np.empty(IMAGE_SHAPE, np.float32)}, self.constants)


class FloatOnnxNetwork(OnnxNetwork):
    """The reference, which ONNX Runtime computes."""

    def quantize(self, name, x):
        return x

    def filters(self, weights):
        return weights.transpose(3, 2, 0, 1)

    def classifier(self):
        return self.source.classifier


def built_files(paths: list[Path], python: str) -> Path:
    """The folder with both models, and the float network's class for each photograph."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    folder = cache_folder() / f"resnet18-{digest[:12]}"
    if folder.exists():
        return folder
    calibrated = Calibration(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    for path in paths[:: -(-len(paths) // CALIBRATION_PHOTOGRAPHS)]:
        resnet18(calibrated, load_photograph(path))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".building-") as scratch:
        (draft := Path(scratch, folder.name)).mkdir()
        with tensorflow(python) as ask:
            (draft / "int8.pb").write_bytes(ask("build", resnet18(FrozenNetwork(calibrated), "image").calls))
        (draft / "int8.onnx").write_bytes(resnet18(OnnxNetwork(calibrated), "image"))
        reference = onnxruntime_session(resnet18(FloatOnnxNetwork(calibrated), "image"), 1)
        classes = [reference.run(None, {"image": load_photograph(path)})[0].argmax() for path in paths]
        np.save(draft / "classes.npy", classes)
        draft.replace(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of JPEG or PNG photographs")
    add_python_option(parser)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--steps", action="store_true", help="also list the steps of both plans")
    options = parser.parse_args()
    paths = sorted(path for path in options.folder.glob("*") if path.suffix.lower() in {".jpg", ".jpeg", ".png"})
    if not paths:
        parser.error(f"found no JPEG or PNG files in {str(options.folder)!r}")
    folder = built_files(paths, options.python)
    files = {"GraphDef": folder / "int8.pb", "ONNX": folder / "int8.onnx"}
    feeds, expected = [{"image": load_photograph(path)} for path in paths], np.load(folder / "classes.npy")
    sessions = {n: {name: exact8.InferenceSession(file, threads=n) for name, file in files.items()} for n in (1, 2)}
    steps = {name: session.explain(feeds[0]) for name, session in sessions[1].items()}

    print(cpu_name())
    print_header(["File", "Agrees with float32", "Steps"])
    for name, session in sessions[1].items():
        agreed = np.sum(expected == [session.run(None, feed)[0].argmax() for feed in feeds])
        print_row([name, f"{agreed} of {len(feeds)} ({agreed / len(feeds):.1%})", len(steps[name])])
    print_header(["Threads", "GraphDef, ms", "ONNX, ms", "GraphDef's time over ONNX's"])
    for threads, pair in sessions.items():
        engines = {name: functools.partial(session.run, None, feeds[0]) for name, session in pair.items()}
        times = race(engines, options.rounds, SPIN_DOWN_SECONDS * (threads > 1))
        print_row([threads, *(times.median(name) * 1e3 for name in files), times.speedup("ONNX", "GraphDef")])
    if options.steps:
        print_header(list(files))
        for pair in itertools.zip_longest(*steps.values()):
            print_row([f"{step.kernel}: {step.seconds * 1e6:.0f} µs" if step else "" for step in pair])


if __name__ == "__main__":
    main()
