"""Causal attention over keys and values that stay in a context's cache, in the layout that its products read.

A cache is a list of *pages*, each for `PAGE` positions of every layer. In a page, a head's keys are panels of
positions, and its values are panels of features. A run's rows are cut into *spans*: a few consecutive tokens of one
context.

Each sum takes the terms of the plain `Attention` kernel in the same order, and starts from the context's own first
position. So a token's bits depend neither on the rows beside it nor on how its context was fed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.isa.base import FloatDot
from exact8.jit import F32, I64, Pointer, Value, Var, loop, repeat, strips, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import Ref, Step, read
from exact8.sizes import derived, maximum

from ..base import IsaKernel, scratch_offsets, task_size
from ..formula.elementwise import Tile, evaluate
from ..rows.normalization import Softmax
from ..rows.reduction import VIRTUAL_LANES
from ..view import View
from .attention import ONE, Stages
from .tiles import Fetch, RegisterTile

PAGE = 128
SPAN_TOKENS = 8
"""At most."""


class TokenSpan(NamedTuple):
    """A row of the table of spans."""

    first_page: int
    """Where its context's pages start in the table of their addresses."""
    row: int
    tokens: int
    position: int


class CacheSlot(NamedTuple):
    """The keys or the values of one layer. Kernels trust both tables."""

    spans: View
    pages: View
    offset: int
    """In each page, in bytes."""


def cache_dot(isa: Isa, depth: int) -> Dot:
    """Its tile is wide where it can be, as a new token brings only the rows of one group of heads."""
    is_wide = isa.lanes >= 16 and depth % (4 * isa.lanes) == 0
    return FloatDot(isa, rows=6, vectors=4) if is_wide else isa.float_dot


def head_bytes(isa: Isa, depth: int) -> int:
    """Of keys or of values, in one page."""
    return PAGE * round_up(depth, cache_dot(isa, depth).channels) * F32.size


class _Heads(NamedTuple):
    """A tensor [batch, head, token, feature], whose features adjoin."""

    data: Ref
    batch_stride: int
    head_stride: int
    token_stride: int
    depth: int

    @staticmethod
    def of(view: View) -> _Heads:
        batch_stride, head_stride, token_stride, _ = view.strides
        return _Heads(view.ref, batch_stride, head_stride, token_stride, view.shape[3])


class _Cache(NamedTuple):
    spans: Ref
    pages: Ref
    heads: int
    batch_tokens: int
    keys_at: int
    key_bytes: int
    values_at: int
    value_bytes: int


class CachedHeads(NamedTuple):
    """New keys or values, and where they go."""

    new: View
    slot: CacheSlot


def _cache(isa: Isa, keys: CachedHeads, values: CachedHeads) -> _Cache:
    (spans, pages, keys_at), (_, heads, tokens, depth) = keys.slot, keys.new.shape
    sizes = head_bytes(isa, depth), head_bytes(isa, values.new.shape[3])
    return _Cache(spans.ref, pages.ref, heads, tokens, keys_at, sizes[0], values.slot.offset, sizes[1])


def _features(heads: Any, cache: Any, row: Value, head: Value) -> Pointer:
    batch, token = row // cache.batch_tokens, row % cache.batch_tokens
    at: Pointer = heads.data + (batch * heads.batch_stride + head * heads.head_stride + token * heads.token_stride)
    return at.view(F32)


def _page(cache: Any, span: Any, position: Value) -> Pointer:
    entry: Pointer = cache.pages.view(I64) + (span.first_page + position // PAGE)
    return entry.load_pointer()


def _head_in(page: Pointer, offset: Value) -> Pointer:
    return (page + offset).view(F32)


class _AppendArguments(NamedTuple):
    cache: _Cache
    keys: _Heads
    values: _Heads
    key_factor: Ref
    items: int
    task_items: int


@dataclass(frozen=True)
class AppendToCache(IsaKernel):
    """An item is one head of one span."""

    key_width: int
    value_width: int
    """Of their panels."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_AppendArguments, arguments, buffers)
        cache, factor = args.cache, args.key_factor.view(F32).load()
        for item in repeat(task * args.task_items, jit.minimum(args.items, (task + 1) * args.task_items)):
            span, head = read(TokenSpan, cache.spans, buffers, item // cache.heads), item % cache.heads
            for token in loop(0, span.tokens):
                page, position = _page(cache, span, span.position + token), (span.position + token) % PAGE
                source = _features(args.keys, cache, span.row + token, head)
                keys = _head_in(page, cache.keys_at + head * cache.key_bytes)
                column = keys + ((position & -self.key_width) * args.keys.depth + position % self.key_width)
                for k in loop(0, args.keys.depth):
                    column[k * self.key_width] = source[k] * factor
                source = _features(args.values, cache, span.row + token, head)
                line = _head_in(page, cache.values_at + head * cache.value_bytes) + position * self.value_width
                for k, lanes in strips(0, args.values.depth, (self.isa.lanes, 1)):
                    (line + ((k & -self.value_width) * PAGE + k % self.value_width)).store((source + k).load(lanes))


def append_step(isa: Isa, keys: CachedHeads, values: CachedHeads, key_factor: Ref | None, threads: int) -> Step:
    (batch, heads, tokens, depth), width = keys.new.shape, values.new.shape[3]
    spans = keys.slot.spans.shape[0]
    size = task_size(spans * heads, ceil_div(batch * tokens, maximum(spans, 1)) * (depth + width), 1, threads)
    arguments = _AppendArguments(
        _cache(isa, keys, values), _Heads.of(keys.new), _Heads.of(values.new), key_factor or ONE, spans * heads, size
    )
    kernel = AppendToCache(isa, cache_dot(isa, depth).channels, cache_dot(isa, width).channels)
    return Step(kernel, arguments, ceil_div(spans * heads, size))


class _Scratch(NamedTuple):
    queries: int
    scores: int
    row_values: int
    sums: int


class _Arguments(NamedTuple):
    cache: _Cache
    spans: int
    queries: _Heads
    value_depth: int
    group: int
    """The query heads that share one head of the cache."""
    parts: int
    """Into which a group is cut, to give every thread a task."""
    past_columns: int
    """The scores' formulas count columns as the model does: so many, and then the run's own tokens."""
    window: int
    scores_pitch: int
    sums_pitch: int
    scratch: _Scratch
    stages: Stages


@dataclass(frozen=True)
class CachedAttention(IsaKernel):
    """A task takes some query heads of one group, for one span. Its rows go by token, and then by head."""

    key_dot: Dot
    value_dot: Dot

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        cache, depth, pitch = args.cache, args.queries.depth, args.scores_pitch
        queries, scores, row_values, sums = ((scratch + at).view(F32) for at in vars(args.scratch).values())
        # Neighbouring tasks share a head's keys and values, and every thread gets early spans and late ones.
        part, index = task % args.parts, task // args.parts
        span, head = read(TokenSpan, cache.spans, buffers, index % args.spans), index // args.spans
        first_head = head * args.group + part * args.group // args.parts
        heads = head * args.group + (part + 1) * args.group // args.parts - first_head
        rows, end = span.tokens * heads, span.position + span.tokens
        start = jit.maximum(span.position + 1 - args.window, 0) & -max(VIRTUAL_LANES, self.key_dot.channels)

        def tile(token: Value, column: Value | int, columns: Value) -> Tile:
            return Tile((span.row + token) * cache.heads * args.group + first_head, heads, column, columns)

        for token in repeat(0, span.tokens):
            for each in repeat(0, heads):
                source = _features(args.queries, cache, span.row + token, first_head + each)
                for k, lanes in strips(0, depth, (self.isa.lanes, 1)):
                    (queries + ((token * heads + each) * depth + k)).store((source + k).load(lanes))

        def keys_at(position: Value) -> Pointer:
            return _head_in(_page(cache, span, position), cache.keys_at + head * cache.key_bytes)

        def values_at(position: Value) -> Pointer:
            return _head_in(_page(cache, span, position), cache.values_at + head * cache.value_bytes)

        for position in repeat(start, end, self.key_dot.channels):
            following = position + self.key_dot.channels
            panel, ahead = (keys_at(at) + at % PAGE * depth for at in (position, jit.minimum(following, end - 1)))
            ahead = ahead.unless(following >= end, values_at(start))
            _multiply(self.key_dot, queries, depth, rows, panel, ahead, depth, scores + (position - start), pitch, None)

        for token in repeat(0, span.tokens):
            own, length = scores + token * heads * pitch, span.position + token + 1 - start
            column = args.past_columns + (span.row + token) % cache.batch_tokens + 1 - length
            evaluate(args.stages.scores, buffers, tile(token, column, length), own, pitch, row_values)
            Softmax(self.isa).take_passes(own, pitch, heads, length, own, pitch, row_values, jit.constant(F32, 0))
            evaluate(args.stages.probabilities, buffers, tile(token, column, length), own, pitch, row_values)
            for each in repeat(0, heads):
                (own + (each * pitch + length)).store(jit.constant(F32.x(SPAN_TOKENS), 0))

        width, position = self.value_dot.channels, Var(start)
        for _ in jit.while_(lambda: position < end):
            stop = jit.minimum((position & -PAGE) + PAGE, end)
            for feature in repeat(0, args.value_depth, width):
                panel = values_at(position.get()) + (feature * PAGE + position % PAGE * width)
                ahead = (values_at(jit.minimum(stop, end - 1)) + feature * PAGE).unless(stop == end, panel)
                _multiply(
                    self.value_dot, scores + (position - start), pitch, rows, panel, ahead, stop - position,
                    sums + feature, args.sums_pitch, position > start,
                )  # fmt: skip
            position.set(stop)
        for token in repeat(0, span.tokens):
            own = sums + token * heads * args.sums_pitch
            evaluate(args.stages.output, buffers, tile(token, 0, args.value_depth), own, args.sums_pitch, row_values)


def _multiply(
    dot: Dot, left: Pointer, pitch: Value, rows: Value, panel: Pointer, ahead: Pointer, depth: Value, sums: Pointer,
    width: Value, adds: Value | None,
) -> None:  # fmt: skip
    """With a tile of every height, so that few rows take one pass. It prefetches as much from `ahead`."""
    fetch = Fetch.for_dot(dot, ahead, (rows + (dot.rows - 1)) // dot.rows, 1)
    for first, height in strips(0, rows, range(dot.rows, 0, -1)):
        tile = RegisterTile(dot, height, [None] * dot.vectors)
        if adds is not None:
            with when(adds):
                tile.load(sums + first * width, width)
        tile.multiply_add([left + (first + row) * pitch for row in range(height)], panel, depth, fetch)
        tile.store(sums + first * width, width)


def cached_attention_step(
    isa: Isa, queries: View, keys: CachedHeads, values: CachedHeads, columns: int, window: int | None, stages: Stages,
    threads: int,
) -> Step:  # fmt: skip
    """The stages' rows are [batch, token, head]. With a `window`, they mask all but so many of the latest positions."""
    (batch, heads, tokens, depth), width = queries.shape, values.new.shape[3]
    key_dot, value_dot, cache = cache_dot(isa, depth), cache_dot(isa, width), _cache(isa, keys, values)
    spans, group = keys.slot.spans.shape[0], heads // cache.heads
    parts = derived(_parts, spans * cache.heads, group, columns * (depth + width), threads, least=1)
    # An odd number of lines uses all of the cache's sets.
    scores_pitch = round_up(columns + SPAN_TOKENS, max(key_dot.channels, 2 * VIRTUAL_LANES)) + VIRTUAL_LANES
    rows, sums_pitch = SPAN_TOKENS * group, round_up(width, value_dot.channels)
    sizes = _Scratch(rows * depth, rows * scores_pitch, group, rows * sums_pitch)
    *starts, end = scratch_offsets(count * F32.size for count in sizes)
    arguments = _Arguments(
        cache, spans, _Heads.of(queries), width, group, parts, columns - tokens, window or columns, scores_pitch,
        sums_pitch, _Scratch(*starts), stages,
    )  # fmt: skip
    products = batch * heads * tokens * (columns - tokens // 2) * (depth + width)
    return Step(CachedAttention(isa, key_dot, value_dot), arguments, spans * cache.heads * parts, end, products)


def _parts(items: int, group: int, work_each: int, threads: int) -> int:
    """Each part reads the whole head, so there are no more than will keep the threads equally busy."""
    if task_size(items * group, work_each, 8, threads) >= items * group:
        return 1
    return min(range(1, group + 1), key=lambda parts: ceil_div(items * parts, threads) * (ceil_div(group, parts) + 1))
