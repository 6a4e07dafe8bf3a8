"""Races exact8 against ONNX Runtime's default mode on shapes that a session has not seen.

    python benchmarks/unseen.py --sentences TSV [--only minilm] [--rounds 5]

Each round has fresh sessions in a fresh process, and an earlier process has filled the kernel cache. The total
includes the first run, but not making the session. dB is the median run's agreement with ONNX Runtime's exact mode.
Two more tables give what an unseen shape costs over a repeated one, and the memory after many shapes.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from models import MIN_AGREEMENT_DB, decibels
from peers import onnxruntime_session
from probe import megabytes
from remote import in_fresh_process
from timing import SPIN_DOWN_SECONDS, cpu_name, print_header, print_row, time_calls
from traffic import Feed, decoding, mixed_batches, play, printed_lines, singles
from workloads import load_sentences, model_path, tokenize

import exact8


class Workload(NamedTuple):
    name: str
    variant: str
    traffic: Callable[[str, list[str]], list[Feed]]
    turn: int
    """The runs that an engine makes before the other has its turn. The first of them finds cold caches."""


WORKLOADS = {
    "MiniLM, single sentences": Workload("minilm", "dynamic", singles, 25),
    "MiniLM, mixed batches": Workload("minilm", "dynamic", mixed_batches, 5),
    "DistilBERT, single sentences": Workload("distilbert", "dynamic", singles, 25),
    "DistilBERT, mixed batches": Workload("distilbert", "dynamic", mixed_batches, 5),
    "SmolLM2, token by token": Workload("smollm2", "dynamic", decoding, 25),
    "OCR, lines of different widths": Workload("ocr", "int8", printed_lines, 5),
}
EXTRA_COST, LONGEST = "MiniLM, extra cost of an unseen shape", 48
MEMORY, GRID, SHAPE_COUNTS = "Resident memory of a one-layer BERT", 100, (1_000, 10_000)


def agreement(path: Path, feeds: list[Feed], threads: int) -> float:
    sessions = exact8.InferenceSession(path, threads=threads), onnxruntime_session(path, 1, exact=True)
    runs = zip(*(play(session, feeds) for session in sessions), strict=True)
    return statistics.median(decibels(result, reference) for (_, result), (_, reference) in runs)


def race_once(path: Path, feeds: list[Feed], threads: int, turn: int) -> tuple[float, list[list[float]]]:
    """The time to make exact8's session, and that of every run in exact8 and in ONNX Runtime."""
    session_type, start = exact8.InferenceSession, time.perf_counter()
    ours = session_type(path, threads=threads)
    load = time.perf_counter() - start
    players, seconds = [play(ours, feeds), play(onnxruntime_session(path, threads), feeds)], [[], []]
    for _ in range(0, len(feeds), turn):
        for player, times in zip(players, seconds, strict=True):
            time.sleep(SPIN_DOWN_SECONDS * (threads > 1))
            times += (elapsed for elapsed, _ in itertools.islice(player, turn))
    return load, seconds


def race_workloads(titles: list[str], sentences: list[str], rounds: int) -> None:
    columns = ["Session, s", "Total, s", "vs ONNX Runtime", "95th percentile, ms", "vs ONNX Runtime", "dB"]
    print_header(["Unseen shapes", "Threads", *columns])
    for threads, title in itertools.product((1, 2), titles):
        name, variant, traffic, turn = WORKLOADS[title]
        path, feeds, figures = model_path(name, variant), traffic(name, sentences), []
        agreed = in_fresh_process(agreement, path, feeds, threads)  # This also fills the kernel cache.
        if not agreed >= MIN_AGREEMENT_DB:
            raise SystemExit(f"{title}: exact8 and ONNX Runtime's exact mode disagree ({agreed:.0f} dB)")
        for _ in range(rounds):
            load, seconds = in_fresh_process(race_once, path, feeds, threads, turn)
            totals, tails = np.sum(seconds, axis=1), np.percentile(seconds, 95, axis=1)
            figures.append([load, totals[0], totals[1] / totals[0], tails[0] * 1e3, tails[1] / tails[0]])
        print_row([title, threads, *np.median(figures, axis=0), f"{agreed:.0f}"])


def corner(feed: Feed, batch: int, length: int) -> Feed:
    return {name: array[:batch, :length].copy() for name, array in feed.items()}


def extra_seconds(path: Path, text: Feed, threads: int) -> list[float]:
    """For each length, its first run's time less its third's.

    The text gets shorter by one token at a time, so both runs follow one that warmed the caches with the same data.
    """
    session, extras = exact8.InferenceSession(path, threads=threads), []
    session.run(None, text)
    for length in range(LONGEST - 1, 0, -1):
        run = functools.partial(session.run, None, corner(text, 1, length))
        first, _, third = (time_calls(run, 1) for _ in range(3))
        extras.append(first - third)
    return extras


def extra_cost(sentences: list[str], rounds: int) -> None:
    print_header(["Median of paired runs", "ms, 1 thread", "ms, 2 threads"])
    path, text, cells = model_path("minilm", "dynamic"), tokenize("minilm", [" ".join(sentences)], LONGEST), []
    for threads in (1, 2):
        _, *extras = (in_fresh_process(extra_seconds, path, text, threads) for _ in range(1 + rounds))
        cells.append(np.median(extras) * 1e3)
    print_row([EXTRA_COST, *cells])


def resident_megabytes(path: Path, feed: Feed, counts: tuple[int, ...]) -> list[int]:
    """Beyond the imports, after each count of distinct shapes. They come in random order."""
    shapes = np.random.default_rng(0).permutation(list(itertools.product(range(1, GRID + 1), repeat=2)))
    session_type, baseline = exact8.InferenceSession, megabytes("VmRSS")
    session, resident = session_type(path, threads=1), []
    for first, last in itertools.pairwise((0, *counts)):
        for batch, length in shapes[first:last]:
            session.run(None, corner(feed, batch, length))
        resident.append(round(megabytes("VmRSS") - baseline))
    return resident


def memory(sentences: list[str]) -> None:
    """So many distinct shapes hold millions of tokens, which is too many for MiniLM itself."""
    print_header(["Distinct shapes", *(f"MB after {count:,}" for count in SHAPE_COUNTS)])
    path, feed = model_path("tiny-bert", "dynamic"), tokenize("minilm", sentences[:GRID], GRID)
    in_fresh_process(resident_megabytes, path, feed, SHAPE_COUNTS[:1])  # Fills the kernel cache.
    print_row([MEMORY, *in_fresh_process(resident_megabytes, path, feed, SHAPE_COUNTS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=Path, required=True, help="the SST-2 validation set")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="only the rows with this in their title, in either case")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    titles = [title for title in (*WORKLOADS, EXTRA_COST, MEMORY) if options.only.lower() in title.lower()]
    if not titles:
        parser.error(f"no row has {options.only!r} in its title")
    sentences = load_sentences(options.sentences)[0]
    print(cpu_name())
    if raced := [title for title in titles if title in WORKLOADS]:
        race_workloads(raced, sentences, options.rounds)
    if EXTRA_COST in titles:
        extra_cost(sentences, options.rounds)
    if MEMORY in titles:
        memory(sentences)


if __name__ == "__main__":
    main()
