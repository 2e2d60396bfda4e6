"""`tartlet bench`."""

import argparse
import asyncio
import json
import math
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from tartlet.cli.options import add_command, add_server, add_settings, checked, chosen_daemon
from tartlet.client.asynchronous import AsyncClient
from tartlet.client.output import print_table
from tartlet.config import LISTENING, whole
from tartlet.errors import TartletError

GUEST = Path(__file__).with_name("bench_guest.py")
Times = list[float]  # When a request was sent, and when each of its tokens arrived.


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "bench", bench)
    add_server(parser, "measure this daemon, rather than a private one")
    levels = checked(lambda text: [whole(1, 1024)(part) for part in text.split(",")])
    parser.add_argument(
        "--concurrency",
        metavar="N,N,...",
        type=levels,
        default=[1, 4, 16],
        help="streams at a time (default: 1,4,16)",
    )
    for name, low, default, help in (
        ("--prompt-tokens", 1, 64, "in each prompt"),
        ("--max-tokens", 2, 64, "in each answer"),
        ("--rounds", 1, 2, "requests in a row for each stream"),
        ("--long-prompt", 0, 4000, "tokens to read beside the streams of a last row; 0 for none"),
    ):
        help = f"{help} (default: {default})"
        parser.add_argument(name, metavar="N", type=checked(whole(low)), default=default, help=help)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    add_settings(parser, leave_out=LISTENING)


def bench(options: argparse.Namespace) -> None:
    """Measure throughput and latency against concurrency."""
    with chosen_daemon(options, load_models=True) as client:
        load = _Load(AsyncClient(client.url, client.api_key), client._ref(GUEST), options)
        rows = asyncio.run(load.measure())
    if options.json:
        return print(json.dumps({"rows": rows}))
    header = ["STREAMS", "TOKENS/S", "FIRST TOKEN MS", "P99", "PER TOKEN MS", "P99", ""]
    print_table(header, map(_cells, rows))


def _cells(row: dict[str, Any]) -> list[Any]:
    times = [
        f"{row[kind][p]:.1f}" for kind in ("first_token_ms", "per_token_ms") for p in row[kind]
    ]
    note = f"while {row['long_prompt']:,} tokens are read" if row["long_prompt"] else ""
    return [row["concurrency"], f"{row['tokens_per_second']:.1f}", *times, note]


class _Load:
    """All times are the client's, so they include HTTP and the launch of each guest."""

    def __init__(self, client: AsyncClient, ref: str, options: argparse.Namespace) -> None:
        self._client = client
        self._ref = ref
        self._options = options
        if options.server and options.model:
            self._client = client.options(model=options.model[0])

    async def measure(self) -> list[dict[str, Any]]:
        options = self._options
        rows = []
        async with self._client:
            await self._request(options.prompt_tokens, 2)  # Waits for the model, and warms up.
            for streams in options.concurrency:
                print(f"measuring {streams} at a time", file=sys.stderr)
                rows.append(await self._level(streams))
            if tokens := options.long_prompt:
                print(f"measuring beside a prompt of {tokens:,} tokens", file=sys.stderr)
                try:
                    streams = min(4, max(options.concurrency))
                    rows.append(await self._beside_long_prompt(streams, tokens))
                except TartletError as error:
                    if error.kind not in ("context-full", "out-of-memory"):
                        raise
                    print("it does not fit: lower --long-prompt.", file=sys.stderr)
        return rows

    async def _request(self, prompt: int, count: int, times: Times | None = None) -> Times:
        times = [] if times is None else times
        times.append(time.perf_counter())
        run = await self._client.launch(self._ref, prompt_tokens=prompt, max_tokens=count)
        async with run:
            async for _ in run:
                times.append(time.perf_counter())
        return times

    async def _level(self, streams: int) -> dict[str, Any]:
        options = self._options

        async def stream() -> list[Times]:
            sizes = options.prompt_tokens, options.max_tokens
            return [await self._request(*sizes) for _ in range(options.rounds)]

        requests = [
            t for each in await asyncio.gather(*(stream() for _ in range(streams))) for t in each
        ]
        seconds = max(times[-1] for times in requests) - min(times[0] for times in requests)
        arrivals = [times[1:] for times in requests]
        rate = sum(len(times) - 1 for times in requests) / seconds
        return _row(streams, rate, [times[1] - times[0] for times in requests], arrivals)

    async def _beside_long_prompt(self, streams: int, tokens: int) -> dict[str, Any]:
        """The first token is the long prompt's. The other figures are the streams' meanwhile."""
        running: list[Times] = [[] for _ in range(streams)]
        sizes = self._options.prompt_tokens, tokens
        tasks = [asyncio.create_task(self._request(*sizes, times)) for times in running]
        try:
            while any(len(times) < 2 for times in running):
                for task in (await asyncio.wait(tasks, timeout=0.01))[0]:
                    task.result()
            sent, answered = await self._request(tokens, 1)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        during = [[t for t in times if sent < t < answered] for times in running]
        arrivals = [[sent, *times, answered] for times in during]
        rate = sum(map(len, during)) / (answered - sent)
        return _row(streams, rate, [answered - sent], arrivals) | {"long_prompt": tokens}


def _row(streams: int, rate: float, firsts: list[float], arrivals: list[Times]) -> dict[str, Any]:
    """A fast model's tokens come several at a time, so the median is of each request's mean."""
    gaps = [b - a for times in arrivals for a, b in pairwise(times)]
    means = [(times[-1] - times[0]) / (len(times) - 1) for times in arrivals]
    return {
        "concurrency": streams,
        "long_prompt": 0,
        "tokens_per_second": rate,
        "first_token_ms": {"median": _ms(firsts, 0.5), "p99": _ms(firsts, 0.99)},
        "per_token_ms": {"median": _ms(means, 0.5), "p99": _ms(gaps, 0.99)},
    }


def _ms(seconds: list[float], quantile: float) -> float:
    return sorted(seconds)[math.ceil(len(seconds) * quantile) - 1] * 1e3
