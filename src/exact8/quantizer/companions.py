"""The files that libraries look for beside a model: its tokenizer and its configs."""

from __future__ import annotations

from pathlib import Path

from exact8.generation.folder import ModelFolder

_NAMES = (
    "config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "vocab.txt",
    "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip


def copy_companions(source: ModelFolder, draft: Path) -> None:
    """A file that `draft` has already stays as it is."""
    for name in _NAMES:
        if not (draft / name).exists() and (data := source.read(name)) is not None:
            (draft / name).write_bytes(data)
