"""The arguments and options that several commands share."""

from __future__ import annotations

from typing import Annotated

import typer

MODEL_HELP = "An .onnx file, a frozen TensorFlow graph (.pb or .pbtxt), or hf://OWNER/REPO/FILE."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INPUT]...", help="An .npz file of named arrays, an .npy file, or NAME=FILE."),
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
Seed = Annotated[int, typer.Option("--seed", min=0, help="For generated inputs.")]
Threads = Annotated[int | None, typer.Option("--threads", help="By default EXACT8_THREADS, or the usable CPUs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
