"""TensorFlow, as the benchmarks run it: with oneDNN on, and in another process, since it can crash."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from remote import connect

_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1", "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


class Recipe:
    """Calls to `tf.raw_ops`. An array stands for a constant, quantized if it has 8 bits, and "name:0" for a tensor."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, str, dict[str, Any]]] = []

    def add(self, op: str, name: str, **arguments: Any) -> tuple[str, ...]:
        """The names of its first three outputs, which for a quantized operator are the codes and their range."""
        self.calls.append((op, name, arguments))
        return tuple(f"{name}:{index}" for index in range(3))


def add_python_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", default=sys.executable, help="an interpreter with tensorflow-cpu (default: this)")


def tensorflow(python: str) -> AbstractContextManager[Callable[..., Any]]:
    """Gives a function that calls the named method of `tensorflow_worker.Worker`."""
    return connect(python, "tensorflow_worker.py", _ENVIRONMENT)
