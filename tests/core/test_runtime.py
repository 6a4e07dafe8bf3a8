"""The thread pool, among other threads and processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import THREADS, assert_same, run_python

import exact8
from exact8 import jit
from exact8.runtime import cgroups, pool, resolve_threads, scheduler

from .cases import EXAMPLES, example

PRELUDE = """
        import os, sys, threading, time, warnings
        import numpy as np, exact8
        a = np.ones((600, 256), np.uint8)
        layer = exact8.MatMul().configure(a, a.T)
        def run():
            assert (layer.run(a, threads=3) == 256).all()
        def workers():
            return [thread for thread in threading.enumerate() if thread.name.startswith("exact8")]
        def run_forever():
            while True:
                run()
        run()
"""


def test_concurrent_callers(isa):
    cases = [example(name, rows=300) for name in EXAMPLES]
    jobs = [(case.configure(), case.inputs, case.expected()) for case in cases]

    def run(index):
        layer, inputs, expected = jobs[index // 2 % len(jobs)]
        assert_same(layer.run(*inputs, threads=THREADS[index % 3]), expected)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run, range(300)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_mid_run_gets_its_own_workers():
    source = """
        warnings.simplefilter("ignore", DeprecationWarning)
        threading.Thread(target=run_forever, daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                run()
                os._exit(len(workers()) + exact8.add(a, a).item(0))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="", flush=True)
    """
    assert run_python(PRELUDE + source) == "44444"


@pytest.mark.parametrize(
    "ending",
    ["pass", "import atexit; atexit.register(run)", "threading.Thread(target=run_forever, daemon=True).start()"],
)
def test_the_interpreter_exits_cleanly(ending):
    assert run_python(f"{PRELUDE}        {ending}; run(); print(len(workers()))") == "2"


def test_idle_workers_sleep():
    source = """
        def is_asleep(thread):
            return sys._current_frames()[thread.ident].f_code.co_name == "_wait"
        while not all(map(is_asleep, workers())):
            time.sleep(0.01)
        run()
        print(len(workers()))
    """
    assert run_python(PRELUDE + source) == "2"


def test_a_worker_that_is_dozing_off_still_wakes(monkeypatch):
    """It has left native code and waits for the GIL, which the caller holds until the run starts."""
    entered, may_leave = threading.Semaphore(0), threading.Semaphore(0)
    monkeypatch.setattr(pool, "_spins_in", lambda _: 1)
    monkeypatch.setattr(jit, "function", lambda _: lambda *_: (entered.release(), may_leave.acquire()))
    workers = pool.Pool()
    workers.wake(2)
    assert entered.acquire(timeout=10)
    workers.wake(2)
    may_leave.release()
    assert entered.acquire(timeout=10)


def test_work_gets_done_when_no_thread_can_start():
    source = """
        def refuse(_):
            raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        print((layer.run(a, threads=9) == 256).all())
    """
    assert run_python(PRELUDE + source) == "True"


def test_default_threads(monkeypatch):
    monkeypatch.setenv("EXACT8_THREADS", " 3 ")
    assert (resolve_threads(None), resolve_threads(2)) == (3, 2)
    monkeypatch.setenv("EXACT8_THREADS", "")
    assert 1 <= resolve_threads(None) <= os.cpu_count()


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        (None, {}, []),
        ("0::/", {}, []),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "800 100", "a/cpu.max": "50 100"}, [8, 1]),
        ("0::/outside/the/mount", {"cpu.max": "300 100"}, [3]),
        ("2:cpuset:/\n1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400\n", "cpu/cpu.cfs_period_us": "100\n"}, [4]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("0::/", {"cpu.max": "100 0"}, []),
        ("nonsense\n\n0::/", {"cpu.max": "200 100"}, [2]),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.cpu_quotas(tmp_path)) == quotas


def test_a_worker_stays_until_the_run_ends():
    """Nothing would wake it for the steps that follow a long one."""
    state, work = pool._new_state(), jit.function(scheduler.WorkerLoop(jit.host_architecture()))
    state[scheduler._WANTED_THREADS] = 2
    work(state.ctypes.data, 2, 10, True)
    work(state.ctypes.data, 1, 10, False)
    worker = threading.Thread(target=work, args=(state.ctypes.data, 1, 10, True), daemon=True)
    worker.start()
    worker.join(0.05)
    assert worker.is_alive()
    state[scheduler._WANTED_THREADS] = 0
    worker.join()

    codes = np.ones((300, 300), np.int8)
    exact8.MatMul().configure(codes, codes).run(codes, threads=2)
    assert pool.POOL._state[scheduler._WANTED_THREADS] == 0
