"""Prints the seconds that HyperQueue takes for this many jobs of `true`."""

import signal
import sys
import tempfile
import time

from hyperqueue import Job, LocalCluster  # type: ignore[import-not-found]
from hyperqueue.cluster import WorkerConfig  # type: ignore[import-not-found]


def main(count: int) -> None:
    signal.alarm(60)
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(directory, WorkerConfig(cores=8)) as cluster,
    ):
        client = cluster.client()
        begun = time.perf_counter()
        submitted = []
        for _ in range(count):
            job = Job()
            job.program(["true"], stdout=None, stderr=None)
            submitted.append(client.submit(job))
        client.wait_for_jobs(submitted)
        print(time.perf_counter() - begun)


main(int(sys.argv[1]))
