"""Test data, memory with unmapped neighbours, and comparison without tolerance."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import numpy as np

THREADS = (1, 2, 5)


def random_codes(rng, shape, dtype, style="mixed"):
    """Codes that are "uniform", "extreme" (the lowest or the highest) or "mixed"."""
    limits = np.iinfo(dtype)
    uniform = rng.integers(limits.min, limits.max, shape, endpoint=True)
    extreme = rng.choice([limits.min, limits.max], shape)
    share = {"uniform": 0, "mixed": 0.3, "extreme": 1}[style]
    return np.where(rng.random(shape) < share, extreme, uniform).astype(dtype)


def fenced(array, side="end"):
    """A copy that touches an inaccessible page at its "start" or its "end", so that a stray access crashes."""
    if os.name != "posix":
        return array.copy()
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, page if side == "start" else page + size - array.nbytes)
    copy[...] = array
    return copy


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_same(actual, expected):
    """For arrays or tuples of them. Every NaN is the same, but the two zeros differ."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert isinstance(got, np.ndarray)
        np.testing.assert_array_equal(got, wanted, strict=True)
        np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(wanted) & (wanted == 0))


def spoiled(expected, place=np.array):
    """An `out` in which every byte differs from the result's."""
    arrays = [np.asarray(each) for each in as_tuple(expected)]
    out = [place((~each.ravel().view(np.uint8)).view(each.dtype).reshape(each.shape)) for each in arrays]
    return tuple(out) if len(out) > 1 else out[0]


def assert_runs_exactly(layer, inputs, expected):
    """At each thread count, against both kinds of fence, and without changing its inputs."""
    for threads in THREADS:
        for side in ("start", "end"):
            copies = tuple(fenced(array, side) for array in inputs)
            out = spoiled(expected, lambda array: fenced(array, side))
            assert layer.run(*copies, out=out, threads=threads) is out
            assert_same(out, expected)
            assert_same(copies, tuple(inputs))
    assert_same(layer.run(*inputs), expected)


def run_python(source, **environment):
    """Run a script in a new interpreter, which must exit cleanly and silently. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()
