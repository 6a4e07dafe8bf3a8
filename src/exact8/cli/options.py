"""The arguments and options that several commands share."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from exact8.graph.model import quoted
from exact8.quantizer.data import Preparation
from exact8.session import InferenceSession

MODEL_HELP = "An .onnx or .tflite file, a frozen TensorFlow graph (.pb or .pbtxt), or hf://OWNER/REPO/FILE."
FLOAT_MODEL_HELP = "hf://OWNER/REPO or a folder of that kind; or a float .onnx file, or hf://OWNER/REPO/FILE."

_SIDES = re.compile(r"(\d{1,9})(?:[x,](\d{1,9}))?")

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
ModelOrFolder = Annotated[
    str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or a language model's folder.", show_default=False)
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...", help="An .npz or .npy file, NAME=FILE, images or their folder, or a .txt file."
    ),
]
InputNames = Annotated[
    list[str] | None,
    typer.Option("--input-name", metavar="NAME", help="In a TensorFlow graph, a tensor to feed. May be repeated."),
]
OutputNames = Annotated[
    list[str] | None,
    typer.Option("--output-name", metavar="NAME", help="In a TensorFlow graph, a tensor to compute. May be repeated."),
]
SizeOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--size", metavar="NAME=N", help="For generated inputs: a named axis (batch=8) or a whole input (x=8,3,64,64)."
    ),
]
ImageSize = Annotated[
    str | None, typer.Option("--image-size", metavar="HxW", help="By default the model's, its processor's, or 224.")
]
Mean = Annotated[str | None, typer.Option("--mean", metavar="R,G,B", help="Taken from pixels that run from 0 to 1.")]
Std = Annotated[str | None, typer.Option("--std", metavar="R,G,B", help="Divides the pixels after that.")]
Tokenizer = Annotated[Path | None, typer.Option("--tokenizer", help="By default the tokenizer.json beside the model.")]
MaxTokens = Annotated[int | None, typer.Option("--max-tokens", min=1, max=2**20, help="Cut longer texts to this.")]
SampleLimit = Annotated[int, typer.Option("--samples", min=1, help="Use at most this many, evenly spaced.")]
Page = Annotated[Path | None, typer.Option("--report", metavar="PAGE.html", help="Also write a page with charts.")]
Seed = Annotated[int, typer.Option("--seed", min=0, help="For generated inputs.")]
Threads = Annotated[int | None, typer.Option("--threads", help="By default EXACT8_THREADS, or the usable CPUs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class LoadOptions:
    """How a model becomes a session."""

    input_names: InputNames = None
    output_names: OutputNames = None
    threads: Threads = None

    def session(self, model: Path) -> InferenceSession:
        return InferenceSession(model, threads=self.threads, inputs=self.input_names, outputs=self.output_names)


@dataclass(frozen=True)
class DataOptions:
    """How images and text become feeds."""

    image_size: ImageSize = None
    mean: Mean = None
    std: Std = None
    tokenizer: Tokenizer = None
    max_tokens: MaxTokens = None

    def preparation(self, model: str | Path) -> Preparation:
        """`model` is as the user gave it, so that the files beside an hf:// address are found."""
        mean, std = _numbers("--mean", self.mean), _numbers("--std", self.std)
        return Preparation(model, _sides(self.image_size), mean, std, self.tokenizer, self.max_tokens)


def _sides(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := _SIDES.fullmatch(text)):
        raise ValueError(f"--image-size {quoted(text)} is neither SIDE nor HEIGHTxWIDTH")
    return int(match[1]), int(match[2] or match[1])


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} {quoted(str(text))} is not a number, or numbers with commas between") from None
