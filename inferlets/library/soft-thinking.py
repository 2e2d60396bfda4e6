"""Reason in mixtures of tokens, and then answer: Soft Thinking (Zhang et al., 2025).

While it thinks, the next input is the mean embedding of the `top` likeliest tokens, weighted by
their probabilities. The thought that is shown has the likeliest of each. Thinking ends early once
the entropy has been below `cold` for `patience` tokens in a row, or at the `ending` of a model that
reasons. For any other model, give an ending that asks for the answer.
"""

from typing import Annotated, Any

from tartlet_sdk import Context, Hook, InvalidArgument, xp


def think_softly(at: Any, top: int, temperature: float, cold: float, patience: int) -> None:
    logits = at.logits / temperature
    largest, tokens = xp.top_k(logits, top)
    at.feed(xp.softmax(largest) @ at.embed(tokens))
    streak = xp.where(xp.entropy(logits) < cold, at.past("streak", 1, 0)[0] + 1, 0)
    at.record(streak=streak)
    at.stop(streak >= patience)


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    top: Annotated[int, "how many tokens are mixed"] = 10,
    temperature: Annotated[float, "higher mixes them more evenly"] = 0.6,
    cold: Annotated[float, "the entropy below which it is sure, in nats"] = 0.1,
    patience: Annotated[int, "for how many tokens it must be sure"] = 256,
    ending: Annotated[str, "the text that ends the thought"] = "</think>",
    thinking_tokens: Annotated[int, "the most tokens in the thought"] = 256,
    max_tokens: Annotated[int, "the most tokens in the answer"] = 128,
) -> dict[str, Any]:
    if temperature <= 0:
        raise InvalidArgument(f"temperature is {temperature}, but must be above 0.")
    hook = Hook.logits(think_softly, top=top, temperature=temperature, cold=cold, patience=patience)
    context = Context(hooks=[hook]).extend(messages, prompt)
    thought = await context.generate(thinking_tokens, stop=ending)
    # What ended it was fed as a mixture, or is not there at all.
    shown = max((n for n, step in enumerate(thought.steps, 1) if step.text), default=0)
    context.truncate(len(context) - len(thought.tokens) + shown)
    context.set_hooks([]).append(ending)
    answer = await context.generate(max_tokens)
    return {"thought": thought.text, "stopped_by": thought.stopped_by, "text": answer.text}
