"""Answer with one of six sampling rules, each a hook.

- top-n-sigma (Tang et al., 2024) keeps the logits within `value` deviations of the largest.
- typical (Meister et al., 2023) keeps the mass `value` of the tokens whose surprise is nearest the
  entropy.
- eta (Hewitt et al., 2022) drops tokens below `value`, or below less if the entropy is high.
- xtc (p-e-w, 2024) half of the time drops all tokens of at least `value` but the least likely.
- mirostat, in version 2 (Basu et al., 2021), keeps the mean surprise near `value` bits.
- adaptive (Veličković et al., 2024) sharpens a distribution of more than `value` nats.
"""

import math
from typing import Annotated, Any, Literal

from tartlet_sdk import Context, Hook, InvalidArgument, Sampler, emit, xp


def top_n_sigma(at: Any, n: float = 1.0) -> Any:
    floor = xp.max(at.logits) - n * xp.std(at.logprobs)  # These are finite under any mask.
    return xp.where(at.logits >= floor, at.logits, -xp.inf)


def typical(at: Any, mass: float = 0.9) -> Any:
    logprobs = xp.log_softmax(at.logits / at.temperature)
    distance = xp.abs(logprobs + xp.entropy(logprobs))
    farthest = xp.quantile(distance, mass, weights=xp.exp(logprobs))
    return xp.where(distance <= farthest, at.logits, -xp.inf)


def eta(at: Any, epsilon: float = 0.001) -> Any:
    logprobs = xp.log_softmax(at.logits / at.temperature)
    floor = xp.minimum(xp.log(epsilon), xp.log(epsilon) / 2 - xp.entropy(logprobs))
    return xp.where(logprobs >= xp.minimum(floor, xp.max(logprobs)), at.logits, -xp.inf)


def xtc(at: Any, threshold: float = 0.1, chance: float = 0.5) -> Any:
    least_of_the_top = xp.min(xp.where(xp.softmax(at.logits) >= threshold, at.logits, xp.inf))
    ceiling = xp.where(at.uniform() < chance, least_of_the_top, xp.inf)
    return xp.where(at.logits <= ceiling, at.logits, -xp.inf)


def mirostat(at: Any, tau: float = 5.0, rate: float = 0.1) -> Any:
    mu = at.past("mu", 1, 2 * tau)[0]
    logprobs = xp.log_softmax(at.logits / at.temperature)
    floor = xp.minimum(-mu * math.log(2), xp.max(logprobs))
    _, logprob = yield xp.where(logprobs >= floor, at.logits, -xp.inf)
    at.record(mu=mu - rate * (-logprob / math.log(2) - tau))


def adaptive(at: Any, above: float = 0.5) -> Any:
    h = xp.entropy(at.logits)
    fitted = (((-0.037 * h + 0.481) * h - 2.3) * h + 4.917) * h - 1.791
    return at.logits * xp.where(h > above, xp.maximum(fitted, 1), 1)


# Each with the parameter that `value` sets.
RULES: dict[str, tuple[Any, str]] = {
    "top-n-sigma": (top_n_sigma, "n"),
    "typical": (typical, "mass"),
    "eta": (eta, "epsilon"),
    "xtc": (xtc, "threshold"),
    "mirostat": (mirostat, "tau"),
    "adaptive": (adaptive, "above"),
}
Rule = Literal["top-n-sigma", "typical", "eta", "xtc", "mirostat", "adaptive"]


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    rule: Annotated[Rule, "how to sample"] = "top-n-sigma",
    value: Annotated[float | None, "the rule's parameter; else a usual one"] = None,
    max_tokens: Annotated[int, "the most tokens in the answer"] = 256,
    temperature: Annotated[float, "higher gives more varied text"] = 1.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> str:
    if value is not None and (value < 0 or (value > 1 and rule in ("typical", "eta", "xtc"))):
        raise InvalidArgument(f"value is {value}: none is below 0, and no probability above 1.")
    function, parameter = RULES[rule]
    hook = Hook.logits(function, **({} if value is None else {parameter: value}))
    context = Context(hooks=[hook]).extend(messages, prompt)
    stream = context.stream(max_tokens, sampler=Sampler(temperature, seed=seed))
    async for step in stream:
        if step.text:
            emit(step.text)
    return stream.reply.text
