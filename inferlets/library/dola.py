"""Answer by contrasting the last layer with an earlier one: DoLa (Chuang et al., 2024).

At each token, the candidate layer whose prediction differs most from the last layer's, by the
Jensen-Shannon divergence, is subtracted from it. Only tokens that are at least `alpha` times as
likely as the likeliest stay. A layer predicts through the final norm and the head.
"""

from typing import Annotated, Any

from tartlet_sdk import Context, Hook, InvalidArgument, xp


def dola(at: Any, layers: list[int], alpha: float, penalty: float) -> Any:
    mature = at.logprobs
    early = xp.log_softmax(at.unembed(xp.stack([at.layer(k) for k in layers])))
    middle = xp.log((xp.exp(mature) + xp.exp(early)) / 2 + 1e-30)
    divergence = xp.exp(mature) * (mature - middle) + xp.exp(early) * (early - middle)
    chosen = xp.argmax(xp.sum(divergence, axis=1))
    at.record(layer=xp.take(layers, chosen))
    contrast = mature - early[chosen]
    # The penalty follows the contrast, so it can't be the sampler's.
    has_come = xp.scatter_max(len(mature), at.recent(4096), 1) > 0
    penalised = xp.where(contrast > 0, contrast / penalty, contrast * penalty)
    is_plausible = mature >= xp.max(mature) + xp.log(alpha)
    return xp.where(is_plausible, xp.where(has_come, penalised, contrast), -xp.inf)


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    layers: Annotated[list[int] | None, "the candidates; else up to 7 of the upper half"] = None,
    alpha: Annotated[float, "how likely a token must be, beside the likeliest"] = 0.1,
    repetition_penalty: Annotated[float, "for the last 4,096 tokens; 1 is off"] = 1.2,
    max_tokens: Annotated[int, "the most tokens in the answer"] = 256,
) -> dict[str, Any]:
    if not 0 < alpha <= 1 or repetition_penalty <= 0:
        raise InvalidArgument("alpha must be above 0 and at most 1, and the penalty above 0.")
    context = Context().extend(messages, prompt)
    count = context.model.layers
    candidates = layers or list(range((count - 1) // 2, max(1, count - 1), 2))[-7:]
    context.set_hooks(
        [Hook.logits(dola, layers=candidates, alpha=alpha, penalty=repetition_penalty)]
    )
    reply = await context.generate(max_tokens)
    return {"text": reply.text, "layers": [step.records["layer"] for step in reply.steps]}
