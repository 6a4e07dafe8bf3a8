"""The files that libraries look for beside a model: its tokenizer, its configs and sentence-transformers' modules."""

from __future__ import annotations

import json
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from exact8 import hub
from exact8.generation.folder import ModelFolder
from exact8.graph.model import quoted

VOCABULARIES = (
    "vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "tokenizer.model", "spiece.model", "spm.model",
    "sentencepiece.model", "sentencepiece.bpe.model",
)  # fmt: skip
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_MODULES = "modules.json"
COMPANIONS = (
    "config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", "tokenizer.json",
    "chat_template.jinja", *TOKENIZER_SETTINGS, *VOCABULARIES, _MODULES, "sentence_bert_config.json",
    "config_sentence_transformers.json",
)  # fmt: skip
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class _SentenceModule(NamedTuple):
    kind: str
    """Its class, such as "Pooling"."""
    path: PurePosixPath


def copy_companions(source: ModelFolder, draft: Path) -> None:
    """A file that `draft` has already stays as it is. Neither code nor the model's own weights are copied."""
    for name in COMPANIONS:
        if not (draft / name).exists() and (data := source.read(name)) is not None:
            (draft / name).write_bytes(data)
    for kind, path in _sentence_modules(source):
        if path.parts and not kind.endswith("Transformer"):
            (draft / path).mkdir(parents=True, exist_ok=True)
            _copy_first(source, draft, [path / "config.json"])
            _copy_first(source, draft, [path / name for name in _MODULE_WEIGHTS])


def is_embedder(folder: ModelFolder) -> bool:
    """Whether sentence-transformers would read its hidden states, whatever head its config names."""
    kinds = {module.kind for module in _sentence_modules(folder)}
    if not kinds or "SpladePooling" in kinds:
        return False
    return (folder.settings("config_sentence_transformers.json") or {}).get("model_type") != "CrossEncoder"


def _sentence_modules(folder: ModelFolder) -> list[_SentenceModule]:
    """The stages of a sentence-transformers model. Other models have none."""
    if (text := folder.text(_MODULES)) is None:
        return []
    try:
        listed = [(entry["type"].rpartition(".")[2], PurePosixPath(entry["path"])) for entry in json.loads(text)]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise folder.error(_MODULES, "is damaged: it must list modules, each with a type and a path") from None
    for _, path in listed:
        if path.parts and (not hub.stays_inside(str(path)) or PureWindowsPath(path).drive):
            raise folder.error(_MODULES, f"names {quoted(str(path))}, which is outside the folder")
    return [_SentenceModule(*module) for module in listed]


def _copy_first(source: ModelFolder, draft: Path, names: list[PurePosixPath]) -> None:
    for name in names:
        if (draft / name).exists():
            return
        if found := source.find(str(name)):
            shutil.copyfile(found, draft / name)
            return
