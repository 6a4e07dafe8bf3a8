"""What `bench`, `explain` and `verify` need to take a language model's folder for a model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exact8.generation.folder import ModelFolder
from exact8.generation.settings import Settings, is_model_folder, read_settings
from exact8.graph.model import quoted

from .samples import random_bytes

if TYPE_CHECKING:
    from exact8.generation.model import LanguageModel

_SIZE = re.compile(r"(prompt|answer)=(\d{1,9})")


class Workload(NamedTuple):
    """Tokens to feed: the prompt at once, and then the answer's one by one."""

    prompt: list[int]
    answer: list[int]

    def shapes(self) -> dict[str, list[int]]:
        return {"prompt": [len(self.prompt)], "answer": [len(self.answer)]}

    def __str__(self) -> str:
        return f"a prompt of {len(self.prompt)} tokens, and {len(self.answer)} more one by one"


class LanguageFolder(NamedTuple):
    location: str
    settings: Settings
    model_file: Path

    def load(self, threads: int | None) -> LanguageModel:
        from exact8.generation.model import LanguageModel  # Other models need not wait for this.

        return LanguageModel(self.location, threads)


def language_folder(location: str, *unused_options: Any) -> LanguageFolder | None:
    """None for any other model. The options are those that only other models take, singly or in their groups."""
    if not is_model_folder(location):
        return None
    if any(any(astuple(each)) if hasattr(each, "__dataclass_fields__") else each for each in unused_options):
        raise ValueError("a language model's folder takes no options for images, tokenizers or tensor names")
    settings = read_settings(files := ModelFolder(location))
    return LanguageFolder(location, settings, files.model(settings.filename))


def workload(
    model: LanguageModel, inputs: Sequence[str] | None, sizes: Sequence[str] | None, seed: int, **lengths: int
) -> Workload:
    """The prompt is a text file's, if there is one. The other tokens are generated, in these lengths by default."""
    room, given = model.context_length, {}
    for text in sizes or ():
        if not (match := _SIZE.fullmatch(text)) or not int(match[2]):
            raise ValueError(f"--size {quoted(text)} is neither prompt=N nor answer=N, with N from 1")
        given[match[1]] = int(match[2])
    prompt = _tokens_of(model, inputs) if inputs else []
    first = len(prompt) or given.get("prompt", min(lengths["prompt"], room // 2))
    total = first + given.get("answer", max(min(lengths["answer"], room - first), 1))
    if total > room:
        raise ValueError(f"{total:,} tokens do not fit in the model's context of {room:,}")
    numbers = random_bytes(f"{seed} tokens", (total, 4)).view(np.dtype("<u4")).ravel()
    tokens = (numbers % model.vocabulary_size).tolist()
    return Workload(prompt or tokens[:first], tokens[first:])


def _tokens_of(model: LanguageModel, inputs: Sequence[str]) -> list[int]:
    if len(inputs) > 1 or Path(inputs[0]).suffix.lower() != ".txt":
        raise ValueError("a language model takes one input: a .txt file with the prompt")
    try:
        tokens = model.encode(Path(inputs[0]).read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{quoted(inputs[0])} is not UTF-8 text") from None
    if not tokens:
        raise ValueError(f"{quoted(inputs[0])} has no text")
    return tokens
