"""A session that is interrupted or told to stop."""

import signal
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_same

from exact8 import InferenceSession, ModelError, RunOptions
from exact8.runtime import BoundProgram

_SIDE = 2048


def powers(threads, products=400):
    """With a permutation for `w`, it moves x's columns. It is slow for many rows."""
    nodes = " ".join(f"x{index + 1} = MatMul(x{index}, w)" for index in range(products))
    ports = f"(float[rows, n] x0, float[n, n] w) => (float[rows, n] x{products})"
    return InferenceSession(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> main {ports} {{ {nodes} }}'), threads=threads
    )


def feed(side):
    return {
        "x0": np.arange(side * side, dtype=np.float32).reshape(side, side),
        "w": np.roll(np.eye(side, dtype="f"), 1, 1),
    }


def assert_usable(session, products=400):
    assert_same(session.run(None, feed(7))[0], np.roll(feed(7)["x0"], products, 1))


@pytest.fixture
def during_the_run(monkeypatch):
    """Has another thread act once the program starts. The program must then not finish."""

    def arrange(action):
        run = BoundProgram.run

        def watched(*arguments):
            monkeypatch.undo()
            threading.Timer(0.02, action).start()
            run(*arguments)
            pytest.fail("the run finished")

        monkeypatch.setattr(BoundProgram, "run", watched)

    return arrange


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupt(during_the_run, threads):
    session, previous = powers(threads), signal.signal(signal.SIGINT, signal.default_int_handler)
    during_the_run(lambda: signal.raise_signal(signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, feed(_SIDE))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_usable(session)


@pytest.mark.parametrize("kind", [RunOptions, onnxruntime.RunOptions])
def test_terminate(during_the_run, kind):
    session, options = powers(2), kind()
    during_the_run(lambda: setattr(options, "terminate", True))
    with pytest.raises(ModelError, match="terminate") as caught:
        session.run(None, feed(_SIDE), options)
    assert isinstance(caught.value, RuntimeError)
    assert_usable(session)
