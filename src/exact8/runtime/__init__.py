"""Runs kernels: their arguments, a program of steps, and the thread pool."""

from .capacity import usable_memory
from .floats import default_floats
from .pool import resolve_threads
from .program import SCRATCH_HEADER, BoundProgram, Program, Rounds, Step, argument, temporary
from .records import CACHE_LINE, Ref, aligned_empty, read
from .slabs import Slabs, weight_memory
from .stopping import RunStoppedError, StopFlag, stoppable

__all__ = [
    "CACHE_LINE", "SCRATCH_HEADER", "BoundProgram", "Program", "Ref", "Rounds", "RunStoppedError", "Slabs", "Step",
    "StopFlag", "aligned_empty", "argument", "default_floats", "read", "resolve_threads", "stoppable", "temporary",
    "usable_memory", "weight_memory",
]  # fmt: skip
