"""`exact8 verify`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from exact8 import __version__
from exact8.frontend.source import open_source
from exact8.graph.same_bits import nodes_that_may_vary
from exact8.graph.seeds import rehearsal
from exact8.hub import model_path
from exact8.isa import available_isas, choose_isa
from exact8.numerics import Array
from exact8.quantizer.data import Preparation
from exact8.runtime import resolve_threads
from exact8.session import InferenceSession, read_source

from .options import InputNames, Inputs, Json, Model, OutputNames, Seed, SizeOptions
from .output import print_fields, print_json, print_table, shapes_line, shapes_of
from .samples import given_or_generated

_THREADS = (1, 2, 3)
_HASH_DIGITS = 32


def verify(
    model: Model,
    inputs: Inputs = None,
    sizes: SizeOptions = None,
    seed: Seed = 0,
    input_names: InputNames = None,
    output_names: OutputNames = None,
    threads: Annotated[
        list[int] | None, typer.Option("--threads", help="A count to try; repeat it for more. By default 1, 2 and 3.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a hash of the outputs for each back end and thread count. The status is 1 if they differ."""
    counts, path = [resolve_threads(count) for count in dict.fromkeys(threads or _THREADS)], model_path(model)
    load = functools.partial(InferenceSession, path, inputs=input_names, outputs=output_names)
    feeds = dict(sorted(given_or_generated(load(threads=1), inputs, sizes, seed, Preparation(path)).items()))
    graph = read_source(open_source(path), input_names or (), output_names or ()).graph
    unpromised = [str(node) for node in nodes_that_may_vary(graph)]
    hashes: dict[tuple[str, int], str | None] = {}
    for isa in available_isas():
        is_sound = choose_isa(isa).isa.name == isa  # If not, another would run under its name.
        with _back_end(isa):
            for count in counts:
                with rehearsal():
                    hashes[isa, count] = _hash(load(threads=count).run(None, feeds)) if is_sound else None
    agree, input_hash = len(set(hashes.values())) == 1, _hash(feeds.values())

    if as_json:
        runs = [{"isa": isa, "threads": count, "hash": digest} for (isa, count), digest in hashes.items()]
        given = {"model": model, "version": __version__, "inputs": shapes_of(feeds), "input_hash": input_hash}
        print_json(given | {"runs": runs, "agree": agree, "outside_promise": unpromised})
    else:
        print_fields({"version": __version__, "inputs": shapes_line(feeds), "input hash": input_hash})
        rows = [[*run, digest or "failed its self-test"] for run, digest in hashes.items()]
        print_table(["Back end", "Threads", "Output hash"], rows, numbers=["Threads"])
        caveat = f"another CPU may differ, since NumPy does the arithmetic of {', '.join(unpromised)}"
        result = "all runs agree" if agree else "THE RUNS DIFFER"
        print_fields({"result": result, "promise": caveat if unpromised else "it covers every step"})
    if not agree:
        raise typer.Exit(1)


@contextlib.contextmanager
def _back_end(name: str) -> Iterator[None]:
    before, os.environ["EXACT8_ISA"] = os.environ.get("EXACT8_ISA"), name
    try:
        yield
    finally:
        del os.environ["EXACT8_ISA"]
        if before is not None:
            os.environ["EXACT8_ISA"] = before


def _hash(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.name} {array.shape}".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()[:_HASH_DIGITS]
