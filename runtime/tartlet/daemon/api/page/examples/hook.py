"""Watch the model decide, with a hook that runs inside each step.

`lens` is how sure some layers are of the token that the last one favours
(the logit lens), and `margin` its lead. The menu in Forks shows each.
"""

from typing import Any

from tartlet_sdk import Context, Hook, xp


def watch(at: Any, layers: list[int]) -> None:
    logits, tokens = xp.top_k(at.logits, 2)
    states = xp.stack([at.layer(k) for k in layers])
    by_layer = xp.softmax(at.unembed(states))
    at.record(lens=by_layer[:, tokens[0]], margin=logits[0] - logits[1])


async def main(prompt: str = "Name three rivers.", max_tokens: int = 48) -> str:
    context = Context()
    count = context.model.layers
    layers = sorted(range(count - 1, -1, -max(1, count // 12))[:8])
    context.set_hooks([Hook.logits(watch, layers=layers)])
    return (await context.user(prompt).generate(max_tokens)).text
