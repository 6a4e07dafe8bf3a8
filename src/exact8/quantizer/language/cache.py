"""Keeps the language models that were quantized on first use, by their source's content or commit."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import exact8
from exact8.generation.folder import ModelFolder
from exact8.jit.cache import folder as cache_folder
from exact8.progress import Progress

from ..companions import copy_companions
from ..files import replacing
from ..settings import check_bits
from .architecture import CONFIG
from .assembly import GENAI_CONFIG, MODEL_FILE
from .checkpoint import is_built_directly, weight_files
from .writing import write_language_model

_MANIFEST, _DRAFT = "manifest.json", "draft-"
_REMEMBERED_BYTES = 16 << 20
"""A smaller file is hashed each time."""
_ABANDONED_SECONDS = 7 * 24 * 3600


def needs_quantizing(folder: ModelFolder) -> bool:
    """Whether it has no model that is ready to run, and one can be built."""
    is_ready = folder.is_one_file or folder.find(GENAI_CONFIG) or folder.find(MODEL_FILE)
    return not is_ready and is_built_directly(folder)


def quantized_folder(
    source: ModelFolder, bits: int, threads: int | None, progress: Progress, warn: Callable[[str], object]
) -> Path:
    """It is built if it is missing or damaged. Of several processes that build it at once, the first to finish wins."""
    check_bits(bits)
    root = cache_folder() / "models"
    try:
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=_DRAFT, dir=root, ignore_cleanup_errors=True)
    except OSError as error:
        raise OSError(f"cannot keep a quantized model in {root}: {error.strerror}. Set EXACT8_CACHE") from None
    with scratch:
        (draft := Path(scratch.name, "model")).mkdir()
        described = json.dumps([exact8.__version__, bits, _identity(source, draft, root)], sort_keys=True)
        entry = root / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}-{bits}-bits"
        if not _is_whole(entry):
            _remove_abandoned(root)
            for sentence in write_language_model(source, draft, bits=bits, threads=threads, progress=progress).warnings:
                warn(sentence)
            (draft / _MANIFEST).write_text(json.dumps(_digests(draft, root)), "utf-8")
            _install(draft, entry)
    return entry


def _identity(source: ModelFolder, draft: Path, root: Path) -> object:
    if source.is_remote:  # The Hub's cache has the repository and the commit in a file's path.
        return str(source.find(CONFIG))
    copy_companions(source, draft)
    return {name: _digest(path, root) for name, path in weight_files(source).items()}, _digests(draft, root)


def _install(draft: Path, entry: Path) -> None:
    if _is_whole(entry):
        return
    with contextlib.suppress(FileNotFoundError):
        entry.rename(draft.with_name("damaged"))
    try:
        draft.rename(entry)
    except OSError:
        if not _is_whole(entry):
            raise


def _is_whole(entry: Path) -> bool:
    try:
        stated = json.loads((entry / _MANIFEST).read_bytes())
        found = _digests(entry, entry.parent)
        return isinstance(stated, dict) and MODEL_FILE in stated and stated.items() <= found.items()
    except (OSError, ValueError, RecursionError):
        return False


def _digests(folder: Path, root: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): _digest(path, root) for path in files}


def _digest(path: Path, root: Path) -> str:
    """Of its content. That of a large file is remembered until the file system says that the file has changed."""
    status = path.stat()
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = root / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.sha256"
    with contextlib.suppress(OSError):
        if status.st_size >= _REMEMBERED_BYTES and len(known := note.read_bytes()) == hashlib.sha256().digest_size:
            return known.hex()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if status.st_size >= _REMEMBERED_BYTES:
        with contextlib.suppress(OSError), replacing(note) as kept:
            kept.write(digest)
    return digest.hex()


def _remove_abandoned(root: Path) -> None:
    """A process that is killed leaves its draft."""
    for draft in root.glob(f"{_DRAFT}*"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(draft)
