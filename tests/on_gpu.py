"""Runs all that needs a GPU within 9 minutes: `tartlet check`, the tests and the quick benchmark.

It needs no network, no make and no model. Tartlet itself need not be installed, but its
dependencies must be, with transformers, peft, hypothesis, pytest, pytest-timeout and pytest-xdist.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 525
PROCESSES = min(6, max(1, (os.cpu_count() or 1) // 2))  # Most of the time goes into compiling.
# The GGUF files are made by llama.cpp's converter, which is a download.
TESTS = "tests/backend -m gpu --ignore=tests/backend/test_gguf.py"
# Python's arguments, and the most seconds, so that a stage that hangs leaves time for the next.
STAGES = {
    "check": ("-m tartlet check --device cuda", 120),
    "tests": (f"-m pytest {TESTS} -n {PROCESSES} -v --tb=short --timeout=120", 210),
    "benchmark": ("benchmarks/gpu.py --quick", SECONDS),
}


def run_stage(arguments, env, seconds):
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # pytest then reports what has failed.
                try:
                    process.wait(4)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def environment(folder):
    """One in which this clone counts as installed."""
    (record := Path(folder, "tartlet-0+clone.dist-info")).mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: tartlet\nVersion: 0+clone\n")
    sources = [str(ROOT / part) for part in ("runtime", "backend", "inferlets")]
    path = [*sources, folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1"}


def main(names):
    if unknown := set(names) - set(STAGES):
        sys.exit(f"there is no stage {min(unknown)!r}. Name none, or some of {', '.join(STAGES)}.")
    deadline, outcomes = time.monotonic() + SECONDS, {}
    with TemporaryDirectory() as folder:
        env = environment(folder)
        for name in names or STAGES:
            print(f"\n== {name} ==", flush=True)
            (arguments, most), began = STAGES[name], time.monotonic()
            seconds = min(SECONDS if len(names) == 1 else most, deadline - began)
            outcomes[name] = run_stage(arguments.split(), env, seconds), time.monotonic() - began
    print()
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name}: {outcome} after {seconds:.0f} s")
    return int(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
