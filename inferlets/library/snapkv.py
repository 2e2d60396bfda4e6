"""Continue a long text from only the KV that its end attends to: SnapKV (Li et al., 2024).

The last tokens vote with their attention, the votes are smoothed so that neighbours stay together,
and the rest of the cache is dropped. The paper chooses for each head; here a token's KV stays or
goes whole. Returns the continuation, and the indices of the tokens that were kept.
"""

from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument

VOTERS, REACH = 32, 2


async def main(
    prompt: Annotated[str, "the text to continue, with any question at its end"],
    budget: Annotated[int, "how many of its tokens are kept"] = 256,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
) -> dict[str, Any]:
    if budget < 4:
        raise InvalidArgument(f"budget is {budget}, but must be 4 or more.")
    context, voters = Context(), min(VOTERS, budget // 4)
    if "compact" not in context.model.capabilities:
        name = context.model.name
        raise InvalidArgument(f"{name} has recurrent layers, which can't drop tokens.")
    tokens = context.encode(prompt)
    kept, older = list(range(len(tokens))), len(tokens) - voters
    context.append(tokens)

    if len(tokens) > budget:
        result = await context.forward(readouts=range(-voters, 0), attention=True)
        rows = [(readout.attention or [])[:older] for readout in result]
        votes = [sum(column) for column in zip(*rows, strict=True)]
        ranked = sorted(range(older), key=lambda i: -sum(votes[max(0, i - REACH) : i + REACH + 1]))
        kept = sorted(ranked[: budget - voters]) + kept[older:]
        await context.compact(kept)
    return {"text": (await context.generate(max_tokens)).text, "kept": kept}
