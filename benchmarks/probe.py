"""Loads and runs one model in a fresh Linux process, and prints its load time and peak memory as JSON.

    python benchmarks/probe.py {exact8,onnxruntime} MODEL FEEDS.npz [memory_map]

The load includes the first run. Memory is counted from after the imports.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import no_telemetry  # noqa: F401
import numpy as np

RUNS = 3


def probe(
    engine: str, model: Path, feeds: Mapping[str, np.ndarray], environment: Mapping[str, str], *flags: str
) -> dict[str, Any]:
    """Runs this script, and returns its report."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "feeds.npz"), **feeds)
        command = [sys.executable, __file__, engine, model, file, *flags]
        return json.loads(subprocess.check_output(command, env=os.environ | environment))


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Lets two processes compare their outputs' bits."""
    return hashlib.sha256(b"".join(f"{a.dtype}{a.shape}".encode() + a.tobytes() for a in arrays)).hexdigest()


def main() -> None:
    engine, model, file, *flags = sys.argv[1:]
    session_type, feeds = importlib.import_module(engine).InferenceSession, dict(np.load(file))
    baseline, start = megabytes("VmRSS"), time.perf_counter()
    session = session_type(model, **dict.fromkeys(flags, True))
    outputs = session.run(None, feeds)
    load = time.perf_counter() - start
    for _ in range(RUNS):
        session.run(None, feeds)
    print(json.dumps({"load": load, "peak": megabytes("VmHWM") - baseline, "digest": digest(outputs)}))


if __name__ == "__main__":
    main()
