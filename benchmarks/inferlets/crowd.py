"""The loads of fair.py."""

import asyncio
import time
from contextlib import suppress

from tartlet_sdk import Context, Grammar, Hook, InvalidArgument, Sampler, emit, receive, xp


def churn(at):
    scores = at.logits
    for _ in range(30):
        scores = scores + xp.tanh(xp.cumulative_sum(xp.softmax(scores))) * 1e-3
    return scores


async def main(kind: str, prompt: list[int], count: int) -> None:
    """Unless it is `once`, it says when it is under way, and answers a message with its tokens."""
    root, tokens = Context().append(prompt), 0
    if kind == "once":
        await root.generate(count, ignore_eos=True)
        return
    options = {"ignore_eos": True}
    if kind == "grammars":  # Its lexer grows with each mask, until it is refused and begins anew.
        options["grammar"] = Grammar.regex("(.*[a-m].{20}){300}")
    if kind == "samplers":
        options |= {"sampler": Sampler(1, bias=dict.fromkeys(range(40000), 0.1)), "top": 20000}
    if kind == "hooks":
        root.set_hooks([Hook.logits(churn)])

    async def stream(context: Context) -> None:
        nonlocal tokens
        while True:
            with suppress(InvalidArgument if kind == "grammars" else ()):
                async for _ in context.fork().stream(400, **options):
                    tokens += 1

    async def burst() -> None:
        while True:
            until = time.monotonic() + 0.2
            while time.monotonic() < until:
                pass
            await asyncio.sleep(0.001)

    tasks = []
    if kind == "idle":
        await root.append([7] * (count - len(prompt))).prefill()
    elif kind == "bursts":
        tasks.append(asyncio.create_task(burst()))
    else:
        tasks += [asyncio.create_task(stream(root.fork().append([n]))) for n in range(count)]
        while tokens < count:
            await asyncio.sleep(0.05)
    emit("under way")
    while await receive():
        if failed := next((task for task in tasks if task.done()), None):
            failed.result()
        emit(tokens)
