"""The example's job, twice on one cluster. The first worker to reach its second batch kills itself."""

import contextlib
import os
import signal
from pathlib import Path

import dask_batch
import numpy as np
from distributed import Client

import exact8
from exact8.demo.int8_network import model_bytes
from exact8.demo.model import load_digits


class Mortal(exact8.InferenceSession):
    runs = 0

    def __setstate__(self, state):
        super().__setstate__(state)
        with open("loads.log", "a", encoding="utf-8") as log:
            log.write(f"{os.getpid()}\n")

    def run(self, *arguments):
        self.runs += 1
        if self.runs == 2:
            with contextlib.suppress(FileExistsError):
                Path("killed").touch(exist_ok=False)
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return super().run(*arguments)


def main():
    images, _ = load_digits()
    with dask_batch.local_cluster() as cluster, Client(cluster) as client:
        client.register_plugin(dask_batch.Model(Mortal(model_bytes(), threads=1)))
        first_workers = client.run(os.getpid)
        interrupted = dask_batch.all_logits(client, images)
        client.wait_for_workers(dask_batch.WORKERS)
        recovered = dask_batch.all_logits(client, images)
        workers = sorted({*first_workers.values(), *client.run(os.getpid).values()})
    np.savez("results.npz", interrupted=interrupted, recovered=recovered, workers=workers)
