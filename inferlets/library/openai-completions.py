"""Continue a batch of prompts, several times each: what serves /v1/completions.

Emits pieces of each choice, the last with its finish_reason. With top, a piece has a row for each
token: that token and then the likeliest, each as its bytes in hexadecimal and its log-probability.
Returns the number of tokens in the prompts.
"""

import asyncio
from typing import Annotated, Any

from tartlet_sdk import Context, Grammar, Sampler, Step, emit


async def main(
    prompts: Annotated[list[Any], "texts, or lists of token ids"],
    samplers: Annotated[list[dict[str, Any]], "the arguments of a Sampler, for each choice"],
    options: Annotated[dict[str, Any], "arguments of generate"],
    bias: Annotated[list[Any] | None, "pairs of a token and what is added to its logit"] = None,
    schema: dict[str, Any] | None = None,
    top: int | None = None,
    echo: bool = False,
    stream: bool = False,
    adapter: str | None = None,
    at_once: Annotated[int | None, "the most prompts, and choices, that hold KV"] = None,
) -> int:
    contexts = [Context(adapter=adapter).append(prompt) for prompt in prompts]
    tokenizer = contexts[0].model.tokenizer
    options |= {"top": top or 0, "grammar": None if schema is None else Grammar.json(schema)}
    most = at_once or len(prompts) * len(samplers)
    prompt_turn, choice_turn = asyncio.Semaphore(most), asyncio.Semaphore(most)

    def row(token: int, logprob: float | None, others: list[tuple[int, float]]) -> list[Any]:
        tokens, logprobs = zip((token, logprob), *others, strict=True)
        return list(zip(map(bytes.hex, tokenizer.vocabulary(tokens)), logprobs, strict=True))

    def piece(text: str, steps: list[Step]) -> dict[str, Any]:
        if top is None:
            return {"text": text}
        return {"text": text, "logprobs": [row(s.token, s.logprob, s.top) for s in steps]}

    async def in_turn(turn: asyncio.Semaphore, work: Any, *arguments: Any) -> None:
        async with turn:
            await work(*arguments)

    async def choose(index: int, context: Context, sampler: Sampler) -> None:
        if stream:
            async for step in (steps := context.stream(sampler=sampler, **options)):
                emit(piece(step.text, [step]) | {"index": index})
            reply, rest = steps.reply, piece("", [])
        else:
            reply = await context.generate(sampler=sampler, **options)
            rest = piece(reply.text, [] if top is None else reply.steps)
        context.close()
        emit(rest | {"index": index, "finish_reason": reply.finish_reason})

    async def complete(number: int, context: Context) -> None:
        tokens, first = context.tokens, number * len(samplers)
        if scored := echo and top is not None and bool(tokens):
            context.close()
            context = Context(adapter=adapter).append(tokens[:1])
            echoed = piece("", await context.read(tokens[1:], top=top or 0))
            echoed["logprobs"].insert(0, row(tokens[0], None, []))
        if echo:
            text = prompts[number]
            text = text if isinstance(text, str) else tokenizer.detokenize(text)
            for index in range(first, first + len(samplers)):
                emit((echoed if scored else {}) | {"index": index, "text": text})
        if len(samplers) > 1 and tokens:
            await context.prefill()  # Otherwise each fork would count the cached tokens.
        drawing = [Sampler(bias=dict(bias or ()), count_from=len(tokens), **s) for s in samplers]
        work = [
            in_turn(choice_turn, choose, index, context.fork(), sampler)
            for index, sampler in enumerate(drawing, first)
        ]
        context.close()
        await asyncio.gather(*work)

    length = sum(map(len, contexts))
    await asyncio.gather(*(in_turn(prompt_turn, complete, *each) for each in enumerate(contexts)))
    return length
