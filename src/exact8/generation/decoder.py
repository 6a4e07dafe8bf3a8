"""Runs tokens of several contexts through a rewired model, in passes that share its weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exact8.frontend.collection import collection_paused
from exact8.frontend.source import open_source
from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import ModelError
from exact8.graph.running.engine import Engine, check_support
from exact8.graph.running.explain import StepReport, Timeline
from exact8.graph.tracing.tensor import UINT8
from exact8.isa import current_isa
from exact8.kernels.matmul.cached_attention import PAGE, SPAN_TOKENS, TokenSpan
from exact8.numerics import Array, ceil_div, round_up
from exact8.onnx.reader import read_model
from exact8.plan.memory import check_size
from exact8.progress import Progress
from exact8.runtime.capacity import return_freed_memory
from exact8.runtime.records import address_of
from exact8.runtime.slabs import huge_empty

from .rewiring import rewire
from .settings import Settings
from .weights import owned_constants, packed_weight_count

PASS_TOKENS = 256
"""At most. It bounds a pass's memory, and the wait for Ctrl-C."""

# A past that is padded to a multiple of this keeps its shape, and so its binding, from token to token.
_PADDED_PAST = 64


class Piece(NamedTuple):
    """Tokens that follow `position` others in a cache. Its pages have room for them, and are its own from there on."""

    pages: Sequence[Array]
    position: int
    tokens: Sequence[int]


class Decoder:
    """Any number of threads may use it at once."""

    @reports_failed_allocations
    @collection_paused()
    def __init__(self, path: Path, settings: Settings, threads: int, progress: Progress) -> None:
        source = open_source(path, memory_map=True)
        if source.is_graphdef:
            raise ModelError(f"{source.label} is a TensorFlow GraphDef, not a language model")
        graph = read_model(source).graph
        try:
            check_support(graph)
            rewired = rewire(graph, settings, current_isa())
            total, done = packed_weight_count(rewired.graph), itertools.count(1)

            def after_packing() -> None:
                source.release_pages()
                progress("loading", min(next(done), total), total)

            graph = replace(rewired.graph, constants=owned_constants(rewired.graph, source.release_pages))
            self._engine, self._inputs = Engine(graph, threads, after_packing), rewired.inputs
            self._allows_padding, self.context_length = rewired.allows_padding, settings.context_length
            self.page_bytes, self.vocabulary_size = rewired.page_bytes, rewired.vocabulary_size
            self.logits([Piece([self.new_page()], 0, [0])])  # Whatever the first plan left unpacked is packed now.
        except ModelError as error:
            raise ModelError(f"{source.label}: {error}") from error
        source.release_pages()
        return_freed_memory()

    def new_page(self) -> Array:
        check_size(UINT8, (self.page_bytes,))
        return huge_empty(self.page_bytes)

    @reports_failed_allocations
    def logits(self, pieces: Sequence[Piece]) -> list[Array]:
        """Appends each piece to its cache, and gives the logits after its last token. None is empty."""
        results: dict[int, Array] = {}
        for parts in self._passes(pieces):
            (logits,) = self._run(list(parts.values()))
            if logits.shape != (1, len(parts), self.vocabulary_size):
                raise ModelError(f"the logits have shape {logits.shape}, for a vocabulary of {self.vocabulary_size}")
            results.update(zip(parts, logits[0], strict=True))
        return [results[index] for index in range(len(pieces))]

    def streamed_bytes(self, position: int) -> int:
        """What the token at this position reads of the weights and the cache."""
        timeline = Timeline()
        self._run([Piece([self.new_page()], 0, [0])], timeline)
        return sum(work.weight_bytes for _, work, _ in timeline.steps) + self.page_bytes // PAGE * position

    def explain(self, piece: Piece) -> list[StepReport]:
        return self._engine.explain(self._feeds([piece]))

    def _run(self, pieces: Sequence[Piece], timeline: Timeline | None = None) -> list[Array]:
        """The feeds have only the pages' addresses, so `pieces` keeps them alive."""
        return self._engine.run(self._feeds(pieces), None, timeline)

    def _passes(self, pieces: Sequence[Piece]) -> Iterator[dict[int, Piece]]:
        """Parts of the pieces, by their index."""
        parts: dict[int, Piece] = {}
        room = PASS_TOKENS
        for index, (pages, position, tokens) in enumerate(pieces):
            done = 0
            while done < len(tokens):
                parts[index] = Piece(pages, position + done, tokens[done : done + room])
                count = len(parts[index].tokens)
                done, room = done + count, room - count
                if not room or not self._allows_padding:
                    yield parts
                    parts, room = {}, PASS_TOKENS
        if parts:
            yield parts

    def _feeds(self, pieces: Sequence[Piece]) -> dict[str, Array]:
        """One piece is one sequence. Among several, each token is a sequence of its own, so none is padding."""
        tokens: list[int] = []
        positions: list[int] = []
        spans: list[TokenSpan] = []
        addresses: list[int] = []
        wanted = []
        for pages, position, own in pieces:
            assert len(pages) >= ceil_div(position + len(own), PAGE)
            for done in range(0, len(own), SPAN_TOKENS):
                count = min(SPAN_TOKENS, len(own) - done)
                spans.append(TokenSpan(len(addresses), len(tokens) + done, count, position + done))
            tokens += own
            positions += range(position, position + len(own))
            addresses += map(address_of, pages)
            wanted.append(len(tokens) - 1)
        shape, past = ((1, len(tokens)), positions[0]) if len(pieces) == 1 else ((len(tokens), 1), max(positions))
        if self._allows_padding:
            past = min(round_up(past, _PADDED_PAST), self.context_length - shape[1])
        arrays = [np.array(each, np.int64) for each in (tokens, positions, spans, addresses, wanted)]
        arrays[:2] = arrays[0].reshape(shape), arrays[1].reshape(shape), np.empty((past, 0), np.int64)
        return dict(zip(self._inputs, arrays, strict=True))
