"""transformers as a reference and as a peer.

The searches are those of `inferlets/searches.py`: the prompt is computed once, the branches share
each batch, and the KV cache is kept and reordered.
"""

import copy

import torch
from torch import Tensor

CHUNK = 1024  # Tokens. In float32, attention on a GPU holds all their scores at once.


@torch.inference_mode()
def logprobs(model, tokens: list[int], last: int) -> Tensor:
    """The distributions from which the last tokens came."""
    ids = torch.tensor([tokens[:-1]], device=model.device)
    cache = None
    while ids.shape[1] - last >= CHUNK:
        cache = model(ids[:, :CHUNK], cache=cache, logits_to_keep=1).cache
        ids = ids[:, CHUNK:]
    return model(ids, cache=cache, logits_to_keep=last).logits[0].float().log_softmax(-1).cpu()


def check_greedy(
    model, prompt: list[int], output: list[int], count: int, who: str, sigmas: float = 0
) -> None:
    """Each token is within rounding of the reference's choice, or of so many deviations below."""
    rows = logprobs(model, prompt + output, len(output))
    gap = (rows.amax(-1) - sigmas * rows.std(-1) - rows[range(len(output)), output]).max()
    if len(output) != count or not gap < 0.5:
        raise SystemExit(f"{who}: {len(output)} of {count} tokens, one {gap:.2f} below the best")


class Branches:
    def __init__(self, model, prompt: list[int]) -> None:
        self._model, self._cache = model, None
        self.tokens, self._computed = torch.tensor([prompt]), 0
        self._logprobs = None

    def next(self) -> Tensor:
        if self._computed < self.tokens.shape[1]:
            new = self.tokens[:, self._computed :]
            output = self._model(new, cache=self._cache, logits_to_keep=1)
            self._cache, self._computed = output.cache, self.tokens.shape[1]
            self._logprobs = output.logits[:, -1].float().log_softmax(-1)
        return self._logprobs

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self.tokens, self._logprobs = self.tokens[rows], self._logprobs[rows]

    def append(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens], 1)

    def sample(self, n: int, count: int) -> Tensor:
        """Each branch becomes n, which each grow. Returns their log-probabilities."""
        self.next()
        self.select(torch.arange(len(self.tokens)).repeat(n))
        total = 0
        for _ in range(count):
            sums = (self.next() / 0.8).softmax(-1).cumsum(-1)  # Faster than `multinomial`.
            tokens = torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:])
            total += self.next().gather(1, tokens)[:, 0]
            self.append(tokens)
        return total


def best_of_n(branches: Branches, n: int, count: int) -> list[int]:
    best = branches.sample(n, count).argmax()
    return branches.tokens[best, -count:].tolist()


def beam_search(branches: Branches, beams: int, count: int) -> list[int]:
    totals = torch.zeros(1)
    for _ in range(count):
        rows = branches.next()
        totals, best = (totals[:, None] + rows).flatten().topk(beams)
        branches.select(best // rows.shape[1])
        branches.append(best[:, None] % rows.shape[1])
    return branches.tokens[0, -count:].tolist()


def tree_of_thought(
    branches: Branches, depth: int, n: int, beams: int, count: int, question: list[int], yes: int
) -> list[int]:
    for _ in range(depth):
        branches.sample(n, count)
        asked = copy.copy(branches)
        asked.append(torch.tensor(question).expand(len(asked.tokens), -1))
        best = asked.next()[:, yes].topk(beams).indices
        branches._cache.crop(branches._computed - asked._computed)
        branches.select(best)
    return branches.tokens[0, -depth * count :].tolist()


@torch.inference_mode()
def search(model, search: str, prompt: list[int], options: dict) -> list[int]:
    return globals()[search](Branches(model, prompt), **options)
