"""Rollouts for a trainer: n answers to one question, whose prompt is computed once."""

import asyncio

from tartlet_sdk import Context, Sampler


async def main(
    messages: list[dict],
    n: int,
    adapter: str | None,
    seed: int,
    temperature: float,
    max_tokens: int,
) -> list[dict]:
    root = Context(adapter=adapter).extend(messages)

    async def answer(number: int) -> dict:
        branch = root.fork()
        reply = await branch.generate(max_tokens, sampler=Sampler(temperature, seed=seed + number))
        return branch.rollout(finished=reply.finish_reason == "stop")

    return await asyncio.gather(*map(answer, range(n)))
