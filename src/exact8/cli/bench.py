"""`exact8 bench`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import typer

from exact8.frontend.source import open_source
from exact8.hub import model_path
from exact8.isa import current_isa
from exact8.numerics import Array
from exact8.runtime import resolve_threads

from .info import cpu_name
from .options import DataOptions, Inputs, Json, LoadOptions, Model, Seed, SizeOptions
from .output import print_fields, print_json, print_table, shapes_line, shapes_of
from .peer import PeerError, differences, onnxruntime_call
from .samples import batch_size, given_or_generated
from .timing import SPIN_DOWN_SECONDS, Turns, speedup, take_turns

_OURS = "exact8"
_PEER_IS_EXACT = {"ONNX Runtime, default": False, "ONNX Runtime, exact": True}
_MAX_SECONDS = 600


def bench(
    model: Model,
    inputs: Inputs = None,
    sizes: SizeOptions = None,
    seed: Seed = 0,
    seconds: Annotated[float, typer.Option("--seconds", help="How long to measure.")] = 5,
    alone: Annotated[bool, typer.Option("--alone", help="Leave ONNX Runtime out.")] = False,
    *,
    data: DataOptions,
    load: LoadOptions,
    as_json: Json = False,
) -> None:
    """Measure latency and throughput, beside ONNX Runtime if it is installed. Missing inputs are generated."""
    if not 0 <= seconds <= _MAX_SECONDS:
        raise ValueError(f"--seconds must be from 0 to {_MAX_SECONDS}, not {seconds}")
    threads, path = resolve_threads(load.threads), model_path(model)
    start = time.perf_counter()
    session = load.session(path)
    load_seconds = time.perf_counter() - start
    feeds = given_or_generated(session, inputs, sizes, seed, data.preparation(path))
    outputs, names = session.run(None, feeds), [port.name for port in session.get_outputs()]

    peers: dict[str, Callable[[], list[Array]]] = {}
    skipped = {}
    for name, is_exact in () if alone or open_source(path).is_graphdef else _PEER_IS_EXACT.items():
        try:
            peers[name] = onnxruntime_call(path, feeds, threads, exact=is_exact)
        except PeerError as error:
            skipped[name] = str(error)
    pause = SPIN_DOWN_SECONDS if peers and threads > 1 else 0
    turns = take_turns({_OURS: functools.partial(session.run, None, feeds), **peers}, seconds, pause)

    engines = {name: _speed(each, batch_size(session, feeds)) for name, each in turns.items()}
    for name, call in peers.items():
        engines[name]["exact8_speedup"] = speedup(turns[_OURS], turns[name])
        engines[name]["differences"] = [asdict(each) for each in differences(names, outputs, call())]
    setting = {"model": model, "cpu": cpu_name(), "isa": current_isa().name, "threads": threads}
    if as_json:
        measured = {"load_seconds": load_seconds, "engines": engines, "skipped": skipped}
        print_json(setting | {"inputs": shapes_of(feeds)} | measured)
        return
    print_fields(setting | {"inputs": shapes_line(feeds), "load": f"{load_seconds:.2f} s"})
    _print_engines(engines)
    for name, reason in skipped.items():
        print_fields({f"Left out {name}:": reason})


def _speed(turns: Turns, batch: int) -> dict[str, Any]:
    seconds = np.concatenate(turns)
    best, median, slow = (np.percentile(seconds, [0, 50, 90]) * 1e3).tolist()
    rate = batch / float(seconds.mean())
    return {"runs": len(seconds), "best_ms": best, "median_ms": median, "p90_ms": slow, "items_per_second": rate}


def _print_engines(engines: Mapping[str, Mapping[str, Any]]) -> None:
    columns = {"Median ms": "median_ms", "Best ms": "best_ms", "p90 ms": "p90_ms", "Items/s": "items_per_second"}
    rows = [
        [name, *map(engine.get, columns.values()), None if name == _OURS else f"{engine['exact8_speedup']:.2f}x"]
        for name, engine in engines.items()
    ]
    headings = [*columns, "exact8's speed"]
    print_table(["Engine", *headings], rows, numbers=headings)
    gaps = [[name, *each.values()] for name, engine in engines.items() for each in engine.get("differences", ())]
    if gaps:
        headings = ["Largest difference", "Relative"]
        print_table(["Beside", "Output", *headings], gaps, numbers=headings)
