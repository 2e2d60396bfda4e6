"""Continue a text."""

from typing import Annotated

from tartlet_sdk import Context, Sampler, emit


async def main(
    prompt: Annotated[str, "the text to continue"],
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
    temperature: Annotated[float, "0 picks the likeliest token"] = 0.0,
    top_p: Annotated[float, "sample from this much of the probability"] = 1.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
    stop: Annotated[list[str] | None, "end before any of these strings"] = None,
    ignore_eos: Annotated[bool, "go on past the model's end token"] = False,
) -> str:
    sampler = Sampler(temperature, top_p=top_p, seed=seed)
    context = Context().append(prompt)
    stream = context.stream(max_tokens, sampler=sampler, stop=stop, ignore_eos=ignore_eos)
    async for step in stream:
        if step.text:
            emit(step.text)
    return stream.reply.text
