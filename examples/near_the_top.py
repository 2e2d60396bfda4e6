"""Top-n-sigma: sample among the tokens whose logits are near the largest."""

from tartlet_sdk import Context, Hook, Sampler, xp


def near_the_top(at, n):
    floor = xp.max(at.logits) - n * xp.std(at.logprobs)
    return xp.where(at.logits >= floor, at.logits, -xp.inf)


async def main(question: str) -> str:
    context = Context(hooks=[Hook.logits(near_the_top, n=1.0)]).user(question)
    return (await context.generate(64, sampler=Sampler(temperature=2.0))).text
