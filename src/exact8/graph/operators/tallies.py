"""Operators that count equal elements, or equal runs of them. They run in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..registry import one_of, operator
from ..same_bits import with_plain_nans
from ..tracing.tensor import FLOAT32, INT64, normalize_axis

_Columns: TypeAlias = dict[tuple[int, ...], int]
"""Where in the result each n-gram is counted."""


@operator("Unique", host=True)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    """All NaNs are equal and come last. The two zeros are equal, and the first that occurs stands for both."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    count, width = x.shape[axis], math.prod(x.shape[:axis] + x.shape[axis + 1 :])
    check_size(INT64, (count, 8 + 2 * width))
    rows = np.moveaxis(x, axis, 0).reshape(count, width)
    order = np.lexsort(rows.T[::-1]) if x.size else np.arange(count)
    before, after, starts_group = rows[order[:-1]], rows[order[1:]], np.ones(count, bool)
    starts_group[1:] = ((before != after) & ((before == before) | (after == after))).any(1)
    firsts, groups = order[starts_group], np.empty(count, INT64)
    groups[order] = starts_group.cumsum() - 1
    if not sorted:
        by_occurrence = firsts.argsort()
        firsts, groups = firsts[by_occurrence], by_occurrence.argsort()[groups]
    return x.take(firsts, axis), firsts.astype(INT64), groups.astype(INT64), np.bincount(groups).astype(INT64)


@operator("TfIdfVectorizer", host=True, checks=[one_of("mode", ("TF", "IDF", "TFIDF"))])
def tf_idf_vectorizer(
    x: Array, *, max_gram_length: int, max_skip_count: int, min_gram_length: int, mode: str,
    ngram_counts: Sequence[int], ngram_indexes: Sequence[int], pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Array:  # fmt: skip
    """N-grams that share a column are counted together, with the weight of the last."""
    if x.dtype.kind != "i" or x.ndim > 2:
        raise TypeError(f"its input must be a vector or a matrix of integers, not {x.dtype} of shape {x.shape}")
    if not 1 <= min_gram_length <= max_gram_length <= len(ngram_counts) or max_skip_count < 0:
        raise ValueError("its gram lengths must rise from 1 to at most the pool's, and its skips not be negative")
    columns, width = _columns_of(pool_int64s, ngram_counts, ngram_indexes), max(ngram_indexes) + 1
    if weights and len(weights) != len(ngram_indexes):
        raise ValueError(f"it has {len(weights)} weights for {len(ngram_indexes)} n-grams")
    rows = np.atleast_2d(x)
    check_size(FLOAT32, (4, len(rows) + 1, width))
    counts, lengths = np.zeros((len(rows), width), FLOAT32), range(min_gram_length, max_gram_length + 1)
    for row, tallies in zip(rows if x.size else (), counts, strict=False):
        found = [columns[gram] for gram in _grams(row.tolist(), lengths, max_skip_count) if gram in columns]
        tallies[:] = np.bincount(np.array(found, np.intp), minlength=width)
    counts = np.sign(counts) if mode == "IDF" else counts
    if mode != "TF" and weights:
        weight_of = dict(zip(ngram_indexes, weights, strict=True))
        counts[:, list(weight_of)] *= np.array(list(weight_of.values()), FLOAT32)
    return with_plain_nans(counts.reshape(*x.shape[:-1], width))


def _columns_of(pool: Sequence[int], starts: Sequence[int], indexes: Sequence[int]) -> _Columns:
    grams: list[tuple[int, ...]] = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts do not mark out whole {length}-grams in a pool of {len(pool)} integers")
        grams += [tuple(pool[at : at + length]) for at in range(start, end, length)]
    if not grams or len(grams) != len(indexes) or min(indexes) < 0:
        raise ValueError(f"ngram_indexes must give a column to each of the pool's {len(grams)} n-grams")
    return dict(zip(grams, indexes, strict=True))


def _grams(tokens: list[int], lengths: range, most_skipped: int) -> Iterator[tuple[int, ...]]:
    for length in lengths[: len(tokens)]:
        widest = 1 if length == 1 else min(most_skipped + 1, (len(tokens) - 1) // (length - 1))
        for step in range(1, widest + 1):
            yield from zip(*(tokens[at * step :] for at in range(length)), strict=False)
