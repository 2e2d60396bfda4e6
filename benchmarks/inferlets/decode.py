"""Decode a fixed number of tokens, as a stream that is emitted token by token."""

from tartlet_sdk import Context, emit


async def main(prompt: list[int], count: int) -> list[int]:
    stream = Context().append(prompt).stream(count, ignore_eos=True)
    async for step in stream:
        emit(step.text)
    return stream.reply.tokens
