"""Turns a transformers folder, on disk or on the Hugging Face Hub, into a folder with a quantized model.onnx."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from exact8.generation.folder import ModelFolder
from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg, described
from exact8.onnx.reader import read_graph
from exact8.progress import Progress

from .companions import COMPANIONS, copy_companions, is_embedder
from .data import Preparation, Samples
from .data.text import read_texts, text_samples
from .exporting import as_feeds, export_folder
from .files import filling
from .language import is_built_directly, write_language_model
from .pipeline import quantize_onnx
from .result import QuantizationResult
from .settings import Settings
from .writing import data_path, is_written_here

MODEL = Path("model.onnx")

_SAMPLE_TEXT = Path(__file__).parent / "data" / "sample.txt"
_RESULT_FILES = (str(MODEL), str(data_path(MODEL)), "genai_config.json", *COMPANIONS)


class Export(NamedTuple):
    model: Path
    """In float."""
    companions: Path
    """A folder with its tokenizer and configs."""
    inputs: list[NodeArg]


def is_language_model(source: ModelFolder) -> bool:
    """Of a family that needs no export. An embedding model may have the same layers, but must keep its own outputs."""
    return not is_embedder(source) and is_built_directly(source)


def checked_folder(destination: str | os.PathLike[str]) -> Path:
    """One that is new, that has none of the files to be written, or that holds an earlier result."""
    folder = Path(destination)
    subject = f"destination {quoted(str(folder))}"
    if not folder.is_dir() and (os.path.lexists(folder) or folder.suffix.lower() == MODEL.suffix):
        raise ValueError(f"{subject} must be a folder, since the model comes with its tokenizer and configs")
    if not os.access(home := folder if folder.is_dir() else folder.parent, os.W_OK) or not home.is_dir():
        raise ValueError(f"{subject} is not in a folder that exists and can be written to")
    taken = [name for name in _RESULT_FILES if os.path.lexists(folder / name)]
    if taken and (not is_written_here(folder / MODEL) or any(folder.glob("*.safetensors"))):
        raise ValueError(f"{subject} has a {taken[0]} that exact8 did not write: choose another folder")
    return folder


@contextmanager
def exported(source: ModelFolder, progress: Progress) -> Iterator[Export]:
    with tempfile.TemporaryDirectory(prefix="exact8-", ignore_cleanup_errors=True) as scratch:
        model = export_folder(source, Path(scratch), progress)
        copy_companions(source, Path(scratch))
        yield Export(model, Path(scratch), described(read_graph(model).inputs))


def default_samples(export: Export, preparation: Preparation) -> Samples | None:
    """For a text model, a page of mixed text. The channels that stand out are much the same for any text."""
    if "input_ids" not in {port.name for port in export.inputs} or not (export.companions / "tokenizer.json").exists():
        return None
    samples = text_samples(read_texts([_SAMPLE_TEXT]), export.inputs, preparation)
    return replace(samples, notes=["No data was given, so it was calibrated on exact8's own sample text."])


def feeds_for(export: Export, calibration: Iterable[Any] | None) -> Iterable[Mapping[str, Any]] | None:
    """From texts, or from batches as a tokenizer or a DataLoader gives them."""
    preparation = Preparation(export.companions)
    if calibration is None:
        return default_samples(export, preparation)
    items = iter(calibration)
    first = list(itertools.islice(items, 1))
    if not first or not isinstance(first[0], str):
        return as_feeds(itertools.chain(first, items), [port.name for port in export.inputs])
    texts = [*first, *items]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("calibration must yield only texts, or only batches")
    return text_samples(texts, export.inputs, preparation)


def quantize_export(
    export: Export, folder: Path, calibration: Iterable[Mapping[str, Any]] | None, settings: Settings
) -> QuantizationResult:
    with filling(folder, _RESULT_FILES) as draft:
        result = quantize_onnx(export.model, draft / MODEL, calibration, settings)
        copy_companions(ModelFolder(export.companions), draft)
    return replace(result, path=folder / MODEL)


def quantize_language_model(
    source: ModelFolder, folder: Path, texts: Sequence[str] | None, settings: Settings, *, measure: bool = True
) -> QuantizationResult:
    if settings.goal.is_set:
        raise ValueError(f"an accuracy goal does not apply to the language model {source.label}: choose its bits")
    with filling(folder, _RESULT_FILES) as draft:
        result = write_language_model(
            source, draft, bits=settings.bits, texts=texts, exclude=settings.exclusions, threads=settings.threads,
            measure=measure, progress=settings.progress,
        )  # fmt: skip
    return replace(result, path=folder / MODEL)
