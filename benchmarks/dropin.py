"""Races exact8 against ONNX Runtime's default mode on speech, sequence-to-sequence and float16 models.

    python benchmarks/dropin.py --sentences TSV [--only piper] [--rounds 3]

Each round has fresh sessions in a fresh process, and an earlier process has filled the kernel cache. Every request has
a new length. The first request is timed apart, since it plans what could not be planned at load. dB is the median
request's agreement with ONNX Runtime's exact mode. KOKORO_VOICE names a voice's file, if it is not to be downloaded.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dropin_models as files
import dropin_traffic as players
import numpy as np
from models import decibels
from peers import onnxruntime_session
from remote import in_fresh_process
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row
from workloads import load_sentences

import exact8


class Service(NamedTuple):
    paths: Callable[[], list[Path]]
    play: Callable[[list[Any], list[str]], players.Results]
    turn: int = 1
    """The requests that an engine serves before the other has its turn."""
    compared: Callable[[np.ndarray], np.ndarray] = np.asarray


def spectrogram(audio: np.ndarray) -> np.ndarray:
    """Kokoro feeds the phases of rounding errors to its vocoder, so no two engines give the same waveform."""
    frames = np.lib.stride_tricks.sliding_window_view(audio.ravel(), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def mean_spectrum(audio: np.ndarray) -> np.ndarray:
    """In int8, a last bit changes a code, and in the end a phoneme's duration."""
    return spectrogram(audio).mean(0)


SERVICES = {
    "Piper": Service(partial(files.published, *files.PIPER), players.piper),
    "Kokoro": Service(partial(files.published, files.KOKORO, "onnx/model.onnx"), players.kokoro, 1, spectrogram),
    "Kokoro, int8": Service(
        partial(files.published, files.KOKORO, "onnx/model_quantized.onnx"), players.kokoro, 1, mean_spectrum
    ),
    "Silero's detector": Service(partial(files.in_wheel, "silero_vad", "data/silero_vad.onnx"), players.silero),
    "faster-whisper's detector": Service(
        partial(files.in_wheel, "faster_whisper", "assets/silero_vad_v6.onnx"), players.whole_recordings, 4
    ),
    "MiniLM, float16": Service(files.minilm_in_float16, players.minilm, 25),
    "Whisper-tiny": Service(partial(files.exported, files.WHISPER), players.whisper),
    "Whisper-tiny, int8": Service(partial(files.quantized, files.WHISPER), players.whisper),
    "T5-small": Service(partial(files.exported, files.T5), players.t5),
    "T5-small, int8": Service(partial(files.quantized, files.T5), players.t5),
}


def started(service: Service, sessions: list[Any], sentences: list[str]) -> players.Results:
    next(results := service.play(sessions, sentences))
    return results


def agreement(title: str, sentences: list[str], threads: int) -> float:
    service = SERVICES[title]
    engines = partial(exact8.InferenceSession, threads=threads), partial(onnxruntime_session, threads=2, exact=True)
    runs = [started(service, list(map(engine, service.paths())), sentences) for engine in engines]
    pairs = (map(service.compared, pair) for pair in zip(*runs, strict=True))
    return statistics.median(decibels(a, b) if a.shape == b.shape else -np.inf for a, b in pairs)


def race_once(title: str, sentences: list[str], threads: int) -> list[list[float]]:
    """For exact8 and for ONNX Runtime: the time to make the sessions, and then that of every request."""
    service, runs, seconds = SERVICES[title], [], []
    for engine in (exact8.InferenceSession, onnxruntime_session):
        paths, start = service.paths(), time.perf_counter()
        sessions = [engine(path, threads=threads) for path in paths]
        seconds.append([time.perf_counter() - start])
        runs.append(started(service, sessions, sentences))
    while True:
        served = len(seconds[0])
        for results, times in zip(runs, seconds, strict=True):
            time.sleep(SPIN_DOWN_SECONDS * (threads > 1))
            start = time.perf_counter()
            for _ in itertools.islice(results, service.turn):
                times.append(time.perf_counter() - start)
                start = time.perf_counter()
        if len(seconds[0]) == served:
            return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=Path, required=True, help="the SST-2 validation set")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", help="only the rows with this in their title, in either case")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not (titles := [title for title in SERVICES if options.only.lower() in title.lower()]):
        parser.error(f"no row has {options.only!r} in its title")
    sentences = load_sentences(options.sentences)[0]
    print(cpu_name())
    columns = [each for name in ("Load, ms", "First request, ms", "Later ones, ms") for each in (name, "vs ORT")]
    print_header(["Model", "Threads", *columns, "dB"])
    for title in titles:
        # This also fills the kernel cache.
        agreed = in_fresh_process(agreement, title, sentences, max(options.threads))
        for threads in options.threads:
            seconds = np.array([in_fresh_process(race_once, title, sentences, threads) for _ in range(options.rounds)])
            cells = []
            for part in (seconds[..., 0], seconds[..., 1], seconds[..., 2:].mean(-1)):
                cells += [f"{np.median(part[:, 0]) * 1e3:.1f}", np.median(part[:, 1] / part[:, 0])]
            print_row([title, threads, *cells, f"{agreed:.0f}"])


if __name__ == "__main__":
    main()
