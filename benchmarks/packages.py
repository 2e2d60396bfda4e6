"""The CPU time of launches that import a package, and of plain launches."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import random_model
import tartlet
from harness import INFERLETS, daemon, parse_options, report
from scale import TINY, waiting
from tartlet.sandbox import cache

PACKAGES = ["sympy", "networkx", "jinja2", "lark", "pyparsing", "more-itertools"]
PLAIN_LAUNCHES = 200
JOBS = INFERLETS / "package_jobs.py"
OUTSIDE = """
import asyncio, runpy, sys, time
main, started = runpy.run_path(sys.argv[1])["main"], time.process_time()
asyncio.run(main(sys.argv[2]))
print(time.process_time() - started)
"""


def cpu_seconds(client: tartlet.Client, work: Callable[[], object]) -> float:
    """Of the daemon and its worker, with the guest that then starts ahead of need."""
    worker = psutil.Process(client.status()["workers"][0]["pid"])

    def so_far() -> float:
        time.sleep(0.1)
        return sum(sum(process.cpu_times()[:2]) for process in (worker, worker.parent()))

    before = so_far()
    work()
    return so_far() - before


def plain_rows(client: tartlet.Client, folder: Path) -> list[dict[str, object]]:
    (path := folder / "plain.py").write_text("async def main():\n    return 1\n")
    ref = client.upload(path)

    def launches() -> None:
        for _ in range(PLAIN_LAUNCHES):
            client.run(ref)
            time.sleep(0.05)

    each = cpu_seconds(client, launches) / PLAIN_LAUNCHES
    client.upload(INFERLETS / "load.py")
    return [
        {"what": "ms of CPU for a plain launch", "mean": each * 1e3},
        {"what": "GB with 500 waiting guests", "all processes": waiting(client, 500)[1]},
    ]


def main() -> None:
    options = parse_options(__doc__, model=None, quick="only the plain launches")
    built = cache.interpreter_path()
    with TemporaryDirectory() as name:
        folder = Path(name)
        random_model.make(TINY, folder / "model", "cpu")
        (folder / "cache").mkdir()  # With the sandbox, but no bytecode.
        for path in built.parent.glob(f"{built.name}*"):
            shutil.copy(path, folder / "cache")
        os.environ["TARTLET_CACHE_DIR"] = str(folder / "cache")
        model = options.model or str(folder / "model")
        with daemon(model, workers=1, threads=1, kernels="torch", kv_tokens=1 << 16) as client:
            rows = plain_rows(client, folder)
            for package in [] if options.quick else PACKAGES:
                ref = client.upload(JOBS)
                launch = partial(client.run, ref, package=package)
                first, *later = (cpu_seconds(client, launch) for _ in range(1 + options.repeats))
                times = {"first": first, "second": later[0], "later": statistics.median(later)}
                command = sys.executable, "-c", OUTSIDE, JOBS, package
                times["no sandbox"] = min(float(subprocess.check_output(command)) for _ in range(2))
                rows.append({"what": f"s of CPU for a launch with {package}"} | times)
    report(rows, options.json)


if __name__ == "__main__":
    main()
