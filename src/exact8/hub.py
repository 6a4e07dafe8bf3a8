"""Files on the Hugging Face Hub, named as hf://OWNER/REPO/FILE."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from exact8.extras import optional_module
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


def is_address(location: str) -> bool:
    return location.startswith(_HUB_SCHEME)


def names_a_file(address: str) -> bool:
    """Rather than a repository, or a folder in one."""
    parsed = _parsed(address)
    return bool(parsed and PurePosixPath(parsed.file).suffix[1:].isalpha())


def names_a_folder(model: object) -> bool:
    """On disk or on the Hub."""
    if isinstance(model, str) and is_address(model):
        return not names_a_file(model)
    return isinstance(model, str | os.PathLike) and os.path.isdir(model)


def file_if_present(address: str) -> Path | None:
    """Without a network, only what is in the Hub's cache is present."""
    try:
        return _download(_checked(address))
    except OSError as error:
        if any(kind.__name__ == "EntryNotFoundError" for kind in type(error.__cause__).__mro__):
            return None
        raise


def model_path(model: str) -> Path:
    """A model on the Hugging Face Hub is downloaded to the Hub's cache, with its external data."""
    if not is_address(model):
        return Path(model)
    address = _checked(model)
    path, file = _download(address), PurePosixPath(address.file)
    commit = path.parents[len(file.parts) - 1].name  # The cache names a snapshot's folder for it.
    source = open_source(path)
    if not source.is_onnx:
        return path
    try:
        locations = set(_external_files(wire.parse(source.data)[0]))
    except ModelError as error:
        raise ModelError(f"{quoted(model)}: {error}") from None
    for location in sorted(locations):
        if not stays_inside(location):
            raise ModelError(f"{quoted(model)}: the external data {quoted(location)} is outside the model's folder")
        _download(address._replace(revision=commit, file=str(file.parent / location)))
    return path


def _checked(model: str) -> _HubFile:
    address = _parsed(model)
    if address is None or not stays_inside(address.file):
        raise ValueError(f"{quoted(model)} is not of the form hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE")
    return address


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


def stays_inside(location: str) -> bool:
    path = PurePosixPath(location.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _download(address: _HubFile) -> Path:
    kind, repository, revision, file = address
    huggingface_hub = optional_module("huggingface_hub", "huggingface_hub", "hub", "hf://")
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
