"""Finds the file of a model that is named on the command line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from exact8.frontend.source import open_source
from exact8.graph.model import ModelError, quoted
from exact8.onnx import wire
from exact8.onnx.schema import TensorProto, text

_HUB_SCHEME = "hf://"
_HUB_ADDRESS = re.compile(r"hf://(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w.-]+))?/(?P<file>.+)")


def model_path(model: str) -> Path:
    """A model on the Hugging Face Hub is downloaded to the Hub's cache, with its external data."""
    if not model.startswith(_HUB_SCHEME):
        return Path(model)
    address = _HUB_ADDRESS.fullmatch(model)
    if address is None or not _stays_inside(address["file"]):
        raise ValueError(f"{quoted(model)} is not of the form hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE")
    repository, file = address["repository"], PurePosixPath(address["file"])
    path = _download(repository, file, address["revision"])
    commit = path.parents[len(file.parts) - 1].name  # The cache names a snapshot's folder for it.
    source = open_source(path)
    if source.is_graphdef:
        return path
    try:
        locations = set(_external_files(wire.parse(source.data)[0]))
    except ModelError as error:
        raise ModelError(f"{quoted(model)}: {error}") from None
    for location in sorted(locations):
        if not _stays_inside(location):
            raise ModelError(f"{quoted(model)}: the external data {quoted(location)} is outside the model's folder")
        _download(repository, file.parent / location, commit)
    return path


def _stays_inside(location: str) -> bool:
    path = PurePosixPath(location.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _download(repository: str, file: PurePosixPath, revision: str | None) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError("hf:// needs exact8's `hub` extra: pip install huggingface_hub") from None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, str(file), revision=revision))
    except Exception as error:  # The Hub's errors and those of its HTTP clients have no common base.
        reason = " ".join(str(error).split())
        raise OSError(f"cannot download {quoted(str(file))} from {repository}: {reason}") from error


def _external_files(message: Any) -> Iterator[str]:
    """Tensors are found wherever they are: in initializers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == TensorProto.EXTERNAL:
            yield from (text(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(child)
