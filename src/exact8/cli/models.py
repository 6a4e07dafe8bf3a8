"""Finds the file of a model that is named on the command line."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from exact8.frontend.source import open_source
from exact8.graph.model import ModelError, quoted
from exact8.onnx import wire
from exact8.onnx.schema import TensorProto, text

_HUB_SCHEME = "hf://"
_HUB_ADDRESS = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>model|dataset|space|kernel)s/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>(?>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)))?/(?P<file>.+)"
)
"""For the releases of huggingface_hub that have no parser."""


class _HubFile(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    file: str


def model_path(model: str) -> Path:
    """A model on the Hugging Face Hub is downloaded to the Hub's cache, with its external data."""
    if not model.startswith(_HUB_SCHEME):
        return Path(model)
    address = _parsed(model)
    if address is None or not _stays_inside(address.file):
        raise ValueError(f"{quoted(model)} is not of the form hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE")
    path, file = _download(address), PurePosixPath(address.file)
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
        _download(address._replace(revision=commit, file=str(file.parent / location)))
    return path


def _parsed(model: str) -> _HubFile | None:
    with contextlib.suppress(ImportError):
        from huggingface_hub import parse_hf_uri

        try:
            uri = parse_hf_uri(model)
        except ValueError:
            return None
        return _HubFile(uri.type, uri.id, uri.revision, uri.path_in_repo) if uri.is_repo else None
    if (found := _HUB_ADDRESS.fullmatch(model)) is None:
        return None
    revision = found["revision"] and unquote(found["revision"])
    return _HubFile(found["kind"] or "model", found["repository"], revision, found["file"])


def _stays_inside(location: str) -> bool:
    path = PurePosixPath(location.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _download(address: _HubFile) -> Path:
    kind, repository, revision, file = address
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError("hf:// needs exact8's `hub` extra: pip install huggingface_hub") from None
    try:
        return Path(
            huggingface_hub.hf_hub_download(repository, str(PurePosixPath(file)), revision=revision, repo_type=kind)
        )
    except Exception as error:  # The Hub's errors and those of its HTTP clients have no common base.
        reason = " ".join(str(error).split())
        raise OSError(f"cannot download {quoted(file)} from {repository}: {reason}") from error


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
