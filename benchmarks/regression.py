"""Races this checkout of exact8 against another, and checks that their outputs have the same bits.

    python benchmarks/regression.py OTHER --images DIR --sentences TSV [--tables peers loads layers] [--only minilm]

peers: the rows of that table. loads: a fresh process with a warm kernel cache, to the end of its first run.
layers: the cases of operators.py on one thread, a tiny call, and the one-shot functions on small arrays.

Each checkout has its own process and kernel cache, and they take turns. Above 1, this checkout is slower.
The exit status is 1 if any bits differ.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from models import FOOTPRINT, HEADLINE, Data
from probe import probe
from remote import connect
from timing import SPIN_DOWN_SECONDS, Race, cpu_name, print_header, print_row, race_timers


class Checkout(NamedTuple):
    environment: dict[str, str]
    ask: Callable[..., Any]


class Row(NamedTuple):
    title: str
    times: Race
    digests: set[str]


@contextmanager
def open_checkout(root: Path) -> Iterator[Checkout]:
    source = root.resolve() / "src"
    with tempfile.TemporaryDirectory() as cache:
        environment = {"PYTHONPATH": str(source), "EXACT8_CACHE": cache}
        with connect(sys.executable, "regression_worker.py", environment) as ask:
            if (package := ask("package")) != source / "exact8":
                raise SystemExit(f"exact8 was imported from {package}, not from {source}")
            yield Checkout(environment, ask)


def race_workers(title: str, checkouts: dict[str, Checkout], rounds: int, pause: float, *choice: object) -> Row:
    digests = {checkout.ask(*choice) for checkout in checkouts.values()}
    timers = {key: functools.partial(checkout.ask, "time") for key, checkout in checkouts.items()}
    return Row(title, race_timers(timers, rounds, pause), digests)


def peers(checkouts: dict[str, Checkout], data: Data, rounds: int) -> Iterator[Row]:
    for threads, (model, (name, variant, batch, length)) in itertools.product((1, 2), HEADLINE.items()):
        title = f"{model}, {threads} thread(s)"
        if data.only in title.lower():
            choice = "choose_model", data.path(name, variant), data.batch(name, batch, length), threads
            yield race_workers(title, checkouts, rounds, SPIN_DOWN_SECONDS * (threads > 1), *choice)


def loads(checkouts: dict[str, Checkout], data: Data, rounds: int) -> Iterator[Row]:
    for name, variant in FOOTPRINT:
        title = f"{name} {variant}"
        if data.only in title:
            path, feeds = data.path(name, variant), data.batch(name, 1, 128)
            seconds, digests = {key: [] for key in checkouts}, set()
            for _, (key, checkout) in itertools.product(range(1 + rounds), checkouts.items()):
                report = probe("exact8", path, feeds, checkout.environment)
                seconds[key].append(report["load"])
                digests.add(report["digest"])
            # The first round fills the kernel caches.
            yield Row(title, Race({key: times[1:] for key, times in seconds.items()}), digests)


def layers(checkouts: dict[str, Checkout], data: Data, rounds: int) -> Iterator[Row]:
    titles, _ = (checkout.ask("configure_layers") for checkout in checkouts.values())
    for title in titles:
        if data.only in title.lower():
            yield race_workers(title, checkouts, rounds, 0.0, "choose_layer", title)


# Each table's rows, its default rounds, and the unit of its times with their number in a second.
TABLES = {"peers": (peers, 21, "ms", 1e3), "loads": (loads, 9, "ms", 1e3), "layers": (layers, 61, "µs", 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--images", type=Path, required=True, help="a folder of photographs")
    parser.add_argument("--sentences", type=Path, required=True, help="the SST-2 validation set")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rounds", type=int, help="by default, each table has its own number")
    parser.add_argument("--only", type=str.lower, default="", help="only the rows with this in their title")
    options = parser.parse_args()
    if not (options.other / "src/exact8").is_dir():
        parser.error(f"{options.other} is not a checkout of exact8")
    data, roots, differing = Data(options), {"this": Path(__file__).resolve().parents[1], "other": options.other}, []
    print(cpu_name())
    with ExitStack() as stack:
        checkouts = {key: stack.enter_context(open_checkout(root)) for key, root in roots.items()}
        for table in options.tables:
            rows, rounds, unit, scale = TABLES[table]
            print_header([table.capitalize(), f"This, {unit}", f"Other, {unit}", "Time over the other's", "Bits"])
            for title, times, digests in rows(checkouts, data, options.rounds or rounds):
                medians, same = [times.median(key) * scale for key in checkouts], len(digests) == 1
                print_row([title, *medians, times.speedup("other", "this"), "same" if same else "**differ**"])
                if not same:
                    differing.append(title)
    if differing:
        raise SystemExit(f"The outputs differ for: {'; '.join(differing)}")


if __name__ == "__main__":
    main()
