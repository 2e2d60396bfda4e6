"""Decode a fixed number of tokens, at once or as a stream that is emitted token by token."""

from tartlet_sdk import Context, emit


async def main(prompt: list[int], count: int, streamed: bool = False) -> list[int]:
    context = Context().append(prompt)
    if not streamed:
        return (await context.generate(count, ignore_eos=True)).tokens
    stream = context.stream(count, ignore_eos=True)
    async for step in stream:
        emit(step.text)
    return stream.reply.tokens
