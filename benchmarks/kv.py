"""What reusing KV saves, what a small pool costs, and how the prefix cache scales."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import INFERLETS, alternate, daemon, parse_options, prompts, report, seconds
from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.protocol.layout import PAGE_SIZE

PREFIX = 2000
RUNS = 32
PROMPT = 64
OUTPUT = 64


def first_token(model: str, repeats: int) -> list[dict[str, object]]:
    """From the request to the answer, for a prefix and a new question of eight tokens."""
    # A pool that the warm-up goes through once: memory's first touch is not what is measured.
    with daemon(model, kv_tokens=3 * PREFIX + 256) as client:
        ref, (prefix,) = client.upload(INFERLETS / "first_token.py"), prompts(1, PREFIX)
        client.run(ref, prompt=prefix, save=True)

        def timed(warm: bool, load: bool = False) -> float:
            prompt = (prefix if warm else prompts(1, PREFIX)[0]) + prompts(1, 8)[0]
            runs = []
            elapsed = seconds(
                lambda: runs.append(r := client.launch(ref, prompt=prompt, load=load)) or r.result()
            )
            if runs[0].usage["computed_tokens"] != (8 if warm else PREFIX + 8):
                raise SystemExit(f"unexpected usage: {runs[0].usage}")
            return elapsed * 1e3

        for _ in range(2):
            timed(False)
            timed(True)
        ways = {"cold": (False,), "cached": (True,), "restored": (True, True)}
        times = alternate({name: partial(timed, *way) for name, way in ways.items()}, repeats)
    return [
        {"what": f"ms to first token, {way} prefix", way: times[way], "cold": times["cold"]}
        | {"ratio": times["cold"] / times[way]}
        for way in ("cached", "restored")
    ]


def pressure(model: str, repeats: int) -> dict[str, object]:
    needed = RUNS * (PROMPT + OUTPUT)

    def timed(client, ref: str) -> float:
        def one(prompt: list[int]) -> None:
            run = client.launch(ref, prompt=prompt, count=OUTPUT)
            if len(run.result()) != OUTPUT or run.usage["computed_tokens"] != PROMPT + OUTPUT - 1:
                raise SystemExit(f"a run was cut short, or computed tokens twice: {run.usage}")

        with ThreadPoolExecutor(RUNS) as threads:
            return seconds(lambda: list(threads.map(one, prompts(RUNS, PROMPT))))

    with (
        daemon(model, kv_tokens=needed // 4) as small,
        daemon(model, kv_tokens=2 * needed) as large,
    ):
        clients = {"a quarter of the pool": small, "ample": large}
        ways = {n: partial(timed, c, c.upload(INFERLETS / "decode.py")) for n, c in clients.items()}
        return {"what": f"s for all of {RUNS} runs"} | alternate(ways, repeats)


def scaling(repeats: int) -> dict[str, object]:
    """A full cache: each new prompt is looked up, inserted, and evicts the oldest."""

    def use(pool: Pool, prompt: list[int]) -> None:
        sequence = Sequence(pool, owners[pool], 128, "default")
        sequence.append(prompt)
        sequence.match_prefix()
        for page in sequence.pages:
            if not page.computed:
                pool.allocate(page, sequence.owner, 128)
                page.computed = PAGE_SIZE
        sequence.close()

    def timed(pool: Pool) -> float:
        batch = prompts(200, 256)
        return seconds(lambda: [use(pool, prompt) for prompt in batch * 2]) / (400 * 256) * 1e9

    pools = {f"{pages:,} pages": Pool(None, pages, 0, pages) for pages in (10_000, 100_000)}
    owners = {pool: Owner() for pool in pools.values()}
    for pool in pools.values():
        for prompt in prompts(pool.total // 16, 256):
            use(pool, prompt)
    costs = alternate({name: partial(timed, pool) for name, pool in pools.items()}, 5 * repeats)
    small, large = costs.values()
    return {"what": "ns per token in the cache"} | costs | {"ratio": large / small}


if __name__ == "__main__":
    options = parse_options(__doc__)
    rows = first_token(options.model, options.repeats)
    report(
        [*rows, pressure(options.model, options.repeats), scaling(options.repeats)], options.json
    )
