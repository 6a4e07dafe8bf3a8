"""Reads files of one text a line, and tokenizes them with a `tokenizer.json`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exact8.extras import optional_module
from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg

from .samples import Batches, Feed, Preparation, Samples, dtype_of, fixed_size

TEXT_SUFFIXES = frozenset({".txt", ".text"})

_USUAL_MAX_TOKENS = 512
_LINE_END = re.compile(r"\r\n?|\n")
_CONTROL = re.compile(r"[\x00-\x08]")
# The first of these words that an input's name holds says which field of an encoding it takes.
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
_FIELDS |= dict.fromkeys(("ids", "token", "input"), "ids")


def text_samples(paths: Sequence[Path], ports: Sequence[NodeArg], preparation: Preparation) -> Samples:
    """A text is padded only where the model fixes its length or batch size."""
    fields = {port.name: _field(port, len(ports)) for port in ports}
    texts = [text for path in paths for text in _lines(path)]
    tokenizer = _tokenizer(preparation)
    length = next(filter(None, (fixed_size(port, 1) for port in ports)), None)
    limit = _limit(tokenizer, length, preparation.max_tokens)
    tokenizer.enable_truncation(limit)
    padding = {key: value for key, value in (tokenizer.padding or {}).items() if key != "pad_to_multiple_of"}
    tokenizer.enable_padding(**padding | {"length": length})

    def read(batches: Batches) -> Iterator[Feed]:
        for batch in batches:
            try:
                encodings = tokenizer.encode_batch([texts[index] for index in batch])
            except Exception as error:  # The library raises Exception itself.
                raise ValueError(f"the text {quoted(texts[batch[0]])} cannot be tokenized: {error}") from None
            yield {
                port.name: np.array([_values(encoding, fields[port.name]) for encoding in encodings], dtype_of(port))
                for port in ports
            }

    batch = next(filter(None, (fixed_size(port, 0) for port in ports)), 1)
    return Samples(read, range(len(texts)), batch, [f"Each line is one text, cut to at most {limit} tokens."])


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


def _tokenizer(preparation: Preparation) -> Any:
    path = preparation.tokenizer or preparation.beside_model("tokenizer.json")
    if path is None:
        raise ValueError("text needs the model's tokenizer.json: put it beside the model, or pass --tokenizer")
    path = path / "tokenizer.json" if path.is_dir() else path
    tokenizers, data = optional_module("tokenizers", "tokenizers", "text", "reading text"), path.read_bytes()
    try:
        return tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # The library raises Exception itself.
        raise ValueError(f"{quoted(str(path))} is not a tokenizer.json: {error}") from None


def _limit(tokenizer: Any, length: int | None, asked: int | None) -> int:
    if asked and length and asked > length:
        raise ValueError(f"the model takes {length} tokens, not {asked}")
    limit: int = asked or length or (tokenizer.truncation or {}).get("max_length", _USUAL_MAX_TOKENS)
    if limit <= (special := tokenizer.num_special_tokens_to_add(False)):
        raise ValueError(f"{limit} token(s) leave no room for text beside the tokenizer's own {special}")
    return limit
