"""Signals and stop flags, while kernels compile and while programs run."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from support import run_python

from exact8 import jit
from exact8.jit import I64, Pointer, Value, compiler
from exact8.kernels.base import task_size
from exact8.runtime import Program, Ref, RunStoppedError, Step, argument, read, stoppable

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
STARTED, FINISHED, SPINS = range(3)
TASKS = 1 << 17
NUMBERS = itertools.count()


class Counters(NamedTuple):
    words: Ref


@dataclass(frozen=True)
class Dawdle(jit.Kernel):
    target = jit.Target(jit.host_architecture())

    def emit(self, record: Pointer, buffers: Pointer, task: Value, scratch: Pointer):
        words = read(Counters, record, buffers).words.view(I64)
        (words + STARTED).atomic_add(1)
        spins = jit.Var(0)
        for _ in jit.while_(lambda: spins < (words + SPINS).load_acquire()):
            spins += 1
        (words + FINISHED).atomic_add(1)


@dataclass(frozen=True)
class StoreNumber(jit.Kernel):
    number: int
    target = jit.Target(jit.host_architecture())

    def emit(self, out: Pointer):
        out.view(I64).store(self.number)


class LongRun:
    """It takes about a minute, unless it is hurried."""

    def __init__(self, steps, threads):
        self.words = np.int64([0, 0, 1_000_000])
        self.program = Program([Step(Dawdle(), Counters(argument(0)), TASKS // steps)] * steps, 1, threads).bind()

    def __call__(self):
        self.program.run([self.words])

    def hurry(self, *_):
        self.words[SPINS] = 0

    def once_started(self, action):
        def wait():
            while not self.words[STARTED]:
                time.sleep(0.001)
            action()

        threading.Thread(target=wait, daemon=True).start()

    def assert_stopped_and_usable(self):
        assert 0 < self.words[FINISHED] == self.words[STARTED] < TASKS
        self.words[:] = 0
        self()
        assert self.words.tolist() == [TASKS, TASKS, 0]


@pytest.fixture(params=[(1, 1), (1, 3), (1 << 12, 1), (1 << 12, 3)], ids="{0[0]} steps, {0[1]} threads".format)
def run(request):
    return LongRun(*request.param)


@pytest.fixture
def on_interrupt():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, previous)


def interrupt():
    """In the thread that calls it, as the system may choose any."""
    signal.raise_signal(signal.SIGINT)


def raising(kind):
    def handler(*_):
        raise kind

    return handler


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_a_handler_that_raises_stops_a_run(run, on_interrupt, kind):
    on_interrupt(raising(kind))
    run.once_started(interrupt)
    with pytest.raises(kind):
        run()
    run.assert_stopped_and_usable()


def test_a_handler_that_returns_may_run_programs_and_the_run_finishes(run, on_interrupt):
    inner, seen = LongRun(1, 3), []
    inner.hurry()
    on_interrupt(lambda *_: (seen.append(run.words[FINISHED]), inner(), run.hurry()))
    run.once_started(interrupt)
    run()
    assert seen[0] < TASKS
    assert run.words.tolist() == inner.words.tolist() == [TASKS, TASKS, 0]


@pytest.mark.parametrize("in_main_thread", [True, False])
def test_a_flag_stops_a_run(run, in_main_thread):
    flag = SimpleNamespace(terminate=False)
    run.once_started(lambda: setattr(flag, "terminate", True))
    with ThreadPoolExecutor(1) as executor, pytest.raises(RunStoppedError):
        stoppable(flag, run) if in_main_thread else executor.submit(stoppable, flag, run).result()
    run.assert_stopped_and_usable()


def test_a_flag_stops_a_series_of_short_programs():
    flag, run = SimpleNamespace(terminate=False), LongRun(1, 1)
    run.hurry()
    with pytest.raises(RunStoppedError):
        stoppable(flag, lambda: (run(), setattr(flag, "terminate", True), run()))
    assert run.words[STARTED] == TASKS


def test_another_threads_run_outlasts_an_interrupt_and_a_flag(on_interrupt):
    ours, theirs = LongRun(1, 2), LongRun(1, 2)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(theirs)
        ours.once_started(interrupt)
        with pytest.raises(KeyboardInterrupt):
            ours()
        with pytest.raises(RunStoppedError):
            stoppable(SimpleNamespace(terminate=True), ours)
        theirs.hurry()
        future.result()
    assert theirs.words[FINISHED] == TASKS


def run_with_helpers(source):
    prelude = f"""
        import os, signal, sys, warnings
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from core.test_interrupts import *
    """
    return run_python(prelude + source)


@posix_only
def test_a_child_forked_by_a_handler_does_not_go_on_with_half_a_step():
    source = """
        warnings.simplefilter("ignore", DeprecationWarning)
        run = LongRun(1, 3)
        signal.signal(signal.SIGINT, lambda *_: (os.fork() and os.wait(), run.hurry()))
        run.once_started(interrupt)
        try:
            run()
        except RuntimeError as error:
            print("forked" in str(error), flush=True)
            os._exit(0)
        print(run.words[FINISHED] == TASKS)
    """
    assert run_with_helpers(source) == "True\nTrue"


def stored_by(kernel):
    out = np.int64([-1])
    jit.function(kernel)(out.ctypes.data)
    return out[0]


def test_the_main_thread_runs_none_of_llvmlite(monkeypatch):
    """Not even a finaliser, after a failure."""
    files, broken = set(), StoreNumber(next(NUMBERS))
    gc.collect()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        kernel = StoreNumber(next(NUMBERS))
        assert stored_by(kernel) == kernel.number
        assert kernel.symbol in jit.assembly(kernel)
        jit.host_features()
        monkeypatch.setattr(StoreNumber, "ir", lambda _: "define void @f() { %x = add i8 %x, 1  ret void }")
        with pytest.raises(RuntimeError):
            jit.address(broken)
        gc.collect()
    finally:
        sys.setprofile(None)
    assert compiler.__file__ in files
    assert [file for file in files if "llvmlite" in Path(file).parts] == []


@posix_only
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, RuntimeError])
@pytest.mark.parametrize("stage", ["_cached_object", "_module", "_load"])
def test_a_handler_that_raises_during_compilation(monkeypatch, on_interrupt, stage, kind):
    kernel, proceed, handled = StoreNumber(next(NUMBERS)), getattr(compiler, stage), threading.Event()

    def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        handled.wait(1)
        return proceed(*arguments)

    on_interrupt(raising(kind))
    monkeypatch.setattr(compiler, stage, interrupted)
    with pytest.raises(kind):
        jit.address(kernel)
    handled.set()
    assert stored_by(kernel) == kernel.number


@posix_only
def test_no_interrupt_is_lost_and_none_crashes_at_any_moment_of_compiling():
    source = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + attempt * 4e-5)
                for _ in range(1000):
                    kernel = StoreNumber(next(NUMBERS))
                    assert stored_by(kernel) == kernel.number
                sys.exit("swallowed")
            except KeyboardInterrupt:
                pass
        print(all(stored_by(StoreNumber(number)) == number for number in range(next(NUMBERS))))
    """
    assert run_with_helpers(source) == "True"


@posix_only
def test_kernels_compile_when_no_thread_can_start():
    kernel, previous = StoreNumber(next(NUMBERS)), threading.stack_size(1 << 60)
    try:
        with pytest.raises(RuntimeError, match="can't start"):
            threading.Thread().start()
        assert stored_by(kernel) == kernel.number
    finally:
        threading.stack_size(previous)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_step_of_minutes_has_no_task_of_a_second(threads):
    assert task_size(10**6, 10**6, 1, threads) * 10**6 < 10**9
