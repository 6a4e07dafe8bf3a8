"""Turns arrays, images and text in files into feeds for a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from exact8.graph.ports import NodeArg

from .arrays import array_samples
from .image_files import IMAGE_SUFFIXES
from .images import image_samples
from .samples import Preparation, Samples
from .text import TEXT_SUFFIXES, read_texts, text_samples

__all__ = ["Preparation", "Samples", "names_arrays", "open_samples"]


def open_samples(arguments: Sequence[str], ports: Sequence[NodeArg], preparation: Preparation) -> Samples:
    """The arguments name images and folders of them, or text files, or arrays as FILE or NAME=FILE."""
    paths = [Path(argument) for argument in arguments]
    if names_arrays(arguments):
        return array_samples(arguments, ports)
    if all(map(_is_text, paths)):
        return text_samples(read_texts(paths), ports, preparation)
    if all(map(_is_pictorial, paths)):
        return image_samples(paths, ports, preparation)
    raise ValueError("images, text and arrays cannot be mixed: give one kind")


def names_arrays(arguments: Sequence[str]) -> bool:
    return not any(_is_text(path) or _is_pictorial(path) for path in map(Path, arguments))


def _is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES and not path.is_dir()


def _is_pictorial(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES or path.is_dir()
