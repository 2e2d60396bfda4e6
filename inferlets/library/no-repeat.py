"""Answer without repeating a phrase, by one of two rules, each a hook.

- dry (p-e-w, 2024) lowers a token that would extend a repetition of `n` tokens or more, by an
  amount that grows exponentially with its length. Lines, quotes and names end a repetition.
- n-gram (Paulus et al., 2018) bans a token that would complete a run of `n` that has come before.
"""

from typing import Annotated, Any, Literal

from tartlet_sdk import Context, Hook, InvalidArgument, Sampler, emit, xp

LONGEST = 32  # A longer repetition counts as this long. Its penalty is then in the millions.


def dry(at: Any, n: int, window: int, breakers: list[int], multiplier: float = 0.8) -> Any:
    tokens = at.recent(window)
    is_breaker = xp.any(tokens[:, None] == [-1, *breakers], axis=1)
    padded = xp.concat([xp.full(LONGEST, -1), xp.where(is_breaker, -1, tokens)])
    # Each row has the tokens before one token of the window, the nearest first. So has `ending`.
    before = padded[xp.arange(window)[:, None] + xp.arange(LONGEST - 1, -1, -1)]
    ending = padded[::-1][:LONGEST]
    same = before == xp.where(ending < 0, -2, ending)
    length = xp.where(xp.all(same, axis=1), LONGEST, xp.argmin(same, axis=1))
    penalties = xp.where((length >= n) & ~is_breaker, multiplier * 1.75 ** (length - n), 0)
    return at.logits - xp.maximum(xp.scatter_max(len(at.logits), tokens, penalties), 0)


def n_gram(at: Any, n: int, window: int) -> Any:
    tokens = at.recent(window + n - 1)
    repeats = tokens[:window] >= 0
    for k in range(n - 1):
        repeats &= tokens[k : window + k] == tokens[window + k]
    banned = xp.scatter_max(len(at.logits), tokens[n - 1 :], repeats) > 0
    return xp.where(banned, -xp.inf, at.logits)


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    rule: Annotated[Literal["dry", "n-gram"], "how to keep it from repeating"] = "dry",
    n: Annotated[int, "the length of a repetition that counts, up to 32"] = 3,
    window: Annotated[int, "how many tokens back it looks"] = 512,
    max_tokens: Annotated[int, "the most tokens in the answer"] = 256,
    temperature: Annotated[float, "0 picks the likeliest token"] = 0.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> str:
    if not 1 <= n <= LONGEST or window < 1:
        raise InvalidArgument(f"n must be from 1 to {LONGEST}, and window 1 or more.")
    context = Context().extend(messages, prompt)
    if rule == "dry":
        breakers = [context.model.tokenizer.tokenize(f"a{mark}")[-1] for mark in '\n:"*']
        context.set_hooks([Hook.logits(dry, n=n, window=window, breakers=breakers)])
    else:
        context.set_hooks([Hook.logits(n_gram, n=n, window=window)])
    stream = context.stream(max_tokens, sampler=Sampler(temperature, seed=seed))
    async for step in stream:
        if step.text:
            emit(step.text)
    return stream.reply.text
