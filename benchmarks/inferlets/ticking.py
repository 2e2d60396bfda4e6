"""With `streams`, emits at each step of one of them. Otherwise makes one token with an adapter."""

import asyncio

from tartlet_sdk import Context, emit


async def main(streams: int = 0, adapter: str | None = None) -> None:
    async def stream(number: int) -> None:
        while True:
            async for _ in Context().append([1000 + number]).stream(512, ignore_eos=True):
                if not number:
                    emit(0)

    await asyncio.gather(*map(stream, range(streams)))
    await Context(adapter=adapter).append([1000]).generate(1)
