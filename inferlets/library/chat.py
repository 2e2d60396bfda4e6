"""Answer a prompt, or without one, hold a conversation.

In a conversation the KV stays between turns, so each turn computes only its new tokens.
"""

from typing import Annotated

from tartlet_sdk import Context, ContextFull, Sampler, emit, receive


async def main(
    prompt: Annotated[str | None, "without it, each input message gets an answer"] = None,
    system: Annotated[str | None, "the system message"] = None,
    max_tokens: Annotated[int, "the most tokens in one answer"] = 512,
    temperature: Annotated[float, "0 picks the likeliest token"] = 0.0,
    top_p: Annotated[float, "sample from this much of the probability"] = 1.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> str | None:
    sampler = Sampler(temperature, top_p=top_p, seed=seed)
    context = Context() if system is None else Context().system(system)

    async def answer(question: str) -> str:
        stream = context.user(question).stream(max_tokens, sampler=sampler)
        async for step in stream:
            if step.text:
                emit(step.text)
        return stream.reply.text

    if prompt is not None:
        return await answer(prompt)
    while (question := await receive()) is not None:
        if question != "":
            try:
                await answer(question)
            except ContextFull as error:
                emit(f"({error})")
            emit("\n")
    return None
