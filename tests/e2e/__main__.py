"""Runs the cluster tests: several private clusters side by side.

Each file gets a cluster of one node, and each test that uses the `fleet` fixture a cluster of three.
Those in `rendering` get none. A file's API_SERVER_FLAGS, if it has that, go to its API server.
Most of these tests wait, so three clusters fit on two cores. Arguments choose tests as they do for pytest,
and CLUSTERS sets how many clusters run at once.
"""

import io
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import redirect_stdout
from typing import NamedTuple

import pytest

from tests import PROJECT

ALSO_ON_OLD_KUBELET = ("tests/e2e/test_handover.py",)
NEED_NO_CLUSTER = "tests/e2e/rendering/"
OLD_KUBELET = PROJECT / ".tools/kubelet-1.31/bin/kubelet"
JOB_SECONDS = 900
FLAGS = ("-q", "-p", "no:cacheprovider")


class Job(NamedTuple):
    title: str
    tests: list[str]
    kubelet: str = "kubelet"
    nodes: int = 1
    api_server_flags: str = ""


class Result(NamedTuple):
    job: Job
    passed: bool
    output: str
    seconds: float


class Collector:
    """A pytest plugin that keeps the chosen tests."""

    def pytest_collection_finish(self, session):
        self.tests = session.items


def flags_of(test):
    return getattr(test.module, "API_SERVER_FLAGS", "")


def collect(arguments):
    """The jobs, with those that are likely to take longest first, so that none is left to run alone."""
    collector = Collector()
    with redirect_stdout(io.StringIO()) as listing:
        status = pytest.main([*FLAGS, "--collect-only", "-o", "testpaths=tests/e2e", *arguments], [collector])
    if status:
        sys.exit(listing.getvalue())
    jobs = []
    tests_by_file = defaultdict(list)
    for test in collector.tests:
        if "fleet" in test.fixturenames:
            jobs.append(Job(test.nodeid, [test.nodeid], nodes=3, api_server_flags=flags_of(test)))
        else:
            tests_by_file[test.nodeid.partition("::")[0]].append(test)

    def likely_length(file):
        waits = any("default_timings" in test.fixturenames for test in tests_by_file[file])
        return waits or file in ALSO_ON_OLD_KUBELET, (PROJECT / file).stat().st_size

    for file in sorted(tests_by_file, key=likely_length, reverse=True):
        tests = [test.nodeid for test in tests_by_file[file]]
        nodes = 0 if file.startswith(NEED_NO_CLUSTER) else 1
        jobs.append(Job(file, tests, nodes=nodes, api_server_flags=flags_of(tests_by_file[file][0])))
        if file in ALSO_ON_OLD_KUBELET:
            jobs.append(Job(f"{file} on kubelet 1.31", tests, str(OLD_KUBELET)))
    return jobs


def run(job):
    started = time.monotonic()
    # An interrupt makes pytest say which test was stuck.
    limit = ("timeout", "--signal=INT", "--kill-after=30", str(JOB_SECONDS))
    cluster = [PROJECT / "scripts/cluster"] if job.nodes else []
    process = subprocess.run(
        [*cluster, *limit, sys.executable, "-m", "pytest", *FLAGS, *job.tests],
        env=os.environ
        | {"KUBELET": job.kubelet, "NODES": str(job.nodes), "API_SERVER_FLAGS": job.api_server_flags},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    return Result(job, process.returncode == 0, process.stdout, time.monotonic() - started)


def main():
    os.chdir(PROJECT)
    jobs = collect(sys.argv[1:])
    failed = []
    pool = ThreadPoolExecutor(int(os.environ.get("CLUSTERS", 3)))
    try:
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            result = future.result()
            heading = f"{result.job.title} ({result.seconds:.0f} s)"
            if result.passed:
                summaries = [line for line in result.output.splitlines() if " passed" in line]
                print(f"ok    {heading}: {' '.join(summaries)}", flush=True)
            else:
                print(f"FAIL  {heading}\n{result.output}", flush=True)
                failed.append(result.job.title)
    finally:
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"{len(failed)} of {len(jobs)} failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
