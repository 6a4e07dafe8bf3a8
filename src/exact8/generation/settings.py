"""What a model's configs say: onnxruntime-genai's, or those that optimum copies from transformers."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from exact8 import hub
from exact8.graph.model import ModelError, quoted

from .folder import ModelFolder

MAX_CONTEXT = 1 << 24
_MAX_NUMBER = 1e30
_UNSTATED_CONTEXT = 2048
_GENAI, _TRANSFORMERS, _GENERATION = "genai_config.json", "config.json", "generation_config.json"
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class PortNames:
    tokens: str = "input_ids"
    mask: str = "attention_mask"
    positions: str = "position_ids"
    logits: str = "logits"
    pasts: tuple[str, ...] = ("past",)
    """How their names start."""


@dataclass(frozen=True)
class Settings:
    """A size may be None, and counts only where the model's file leaves it open."""

    context_length: int
    vocabulary_size: int | None
    cache_heads: int | None
    head_size: int | None
    start_tokens: tuple[int, ...]
    end_tokens: tuple[int, ...]
    filename: str | None = None
    names: PortNames = PortNames()

    def past_sizes(self, name: str, shape: Sequence[int | str | None] | None) -> tuple[int, int]:
        """The heads and the features of an input that takes past keys or values."""
        shape = (None,) * 4 if shape is None else shape
        if len(shape) == 4:
            heads = shape[1] if isinstance(shape[1], int) else self.cache_heads
            depth = shape[3] if isinstance(shape[3], int) else self.head_size
            if heads and depth:
                return heads, depth
        raise ModelError(f"its input {quoted(name)} is not [batch, heads, positions, features] with known sizes")


class Section:
    """A JSON object whose entries are checked as they are read."""

    def __init__(self, folder: ModelFolder, file: str, entries: dict[str, Any], path: str = "") -> None:
        self._folder, self._file, self._entries, self._path = folder, file, entries, path

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def stated_keys(self) -> list[str]:
        """Those whose value is not null."""
        return [key for key, value in self._entries.items() if value is not None]

    def error(self, problem: str) -> ModelError:
        return self._folder.error(self._file, problem)

    def checked(self, key: str, is_sound: Callable[[Any], bool], wanted: str) -> Any:
        if (value := self._entries.get(key)) is not None and not is_sound(value):
            raise self._folder.error(self._file, f"is damaged: {self._path}{key} must be {wanted}")
        return value

    def section(self, key: str, *, is_required: bool = False) -> Section:
        entries = self.checked(key, lambda value: isinstance(value, dict), "an object")
        if entries is None and is_required:
            raise self._folder.error(self._file, f"is damaged: it has no {self._path}{key}")
        return Section(self._folder, self._file, entries or {}, f"{self._path}{key}.")

    def size(self, *keys: str) -> int | None:
        wanted = f"a whole number from 1 to {MAX_CONTEXT:,}"
        sizes = (self.checked(key, lambda x: type(x) is int and 1 <= x <= MAX_CONTEXT, wanted) for key in keys)
        return next(filter(None, sizes), None)

    def number(self, key: str) -> float | None:
        found = self.checked(key, lambda x: type(x) in (int, float) and 0 < x < _MAX_NUMBER, "a positive number")
        return None if found is None else float(found)

    def flag(self, key: str) -> bool | None:
        found: bool | None = self.checked(key, lambda value: isinstance(value, bool), "true or false")
        return found

    def text(self, key: str) -> str | None:
        found: str | None = self.checked(key, lambda value: isinstance(value, str) and bool(value), "a name")
        return found

    def tokens(self, key: str) -> tuple[int, ...]:
        def listed(value: Any) -> list[Any]:
            return value if isinstance(value, list) else [] if value is None else [value]

        return tuple(listed(self.checked(key, lambda x: all(type(n) is int for n in listed(x)), "token numbers")))


def is_model_folder(location: str) -> bool:
    is_folder = not hub.names_a_file(location) if hub.is_address(location) else os.path.isdir(location)
    return is_folder and any(map(ModelFolder(location).find, (_GENAI, _TRANSFORMERS)))


def read_settings(folder: ModelFolder) -> Settings:
    generation = Section(folder, _GENERATION, folder.settings(_GENERATION) or {})
    if (entries := folder.settings(_GENAI)) is not None:
        return _of_genai(Section(folder, _GENAI, entries).section("model", is_required=True), generation)
    if (entries := folder.settings(_TRANSFORMERS)) is not None:
        return _of_transformers(Section(folder, _TRANSFORMERS, entries), generation)
    raise ModelError(f"{folder.label} is not a language model's folder: it has no {_GENAI} or {_TRANSFORMERS}")


def _of_genai(model: Section, generation: Section) -> Settings:
    decoder, usual = model.section("decoder", is_required=True), PortNames()
    inputs, outputs = decoder.section("inputs"), decoder.section("outputs")
    patterns = filter(None, map(inputs.text, ("past_key_names", "past_value_names")))
    names = PortNames(
        inputs.text("input_ids") or usual.tokens, inputs.text("attention_mask") or usual.mask,
        inputs.text("position_ids") or usual.positions, outputs.text("logits") or usual.logits,
        tuple(pattern.partition("%")[0] for pattern in patterns) or usual.pasts,
    )  # fmt: skip
    return Settings(
        model.size("context_length") or _UNSTATED_CONTEXT, model.size("vocab_size"),
        decoder.size("num_key_value_heads"), decoder.size("head_size"), model.tokens("bos_token_id"),
        model.tokens("eos_token_id") + generation.tokens("eos_token_id"), decoder.text("filename"), names,
    )  # fmt: skip


def _of_transformers(config: Section, generation: Section) -> Settings:
    return Settings(
        config.size(*_CONTEXT_KEYS) or _UNSTATED_CONTEXT, config.size("vocab_size"), config.size("num_key_value_heads"),
        config.size("head_dim"), config.tokens("bos_token_id"),
        config.tokens("eos_token_id") + generation.tokens("eos_token_id"),
    )  # fmt: skip
