"""What one tenant's or one run's load does to another's, and to the throughput of all."""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import tartlet
from harness import INFERLETS, parse_options, prompts, report
from tartlet.daemon.auth.key_file import KeyFile

Row = dict[str, object]
Tenants = dict[str, tartlet.AsyncClient]
SECONDS = 8  # For a rate.


@contextmanager
def served(model: str, *flags: object) -> Iterator[Tenants]:
    with TemporaryDirectory() as data:
        keys = {name: KeyFile(Path(data)).create(name)[1] for name in "ab"}
        words = ["serve", "--port", 0, "--model", model, "--data-dir", data, "--log-level", "error"]
        command = [sys.executable, "-m", "tartlet", *map(str, [*words, *flags])]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().split()[-1]
                for key in keys.values():
                    with tartlet.Client(url, key) as client:
                        client.upload(INFERLETS / "crowd.py")
                yield {name: tartlet.AsyncClient(url, key) for name, key in keys.items()}
            finally:
                process.terminate()


async def ask(client: tartlet.AsyncClient, length: int, count: int) -> float:
    """The seconds of one request, as its client sees them."""
    started = time.perf_counter()
    await client.run("crowd", kind="once", prompt=prompts(1, length)[0], count=count)
    return time.perf_counter() - started


async def median_of(count: int, work: Callable[[], Awaitable[float]], pause: float = 0) -> float:
    found = []
    for number in range(count):
        await asyncio.sleep(pause * (1 + number / count))  # So that it meets any part of a step.
        found.append(await work())
    return statistics.median(found)


@asynccontextmanager
async def crowd(client: tartlet.AsyncClient, runs: int = 1, **args: object) -> AsyncIterator[list]:
    """Enters once all are under way."""
    launched = [await client.launch("crowd", prompt=each, **args) for each in prompts(runs, 8)]
    try:
        for run in launched:
            await anext(aiter(run))
        yield launched
    finally:
        for run in launched:
            await run.cancel()


@asynccontextmanager
async def throughput(client: tartlet.AsyncClient, row: Row) -> AsyncIterator[None]:
    async def computed() -> tuple[int, float]:
        return (await client.status())["models"][0]["computed_tokens"], time.perf_counter()

    tokens, started = await computed()
    yield
    more, ended = await computed()
    row["tokens/s of all"] = (more - tokens) / (ended - started)


async def beside_a_greedy_tenant(tenants: Tenants, repeats: int) -> Row:
    row: Row = {"what": "s for 20 in, 8 out, beside 300 streams"}
    row["alone"] = alone = await median_of(7, lambda: ask(tenants["b"], 20, 8))
    async with crowd(tenants["a"].options(priority=255), 30, kind="streams", count=10):
        await asyncio.sleep(3)
        async with throughput(tenants["a"], row):
            beside = await median_of(2 * repeats + 1, lambda: ask(tenants["b"], 20, 8), 0.7)
    return row | {"beside": beside, "ratio": beside / alone, "at most": 8}


async def beside_short_prompts(tenants: Tenants, repeats: int) -> Row:
    async def keep_asking() -> None:
        while True:
            await ask(client, 100, 4)

    client = tenants["a"]
    row: Row = {"what": "s for 1,500 in, beside 8 clients of 100"}
    row["alone"] = alone = await median_of(repeats, lambda: ask(client, 1500, 1))
    clients = [asyncio.create_task(keep_asking()) for _ in range(8)]
    await asyncio.sleep(2)
    async with throughput(client, row):
        beside = await median_of(repeats, lambda: ask(client, 1500, 1))
    for task in clients:
        task.cancel()
    await asyncio.gather(*clients, return_exceptions=True)
    return row | {"beside": beside, "ratio": beside / alone, "at most": 5}


async def rate(runs: list) -> float:
    """Of these runs' streams together."""

    async def tokens() -> int:
        for run in runs:
            await run.send("count")
        return sum([await anext(aiter(run)) for run in runs])

    before, started = await tokens(), time.perf_counter()
    await asyncio.sleep(SECONDS)
    return (await tokens() - before) / (time.perf_counter() - started)


async def beside_a_point_of_priority(tenants: Tenants, repeats: int) -> Row:
    row: Row = {"what": "tokens/s of 8 runs beside one of 300 streams"}
    rates = []
    for priority in 128, 129:
        client = tenants["a"].options(priority=priority)
        async with (
            crowd(tenants["a"], 8, kind="streams", count=1) as others,
            crowd(client, kind="streams", count=300),
            throughput(client, row),
        ):
            rates.append(await rate(others))
    return row | {
        "at 128": rates[0],
        "at 129": rates[1],
        "slowed by": rates[0] / (rates[1] or 1e-9),
    }


def beside_a_costly_guest(kind: str) -> Callable[[Tenants, int], Awaitable[Row]]:
    async def measure(tenants: Tenants, repeats: int) -> Row:
        async with crowd(tenants["b"], kind="streams", count=1) as plain:
            alone = await rate(plain)
        async with (
            crowd(tenants["a"], kind=kind, count=4),
            crowd(tenants["b"], kind="streams", count=1) as plain,
        ):
            beside = await rate(plain)
        row = {"what": f"tokens/s of a stream beside costly {kind}", "alone": alone}
        return row | {"beside": beside, "slowed by": alone / beside}

    return measure


async def beside_idle_runs(tenants: Tenants, repeats: int) -> Row:
    row: Row = {"what": "s for 20 in, 8 out, with pool and swap full"}
    row["alone"] = await median_of(7, lambda: ask(tenants["b"], 20, 8))
    async with crowd(tenants["a"], 4, kind="idle", count=512):
        pages = (await tenants["b"].status())["models"][0]["pages"]
        if pages["free"] + pages["cached"]:
            raise SystemExit(f"the pool is not full: {pages}")
        try:
            return row | {"beside": await ask(tenants["b"], 20, 8)}
        except tartlet.TartletError as error:
            return row | {"beside": error.kind}


def rows(model: str, repeats: int, quick: bool) -> Iterator[Row]:
    cases = [beside_a_greedy_tenant, beside_short_prompts, beside_a_point_of_priority]
    if not quick:
        cases += map(beside_a_costly_guest, ("grammars", "samplers", "hooks", "bursts"))
    with asyncio.Runner() as runner:
        with served(model) as tenants:
            for case in cases:
                yield runner.run(case(tenants, repeats))
        with served(model, "--kv-tokens", 1024, "--swap-tokens", 1024) as tenants:
            yield runner.run(beside_idle_runs(tenants, repeats))


if __name__ == "__main__":
    options = parse_options(__doc__, quick="without the costly guests")
    report(rows(options.model, options.repeats, options.quick), options.json)
