"""Load photographs, sentences and printed lines in the form that the benchmark models take."""

import csv
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

IMAGE_SIZE = 224
LINE_HEIGHT = 48
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each text model's repository, and the inputs of its graph.
_TEXT_MODELS = {
    "distilbert": (DISTILBERT, ("input_ids", "attention_mask")),
    "minilm": (MINILM, ("input_ids", "attention_mask", "token_type_ids")),
    "smollm2": (SMOLLM2, ("input_ids", "attention_mask")),
}


def load_images(
    folder: Path,
    count: int | None = None,
    *,
    mean: float | Sequence[float] = (0.485, 0.456, 0.406),
    std: float | Sequence[float] = (0.229, 0.224, 0.225),
) -> NDArray[np.float32]:
    """Return the folder's photographs in name order, cropped to 224 x 224, as normalised NCHW.

    `count` picks at most that many, evenly spaced, because neighbouring names tend to show similar
    things. The default normalisation is ImageNet's; ViT was trained with `mean=0.5, std=0.5`.
    """
    from PIL import Image, ImageOps

    if count is not None and count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    files = sorted(p for p in Path(folder).iterdir() if p.suffix.lower() in {".jpg", ".jpeg", ".png"})
    if not files:
        raise ValueError(f"{folder} holds no JPEG or PNG files")
    if count is not None and count < len(files):
        files = [files[i * len(files) // count] for i in range(count)]

    batch = np.empty((len(files), 3, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    for slot, file in zip(batch, files, strict=True):
        with Image.open(file) as image:
            pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE)))
        slot[...] = ((pixels / 255 - mean) / std).transpose(2, 0, 1)
    return batch


def load_sentences(tsv: Path) -> tuple[list[str], NDArray[np.int64]]:
    """Return the `sentence` and `label` columns of a tab-separated file with a header row."""
    with open(tsv, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["sentence"].strip() for row in rows], np.array([int(row["label"]) for row in rows], np.int64)


def render_line(text: str) -> NDArray[np.float32]:
    """Return the text in Pillow's built-in font, as RapidOCR's recogniser takes it: NCHW, from -1 to 1."""
    from PIL import Image, ImageDraw, ImageFont

    font, margin = ImageFont.load_default(32), 4
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, LINE_HEIGHT), "white")
    ImageDraw.Draw(image).text((margin, LINE_HEIGHT // 2), text, "black", font, anchor="lm")
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1)[None]) / 127.5 - 1


def tokenize(name: str, sentences: Sequence[str], length: int | None = None) -> dict[str, NDArray[np.int64]]:
    """Return the feed for a text model, padded or cut to `length`, or else padded to the longest sentence."""
    if name not in _TEXT_MODELS:
        raise ValueError(f"{name!r} is not a text model; choose from {', '.join(_TEXT_MODELS)}")
    repository, inputs = _TEXT_MODELS[name]
    encoded = _tokenizer(repository)(
        list(sentences),
        padding="longest" if length is None else "max_length",
        truncation=True,
        max_length=length,
        return_token_type_ids="token_type_ids" in inputs,
    )
    return {key: np.array(encoded[key], np.int64) for key in inputs}


@cache
def _tokenizer(repository: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repository)
