"""Loads a `tokenizer.json`, and sets it to cut and pad as the settings beside it say."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from exact8.extras import optional_module
from exact8.generation.folder import MAX_SETTINGS_BYTES, ModelFolder
from exact8.graph.model import ModelError, quoted

from .samples import Preparation

_TOKENIZER, _CONFIG, _TOKEN_MAP = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_SENTENCE_CONFIG = "sentence_bert_config.json"
_USUAL_MAX_TOKENS = 512
_NO_LIMIT = 2**31 - 1
"""Or more. transformers writes 10**30 for a model that states none."""
_MODEL_CONFIG, _COUNTING_FROM_TWO = "config.json", ("camembert", "longformer", "mpnet", "roberta")


class TextEncoder(NamedTuple):
    tokenizer: Any
    lowers_case: bool
    note: str

    def encode(self, texts: Sequence[str]) -> list[Any]:
        try:
            return list(self.tokenizer.encode_batch([text.lower() if self.lowers_case else text for text in texts]))
        except Exception as error:  # The library raises Exception itself.
            raise ValueError(f"the text {quoted(texts[0])} cannot be tokenized: {error}") from None


class _Settings:
    """The file of this name in the first folder that has one."""

    def __init__(self, folders: Sequence[ModelFolder], name: str) -> None:
        found = ((folder, entries) for folder in folders if (entries := folder.settings(name)) is not None)
        self.name = name
        self._folder, self.entries = next(found, (folders[0], {}))

    def limit(self, key: str) -> int | None:
        if (value := self.entries.get(key)) is None:
            return None
        if type(value) not in (int, float) or not value >= 1:
            raise self.error(key, "a positive number")
        return int(value) if value < _NO_LIMIT else None

    def side(self, key: str) -> str | None:
        if (value := self.entries.get(key)) not in (None, "left", "right"):
            raise self.error(key, "left or right")
        return str(value) if value else None

    def error(self, key: str, wanted: str) -> ModelError:
        return self._folder.error(self.name, f"sets {key} to {quoted(str(self.entries[key]))}, which is not {wanted}")


def text_encoder(preparation: Preparation, length: int | None, batch: int) -> TextEncoder:
    """For a model of this fixed length and batch size. Settings beside a tokenizer that is given come first."""
    tokenizer = _loaded(preparation)
    folders = [ModelFolder(each) for each in (preparation.tokenizer, preparation.model) if each]
    config, sentences = _Settings(folders, _CONFIG), _Settings(folders, _SENTENCE_CONFIG)
    limit, source = _limit(tokenizer, config, sentences, length, preparation.max_tokens)
    if (
        not preparation.max_tokens
        and (positions := _positions(_Settings(folders, _MODEL_CONFIG)))
        and positions < limit
    ):
        limit, source = positions, _MODEL_CONFIG
    side = config.side("truncation_side") or (tokenizer.truncation or {}).get("direction", "right")
    tokenizer.enable_truncation(limit, direction=side)
    note = f"Each line is one text, cut {'from the left ' * (side == 'left')}to at most {limit} tokens"
    note += f", as {source} says." if source else "."
    if length or batch > 1:
        tokenizer.enable_padding(**_padding(tokenizer, config, _Settings(folders, _TOKEN_MAP)), length=length)
        note += f" It is padded on the {tokenizer.padding['direction']} with token {tokenizer.padding['pad_id']}."
    else:
        tokenizer.no_padding()
    return TextEncoder(tokenizer, sentences.entries.get("do_lower_case") is True, note)


def _loaded(preparation: Preparation) -> Any:
    path = preparation.tokenizer
    if path is None and (folder := preparation.model_folder()):
        path = folder.find(_TOKENIZER)
    if path is None:
        raise ValueError("text needs the model's tokenizer.json: put it beside the model, or pass --tokenizer")
    path = path / _TOKENIZER if path.is_dir() else path
    tokenizers = optional_module("tokenizers", "tokenizers", "text", "reading text")
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise ValueError(f"{quoted(str(path))} is larger than the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
    data = path.read_bytes()
    try:
        return tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # The library raises Exception itself.
        raise ValueError(f"{quoted(str(path))} is not a tokenizer.json: {error}") from None


def _limit(
    tokenizer: Any, config: _Settings, sentences: _Settings, length: int | None, asked: int | None
) -> tuple[int, str | None]:
    """With the file that it comes from."""
    if asked and length and asked > length:
        raise ValueError(f"the model takes {length} tokens, not {asked}")
    source = None
    if asked:
        limit = asked
    elif stated := sentences.limit("max_seq_length"):
        limit, source = stated, sentences.name
    elif stated := config.limit("model_max_length") or config.limit("max_len"):
        limit, source = stated, config.name
    else:
        limit = length or (tokenizer.truncation or {}).get("max_length", _USUAL_MAX_TOKENS)
    if length and limit > length:
        limit, source = length, None
    if limit <= (special := tokenizer.num_special_tokens_to_add(False)):
        raise ValueError(f"{limit} token(s) leave no room for text beside the tokenizer's own {special}")
    return limit, source


def _positions(model: _Settings) -> int | None:
    """How many tokens its table of positions has room for."""
    stated, kind = (
        model.limit("max_position_embeddings") or model.limit("n_positions"),
        str(model.entries.get("model_type")),
    )
    return stated and max(stated - 2 * any(family in kind for family in _COUNTING_FROM_TWO), 1)


def _padding(tokenizer: Any, config: _Settings, token_map: _Settings) -> dict[str, Any]:
    padding = {
        key: value for key, value in (tokenizer.padding or {}).items() if key not in ("pad_to_multiple_of", "length")
    }
    if side := config.side("padding_side"):
        padding["direction"] = side
    if settings := next((each for each in (config, token_map) if each.entries.get("pad_token")), None):
        token = settings.entries["pad_token"]
        token = token.get("content") if isinstance(token, dict) else token
        if not isinstance(token, str) or (number := tokenizer.token_to_id(token)) is None:
            raise settings.error("pad_token", "one of the tokenizer's tokens")
        padding |= {"pad_token": token, "pad_id": number}
    return padding
