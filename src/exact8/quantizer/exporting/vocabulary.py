"""Makes the tokenizer.json of a model that has only an older form of tokenizer."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from exact8.generation.folder import ModelFolder

from ..companions import TOKENIZER_SETTINGS, VOCABULARIES
from .pretrained import cleaned


def write_tokenizer(folder: ModelFolder, config: Any, scratch: Path) -> None:
    """Writes nothing if the folder has that file, or transformers cannot make it. Only text calibration needs it."""
    import transformers

    if folder.find("tokenizer.json"):
        return
    if not (vocabularies := {name: path for name in VOCABULARIES if (path := folder.find(name))}):
        return
    with tempfile.TemporaryDirectory() as stage:
        for name, path in vocabularies.items():
            shutil.copyfile(path, Path(stage, name))
        for name in TOKENIZER_SETTINGS:
            if (settings := folder.settings(name)) is not None:
                kept = settings if name == "added_tokens.json" else cleaned(settings)
                Path(stage, name).write_text(json.dumps(kept), encoding="utf-8")
        with contextlib.suppress(Exception):  # Some need other packages, and some have no such form.
            transformers.AutoTokenizer.from_pretrained(
                stage, config=config, trust_remote_code=False, local_files_only=True
            ).backend_tokenizer.save(str(scratch / "tokenizer.json"))
