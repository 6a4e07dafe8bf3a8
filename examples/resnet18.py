"""Quantize a pretrained ResNet-18, classify photographs with it, and compare with the float network.

pip install ".[examples]"
python examples/resnet18.py FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import exact8

CALIBRATION_PHOTOGRAPHS = 32
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet18(network, image):
    """The architecture, for either network below. Tensors are NHWC."""
    x = network.max_pool(network.conv("conv1", network.input(image), stride=2))
    for stage in range(1, 5):
        for index in range(2):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            shortcut = x if stride == 1 else network.conv(f"{block}.downsample.0", x, stride, relu=False)
            x = network.conv(f"{block}.conv2", network.conv(f"{block}.conv1", x, stride), summand=shortcut)
    return network.classify(x)


class FloatNetwork:
    """Float32 in NumPy. It notes the range of each tensor that it computes."""

    def __init__(self, state):
        self.convolutions = {
            key.removesuffix(".weight"): fold_batch_norm(state, key.removesuffix(".weight"))
            for key, value in state.items()
            if value.ndim == 4
        }
        self.classifier = state["fc.weight"].T, state["fc.bias"]
        self.ranges = {}

    def observe(self, name, x):
        low, high = self.ranges.get(name, (0.0, 0.0))
        self.ranges[name] = min(low, float(x.min())), max(high, float(x.max()))
        return x

    def input(self, image):
        return self.observe("input", image)

    def conv(self, name, x, stride=1, relu=True, summand=None):
        weights, bias = self.convolutions[name]
        y = np.tensordot(windows(x, len(weights), stride), weights, ((4, 5, 3), (0, 1, 2))) + bias
        if summand is not None:
            y += summand
        return self.observe(name, np.maximum(y, 0) if relu else y)

    def max_pool(self, x):
        return max_pool(x)

    def classify(self, x):
        weights, bias = self.classifier
        return x.mean(axis=(1, 2)) @ weights + bias


class Int8Network:
    """A tensor is a pair: uint8 codes and their Quantization. Each layer is configured on first use."""

    def __init__(self, calibrated):
        self.source = calibrated
        self.quants = {name: covering(*ends) for name, ends in calibrated.ranges.items()}
        self.layers = {}

    def input(self, image):
        return exact8.quantize(image, self.quants["input"]), self.quants["input"]

    def conv(self, name, x, stride=1, relu=True, summand=None):
        (codes, quant), (summand_codes, summand_quant) = x, summand or (None, None)
        if name not in self.layers:
            weights, bias = self.source.convolutions[name]
            weight_codes, weight_scales = quantize_weights(weights)
            self.layers[name] = exact8.Conv2D(
                x_quant=quant,
                weight_quant=exact8.Quantization(weight_scales),
                summand_quant=summand_quant,
                out_quant=self.quants[name],
                strides=stride,
                padding=len(weights) // 2,
                relu=relu,
            ).configure(codes, weight_codes, bias, summand_codes)
        inputs = (codes, summand_codes) if summand else (codes,)
        return self.layers[name].run(*inputs), self.quants[name]

    def max_pool(self, x):
        codes, quant = x
        return max_pool(codes), quant

    def classify(self, x):
        features = exact8.dequantize(*x).mean(axis=(1, 2))
        if "fc" not in self.layers:
            weights, bias = self.source.classifier
            codes, scales = quantize_weights(weights)
            operator = exact8.HybridFullyConnected(weight_scale=scales, weights_transposed=True)
            self.layers["fc"] = operator.configure(features, codes, bias)
        return self.layers["fc"].run(features)


def fold_batch_norm(state, name):
    """The HWIO weights and the bias of a convolution and the batch norm after it."""
    norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
    bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
    return np.ascontiguousarray(state[f"{name}.weight"].transpose(2, 3, 1, 0) * gain), bias


def quantize_weights(weights):
    """int8 codes, and a scale for each output channel, which is the last axis."""
    codes, scales = exact8.quantize_symmetric(weights.reshape(-1, weights.shape[-1]).T)
    return codes.T.reshape(weights.shape), scales


def covering(low, high):
    """The uint8 quantization of a range that includes zero."""
    scale = (high - low) / 255 or 1.0
    return exact8.Quantization(scale, round(-low / scale))


def windows(x, size, stride):
    """[batch, height, width, channels, size, size], padded with zeros."""
    edge = (size // 2, size // 2)
    return sliding_window_view(np.pad(x, [(0, 0), edge, edge, (0, 0)]), (size, size), (1, 2))[:, ::stride, ::stride]


def max_pool(x):
    """It follows a ReLU, so zero is the lowest value and the lowest code."""
    patches = windows(x, 3, 2)
    return np.max([patches[..., row, column] for row in range(3) for column in range(3)], axis=0)


def load_photograph(path):
    with Image.open(path) as image:
        pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (224, 224)), np.float32)
    return (pixels[None] / 255 - MEAN) / STD


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder of JPEG or PNG photographs")
    folder = parser.parse_args().folder
    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in {".jpg", ".jpeg", ".png"})
    if not paths:
        parser.error(f"found no JPEG or PNG files in {str(folder)!r}")

    reference = FloatNetwork(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    calibration = paths[:: -(-len(paths) // CALIBRATION_PHOTOGRAPHS)]
    for path in calibration:
        resnet18(reference, load_photograph(path))
    quantized = Int8Network(reference)

    agreed = 0
    for path in paths:
        image = load_photograph(path)
        int8_class, float_class = (resnet18(network, image).argmax() for network in (quantized, reference))
        agreed += int8_class == float_class
        print(f"{path.name!r}: ImageNet class {int8_class} in int8, {float_class} in float32")
    print(f"Back end: {quantized.layers['fc'].isa}. Calibrated on {len(calibration)} of the photographs.")
    print(f"int8 agrees with float32 on {agreed} of {len(paths)} ({agreed / len(paths):.1%}).")


if __name__ == "__main__":
    main()
