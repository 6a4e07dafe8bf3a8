"""`exact8 bench`."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
import typer

from exact8.frontend.source import open_source
from exact8.hub import model_path
from exact8.isa import current_isa
from exact8.numerics import Array
from exact8.runtime import resolve_threads
from exact8.session import InferenceSession

from .folders import Workload, language_folder, workload
from .info import cpu_name
from .options import DataOptions, Inputs, Json, LoadOptions, ModelOrFolder, Seed, SizeOptions
from .output import print_fields, print_json, print_table, shapes_line, shapes_of
from .peer import PeerError, differences, litert_call, onnxruntime_call, onnxruntime_contexts
from .samples import batch_size, given_or_generated
from .timing import SPIN_DOWN_SECONDS, Turns, speedup, take_turns

_OURS = "exact8"
_ONNX_RUNTIME = "ONNX Runtime, default", "ONNX Runtime, exact"
_LITERT = "LiteRT, default", "LiteRT, reference"
_MAX_SECONDS = 600

_Engines: TypeAlias = dict[str, dict[str, Any]]
_Peer = TypeVar("_Peer")


def bench(
    model: ModelOrFolder,
    inputs: Inputs = None,
    sizes: SizeOptions = None,
    seed: Seed = 0,
    seconds: Annotated[float, typer.Option("--seconds", help="How long to measure.")] = 5,
    alone: Annotated[bool, typer.Option("--alone", help="Leave the other engine out.")] = False,
    *,
    data: DataOptions,
    load: LoadOptions,
    as_json: Json = False,
) -> None:
    """Measure latency and throughput, beside ONNX Runtime or LiteRT if installed. Missing inputs are generated."""
    if not 0 <= seconds <= _MAX_SECONDS:
        raise ValueError(f"--seconds must be from 0 to {_MAX_SECONDS}, not {seconds}")
    threads = resolve_threads(load.threads)
    setting = {"model": model, "cpu": cpu_name(), "isa": current_isa().name, "threads": threads}
    rivals = _Rivals(threads, seconds, has_peers=not alone)
    if folder := language_folder(model, data, load.input_names, load.output_names):
        start, loaded = time.perf_counter(), folder.load(threads)
        load_seconds, work = time.perf_counter() - start, workload(loaded, inputs, sizes, seed, prompt=128, answer=64)
        peers = rivals.peers(functools.partial(onnxruntime_contexts, folder.model_file, folder.settings))
        engines = _token_rates({_OURS: loaded.new_context, **peers}, work, rivals)
        shapes, line, print_engines = work.shapes(), str(work), _print_token_rates
    else:
        path = model_path(model)
        start, session = time.perf_counter(), load.session(path)
        load_seconds = time.perf_counter() - start
        feeds = given_or_generated(session, inputs, sizes, seed, data.preparation(model))
        engines = _latencies(session, path, feeds, rivals)
        shapes, line, print_engines = shapes_of(feeds), shapes_line(feeds), _print_latencies

    if as_json:
        measured = {"load_seconds": load_seconds, "engines": engines, "skipped": rivals.skipped}
        print_json(setting | {"inputs": shapes} | measured)
        return
    print_fields(setting | {"inputs": line, "load": f"{load_seconds:.2f} s"})
    print_engines(engines)
    for name, reason in rivals.skipped.items():
        print_fields({f"Left out {name}:": reason})


@dataclass
class _Rivals:
    threads: int
    seconds: float
    has_peers: bool
    skipped: dict[str, str] = field(default_factory=dict)

    def peers(self, make: Callable[..., _Peer], modes: tuple[str, str] = _ONNX_RUNTIME) -> dict[str, _Peer]:
        """In its usual mode and its exact one. Notes why any is left out."""
        made = {}
        for name, is_exact in zip(modes, (False, True), strict=True) if self.has_peers else ():
            try:
                made[name] = make(self.threads, exact=is_exact)
            except PeerError as error:
                self.skipped[name] = str(error)
        return made

    def turns(self, calls: Mapping[str, Callable[[], object]], share: float = 1) -> dict[str, Turns]:
        return take_turns(calls, self.seconds * share, SPIN_DOWN_SECONDS if len(calls) > 1 and self.threads > 1 else 0)


def _latencies(session: InferenceSession, path: Path, feeds: Mapping[str, Array], rivals: _Rivals) -> _Engines:
    outputs, names = session.run(None, feeds), [port.name for port in session.get_outputs()]
    source = open_source(path, memory_map=True)
    peers = rivals.peers(functools.partial(onnxruntime_call, path, feeds)) if source.is_onnx else {}
    if source.is_tflite:
        in_order = [feeds[port.name] for port in session.get_inputs()]
        peers = rivals.peers(functools.partial(litert_call, path, in_order), _LITERT)
    turns = rivals.turns({_OURS: functools.partial(session.run, None, feeds), **peers})
    engines = {name: _speed(each, batch_size(session, feeds)) for name, each in turns.items()}
    for name, call in peers.items():
        engines[name]["exact8_speedup"] = speedup(turns[_OURS], turns[name])
        engines[name]["differences"] = [asdict(each) for each in differences(names, outputs, call())]
    return engines


def _token_rates(context_makers: Mapping[str, Callable[[], Any]], work: Workload, rivals: _Rivals) -> _Engines:
    primed = {name: new_context() for name, new_context in context_makers.items()}
    for context in primed.values():
        context.feed(work.prompt)

    def prompt(name: str) -> None:
        context_makers[name]().feed(work.prompt)

    def answer(name: str) -> None:
        context = copy.copy(primed[name])
        for token in work.answer:
            context.feed([token])

    engines: _Engines = {name: {} for name in primed}
    for part, call, tokens in (("prompt", prompt, work.prompt), ("answer", answer, work.answer)):
        turns = rivals.turns({name: functools.partial(call, name) for name in engines}, share=0.5)
        for name, own in turns.items():
            engines[name][f"{part}_tokens_per_second"] = len(tokens) / float(np.median(np.concatenate(own)))
            if name != _OURS:
                engines[name][f"exact8_{part}_speedup"] = speedup(turns[_OURS], own)
    return engines


def _print_token_rates(engines: _Engines) -> None:
    def cells(engine: Mapping[str, float], part: str) -> list[object]:
        ratio = engine.get(f"exact8_{part}_speedup")
        return [f"{engine[f'{part}_tokens_per_second']:.0f}", ratio and f"{ratio:.2f}x"]

    headings = ["Prompt tokens/s", "exact8's speed", "Answer tokens/s", "exact8's speed"]
    rows = [[name, *cells(engine, "prompt"), *cells(engine, "answer")] for name, engine in engines.items()]
    print_table(["Engine", *headings], rows, numbers=headings)


def _speed(turns: Turns, batch: int) -> dict[str, Any]:
    seconds = np.concatenate(turns)
    best, median, slow = (np.percentile(seconds, [0, 50, 90]) * 1e3).tolist()
    rate = batch / float(seconds.mean())
    return {"runs": len(seconds), "best_ms": best, "median_ms": median, "p90_ms": slow, "items_per_second": rate}


def _print_latencies(engines: _Engines) -> None:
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
