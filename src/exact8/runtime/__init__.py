"""Runs kernels: their arguments, a program of steps, and the thread pool."""

from .arena import physical_memory
from .floats import default_floats
from .pool import resolve_threads
from .program import SCRATCH_HEADER, BoundProgram, Program, Step, argument, temporary
from .records import CACHE_LINE, Ref, aligned_empty, read
from .slabs import Slabs, weight_memory

__all__ = [
    "CACHE_LINE", "SCRATCH_HEADER", "BoundProgram", "Program", "Ref", "Slabs", "Step",
    "aligned_empty", "argument", "default_floats", "physical_memory", "read", "resolve_threads", "temporary",
    "weight_memory",
]  # fmt: skip
