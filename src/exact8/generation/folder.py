"""The files of a language model, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import errno
import json
import os
from pathlib import Path
from typing import Any

from exact8 import hub
from exact8.graph.model import ModelError, quoted

MAX_SETTINGS_BYTES = 256 << 20
"""Of a tokenizer, a config or a template."""

_USUAL_MODELS = ("model.onnx", "onnx/model.onnx")
_EXPORT_ADVICE = (
    "make one with `exact8 quantize MODEL -o FOLDER`, with onnxruntime-genai's builder, "
    "or with optimum as text-generation-with-past"
)


class ModelFolder:
    """Given a folder, or one .onnx file. In that case the other files are beside it, or one folder up."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"folder must be a path or an hf:// address, not {type(location).__name__}")
        given = os.fsdecode(location)
        self.label, self.is_remote = quoted(given, limit=400), hub.is_address(given)
        if not self.is_remote and not os.path.exists(given):
            raise FileNotFoundError(errno.ENOENT, "no such folder", given)
        is_file = hub.names_a_file(given) if self.is_remote else not os.path.isdir(given)
        root = given.rstrip("/") if self.is_remote else Path(given).absolute().as_posix()
        self._root, _, self._chosen = root.rpartition("/") if is_file else (root, "", "")
        parent, _, name = self._root.rpartition("/")
        self._roots = [self._root, parent] if name == "onnx" else [self._root]
        self._fetched: dict[str, Path | None] = {}

    @property
    def is_one_file(self) -> bool:
        """Whether a model's file was given, rather than its folder."""
        return bool(self._chosen)

    def find(self, name: str) -> Path | None:
        return next(filter(None, (self._file(f"{root}/{name}") for root in self._roots)), None)

    def read(self, name: str) -> bytes | None:
        if (path := self.find(name)) and path.stat().st_size > MAX_SETTINGS_BYTES:
            raise self.error(name, f"is larger than the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
        return path.read_bytes() if path else None

    def text(self, name: str) -> str | None:
        try:
            return None if (data := self.read(name)) is None else data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise self.error(name, "is not UTF-8 text") from None

    def settings(self, name: str) -> dict[str, Any] | None:
        if (data := self.read(name)) is None:
            return None
        try:
            found = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise self.error(name, f"is damaged: {error}") from None
        if not isinstance(found, dict):
            raise self.error(name, "is damaged: it is not a JSON object")
        return found

    def model(self, configured: str | None) -> Path:
        """With its external data. `configured` is the name that a config gives it."""
        if configured and not hub.stays_inside(configured):
            raise ModelError(f"{self.label}: its config names {quoted(configured)}, which is outside the folder")
        names = [name] if (name := self._chosen or configured) else _USUAL_MODELS
        for name in names:
            if self._file(f"{self._root}/{name}"):
                return hub.model_path(f"{self._root}/{name}")
        others = [] if self.is_remote else sorted(Path(self._root).glob("*.[oO][nN][nN][xX]"))
        if len(others) == 1 and names is _USUAL_MODELS:
            return others[0]
        if self._chosen:
            raise ModelError(f"there is no file {self.label}")
        advice = "pass the path of one of its .onnx files" if others else _EXPORT_ADVICE
        raise ModelError(f"{self.label} has no {quoted(names[0])}: {advice}")

    def error(self, name: str, problem: str) -> ModelError:
        return ModelError(f"{self.label}: {name} {problem}")

    def _file(self, location: str) -> Path | None:
        if self.is_remote:
            if location not in self._fetched:  # Each look-up asks the Hub.
                self._fetched[location] = hub.file_if_present(location)
            return self._fetched[location]
        return Path(location) if os.path.isfile(location) else None
