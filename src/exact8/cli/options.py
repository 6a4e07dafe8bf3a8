"""The arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

MODEL_HELP = "An .onnx file, a frozen TensorFlow graph (.pb or .pbtxt), or hf://OWNER/REPO/FILE."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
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
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size", metavar="NAME=N", help="For generated inputs: a named axis (batch=8) or a whole input (x=8,3,64,64)."
    ),
]
ImageSize = Annotated[str | None, typer.Option("--image-size", metavar="HxW", help="By default the model's, or 224.")]
Mean = Annotated[str | None, typer.Option("--mean", metavar="R,G,B", help="Taken from pixels that run from 0 to 1.")]
Std = Annotated[str | None, typer.Option("--std", metavar="R,G,B", help="Divides the pixels after that.")]
Tokenizer = Annotated[Path | None, typer.Option("--tokenizer", help="By default the tokenizer.json beside the model.")]
MaxTokens = Annotated[int | None, typer.Option("--max-tokens", min=1, max=2**20, help="Cut longer texts to this.")]
SampleLimit = Annotated[int, typer.Option("--samples", min=1, help="Use at most this many, evenly spaced.")]
Page = Annotated[Path | None, typer.Option("--report", metavar="PAGE.html", help="Also write a page with charts.")]
Seed = Annotated[int, typer.Option("--seed", min=0, help="For generated inputs.")]
Threads = Annotated[int | None, typer.Option("--threads", help="By default EXACT8_THREADS, or the usable CPUs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
