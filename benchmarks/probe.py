"""Loads and runs one model in a fresh Linux process, and prints its load time and peak memory as JSON.

    python benchmarks/probe.py {exact8,onnxruntime} MODEL FEEDS.npz RUNS [memory_map]

The load includes the first run. Memory is counted from after the imports. In a long series, each run takes a
random corner of the feeds, so that the shapes vary.
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


engine, model, feeds, runs = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3])), int(sys.argv[4])
session_type, random = importlib.import_module(engine).InferenceSession, np.random.default_rng(0)
baseline, start = megabytes("VmRSS"), time.perf_counter()
session = session_type(model, **dict.fromkeys(sys.argv[5:], True))
session.run(None, feeds)
report = {"load": time.perf_counter() - start}
for run in range(runs):
    corner = tuple(slice(random.integers(size) + 1) for size in next(iter(feeds.values())).shape) if runs > 100 else ()
    session.run(None, {name: feed[corner] for name, feed in feeds.items()})
    if run == runs // 10:
        report["early_peak"] = megabytes("VmHWM") - baseline
print(json.dumps(report | {"peak": megabytes("VmHWM") - baseline}))
