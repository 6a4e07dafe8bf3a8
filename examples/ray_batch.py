"""Batch inference on Ray Data: classify the demo's digits in two worker processes on this machine.

This example is untested: it has never been run. dask_batch.py is the same job, and is tested.

pip install ".[ray]"
python examples/ray_batch.py
"""

import contextlib
import os
import tempfile
from pathlib import Path

# Ray reads these when it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Listen on loopback only, on Linux too.

import ray

import exact8
from exact8.demo.int8_network import model_bytes
from exact8.demo.model import load_digits

WORKERS = 2


class Classify:
    """Each worker unpickles the session once, and compiles kernels for its own CPU."""

    def __init__(self, session):
        self.session = session

    def __call__(self, batch):
        (logits,) = self.session.run(None, {"image": batch["image"]})
        return {"label": batch["label"], "answer": logits.argmax(axis=1)}


@contextlib.contextmanager
def local_ray():
    """Even with usage statistics off, Ray asks the clouds' metadata servers where it is running, unless the home
    folder has a cluster file. So this process and its children get a temporary home with an empty one."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        with ray.init(address="local", num_cpus=WORKERS + 1, include_dashboard=False, _node_ip_address="127.0.0.1"):
            yield


def main():
    session = exact8.InferenceSession(model_bytes(), threads=1)  # Ray gives each worker one CPU.
    images, labels = load_digits()
    with local_ray():
        digits = ray.data.from_items([{"image": x, "label": y} for x, y in zip(images, labels, strict=True)])
        pool = ray.data.ActorPoolStrategy(size=WORKERS)
        rows = digits.map_batches(Classify, fn_constructor_args=[session], batch_size=64, compute=pool).take_all()
    print(f"{sum(row['answer'] == row['label'] for row in rows)} of {len(rows)} digits are right")


if __name__ == "__main__":
    main()
