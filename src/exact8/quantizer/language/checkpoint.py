"""A decoder's float weights, read from safetensors a piece at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from exact8 import hub
from exact8.extras import optional_module
from exact8.generation.folder import ModelFolder
from exact8.graph.model import ModelError, quoted
from exact8.numerics import Array, bfloat16

from .architecture import CONFIG, EMBEDDING, HEAD, family_of, in_layer, read_architecture

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16")
_MAX_SHARDS = 4096
_CHUNK_ELEMENTS = 1 << 22


def is_built_directly(folder: ModelFolder) -> bool:
    """Whether it has a Llama, Mistral, Qwen2 or Qwen3 language model in safetensors. It may download those."""
    return bool(family_of(folder.settings(CONFIG) or {}) and (folder.find(_SINGLE) or folder.find(_INDEX)))


def weight_files(folder: ModelFolder) -> dict[str, Path]:
    if single := folder.find(_SINGLE):
        return {_SINGLE: single}
    if (index := folder.settings(_INDEX)) is None:
        raise folder.error(_SINGLE, "is missing")
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise folder.error(_INDEX, "is damaged: its weight_map must give a file's name for each tensor")
    if len(names := sorted(set(places.values()))) > _MAX_SHARDS:
        raise folder.error(_INDEX, f"names more files than the limit of {_MAX_SHARDS:,}")
    if outside := [name for name in names if not hub.stays_inside(name)]:
        raise folder.error(_INDEX, f"names {quoted(outside[0])}, which is outside the folder")
    files = {}
    for name in names:
        if (path := folder.find(name)) is None:
            raise folder.error(quoted(name), "is missing")
        files[name] = path
    return files


class Checkpoint:
    """The names, types and shapes of all tensors are checked at once."""

    def __init__(self, folder: ModelFolder) -> None:
        self.architecture, self._folder = read_architecture(folder), folder
        self._library = optional_module("safetensors", "safetensors", "chat", "reading a language model's weights")
        bfloat16()  # It registers the type with NumPy, where safetensors looks it up by name.
        self._files = weight_files(folder)
        self._file_of: dict[str, str] = {}
        found: dict[str, tuple[str, tuple[int, ...]]] = {}
        for file in self._files:
            with self._opened(file) as tensors:
                for name in list(tensors.keys()):
                    if self._file_of.setdefault(name, file) != file:
                        raise self._error(name, "is in two files")
                    tensor = tensors.get_slice(name)
                    found[name] = tensor.get_dtype(), tuple(tensor.get_shape())
        self._check(found)

    def _check(self, found: dict[str, tuple[str, tuple[int, ...]]]) -> None:
        design = self.architecture
        wanted = {f"{name}.weight": shape for name, shape in design.shapes().items()}
        for name in (in_layer(layer, name) for layer in range(design.layers) for name in design.biased):
            wanted[f"{name}.bias"] = wanted[f"{name}.weight"][:1]
        embedding, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
        if design.is_tied and head in found:
            wanted[head] = wanted[embedding]
            if embedding not in found:  # Either name may stand for both.
                del wanted[embedding]
        for name, shape in wanted.items():
            if name not in found:
                raise self._error(name, "is missing")
            if found[name][0] not in _FLOAT_TYPES:
                raise self._error(name, f"has the type {found[name][0]}, and must be {', '.join(_FLOAT_TYPES)}")
            if found[name][1] != shape:
                raise self._error(name, f"has shape {found[name][1]}, where {CONFIG} needs {shape}")
        if extra := [name for name in found if name not in wanted and not name.endswith("rotary_emb.inv_freq")]:
            raise self._error(extra[0], f"has no place in the model that {CONFIG} describes")
        if design.is_tied and embedding in found and head in found:
            parts = self.table_parts()
            if any(not np.array_equal(self._read(embedding, rows), self._read(head, rows)) for rows in parts):
                raise self._error(head, f"differs from the embedding, though {CONFIG} sets tie_word_embeddings")

    def check_values(self) -> None:
        """So that a damaged tensor shows before any slow work."""
        for name in self._file_of:
            is_table = name in (f"{EMBEDDING}.weight", f"{HEAD}.weight")
            for rows in self.table_parts() if is_table else [slice(None)]:
                if not name.endswith("inv_freq") and not np.isfinite(self._read(name, rows)).all():
                    raise self._error(name, "has values that are not finite")

    def weights(self, name: str, rows: slice = slice(None)) -> Array:
        """A module's, as float32."""
        if self.architecture.is_tied and name in (EMBEDDING, HEAD) and f"{name}.weight" not in self._file_of:
            name = HEAD if name == EMBEDDING else EMBEDDING
        return self._read(f"{name}.weight", rows)

    def bias(self, name: str) -> Array:
        return self._read(f"{name}.bias", slice(None))

    def table_parts(self) -> list[slice]:
        """Ranges of the vocabulary. A whole table can be several times as large as a layer."""
        size, step = self.architecture.vocabulary_size, min(_CHUNK_ELEMENTS // self.architecture.width, 4096)
        return [slice(start, min(start + step, size)) for start in range(0, size, step)]

    def _read(self, name: str, rows: slice) -> Array:
        with self._opened(self._file_of[name]) as tensors:
            stored = tensors.get_tensor(name) if rows == slice(None) else tensors.get_slice(name)[rows]
        return np.asarray(stored, np.float32)

    @contextlib.contextmanager
    def _opened(self, file: str) -> Iterator[Any]:
        """The library maps the file, and closing it gives back the pages that were read."""
        try:
            with self._library.safe_open(self._files[file], "np") as tensors:
                yield tensors
        except self._library.SafetensorError as error:
            raise self._folder.error(quoted(file), f"is damaged: {quoted(str(error))}") from None

    def _error(self, tensor: str, problem: str) -> ModelError:
        return self._folder.error(f"the tensor {quoted(tensor)}", problem)
