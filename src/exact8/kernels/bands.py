"""Runs a chain of steps on a few lines at a time, so that what passes between them stays in one core's cache.

Each step of the chain is an ordinary one whose record starts with the `Span` of rows that it computes. A band runs it
on a copy of that record, with another span. Its result goes to the thread's scratch: a copy of the table of buffers
says that the tensor starts so far before the scratch that the band's lines fall in it. Lines that the next band needs
again are kept, so a thread that takes bands in order computes nothing twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I64, Pointer, Value, Var, loop, when
from exact8.numerics import Span, ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.runtime.arena import largest
from exact8.runtime.records import BOUND_RECORDS, words_in
from exact8.sizes import derived, minimum

from .base import IsaKernel, scratch_offsets, task_size
from .conv.window import Slide
from .moves.copies import copy_bytes

# All that a band's steps pass on. It leaves room in the second-level cache for their weights, inputs and results.
_BAND_BYTES = 96 << 10
_MIN_BAND_ROWS = 96


class Link(NamedTuple):
    """A step of the chain. Its result is dense: [image][line][row][column]."""

    step: Callable[[Span], Step]
    """For one thread."""
    slide: Slide
    """How its window moves over the lines of the step before."""
    lines: int
    line_rows: int
    line_bytes: int
    passes_on: Ref | None
    """Its result's temporary, if only the next step reads that."""


class _Member(NamedTuple):
    task: Ref
    arguments: Ref
    words: int
    tasks: int
    span: int
    stride: int
    padding: int
    lines: int
    line_rows: int
    line_bytes: int
    buffer: int
    """0 if its result is stored as usual."""
    band_at: int


class _Scratch(NamedTuple):
    buffers: int
    progress: int
    record: int
    member: int


class _Arguments(NamedTuple):
    members: Ref
    member_count: int
    reached: Ref
    reached_count: int
    band_lines: int
    task_lines: int
    image_tasks: int
    scratch: _Scratch


# For each member, in words: the first line in its scratch, the end of those there, and the lines that are wanted next.
_HELD, _DONE, _WANTED, _END, _PROGRESS_WORDS = range(5)


@dataclass(frozen=True)
class RunBands(IsaKernel):
    """A task takes some lines of one image."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, last_task = read(_Arguments, arguments, buffers), scratch.view(I64)
        own, progress = ((scratch + at).view(I64) for at in (args.scratch.buffers, args.scratch.progress))
        for index in loop(0, args.reached_count):
            buffer = args.reached.view(I64)[index]
            (own + buffer).store_pointer((buffers.view(I64) + buffer).load_pointer())
        image, first = task // args.image_tasks, task % args.image_tasks * args.task_lines
        with when((first == 0) | (last_task.load() != task - 1)):
            for index in loop(0, args.member_count):
                progress[index * _PROGRESS_WORDS + _DONE] = 0
        last_task.store(task)

        end = jit.minimum(first + args.task_lines, read(_Member, args.members, buffers, args.member_count - 1).lines)
        for line in loop(first, end, args.band_lines):
            self._find_lines(args, buffers, progress, Var(line), Var(jit.minimum(line + args.band_lines, end)))
            for index in loop(0, args.member_count):
                member = read(_Member, args.members, buffers, index)
                self._run(args, member, image * member.lines, progress + index * _PROGRESS_WORDS, own, scratch)

    def _find_lines(self, args: Any, buffers: Pointer, progress: Pointer, first: Var, end: Var) -> None:
        """From the last member back to the first, the lines of each result that must be at hand."""
        for back in loop(1, args.member_count + 1):
            index = args.member_count - back
            member, state = read(_Member, args.members, buffers, index), progress + index * _PROGRESS_WORDS
            wanted = jit.clamp(first, 0, member.lines)
            state[_WANTED], state[_END] = wanted, jit.clamp(end, wanted, member.lines)
            new, new_end = jit.maximum(wanted, state[_DONE]), state[_END]
            first.set(new * member.stride - member.padding)
            end.set(jit.select(new < new_end, (new_end - 1) * member.stride - member.padding + member.span, first))

    def _run(self, args: Any, member: Any, top: Value, state: Pointer, own: Pointer, scratch: Pointer) -> None:
        wanted, end, band = state[_WANTED], state[_END], scratch + member.band_at
        new = jit.maximum(wanted, state[_DONE])
        with when(member.buffer != 0):
            with when(wanted > state[_HELD]):
                source, pitches = band + (wanted - state[_HELD]) * member.line_bytes, (member.line_bytes,) * 2
                copy_bytes(self.isa, band, member.line_bytes, source, rows=new - wanted, pitches=pitches)
            (own + member.buffer).store_pointer(band + -(top + wanted) * member.line_bytes)
        state[_HELD], state[_DONE] = wanted, jit.maximum(new, end)
        with when(new < end):
            record, inner = (scratch + args.scratch.record).view(I64), scratch + args.scratch.member
            for word in loop(0, member.words):
                record[word] = member.arguments.view(I64)[word]
            record[0], record[1] = (top + new) * member.line_rows, (top + end) * member.line_rows
            inner.view(I64).store(-1)
            for task in loop(0, member.tasks):
                member.task.call(record, own, task, inner)


def bands_step(isa: Isa, links: Sequence[Link], images: int, threads: int) -> Step:
    """No window is wholly in the padding."""
    last, line_bytes = links[-1], 0
    for link, reader in itertools.pairwise(links):
        line_bytes = (line_bytes + link.line_bytes) * reader.slide.stride
    band_lines = minimum(derived(_band_lines, line_bytes, last.line_rows, last.lines, threads, least=1), last.lines)
    heights = [band_lines]
    for link, reader in zip(links[-2::-1], links[::-1], strict=False):
        heights.insert(0, minimum((heights[0] - 1) * reader.slide.stride + reader.slide.span, link.lines))
    steps = [link.step(Span(0, height * link.line_rows)) for link, height in zip(links, heights, strict=True)]

    records = [Ref.record(step.arguments) for step in steps]
    reached = sorted({0, BOUND_RECORDS}.union(*[record.reaches for record in records]))
    words = [words_in(step.arguments) for step in steps]
    own = _Scratch(
        buffers=(reached[-1] - reached[0] + 1) * I64.size,
        progress=len(links) * _PROGRESS_WORDS * I64.size,
        record=max(words) * I64.size,
        member=CACHE_LINE + largest([step.scratch_bytes for step in steps]),
    )
    # A step may read a few bytes past its last row.
    bands = [(height * x.line_bytes + CACHE_LINE) * bool(x.passes_on) for x, height in zip(links, heights, strict=True)]
    buffers_at, *offsets, end = scratch_offsets([*own, *bands])
    members = [
        _Member(
            Ref.code(step.kernel), record, count, step.tasks, link.slide.span, link.slide.stride, link.slide.padding[0],
            link.lines, link.line_rows, link.line_bytes, link.passes_on.buffer if link.passes_on else 0, band_at,
        )
        for link, step, record, count, band_at in zip(links, steps, records, words, offsets[3:], strict=True)
    ]  # fmt: skip
    image_bands, band_products = ceil_div(last.lines, band_lines), sum([step.products for step in steps])
    task_bands = minimum(
        task_size(images * image_bands, band_products + line_bytes * band_lines, 32, threads), image_bands
    )
    image_tasks = ceil_div(image_bands, task_bands)
    arguments = _Arguments(
        Ref.record(members), len(members), Ref.record(reached), len(reached), band_lines, task_bands * band_lines,
        image_tasks, _Scratch(buffers_at - reached[0] * I64.size, *offsets[:3]),
    )  # fmt: skip
    products = sum([x.products // height * link.lines for x, height, link in zip(steps, heights, links, strict=True)])
    weight_bytes = sum([step.weight_bytes for step in steps])
    return Step(RunBands(isa), arguments, images * image_tasks, end, images * products, weight_bytes)


def _band_lines(line_bytes: int, line_rows: int, lines: int, threads: int) -> int:
    """An even number, since a depthwise convolution takes two at a time, and evened out over the threads."""
    most = max(_BAND_BYTES // max(line_bytes, 1), ceil_div(_MIN_BAND_ROWS, max(line_rows, 1)), 1)
    return max(round_up(ceil_div(lines, round_up(max(ceil_div(lines, most), 1), threads)), 2), 2)
