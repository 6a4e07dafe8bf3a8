"""Calls into other processes: one function in a fresh one, or the methods of a long-lived worker."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@contextmanager
def connect(python: str, script: str, environment: Mapping[str, str]) -> Iterator[Callable[..., Any]]:
    """Starts a script of this folder that calls `serve`. Gives a function of a method's name and its arguments."""
    command = [python, Path(__file__).with_name(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment) as peer:

        def ask(method: str, *arguments: object) -> Any:
            try:
                pickle.dump((method, arguments), peer.stdin)
                peer.stdin.flush()
                return pickle.load(peer.stdout)
            except (EOFError, BrokenPipeError):
                sys.exit(f"{script} ended with status {peer.wait()}")

        yield ask


def serve(worker: object) -> None:
    """Answers pickled requests on the standard input, each the name of a method and its arguments."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the worker prints must not reach the answers.
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(worker, method)(*arguments), answers)
        answers.flush()
