"""Batch inference on Dask: classify the demo's digits in two worker processes on this machine.

pip install ".[dask]"
python examples/dask_batch.py
"""

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import exact8
from exact8.demo.int8_network import model_bytes
from exact8.demo.model import load_digits

WORKERS = 2
BATCH_SIZE = 64


class Model(WorkerPlugin):
    """Each worker unpickles the session once, and compiles kernels for its own CPU. So does one that joins later, or
    that replaces one that died."""

    name = "exact8-model"

    def __init__(self, session):
        self.session = session


def batch_logits(images):
    (logits,) = get_worker().plugins[Model.name].session.run(None, {"image": images})
    return logits


def all_logits(client, images):
    """The batches travel with their tasks, so Dask can repeat those of a worker that dies."""
    batches = [images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE)]
    return np.concatenate(client.gather(client.map(batch_logits, batches, pure=False)))


def local_cluster():
    """It listens and connects on the loopback address only. Given threads for workers, or no particular host, Dask
    would find this machine's address by connecting a socket to a public DNS server."""
    return LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address=None,
        # Even without a dashboard the scheduler serves HTTP, by default on port 8787.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def main():
    session = exact8.InferenceSession(model_bytes(), threads=1)  # Each worker has one CPU.
    images, labels = load_digits()
    with local_cluster() as cluster, Client(cluster) as client:
        client.register_plugin(Model(session))
        answers = all_logits(client, images).argmax(axis=1)
    print(f"{(answers == labels).sum()} of {len(labels)} digits are right")


if __name__ == "__main__":
    main()
