"""examples/dask_batch.py on two local processes, none of which may use any address but the loopback."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import exact8
from exact8.demo.int8_network import model_bytes
from exact8.demo.model import load_digits

SITE = Path(__file__).with_name("site")
EXAMPLES = Path(__file__).parents[2] / "examples"
GUARDED = "import sitecustomize; sitecustomize.allow_only_loopback; "
"""Another `sitecustomize` that came first would stop the test here, before Dask is imported."""


@pytest.fixture(scope="module")
def expected():
    return exact8.InferenceSession(model_bytes()).run(None, {"image": load_digits()[0]})[0]


def run_guarded(source, folder):
    """What it printed, and the processes that used a socket."""
    path = os.pathsep.join(filter(None, [str(SITE), str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    log = folder / "hosts.log"
    environment = os.environ | {"PYTHONPATH": path, "HOSTS_LOG": str(log), "DASK_TEMPORARY_DIRECTORY": str(folder)}
    command = [sys.executable, "-c", GUARDED + source]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    uses = [line.split(" ") for line in log.read_text(encoding="utf-8").splitlines()]
    assert {host for _, host in uses} == {"127.0.0.1"}
    return done.stdout, {int(process) for process, _ in uses}


def test_the_example(tmp_path, expected):
    source = f"import runpy; runpy.run_path({str(EXAMPLES / 'dask_batch.py')!r}, run_name='__main__')"
    printed, processes = run_guarded(source, tmp_path)
    labels = load_digits()[1]
    assert printed == f"{(expected.argmax(axis=1) == labels).sum()} of {len(labels)} digits are right\n"
    assert len(processes) == 3


def test_a_killed_worker_changes_no_bit_and_each_worker_loads_once(tmp_path, expected):
    _, processes = run_guarded("import dying_worker; dying_worker.main()", tmp_path)
    with np.load(tmp_path / "results.npz") as results:
        for name in ("interrupted", "recovered"):
            assert (results[name].shape, results[name].tobytes()) == (expected.shape, expected.tobytes())
        workers = results["workers"].tolist()
    assert len(workers) == 3
    assert sorted(map(int, (tmp_path / "loads.log").read_text(encoding="utf-8").split())) == workers
    assert processes > set(workers)
