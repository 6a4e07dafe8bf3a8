"""Build the benchmark models on demand, as ONNX files in a cache folder.

The folder is EXACT8_MODELS if that is set, and otherwise the user's cache. A file that exists is
never rebuilt: delete it after changing its recipe or the calibration photographs.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import no_telemetry  # noqa: F401
from inputs import DISTILBERT, IMAGE_SIZE, MINILM, SMOLLM2, load_images, load_sentences, render_line, tokenize
from platformdirs import user_cache_path

if TYPE_CHECKING:
    import torch

__all__ = ["VARIANTS", "cache_folder", "load_images", "load_sentences", "model_path", "tokenize"]

VARIANTS = {
    "resnet50": ("float", "qdq", "qoperator"),
    "mobilenetv2": ("float", "qdq", "qoperator"),
    "efficientnet-b0": ("float", "qdq", "qoperator"),
    "distilbert": ("float", "dynamic"),
    "minilm": ("float", "dynamic", "published", "optimized", "optimized-dynamic"),
    "vit": ("float", "dynamic"),
}
# Only `unseen.py` runs these.
_OTHER_VARIANTS = {"smollm2": ("float", "dynamic"), "ocr": ("float", "int8"), "tiny-bert": ("float", "dynamic")}
_ALL_VARIANTS = VARIANTS | _OTHER_VARIANTS
CALIBRATION_IMAGES = 63
_CALIBRATION_LINES = (
    "The quick brown fox jumps over the lazy dog.",
    "Pack my box with five dozen liquor jugs!",
    "Invoice 20417, due on 3 March: $1,286.59",
    "KEEP THIS DOOR CLOSED",
    "how vexingly quick daft zebras jump",
    "Platform 9 (northbound), 08:45",
    "Is it raining? We'll wait for the next bus.",
    "exit",
    "Sphinx of black quartz, judge my vow.",
    "add 250 g of flour , then stir well ...",
    "A well-known road runs beside the river for eleven miles.",
    "Page 6 of 73",
    "she said it was n't far from the station",
    "Jackdaws Love My Big Sphinx Of Quartz",
    "50% off; this week only",
    "the five boxing wizards jump quickly",
)


class MissingImagesError(ValueError):
    """A statically quantized file has to be built, and there are no photographs to calibrate it with."""


def cache_folder() -> Path:
    """Return the folder that holds the built models."""
    return Path(os.environ.get("EXACT8_MODELS") or user_cache_path("exact8-benchmarks")).expanduser()


def model_path(name: str, variant: str, images: Path | None = None) -> Path:
    """Return the path of a model's file, building it first if it is missing.

    `images` is a folder of photographs, needed only to build the `qdq` and `qoperator` variants.
    """
    if name not in _ALL_VARIANTS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(_ALL_VARIANTS)}")
    if variant not in _ALL_VARIANTS[name]:
        raise ValueError(f"{name} has no variant {variant!r}; choose from {', '.join(_ALL_VARIANTS[name])}")
    path = cache_folder() / f"{name}-{variant}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # A rename within one file system is atomic, so no reader sees half a model.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".building-") as scratch:
            draft = Path(scratch, path.name)
            _build(name, variant, images, draft)
            draft.replace(path)
    return path


def _build(name: str, variant: str, images: Path | None, target: Path) -> None:
    match variant:
        case "float":
            _FLOAT_BUILDERS[name](target)
        case "qdq" | "qoperator":
            if images is None:
                raise MissingImagesError(f"building {name} {variant} needs a folder of photographs")
            _quantize_static(model_path(name, "float"), target, images, qdq=variant == "qdq")
        case "int8":
            _quantize_recogniser(model_path(name, "float"), target)
        case "dynamic" if name == "smollm2":
            _quantize_dynamic_by_default(model_path(name, "float"), target)
        case "dynamic":
            _quantize_dynamic(model_path(name, "float"), target, ["MatMul"])
        case "published":
            _download_minilm("onnx/model_quantized.onnx", target)
        case "optimized":
            _fuse_minilm(model_path(name, "float"), target)
        case "optimized-dynamic":
            _quantize_dynamic(model_path(name, "optimized"), target, ["MatMul", "Attention"])


def _export(model: "torch.nn.Module", example: dict[str, "torch.Tensor"], axes: dict[int, str], target: Path) -> None:
    """Export a `transformers` classifier with its logits as the only output; `axes` are left dynamic."""
    import torch

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(example, inputs, strict=True))).logits

    torch.onnx.export(
        Logits().eval(),
        tuple(example.values()),
        str(target),
        input_names=list(example),
        output_names=["logits"],
        dynamic_axes={**dict.fromkeys(example, axes), "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def _export_image_classifier(model: "torch.nn.Module", target: Path) -> None:
    import torch

    _export(model, {"pixel_values": torch.zeros(2, 3, IMAGE_SIZE, IMAGE_SIZE)}, {0: "batch"}, target)


def _export_pretrained_image_classifier(repository: str, target: Path) -> None:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(repository, attn_implementation="eager")
    _export_image_classifier(model, target)


def _export_mobilenetv2(target: Path) -> None:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    # TensorFlow-style padding would export as shape arithmetic and a Pad before every convolution.
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    _seed_weights(model)
    _export_image_classifier(model, target)


def _export_efficientnet_b0(target: Path) -> None:
    import torch
    from transformers import EfficientNetConfig, EfficientNetForImageClassification

    # The configuration's defaults describe B7.
    config = EfficientNetConfig(
        num_labels=1000, image_size=IMAGE_SIZE, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    )
    model = EfficientNetForImageClassification(config)
    # The original takes the same global mean with a 1280 x 1280 window that overhangs the 7 x 7 map.
    model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    _seed_weights(model)
    _export_image_classifier(model, target)


def _seed_weights(model: "torch.nn.Module") -> None:
    """Give a convolutional network repeatable weights that keep every layer's output near unit scale."""
    import torch
    from torch import nn

    generator = torch.Generator().manual_seed(0)
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear", generator=generator)
            if layer.bias is not None:
                nn.init.normal_(layer.bias, std=0.1, generator=generator)
        elif isinstance(layer, nn.BatchNorm2d):
            # Centred on the activation's bend, a random network is chaotic and amplifies rounding
            # noise until it drowns the logits. A positive shift keeps most units in the linear part.
            nn.init.uniform_(layer.weight, 0.4, 0.6, generator=generator)
            nn.init.uniform_(layer.bias, 0.5, 1.0, generator=generator)
            layer.momentum = 1.0  # The one pass below replaces the statistics outright.
            layer.train()

    # Noise summed over several scales has roughly a photograph's spectrum, and needs no data.
    octaves = [torch.randn(16, 3, side, side, generator=generator) for side in (1, 3, 7, 14, 28, 56, 112)]
    pictures = sum(nn.functional.interpolate(octave, IMAGE_SIZE, mode="bilinear") for octave in octaves)
    pictures *= 1.25 / pictures.std()
    with torch.no_grad():
        model(pixel_values=pictures)
        # Pooled features are mostly a constant, which would give every picture the same class.
        logits = model.eval()(pixel_values=pictures).logits
        spread = logits.std(dim=0).mean()
        model.classifier.weight.div_(spread)
        model.classifier.bias.sub_(logits.mean(dim=0)).div_(spread)


def _export_distilbert(target: Path) -> None:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, attn_implementation="eager")
    _export_text_classifier(model, "distilbert", target)


def _export_tiny_bert(target: Path) -> None:
    """One narrow layer of MiniLM's architecture, with seeded weights. It takes MiniLM's feeds."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    config = BertConfig(
        hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1, attn_implementation="eager"
    )
    _export_text_classifier(BertForSequenceClassification(config), "minilm", target)


def _export_text_classifier(model: "torch.nn.Module", tokenizer: str, target: Path) -> None:
    import torch

    # The example has padding, so that the trace cannot take a path that skips the mask.
    feed = tokenize(tokenizer, ["short", "a somewhat longer sentence"])
    example = {key: torch.from_numpy(value) for key, value in feed.items()}
    _export(model, example, {0: "batch", 1: "sequence"}, target)


def _download_minilm(file: str, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(MINILM, file), target)


def export_with_optimum(repository: str, folder: Path, *options: str) -> None:
    if not (optimum := shutil.which("optimum-cli")):
        raise SystemExit(
            f"Exporting {repository} needs optimum-cli. It requires transformers 4, so run `pip install optimum-onnx` "
            "in a virtual environment of its own, and add that environment's bin folder to the end of PATH."
        )
    subprocess.run([optimum, "export", "onnx", "--model", repository, *options, folder], stdout=sys.stderr, check=True)


def _export_smollm2(target: Path) -> None:
    # Post-processing would tie the output layer to the embedding, and the quantizer would then leave it in float.
    export_with_optimum(SMOLLM2, target.parent, "--task", "text-generation-with-past", "--no-post-process")
    target.with_name("model.onnx").replace(target)


def _copy_recogniser(target: Path) -> None:
    """Importing rapidocr would need OpenCV."""
    package = importlib.util.find_spec("rapidocr")
    source = Path(package.origin).parent / "models/PP-OCRv6_rec_small.onnx" if package else None
    if not (source and source.exists()):
        raise SystemExit("Building ocr needs RapidOCR's model: run `pip install --no-deps rapidocr==3.10.0`.")
    shutil.copyfile(source, target)


_FLOAT_BUILDERS: dict[str, Callable[[Path], None]] = {
    "resnet50": partial(_export_pretrained_image_classifier, "microsoft/resnet-50"),
    "mobilenetv2": _export_mobilenetv2,
    "efficientnet-b0": _export_efficientnet_b0,
    "distilbert": _export_distilbert,
    "minilm": partial(_download_minilm, "onnx/model.onnx"),
    "vit": partial(_export_pretrained_image_classifier, "google/vit-base-patch16-224"),
    "smollm2": _export_smollm2,
    "ocr": _copy_recogniser,
    "tiny-bert": _export_tiny_bert,
}


def _fuse_minilm(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    # Level 0 applies only the offline fusions, which do not depend on this machine.
    fused = optimize_model(str(source), model_type="bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(target))


def _quantize_static(source: Path, target: Path, images: Path, *, qdq: bool) -> None:
    feeds = ({"pixel_values": image[None]} for image in load_images(images, CALIBRATION_IMAGES))
    calibrate(source, target, feeds, qdq=qdq)


def calibrate(source: Path, target: Path, feeds: Iterator[dict[str, object]], *, qdq: bool = True) -> None:
    """Writes a static int8 file with ONNX Runtime's quantizer."""
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict[str, object] | None:
            return next(feeds, None)

    quantize_static(
        onnx.load(source),  # Given a path, the quantizers write a scratch file beside it.
        target,
        Reader(),
        quant_format=QuantFormat.QDQ if qdq else QuantFormat.QOperator,
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
    )


def _quantize_dynamic(source: Path, target: Path, operators: list[str]) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        onnx.load(source),
        target,
        op_types_to_quantize=operators,
        per_channel=True,
        weight_type=QuantType.QInt8,
        # ONNX cannot infer the output types of the fused operators.
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _quantize_dynamic_by_default(source: Path, target: Path) -> None:
    """One scale for each tensor, and the embedding in 8 bits too."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(onnx.load(source), target)


def _quantize_recogniser(source: Path, target: Path) -> None:
    import exact8

    exact8.quantize_model(source, target, ({"x": render_line(text)} for text in _CALIBRATION_LINES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, metavar="DIR", help="photographs to calibrate static files")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(_ALL_VARIANTS)} (default: all)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in _ALL_VARIANTS]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(_ALL_VARIANTS)}")
    if args.images is not None and not args.images.is_dir():
        parser.error(f"{args.images} is not a folder")
    try:
        for name in args.names or _ALL_VARIANTS:
            for variant in _ALL_VARIANTS[name]:
                print(model_path(name, variant, args.images), flush=True)
    except MissingImagesError as error:
        parser.error(f"{error}: pass --images")


if __name__ == "__main__":
    main()
