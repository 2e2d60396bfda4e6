"""Decode several streams at once: freely, under a JSON Schema, or token by token in the guest."""

import asyncio
import time
from typing import Literal

from tartlet_sdk import Context, Grammar, Pass, Sampler, Sequence

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 24},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
# Too long to finish, so that every way decodes the same number of tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 32}


async def main(prompts: list[list[int]], count: int, way: Literal["free", "json", "loop"]) -> float:
    """Tokens per second, with the time that the grammar takes to compile."""
    started = time.perf_counter()
    grammar = Grammar.json(SCHEMA) if way == "json" else None

    async def generation(prompt: list[int]) -> int:
        context = Context().append(prompt)
        return len((await context.generate(count, grammar=grammar, ignore_eos=not grammar)).tokens)

    async def loop(prompt: list[int]) -> int:
        step, tokens = Pass(Sequence(), sampler=Sampler(0)), prompt
        for _ in range(count):
            (readout,) = await step.run(tokens)
            tokens = [readout.token]
        return count

    counts = await asyncio.gather(*map(loop if way == "loop" else generation, prompts))
    assert set(counts) == {count}, f"a stream was cut short: {counts}"
    return sum(counts) / (time.perf_counter() - started)
