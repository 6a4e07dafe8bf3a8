"""Requests to speech and sequence-to-sequence models, each of a new length.

A player takes an engine's sessions and some sentences, and yields each request's result. It first yields None, when
its inputs are ready.
"""

from __future__ import annotations

import json
import os
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from dropin_models import KOKORO, PIPER, T5, WHISPER
from huggingface_hub import hf_hub_download
from traffic import Feed, singles

Results: TypeAlias = Iterator[np.ndarray | None]
RATE, CHUNK, CONTEXT = 16_000, 512, 64
_KOKORO_IDS = {" ": 16, **{letter: 43 + index for index, letter in enumerate(string.ascii_lowercase) if letter != "g"}}


def _each(session: Any, feeds: Sequence[Feed]) -> Results:
    yield None
    yield from (session.run(None, feed)[0] for feed in feeds)


def piper(sessions: list[Any], sentences: list[str]) -> Results:
    """Letters stand for phonemes. The noise is drawn but scaled by 0, so that both engines say the same."""
    ids = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())["phoneme_id_map"]
    spoken = [[each for c in f"^{text[:90]}$" if c in ids for each in (*ids[c], *ids["_"])] for text in sentences[:12]]
    scales = np.float32([0, 1, 0])
    feeds = [{"input": np.int64([x]), "input_lengths": np.int64([len(x)]), "scales": scales} for x in spoken]
    return _each(*sessions, feeds)


def kokoro(sessions: list[Any], sentences: list[str]) -> Results:
    """Letters stand for phonemes. A voice has a style for each length."""
    voice = os.environ.get("KOKORO_VOICE") or hf_hub_download(KOKORO, "voices/af_heart.bin")
    styles = np.fromfile(voice, np.float32).reshape(-1, 1, 256)
    spoken = [[_KOKORO_IDS[c] for c in text[: 12 + 7 * n] if c in _KOKORO_IDS] for n, text in enumerate(sentences[:5])]
    feeds = [{"input_ids": np.int64([[0, *x, 0]]), "style": styles[len(x)], "speed": np.float32([1])} for x in spoken]
    return _each(*sessions, feeds)


def _recordings() -> Iterator[np.ndarray]:
    """Bursts of a voice-like buzz in noise, as chunks that each start with the end of the one before."""
    random = np.random.default_rng(0)
    for chunks in random.choice(range(100, 1000), 16, replace=False):
        time = np.arange(chunks * CHUNK + CONTEXT) / RATE
        phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(5 * time)) / RATE
        buzz = sum(np.sin(k * phase) * np.cos(k * 0.4 + 9 * time) ** 2 / k for k in range(1, 20))
        sound = 0.2 * buzz * np.maximum(np.sin(2 * time), 0) + random.normal(0, 0.01, time.size)
        yield np.lib.stride_tricks.sliding_window_view(sound.astype(np.float32), CHUNK + CONTEXT)[::CHUNK].copy()


def silero(sessions: list[Any], sentences: list[str]) -> Results:
    """A run for each chunk of 32 ms."""
    recordings, rate = list(_recordings()), np.array(RATE)
    yield None
    for chunks in recordings:
        state, chances = np.zeros((2, 1, 128), np.float32), []
        for chunk in chunks[:, None]:
            chance, state = sessions[0].run(None, {"input": chunk, "state": state, "sr": rate})
            chances.append(chance)
        yield np.array(chances)


def whole_recordings(sessions: list[Any], sentences: list[str]) -> Results:
    state = np.zeros((1, 1, 128), np.float32)
    return _each(*sessions, [{"input": chunks, "h": state, "c": state} for chunks in _recordings()])


def minilm(sessions: list[Any], sentences: list[str]) -> Results:
    return _each(*sessions, singles("minilm", sentences))


def _decode(decoder: Any, given: Feed, tokens: np.ndarray) -> np.ndarray:
    """The logits for each token in turn, as optimum drives a merged decoder. Every engine gets the same tokens."""
    shapes = {port.name: port.shape for port in decoder.get_inputs()}
    past = {name: np.zeros((1, s[1], 0, s[3]), np.float32) for name, s in shapes.items() if name.startswith("past")}
    names, results = [port.name.replace("present", "past_key_values") for port in decoder.get_outputs()], []
    for position in range(tokens.shape[1]):
        feed = {"input_ids": tokens[:, position : position + 1], "use_cache_branch": np.array([position > 0])}
        feed |= {"cache_position": np.int64([position])} if "cache_position" in shapes else {}
        logits, *present = decoder.run(None, feed | given | past)
        past |= {name: x for name, x in zip(names[1:], present, strict=True) if not position or ".decoder." in name}
        results.append(logits)
    return np.concatenate(results)


def _tokens(repository: str, texts: list[str]) -> list[np.ndarray]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    return [np.int64([tokenizer.encode(text).ids]) for text in texts]


def whisper(sessions: list[Any], sentences: list[str]) -> Results:
    """Thirty seconds of a random spectrogram, and then a sentence's tokens."""
    (encoder, decoder), random, texts = sessions, np.random.default_rng(0), _tokens(WHISPER, sentences[:6])
    spectrograms = random.normal(0, 0.3, (len(texts), 1, 80, 3000)).astype(np.float32)
    yield None
    for spectrogram, tokens in zip(spectrograms, texts, strict=True):
        (heard,) = encoder.run(None, {"input_features": spectrogram})
        yield _decode(decoder, {"encoder_hidden_states": heard}, tokens)


def t5(sessions: list[Any], sentences: list[str]) -> Results:
    (encoder, decoder), texts = sessions, _tokens(T5, sentences[:12])
    yield None
    for tokens in texts:
        mask = np.ones_like(tokens)
        (read,) = encoder.run(None, {"input_ids": tokens, "attention_mask": mask})
        yield _decode(decoder, {"encoder_hidden_states": read, "encoder_attention_mask": mask}, tokens)
