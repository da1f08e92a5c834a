"""A real Dask scheduler and workers on loopback, each in a process of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

# Dask serves health checks over HTTP even with no dashboard.
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}

    def start(self, name, program, *words, **environment):
        paths = os.pathsep.join(filter(None, (str(Path(__file__).parent.parent), os.getenv("PYTHONPATH"))))
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *map(str, words)],
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(self.folder)} | environment,
                stdout=log,
                stderr=log,
            )

    def add_worker(self, name, *words):
        """Each has an empty cache of its own."""
        options = ("--name", name, "--nthreads", 1, "--no-nanny", *words)
        self.start(name, "worker", self.address, *options, KIMECTL_CACHE=str(self.folder / name))
        wait_until(lambda: name in self.workers())

    def workers(self):
        known = self.client.scheduler_info(n_workers=-1)["workers"]
        return {worker["name"]: address for address, worker in known.items()}

    def kill(self, name):
        with self.processes.pop(name) as process:
            process.kill()


@contextmanager
def running_cluster(folder):
    from distributed import Client

    cluster, file = Cluster(folder), folder / "scheduler.json"
    try:
        cluster.start("scheduler", "scheduler", "--port", 0, "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("\n}"))
        cluster.address = json.loads(file.read_text())["address"]
        with Client(cluster.address, set_as_default=False) as cluster.client:
            yield cluster
    finally:
        for name in list(cluster.processes):
            cluster.kill(name)
