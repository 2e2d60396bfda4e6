"""Give the likeliest tokens, with their log-probabilities, at each place in a text."""

from tartlet_sdk import Context


async def main(tokens: list[int], top: int) -> list:
    steps = await Context().append(tokens[:1]).score(tokens[1:], top=top)
    return [step.top for step in steps]
