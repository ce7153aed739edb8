"""Runs the cluster tests: each file in a private cluster of its own, several side by side.

Most of these tests wait, so three clusters fit on two cores. Arguments choose tests as they do for pytest,
and CLUSTERS sets how many clusters run at once.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from tests import PROJECT

ALSO_ON_OLD_KUBELET = ("tests/e2e/test_handover.py",)
OLD_KUBELET = PROJECT / ".tools/kubelet-1.31/bin/kubelet"
JOB_SECONDS = 900
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")


class Job(NamedTuple):
    title: str
    tests: list[str]
    kubelet: str = "kubelet"


class Result(NamedTuple):
    job: Job
    passed: bool
    output: str
    seconds: float


def collect(arguments):
    command = [*PYTEST, "--collect-only", "-o", "testpaths=tests/e2e", *arguments]
    listing = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        sys.exit(listing.stdout or listing.returncode)
    tests_by_file = defaultdict(list)
    for line in listing.stdout.partition("\n\n")[0].splitlines():
        tests_by_file[line.partition("::")[0]].append(line)
    jobs = []
    # The largest file first, as a guess at the longest.
    for file in sorted(tests_by_file, key=lambda file: -(PROJECT / file).stat().st_size):
        tests = tests_by_file[file] if arguments else [file]
        jobs.append(Job(file, tests))
        if file in ALSO_ON_OLD_KUBELET:
            jobs.append(Job(f"{file} on kubelet 1.31", tests, str(OLD_KUBELET)))
    return jobs


def run(job):
    started = time.monotonic()
    # An interrupt makes pytest say which test was stuck.
    limit = ("timeout", "--signal=INT", "--kill-after=30", str(JOB_SECONDS))
    process = subprocess.run(
        [PROJECT / "scripts/one-node-cluster", *limit, *PYTEST, *job.tests],
        cwd=PROJECT,
        env=os.environ | {"KUBELET": job.kubelet},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    return Result(job, process.returncode == 0, process.stdout, time.monotonic() - started)


def main():
    jobs = collect(sys.argv[1:])
    failed = []
    pool = ThreadPoolExecutor(int(os.environ.get("CLUSTERS", 3)))
    try:
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            result = future.result()
            heading = f"{result.job.title} ({result.seconds:.0f} s)"
            if result.passed:
                print(f"ok    {heading}: {result.output.splitlines()[-1]}", flush=True)
            else:
                print(f"FAIL  {heading}\n{result.output}", flush=True)
                failed.append(result.job.title)
    finally:
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"{len(failed)} of {len(jobs)} failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
