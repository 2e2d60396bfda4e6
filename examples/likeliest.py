"""Sample several answers from one shared prompt and keep the likeliest."""

import asyncio

from tartlet_sdk import Context, Sampler


async def main(question: str, n: int = 4) -> str:
    context = Context().user(question)
    replies = await asyncio.gather(
        *(context.fork().generate(64, sampler=Sampler(temperature=0.8)) for _ in range(n))
    )
    return max(replies, key=lambda reply: reply.logprob / len(reply.tokens)).text
