"""What the benchmarks share: prompts, alternating measurement, and the report."""

import argparse
import json
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import tartlet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INFERLETS = Path(__file__).parent / "inferlets"
_random = random.Random(0)


def parse_options(
    description: str, model: str | None = MODEL, quick: str = ""
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    if quick:
        parser.add_argument("--quick", action="store_true", help=quick)
    return parser.parse_args()


@contextmanager
def daemon(model: str, **settings: object) -> Iterator[tartlet.Client]:
    with TemporaryDirectory() as data, tartlet.local(model, data_dir=data, **settings) as client:
        yield client


def prompts(count: int, length: int) -> list[list[int]]:
    """Never the same twice, so that no cache helps."""
    return [[_random.randrange(1000, 20000) for _ in range(length)] for _ in range(count)]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_memory(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def alternate(contenders: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of each. They take turns, after a round of warm-up, so noise hits all alike."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(r[name] for r in rounds[1:]) for name in contenders}


def median_ratio(
    ours: Callable[[], float], theirs: Callable[[], float], repeats: int
) -> tuple[tuple[float, float], float]:
    """Both medians, and that of their ratio in each round, which a slow drift leaves alone."""
    rounds = [(ours(), theirs()) for _ in range(repeats + 1)][1:]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    return (first, second), statistics.median(a / b for a, b in rounds)


def report(rows: Iterable[dict[str, object]], as_json: bool) -> None:
    cpu = Path("/proc/cpuinfo")
    lines = cpu.read_text().splitlines() if cpu.exists() else []
    name = next((x.split(": ")[1] for x in lines if "model name" in x), platform.machine())
    machine = f"{name}, {psutil.cpu_count()} cores"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        machine += f", {torch.cuda.get_device_name()}"
    # Each row is shown as it comes, so that a run that is cut short still tells something.
    done, out = [], sys.stderr if as_json else sys.stdout
    print(machine, file=out, flush=True)
    for row in rows:
        done.append(row)
        figures = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
        print(f"{row['what']:<46}", ", ".join(list(figures)[1:]), file=out, flush=True)
    if as_json:
        print(json.dumps({"machine": machine, "rows": done}, indent=2))
