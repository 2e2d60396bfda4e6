"""Show what each layer would predict after each token: the logit lens (nostalgebraist, 2020).

A layer's output goes through the final norm and the head. The result has, for each token of the
text, every layer's likeliest next token with its probability.
"""

from typing import Annotated, Any

from tartlet_sdk import Context, Hook, xp


def lens(at: Any, layers: list[int]) -> None:
    probabilities = xp.softmax(at.unembed(xp.stack([at.layer(k) for k in layers])))
    at.record(tokens=xp.argmax(probabilities, axis=1), chances=xp.max(probabilities, axis=1))


async def main(
    prompt: Annotated[str, "the text to read"],
    layers: Annotated[list[int] | None, "whose outputs to show, from 0; else all"] = None,
) -> list[dict[str, Any]]:
    context = Context()
    text = context.model.tokenizer.detokenize
    shown = layers or list(range(context.model.layers))
    context.set_hooks([Hook.logits(lens, layers=shown)])
    tokens = context.encode(prompt)
    rows = []
    for token, readout in zip(
        tokens, await context.forward(tokens, readouts=range(len(tokens))), strict=True
    ):
        guesses = zip(shown, readout.records["tokens"], readout.records["chances"], strict=True)
        by_layer = [{"layer": k, "next": text([t]), "probability": p} for k, t, p in guesses]
        rows.append({"token": text([token]), "layers": by_layer})
    return rows
