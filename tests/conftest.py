"""What every test shares: a kernel cache of its own, repeatable property tests, the back ends and the command."""

import json
import os
import sys
import tempfile

import backends
import pytest
from hypothesis import HealthCheck, settings

# Before any test imports ONNX Runtime, which otherwise reports usage.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

pytest.register_assert_rewrite("support")

# Fixtures here set up the environment, which examples do not change.
settings.register_profile(
    "exact8",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("exact8"), max_examples=200)
settings.load_profile("exact8")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # An xdist worker inherits the folder through the environment.
        return
    folder, patch = tempfile.TemporaryDirectory(prefix="exact8-tests-"), pytest.MonkeyPatch()
    patch.setenv("EXACT8_CACHE", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(params=backends.BACK_ENDS)
def isa(request, monkeypatch):
    """Runs the test on each back end that this CPU has or can stand in for, and gives its name."""
    backends.use(request.param, monkeypatch)
    return request.param


@pytest.fixture
def command(monkeypatch, capsys):
    """Gives what a command printed, or with `fails` its error."""

    from exact8.cli import main  # Slow to import under emulation.

    def call(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["exact8", *line.split(" ")])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr().out
        if fails:
            assert (printed, stop.value.code[:15]) == ("", "exact8: error: ")
            return stop.value.code
        assert stop.value.code == 0
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in line else printed

    return call
