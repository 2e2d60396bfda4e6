"""Find where a model holds a fact, by activation patching (Meng et al., 2022).

Two prompts of equal length have different answers. While the model reads the corrupted one, one
layer's output at one token is replaced by the clean prompt's. `recovered[layer][token]` says how
much of the clean answer's lead over the other that restores: 0 is none, and 1 is all of it.
"""

import asyncio
from typing import Annotated, Any

from tartlet_sdk import Array, Context, Hook, InvalidArgument, xp


def keep(at: Any, name: str) -> None:
    at.record(**{name: at.hidden})


def patch(at: Any, index: int, vector: Array) -> Any:
    return xp.where(at.index == index, vector, at.hidden)


async def main(
    clean: Annotated[str, "a prompt, such as 'The capital of France is'"],
    corrupted: Annotated[str, "one with as many tokens, such as 'The capital of Italy is'"],
    answer: Annotated[str, "what follows the clean prompt, such as ' Paris'"],
    other: Annotated[str, "what follows the corrupted one, such as ' Rome'"],
) -> dict[str, Any]:
    model = Context().model
    good, bad = (Context().encode(text) for text in (clean, corrupted))
    if len(good) != len(bad) or not (good and answer and other):
        lengths = f"{len(good)} and {len(bad)}"
        raise InvalidArgument(f"give two answers, and prompts of as many tokens, not {lengths}.")
    targets = [Context().append(good).encode(text)[0] for text in (answer, other)]

    async def lead(tokens: list[int], hooks: list[Hook]) -> float:
        with Context(hooks=hooks) as context:
            (readout,) = await context.forward(tokens, targets=[targets])
        ours, theirs = readout.target_logprobs or []
        return ours - theirs

    most, least = await asyncio.gather(lead(good, []), lead(bad, []))
    if most == least:
        raise InvalidArgument("both prompts favour the answers alike, so there is nothing to find.")
    keepers = [Hook.residual(k, keep, name=str(k)) for k in range(model.layers)]
    states = await Context(hooks=keepers).forward(good, readouts=range(len(good)))
    recovered = []
    for k in range(model.layers):
        vectors = enumerate(state.records[str(k)] for state in states)
        hooks = (Hook.residual(k, patch, index=i, vector=vector) for i, vector in vectors)
        leads = await asyncio.gather(*(lead(bad, [hook]) for hook in hooks))
        recovered.append([(each - least) / (most - least) for each in leads])
    return {"tokens": [model.tokenizer.detokenize([t]) for t in bad], "recovered": recovered}
