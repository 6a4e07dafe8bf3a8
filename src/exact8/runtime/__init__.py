"""Runs kernels: their arguments, a program of steps, and the thread pool."""

from .pool import resolve_threads
from .program import SCRATCH_HEADER, WORKSPACE, Program, Step, argument
from .records import CACHE_LINE, Ref, aligned_empty, read

__all__ = [
    "CACHE_LINE", "SCRATCH_HEADER", "WORKSPACE", "Program", "Ref", "Step",
    "aligned_empty", "argument", "read", "resolve_threads",
]  # fmt: skip
