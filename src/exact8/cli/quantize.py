"""`exact8 quantize`: its options. The work is in `quantizing`, whose imports would slow every command's start."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from exact8.hub import names_a_folder

from .options import FLOAT_MODEL_HELP, DataOptions, Json, Page, SampleLimit, Threads


class RangeMethod(StrEnum):
    MINMAX = "minmax"
    MSE = "mse"
    PERCENTILE = "percentile"


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=FLOAT_MODEL_HELP, show_default=False)],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder to write, or for a file the file.", show_default=False)
    ],
    calibration: Annotated[
        list[str] | None,
        typer.Option("--calibration", metavar="DATA", help="Typical inputs: a folder of images, .txt, .npy or .npz."),
    ] = None,
    bits: Annotated[int, typer.Option("--bits", metavar="4|8", help="4 is for language models.")] = 8,
    exclude: Annotated[
        list[str] | None,
        typer.Option("--exclude", metavar="PATTERN", help="Keep these layers in float. May be repeated."),
    ] = None,
    method: Annotated[
        RangeMethod, typer.Option("--method", help="How the ranges of a convolution's input are chosen.")
    ] = RangeMethod.MINMAX,
    min_sqnr: Annotated[
        float | None,
        typer.Option("--min-sqnr", metavar="DB", help="Keep layers in float until the outputs reach this."),
    ] = None,
    page: Page = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Do not compare the result with the source.")] = False,
    limit: SampleLimit = 64,
    *,
    data: DataOptions,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Turn a float model into a quantized one, and report its size, speed and accuracy."""
    from .quantizing import Request, carry_out

    if min_sqnr is not None and not calibration and not names_a_folder(model):
        raise ValueError("--min-sqnr needs --calibration to measure on")
    if page and no_report:
        raise ValueError("--report and --no-report cannot be given together")
    request = Request(model, output, calibration or [], limit, data, page, not no_report, as_json)
    carry_out(request, bits=bits, method=method.value, min_sqnr=min_sqnr, exclude=exclude or (), threads=threads)
