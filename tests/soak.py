"""`make soak`: tenants, one greedy, on a small pool, with cancels, disconnects and kills."""

import argparse
import asyncio
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

import reference
import tartlet
import tiny
from stack import TESTS, assert_nothing_in_use, serve
from tartlet.daemon.auth.key_file import KeyFile

KINDS = "generate", "stream", "pick", "forks", "snapshot", "share", "child", "hide"
NEED_OLD_KV = "share", "child"
CLIENTS = {"greedy": 24, "steady": 3, "small": 1}
POOL_TOKENS, SWAP_TOKENS = 512, 2048
WARM_AT = 0.6  # Of the time.
MOST_GROWTH = 1.05


class Soak:
    def __init__(self, clients, model, seconds, seed, killing):
        self.clients, self.model, self.seconds = clients, model, seconds
        self.client, self.killing = clients["small"], killing
        self.tokens, self.waits = Counter(), {name: [] for name in clients}
        self.random, self.started = random.Random(seed), time.monotonic()
        self.counts, self.kills, self.memory = Counter(), [], {}

    @property
    def progress(self):
        return (time.monotonic() - self.started) / self.seconds

    async def run(self):
        async with asyncio.TaskGroup() as group:
            if self.killing:
                group.create_task(self.kill())
            group.create_task(self.watch_memory())
            for tenant, count in CLIENTS.items():
                for number in range(count):
                    group.create_task(self.use(tenant, number))

    async def use(self, tenant, number):
        draw = self.random
        while self.progress < 1:
            # Few starts, so that the prefix cache has hits.
            prompt = [draw.randrange(3, 6)] * draw.choice([5, 16, 40]) + [draw.randrange(300)] * 9
            kind, count, began = draw.choice(KINDS), draw.choice([1, 10, 60]), time.monotonic()
            fate = draw.choices(["finish", "cancel", "disconnect", "timeout"], [7, 1, 1, 1])[0]
            priority = draw.choice([96, 128, 160])
            if tenant == "greedy":
                priority, count = 255, 60
            timeout = 0.05 if fate == "timeout" else 300
            client = self.clients[tenant].options(priority=priority, timeout=timeout)
            try:
                args = {"kind": kind, "prompt": prompt, "count": count, "name": f"n{number}"}
                async with await client.launch("mixed", **args) as run:
                    if fate in ("cancel", "disconnect"):
                        await asyncio.sleep(draw.uniform(0, 0.1))
                    if fate == "cancel":
                        await run.cancel()
                    if fate != "disconnect":
                        await self.check(run, kind, prompt, count, tenant)
                self.counts[fate] += 1
            except tartlet.TartletError as error:
                self.counts[self.excuse(error, kind, fate, began, tenant)] += 1

    async def check(self, run, kind, prompt, count, tenant):
        streamed, began = [], time.monotonic()
        try:
            async for token in run:
                if not streamed:
                    self.waits[tenant].append((began, time.monotonic() - began))
                streamed.append(token)
        finally:
            check_greedy(self.model, tuple(prompt), tuple(streamed), False)
        for reply in await run.result():
            assert len(reply) == count and streamed in ([], reply), (kind, prompt, reply)
            check_greedy(self.model, tuple(prompt), tuple(reply), kind == "hide")
            self.counts["tokens checked"] += count
            self.tokens[tenant] += count

    def report(self):
        for tenant, waits in self.waits.items():
            calm = [s for at, s in waits if not any(-s < at - t < 15 for _, t in self.kills)]
            print(
                f"{tenant}, clients {CLIENTS[tenant]}: "
                f"{self.tokens[tenant] / self.tokens.total():.0%} of the tokens; its worst wait "
                f"for a stream's first was {max(calm, default=0):.2f} s, or around a kill "
                f"{max(seconds for _, seconds in waits):.2f} s"
            )

    def excuse(self, error, kind, fate, began, tenant):
        # The daemon may notice a death a moment after the next run has begun.
        killed = {what for what, when in self.kills if when > began - 2}
        if (fate, error.kind) in (("cancel", "cancelled"), ("timeout", "timeout")):
            return fate
        if error.kind == "out-of-memory" and tenant == "greedy":
            return "refused to the greedy tenant"
        if "worker" in killed and "worker of this run" in error.message:
            return "lost with a worker"
        if (
            "backend" in killed
            and kind in NEED_OLD_KV
            and error.kind in ("backend-lost", "not-found")
        ):
            return "lost with a backend"
        raise error

    async def kill(self):
        while await asyncio.sleep(self.random.uniform(10, 30), True) and self.progress < 0.97:
            status = await self.client.status()
            # Backends that die too often in a row fail all runs, as they should.
            spared = any(w == "backend" and time.monotonic() - t < 45 for w, t in self.kills)
            if spared or self.random.random() < 0.3:
                what, pid = "worker", self.random.choice(status["workers"])["pid"]
            else:
                what, pid = "backend", status["models"][0]["backend_pid"]
            self.kills.append((what, time.monotonic()))
            self.counts[f"{what}s killed"] += 1
            os.kill(pid, signal.SIGKILL)

    async def watch_memory(self):
        """The least of each period, since guests come and go. With kills, only the daemon's."""
        while await asyncio.sleep(1, True) and self.progress < 1:
            status = await self.client.status()
            assert status["models"][0]["state"] != "failing"
            with suppress(psutil.NoSuchProcess):
                daemon = psutil.Process(status["models"][0]["backend_pid"]).parent()
                sizes = [p.memory_info() for p in (daemon, *daemon.children() * (not self.killing))]
                total, period = sum(s.rss - s.shared for s in sizes) >> 20, int(self.progress * 20)
                self.memory[period] = min(total, self.memory.get(period, total))


@lru_cache(maxsize=50_000)
def check_greedy(model, prompt, tokens, hidden):
    if not tokens:
        return
    whole = [*prompt, *tokens]
    mask = torch.ones(len(whole), len(whole), dtype=torch.bool).tril()
    mask[len(prompt) - 1 :, 1:4] = not hidden
    rows = reference.logprobs(model, whole, mask=mask)[len(prompt) - 1 : -1]
    gaps = rows[:, : len(reference.tokenizer(model))].amax(1) - rows[range(len(tokens)), tokens]
    assert gaps.max() <= reference.TOLERANCE["float32"], f"a wrong token in {tokens} after {prompt}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-kills", action="store_true", help="to watch all processes' memory")
    options = parser.parse_args()
    torch.set_num_threads(1)
    flags = ["--dtype", "float32", "--workers", 2, "--threads", 1, "--log-level", "error"]
    flags += ["--kv-tokens", POOL_TOKENS, "--swap-tokens", SWAP_TOKENS]
    with TemporaryDirectory() as folder:
        model = tiny.make_model(Path(folder, "model"))
        keys = {name: KeyFile(Path(folder, "data")).create(name)[1] for name in CLIENTS}
        with serve("--model", model, "--data-dir", f"{folder}/data", *flags) as (url, _):
            for key in keys.values():
                (client := tartlet.Client(url, key)).upload(TESTS / "guests/mixed.py")
            clients = {name: tartlet.AsyncClient(url, key) for name, key in keys.items()}
            soak = Soak(clients, model, options.minutes * 60, options.seed, not options.no_kills)
            asyncio.run(soak.run())
            time.sleep(6)  # For the shares of cancelled runs to expire.
            assert_nothing_in_use(client)
    soak.report()
    print(dict(soak.counts), "\nMiB, by twentieths of the time:", list(soak.memory.values()))
    warm, last = soak.memory[int(WARM_AT * 20)], soak.memory[19]
    assert last <= MOST_GROWTH * warm, f"memory grew from {warm} to {last} MiB"
    print("no wrong token, no leaked page, and flat memory")


if __name__ == "__main__":
    main()
