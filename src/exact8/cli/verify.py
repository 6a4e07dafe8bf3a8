"""`exact8 verify`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import numpy as np
import typer

from exact8 import __version__
from exact8.frontend.source import open_source
from exact8.graph.model import Graph
from exact8.graph.same_bits import has_switching_angles, has_whole_tensor_scales, nodes_that_may_vary
from exact8.graph.seeds import rehearsal
from exact8.hub import model_path
from exact8.isa import available_isas, choose_isa
from exact8.numerics import Array
from exact8.quantizer.data import Preparation
from exact8.runtime import resolve_threads
from exact8.session import InferenceSession, read_source

from .folders import LanguageFolder, Workload, language_folder, workload
from .options import InputNames, Inputs, Json, ModelOrFolder, OutputNames, Seed, SizeOptions
from .output import print_fields, print_json, print_table, shapes_line, shapes_of
from .samples import given_or_generated

_THREADS = (1, 2, 3)
_HASH_DIGITS = 32


def verify(
    model: ModelOrFolder,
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
    counts = [resolve_threads(count) for count in dict.fromkeys(threads or _THREADS)]
    folder = language_folder(model, input_names, output_names)
    path = folder.model_file if folder else model_path(model)
    if folder:
        work = workload(folder.load(1), inputs, sizes, seed, prompt=24, answer=8)
        feeds, line = {name: np.array(tokens, np.int64) for name, tokens in work._asdict().items()}, str(work)
        outputs: Callable[[int], Iterable[Array]] = functools.partial(_logits, folder, work)
    else:
        load = functools.partial(InferenceSession, path, inputs=input_names, outputs=output_names)
        feeds = dict(sorted(given_or_generated(load(threads=1), inputs, sizes, seed, Preparation(model)).items()))
        outputs, line = lambda count: load(threads=count).run(None, feeds), shapes_line(feeds)
    graph = read_source(open_source(path), input_names or (), output_names or ()).graph
    unpromised = [str(node) for node in nodes_that_may_vary(graph)]
    hashes: dict[tuple[str, int], str | None] = {}
    for isa in available_isas():
        is_sound = choose_isa(isa).isa.name == isa  # If not, another would run under its name.
        with _back_end(isa):
            for count in counts:
                with rehearsal():
                    hashes[isa, count] = _hash(outputs(count)) if is_sound else None
    agree, input_hash = len(set(hashes.values())) == 1, _hash(feeds.values())
    cuts = {}
    if folder:
        exemption = _exemption(graph)
        cuts = {"cuts_agree": _cuts_agree(folder, work), "cuts_promised": not exemption}
        agree &= cuts["cuts_agree"] or not cuts["cuts_promised"]

    if as_json:
        runs = [{"isa": isa, "threads": count, "hash": digest} for (isa, count), digest in hashes.items()]
        given = {"model": model, "version": __version__, "inputs": shapes_of(feeds), "input_hash": input_hash}
        print_json(given | {"runs": runs, "agree": agree, "outside_promise": unpromised} | cuts)
    else:
        print_fields({"version": __version__, "inputs": line, "input hash": input_hash})
        rows = [[*run, digest or "failed its self-test"] for run, digest in hashes.items()]
        print_table(["Back end", "Threads", "Output hash"], rows, numbers=["Threads"])
        caveat = f"another CPU may differ, since NumPy does the arithmetic of {', '.join(unpromised)}"
        result = "all runs agree" if agree else "THE RUNS DIFFER"
        summary = {"result": result, "promise": caveat if unpromised else "it covers every step"}
        print_fields(summary | ({"cuts": _cuts_line(cuts["cuts_agree"], exemption)} if cuts else {}))
    if not agree:
        raise typer.Exit(1)


def _logits(folder: LanguageFolder, work: Workload, threads: int) -> list[Array]:
    context = folder.load(threads).new_context()
    return [context.feed(work.prompt), *(context.feed([token]) for token in work.answer)]


def _cuts_agree(folder: LanguageFolder, work: Workload) -> bool:
    model, tokens = folder.load(None), work.prompt + work.answer
    single, first, second = (model.new_context() for _ in range(3))
    results = [model.new_context().feed(tokens), deque((single.feed([token]) for token in tokens), maxlen=1)[0]]
    first.feed(work.prompt)
    results += model.feed_many([first, second], [work.answer, tokens])
    return len({_hash([logits]) for logits in results}) == 1


def _exemption(graph: Graph) -> str | None:
    """Why a language model's logits may depend on how its tokens are cut."""
    if has_whole_tensor_scales(graph):
        return "the file has one dynamic scale for a whole tensor"
    return "the file's rotary angles depend on the length" if has_switching_angles(graph) else None


def _cuts_line(agree: bool, exemption: str | None) -> str:
    if exemption:
        return f"the same logits here, but {exemption}" if agree else f"they change the logits, since {exemption}"
    return f"{'the same logits' if agree else 'THE LOGITS DIFFER'} at once, one by one and in a batch"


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
