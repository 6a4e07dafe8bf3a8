"""`exact8 compare`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from exact8.generation.folder import ModelFolder
from exact8.hub import model_path, names_a_folder
from exact8.progress import Progress
from exact8.quantizer.analysis import compare_models

from .destinations import PAGE_SUFFIXES, check_destination
from .options import FLOAT_MODEL_HELP, DataOptions, Inputs, Json, Page, SampleLimit, Threads
from .output import print_fields, print_json
from .progress import shown_progress
from .report import print_report, samples_for, write_page


def compare(
    float_model: Annotated[str, typer.Argument(metavar="FLOAT", help=FLOAT_MODEL_HELP, show_default=False)],
    int8_model: Annotated[str, typer.Argument(metavar="INT8", help="The same model, from any quantizer.")],
    inputs: Inputs = None,
    page: Page = None,
    limit: SampleLimit = 64,
    *,
    data: DataOptions,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Show what quantization did to a model's size, speed and accuracy, layer by layer."""
    with shown_progress() as progress, ExitStack() as stack:
        after = _file_of(int8_model)
        check_destination("--report", page, [float_model, after, data.tokenizer, *(inputs or ())], PAGE_SUFFIXES)
        before, home = _float_file_of(float_model, stack, progress)
        samples = samples_for(before, inputs, data.preparation(home), limit)
        comparison = compare_models(before, after, samples, threads=threads, notes=samples.notes, progress=progress)
    if names_a_folder(float_model):
        comparison = comparison.with_float_path(float_model)
    if page:
        write_page(page, comparison)
    if as_json:
        print_json(asdict(comparison) | {"report": page and str(page)})
        return
    print_report(comparison)
    if page:
        print_fields({"Wrote": page})


def _file_of(model: str) -> Path:
    return ModelFolder(model).model(None) if names_a_folder(model) else model_path(model)


def _float_file_of(model: str, stack: ExitStack, progress: Progress) -> tuple[Path, str | Path]:
    """And what has its tokenizer and configs beside it. An export lasts as long as the stack."""
    if not names_a_folder(model):
        return model_path(model), model
    from exact8.quantizer.folders import exported, is_language_model  # It would slow every command's start.

    if is_language_model(folder := ModelFolder(model)):
        raise ValueError(f"{folder.label} is a language model, which only `exact8 quantize` compares, as it builds it")
    export = stack.enter_context(exported(folder, progress))
    return export.model, export.companions
