"""The host's cost for each decode step, with an executor that only sleeps in place of a GPU.

All else is real: scheduling, packing a graph's inputs, committing, and the frames for the workers.
"""

import gc
import statistics
import time
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch

from harness import alternate, parse_options, prompts, report
from tartlet_backend.engine.connection import Connection
from tartlet_backend.engine.loop import Engine
from tartlet_backend.executor.cuda_graphs import pack
from tartlet_backend.kernels.arrays import TorchArrays
from tartlet_backend.kv.pool import Pool
from tartlet_backend.plan import StepPlan
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.sampling.arrays import RESULT_FIELDS
from tartlet_backend.sampling.reader import Pending
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.scheduler import Scheduler

STEP_SECONDS = 0.002
STEPS = 192
WORKERS = 4


class SleepingExecutor:
    distributions = None

    def __init__(self) -> None:
        self._free_at = 0.0
        self._arrays = TorchArrays(torch.device("cpu"))
        self._results = torch.zeros(Budget.readouts, RESULT_FIELDS)

    def launch(self, plan: StepPlan) -> SimpleNamespace:
        if plan.is_decoding:
            pack(plan, plan.row_count)
        pending = Pending(self._arrays, {"samples": self._results[: len(plan.readouts.rows)]})
        self._free_at = ready = max(self._free_at, time.monotonic()) + STEP_SECONDS
        return SimpleNamespace(
            read_out=lambda masks: None,
            finish=lambda: time.sleep(max(0, ready - time.monotonic())) or pending.finish(),
        )


def host_ms(streams: int, context: int, streamed: bool = False) -> float:
    """The mean CPU time of the engine's thread, so steps that begin a new page count too."""
    total = STEPS + 32
    pages = streams * ((context + total) // PAGE_SIZE + 1)
    # All prompts are read in one step, so that all streams then decode together.
    scheduler = Scheduler(Pool(None, pages, 0, pages), Budget(streams * context), None)
    engine = Engine(scheduler, SleepingExecutor(), None, None, overlap=True)
    frames = []
    engine.connections += [Connection(engine, frames.append) for _ in range(WORKERS)]
    generate = {"max_tokens": total, "credit": total, "report_every": 0 if streamed else 64}
    for n, prompt in enumerate(prompts(streams, context)):
        commands = [
            {"open_run": {"run": n, "priority": 128, "tenant": "default"}},
            {"create": {"sequence": n, "run": n}},
            {"append": {"sequence": n, "tokens": prompt}},
            {"forward": {"id": n, "sequence": n, "sampler": {}, "generate": generate}},
        ]
        engine.connections[n % WORKERS].apply(pb.Commands(commands=commands))
    gc.freeze()  # As a backend does.
    costs = []
    busy = True
    while busy:
        started = time.thread_time()
        busy = engine.step()
        engine.report(idle=not busy)
        costs.append(time.thread_time() - started)
    gc.unfreeze()
    if sum(len(p.tokens) for frame in frames for p in frame.progress) != streams * total:
        raise SystemExit("tokens are missing")
    return statistics.mean(costs[24 : 24 + STEPS]) * 1e3


def rows(repeats: int) -> Iterator[dict[str, object]]:
    for streams, context in (1, 256), (64, 256), (256, 256), (64, 8192):
        ways = {"batched": False, "streamed": True}
        runs = {way: partial(host_ms, streams, context, streamed) for way, streamed in ways.items()}
        yield {"what": f"host ms for each step, {streams} at {context}"} | alternate(runs, repeats)


if __name__ == "__main__":
    options = parse_options(__doc__)
    report(rows(options.repeats), options.json)
