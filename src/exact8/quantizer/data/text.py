"""Reads files of one text a line, and turns them into feeds of tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg

from .cache_inputs import empty_cache, is_cache_input
from .samples import Batches, Feed, Preparation, Samples, dtype_of, fixed_size
from .tokenizer import text_encoder

TEXT_SUFFIXES = frozenset({".txt", ".text"})

_LINE_END = re.compile(r"\r\n?|\n")
_CONTROL = re.compile(r"[\x00-\x08]")
# The first of these words that an input's name holds says which field of an encoding it takes.
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
_FIELDS |= dict.fromkeys(("ids", "token", "input"), "ids")


def read_texts(paths: Sequence[Path]) -> list[str]:
    """The lines that are not empty, without the spaces around them."""
    return [text for path in paths for text in _lines(path)]


def text_samples(texts: Sequence[str], ports: Sequence[NodeArg], preparation: Preparation) -> Samples:
    """A text is padded only where the model fixes its length or batch size. A decoder starts with an empty cache."""
    tokens = [port for port in ports if not is_cache_input(port)]
    if not tokens:
        raise ValueError("text needs a model with an input for token ids")
    fields = {port.name: _field(port, len(tokens)) for port in tokens}
    length = next(filter(None, (fixed_size(port, 1) for port in tokens)), None)
    size = next(filter(None, (fixed_size(port, 0) for port in tokens)), 1)
    encoder = text_encoder(preparation, length, size)
    cache = {port.name: empty_cache(port, size, preparation) for port in ports if port not in tokens}

    def read(batches: Batches) -> Iterator[Feed]:
        for batch in batches:
            encodings = encoder.encode([texts[index] for index in batch])
            yield {
                port.name: np.array([_values(encoding, fields[port.name]) for encoding in encodings], dtype_of(port))
                for port in tokens
            } | cache

    return Samples(read, range(len(texts)), size, [encoder.note + " The cache starts empty." * bool(cache)])


def _field(port: NodeArg, inputs: int) -> str:
    field = next((field for word, field in _FIELDS.items() if word in port.name.lower()), "ids" if inputs == 1 else "")
    if not field or len(port.shape) not in (0, 2) or (field == "ids" and dtype_of(port).kind not in "iu"):
        raise ValueError(
            f"text cannot fill input {quoted(port.name)}, {port.type} {port.shape}: it gives only token ids, masks,"
            " token types and positions, of shape [batch, length]"
        )
    return field


def _values(encoding: Any, field: str) -> list[int]:
    if field == "positions":
        return [max(position - 1, 0) for position in np.cumsum(encoding.attention_mask).tolist()]
    return list(getattr(encoding, field))


def _lines(path: Path) -> list[str]:
    data, label = path.read_bytes(), quoted(str(path))
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{label}, line {line}, is neither UTF-8 nor UTF-16: save the file as UTF-8") from None
    if _CONTROL.search(text):
        raise ValueError(f"{label} holds control characters, so it is not text: save the file as UTF-8")
    lines = [stripped for line in _LINE_END.split(text) if (stripped := line.strip(" \t\ufeff\x1a").strip())]
    if not lines:
        raise ValueError(f"{label} holds no text")
    return lines
