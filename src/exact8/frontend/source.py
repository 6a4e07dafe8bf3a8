"""The bytes of a model and of its external data files."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import ModelError, quoted

from .hub_cache import blob_stores
from .other_formats import HEAD_BYTES, LFS_ADVICE, LFS_SIGNATURE, advice_for


class ModelMessage(Protocol):
    """An `onnx.ModelProto`, whose class is slow to import."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelMessage

Contents: TypeAlias = bytes | mmap.mmap

MAX_MODEL_BYTES = 2**31 - 1
"""Protobuf's limit."""

_TOO_LARGE = "a model's file holds at most 2 GiB: in ONNX, save the weights as external data and pass the file's path"
_ONNX_START = b"\x08"
_TEXT_START = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+\n)*+"
_TEXT_GRAPHDEF = re.compile(_TEXT_START + rb"(?:node|versions|library)\s*+:?\s*+[{<\[]")
# A GraphDef opens with a node, whose first field is its name. In ONNX and in a SavedModel, field 1 is a number.
_BINARY_GRAPHDEF = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n")
_SAVED_MODEL = re.compile(
    rb"\x08\x01\x12[\x80-\xff]{0,4}[\x00-\x7f]\n|" + _TEXT_START + rb"(?:saved_model_schema_version|meta_graphs)"
)
_SAVED_MODEL_ADVICE = (
    "is a TensorFlow SavedModel, and only frozen graphs are read: freeze one of its signatures with TensorFlow's"
    " convert_variables_to_constants_v2, and write that graph with tf.io.write_graph"
)


@dataclass
class Source:
    """Once a model has been read from it, it holds all that is needed to read that model again without any file."""

    label: str
    """What messages call it."""
    data: Contents = field(repr=False)
    folders: tuple[Path, ...] = ()
    """External data is looked up in the first. A link there may also lead into the others, or to the hub's blobs."""
    maps_files: bool = False
    """If set, the files must stay as they are."""
    _by_location: dict[str, Contents] = field(default_factory=dict, repr=False)
    _by_file: dict[tuple[int, int] | str, Contents] = field(default_factory=dict, repr=False)

    @classmethod
    def from_files(cls, label: str, data: bytes, external: Mapping[str, bytes]) -> Source:
        return cls(label, data, _by_location=dict(external))

    def files(self) -> tuple[bytes, dict[str, bytes]]:
        """The model, and its external data by location. What is mapped is copied, once for each file."""
        distinct = {id(data): data for data in (self.data, *self._by_location.values())}
        copies = {key: bytes(data) for key, data in distinct.items()}
        self.release_pages()
        return copies[id(self.data)], {location: copies[id(data)] for location, data in self._by_location.items()}

    @property
    def nbytes(self) -> int:
        """With the external data that has been read."""
        return len(self.data) + sum(map(len, self._by_file.values()))

    def release_pages(self) -> None:
        """Take what is mapped out of this process's memory, until it is next read."""
        for data in (self.data, *self._by_file.values()):
            if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                with contextlib.suppress(OSError):  # A process that has locked its memory keeps the pages.
                    data.madvise(mmap.MADV_DONTNEED)

    @property
    def is_text_graphdef(self) -> bool:
        return bool(_TEXT_GRAPHDEF.match(self.data))

    @property
    def is_graphdef(self) -> bool:
        """Whether it is TensorFlow's format, not ONNX."""
        return not self.is_tflite and (self.is_text_graphdef or bool(_BINARY_GRAPHDEF.match(self.data)))

    @property
    def is_tflite(self) -> bool:
        return _is_tflite(self.data)

    @property
    def is_onnx(self) -> bool:
        """As far as its first bytes tell."""
        return not self.is_graphdef and not self.is_tflite

    @reports_failed_allocations
    def external(self, location: str) -> Contents:
        if location not in self._by_location:
            self._by_location[location] = self._read_external(location)
        return self._by_location[location]

    @property
    def external_files(self) -> list[Path]:
        """Those that have been read so far."""
        return [self.folders[0] / location for location in self._by_location]

    def _read_external(self, location: str) -> Contents:
        subject = f"the external data file {quoted(location)}"
        if not self.folders:
            raise ModelError(f"{subject} cannot be found from a model in memory: pass the model's path")
        try:
            path = Path(os.path.realpath(self.folders[0] / location))
            if not self._may_lead_to(location, path):
                raise ModelError(f"{subject} is outside the model's folder")
            status = path.stat()
            if not path.is_file():
                raise ModelError(f"{subject} is not a regular file")
            identity = (status.st_dev, status.st_ino) if status.st_ino else str(path)
            if identity not in self._by_file:
                self._by_file[identity] = _contents(path, self.maps_files)
        except ModelError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, f"{self.label}: {subject} is missing") from None
        except (OSError, ValueError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno is None:  # A signal handler's, such as a TimeoutError.
                raise
            reason = error.strerror if isinstance(error, OSError) else str(error) or "out of memory"
            raise ModelError(f"{subject} cannot be read: {reason}") from None
        if self._by_file[identity][: len(LFS_SIGNATURE)] == LFS_SIGNATURE:
            raise ModelError(f"{subject} {LFS_ADVICE}")
        return self._by_file[identity]

    def _may_lead_to(self, location: str, target: Path) -> bool:
        own, *linked = self.folders
        if target.is_relative_to(own):
            return True
        is_link_inside = Path(os.path.realpath((own / location).parent)).is_relative_to(own)
        return is_link_inside and any(map(target.is_relative_to, [*linked, *blob_stores(own)]))


@reports_failed_allocations
def open_source(model: ModelLike, data_folder: str | None = None, *, memory_map: bool = False) -> Source:
    """`data_folder` holds the external data of a model that is given in memory."""
    if isinstance(model, str | os.PathLike):
        source = _open_file(Path(os.fsdecode(model)), memory_map)
    else:
        folders = (Path(os.path.realpath(data_folder)),) if data_folder else ()
        source = Source("the model", _serialized(model), folders, memory_map)
    if not source.data:
        raise ModelError(f"{source.label} is empty")
    _refuse_other_formats(source.label, source.data[:HEAD_BYTES])
    if _SAVED_MODEL.match(source.data):
        raise ModelError(f"{source.label} {_SAVED_MODEL_ADVICE}")
    return source


def _open_file(path: Path, memory_map: bool) -> Source:
    label = quoted(str(path), limit=400)
    size = path.stat().st_size
    if path.is_dir():
        if any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
            raise ModelError(f"{label} {_SAVED_MODEL_ADVICE}")
        raise ModelError(f"{label} is a folder: pass the path of an .onnx, .tflite, .pb or .pbtxt file")
    if not path.is_file():
        raise ModelError(f"{label} is not a regular file")
    with path.open("rb") as file:  # First, as checkpoints are often too large to read.
        _refuse_other_formats(label, head := file.read(HEAD_BYTES))
    if size > MAX_MODEL_BYTES and not _is_tflite(head):  # Its buffers may follow the flatbuffer.
        raise ModelError(f"{label}: {_TOO_LARGE}")
    # A model and its data may both be links into one other folder.
    source = Source(label, _contents(path, memory_map), (path.parent.resolve(), path.resolve().parent), memory_map)
    if path.suffix.lower() == ".tflite" and source.is_onnx and head[:1] not in (b"", _ONNX_START):
        raise ModelError(f"{label} is not a TFLite model, since it lacks the mark TFL3: it starts with {head[:16]!r}")
    return source


def _is_tflite(data: Contents) -> bool:
    return data[4:8] == b"TFL3"


def _contents(path: Path, memory_map: bool) -> Contents:
    if not memory_map or not path.stat().st_size:  # An empty file cannot be mapped.
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _refuse_other_formats(label: str, head: bytes) -> None:
    if advice := advice_for(head):
        raise ModelError(f"{label}: {advice}")


def _serialized(model: bytes | bytearray | memoryview | ModelMessage) -> bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    # Not isinstance: the pure-Python protobuf makes a new class each time that a schema is loaded.
    if getattr(getattr(model, "DESCRIPTOR", None), "full_name", None) != "onnx.ModelProto":
        raise TypeError(f"the model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    try:
        return bytes(model.SerializeToString())
    except MemoryError:
        raise
    except Exception as error:  # Each protobuf back end has its own type for this.
        raise ModelError(f"the model cannot be serialized; {_TOO_LARGE}") from error
