"""Memory that is limited, denied or held, and what users then see."""

import ctypes
import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import run_python

from exact8 import InferenceSession, ModelError, tf
from exact8.frontend import source
from exact8.runtime import BoundProgram, capacity, usable_memory, workspaces

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
GIB = 1 << 30
MODEL = """<ir_version: 9, opset_import: ["": 17]> main (float[n, 1] x, float[1, m] y) => (float[n, 1] z)
    { sums = Add(x, y)  weights = Softmax(sums)  z = ReduceMax<axes = [1]>(weights) }"""


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def feed(rows, columns=1024):
    return {"x": np.zeros((rows, 1), np.float32), "y": np.zeros((1, columns), np.float32)}


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to the memory of each new workspace."""
    references, allocate = [], workspaces.huge_empty
    monkeypatch.setattr(workspaces, "_spares", [])
    monkeypatch.setattr(
        workspaces, "huge_empty", lambda size: references.append(weakref.ref(memory := allocate(size))) or memory
    )
    return references


def held_bytes(allocated):
    return sum(memory().nbytes for memory in allocated if memory() is not None)


def test_workspaces_come_back_after_a_burst_and_go_with_the_session(path, allocated, monkeypatch):
    session, barrier, give_back = (
        InferenceSession(path, threads=1),
        threading.Barrier(6),
        workspaces.Workspace.give_back,
    )
    with monkeypatch.context() as patch, ThreadPoolExecutor(6) as executor:
        patch.setattr(workspaces.Workspace, "give_back", lambda self: (barrier.wait(60), give_back(self)))
        for (z,) in executor.map(session.run, [None] * 6, [feed(7500)] * 6):
            assert (z == 1 / 1024).all()
    assert len(allocated) == 6
    assert workspaces.MAX_KEPT_BYTES <= held_bytes(allocated) <= workspaces.MAX_SPARE_BYTES
    session.run(None, feed(7500))
    assert len(allocated) == 6
    del session
    gc.collect()
    assert held_bytes(allocated) == 0


def test_sessions_share_one_workspace_that_grows(path, allocated):
    first, second = InferenceSession(path), InferenceSession(path)
    for session, rows in [(first, 300), (second, 3000), (first, 3000), (second, 300)]:
        session.run(None, feed(rows))
    assert [memory() is None for memory in allocated] == [True, False]
    del session, second
    gc.collect()
    assert (first.run(None, feed(300))[0] == 1 / 1024).all()


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {}, 64 * GIB),
        ("0::/", {"memory.max": "max\n"}, 64 * GIB),
        ("0::/", {"memory.max": f"{2 * GIB}\n"}, 2 * GIB),
        ("0::/a/b/c", {"a/b/c/memory.max": "max", "a/b/memory.max": 3 * GIB, "a/memory.max": GIB}, GIB),
        ("0::/outside/the/mount", {"memory.max": GIB}, GIB),
        ("3:cpu:/\n2:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, 64 * GIB),
        ("2:memory:/a/b\n0::/", {"memory/a/memory.limit_in_bytes": GIB}, GIB),
    ],
)
def test_a_containers_limit(tmp_path, monkeypatch, membership, files, limit):
    monkeypatch.setattr(capacity, "_physical_memory", lambda: 64 * GIB)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert usable_memory(tmp_path) == limit


def test_the_memory_of_a_mocked_windows(tmp_path, monkeypatch):
    def fill(status):
        words = ctypes.cast(status, ctypes.POINTER(ctypes.c_uint64))
        words[1] = 12 * GIB
        return words[0] == 64  # The size of MEMORYSTATUSEX, without which the call fails.

    monkeypatch.setattr(capacity, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "WinDLL", lambda _: SimpleNamespace(GlobalMemoryStatusEx=fill), raising=False)
    assert usable_memory(tmp_path) == 12 * GIB


@linux_only
@pytest.mark.parametrize(
    ("cache", "use"),
    [("cold", "exact8.InferenceSession(path)"), ("warm", "exact8.add(*np.ones((2, 1), 'B'))"), ("cold", "main()")],
)
def test_executable_memory_is_denied(path, tmp_path, cache, use):
    prelude = f"""
        import ctypes, sys, numpy as np, exact8
        from exact8.cli import main
        path = {str(path)!r}
        sys.argv = ["exact8", "info", path]
    """
    source = f"""
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            print("unsupported")
            sys.exit()
        try:
            {use}
        except (PermissionError, SystemExit) as error:
            print(error)
    """
    folder = {"EXACT8_CACHE": str(tmp_path / "cache")}
    if cache == "warm":
        run_python(f"{prelude}    {use}", **folder)
    if (printed := run_python(prelude + source, **folder)) == "unsupported":
        pytest.skip("needs Linux 6.3")
    assert "denied executable memory" in printed
    assert "MemoryDenyWriteExecute" in printed
    assert printed.startswith("exact8: error: ") == (use == "main()")


@linux_only
@pytest.mark.parametrize(
    "use",
    [
        "session.run(None, feed(100_000))",
        "session.explain(feed(100_000))",
        "session.run(None, feed(1) | {'x': np.broadcast_to(np.float32(0), (1 << 26, 1))})",
        "exact8.InferenceSession(large)",
        "exact8.InferenceSession(large, memory_map=True)",
        "exact8.tf.QuantizedAdd(column, column.T, 0, 1, 0, 1)",
    ],
)
def test_a_limit_on_address_space(path, tmp_path, use):
    (large := tmp_path / "large.onnx").touch()
    os.truncate(large, GIB)
    source = f"""
        import resource, numpy as np, exact8
        def feed(rows):
            return {{"x": np.zeros((rows, 1), np.float32), "y": np.zeros((1, 1024), np.float32)}}
        session, large = exact8.InferenceSession({str(path)!r}), {str(large)!r}
        column = np.zeros((10_000, 1), np.uint8)
        session.run(None, feed(8))
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20), resource.RLIM_INFINITY))
        try:
            {use}
        except MemoryError as error:
            print(isinstance(error, exact8.ModelError), "memory" in str(error))
        print(session.run(None, feed(8))[0].max() * 1024)
    """
    assert run_python(source) == "True True\n1.0"


@linux_only
def test_llvm_is_not_started_without_room(tmp_path):
    source = """
        import resource, numpy as np, exact8
        exact8.tf.QuantizedRelu(np.uint8([1]), 0, 1)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (4 << 20), resource.RLIM_INFINITY))
        try:
            exact8.tf.QuantizedMatMul(np.uint8([[1]]), np.uint8([[1]]), 0, 1, 0, 1)
        except exact8.ModelError as error:
            print(isinstance(error, MemoryError), "preparing a kernel" in str(error))
    """
    assert run_python(source, EXACT8_CACHE=str(tmp_path)) == "True True"


def fail_to_allocate(*_):
    raise MemoryError


def test_a_failed_allocation_in_external_data(tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(b"\x08\x09")
    (tmp_path / "w.bin").write_bytes(b"1234")
    opened = source.open_source(tmp_path / "m.onnx")
    monkeypatch.setattr(source, "_contents", fail_to_allocate)
    with pytest.raises(MemoryError, match=r"w\.bin.*out of memory") as caught:
        opened.external("w.bin")
    assert isinstance(caught.value, ModelError)


def test_only_its_own_failed_allocation_makes_an_error_a_memory_error(path, monkeypatch):
    session = InferenceSession(path)
    monkeypatch.setattr(BoundProgram, "run", fail_to_allocate)
    try:
        session.run(None, feed(2))
    except MemoryError:
        with pytest.raises(ModelError, match="lacks") as caught:
            session.run(None, {})
    assert not isinstance(caught.value, MemoryError)


@pytest.mark.parametrize("value", [np.int8([1]), np.complex64([1]), "text", None, {}])
def test_a_feed_of_the_wrong_type(value):
    scope = tf.Scope()
    session = scope.compile(scope.add(tf.QuantizedRelu, x := scope.placeholder(np.uint8, [1], "x"), 0, 1))
    for wrong in ({x: value}, {3: np.uint8([1])}, [value]):
        with pytest.raises(ModelError, match="input") as caught:
            session.run(None, wrong)
        assert isinstance(caught.value, TypeError)


def test_a_failed_allocation_while_a_session_is_prepared(path, monkeypatch):
    monkeypatch.setattr("exact8.graph.running.engine.simplify", fail_to_allocate)
    with pytest.raises(MemoryError, match=r"m\.onnx.*out of memory") as caught:
        InferenceSession(path)
    assert isinstance(caught.value, ModelError)
