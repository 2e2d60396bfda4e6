"""The hooks' techniques on transformers: with its own processors, or else in torch."""

import copy
import math
import time
from contextlib import ExitStack

import torch
import transformers
from torch import Tensor


def top_n_sigma(ids: Tensor, scores: Tensor) -> Tensor:
    floor = scores.amax(-1, keepdim=True) - scores.std(-1, keepdim=True)
    return scores.masked_fill(scores < floor, -math.inf)


def xtc(ids: Tensor, scores: Tensor) -> Tensor:
    least = scores.masked_fill(scores.softmax(-1) < 0.1, math.inf).amin(-1, keepdim=True)
    return scores.masked_fill((scores > least) & (torch.rand(len(scores), 1) < 0.5), -math.inf)


def dry(ids: Tensor, scores: Tensor) -> Tensor:
    tokens = ids[:, -512:]
    padded = torch.nn.functional.pad(tokens.masked_fill(tokens == 198, -1), (32, 0), value=-1)
    windows = padded.unfold(1, 32, 1).flip(-1)
    same = (windows[:, :-1] == windows[:, -1:]) & (windows[:, -1:] >= 0)
    length = same.cumprod(-1).sum(-1)
    penalties = 0.8 * 1.75 ** (length - 2) * ((length >= 2) & (tokens != 198))
    return scores - torch.zeros_like(scores).scatter_reduce_(1, tokens, penalties, "amax")


class Mirostat:
    def __init__(self) -> None:
        self._mu = torch.tensor([[10.0]])
        self._kept: Tensor | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._kept is not None:
            logprob = self._kept.gather(1, ids[:, -1:]) - self._kept.logsumexp(-1, keepdim=True)
            self._mu = self._mu - 0.1 * (-logprob / math.log(2) - 5)
        logprobs = scores.log_softmax(-1)
        floor = torch.minimum(-self._mu * math.log(2), logprobs.amax(-1, keepdim=True))
        self._kept = scores.masked_fill(logprobs < floor, -math.inf)
        return self._kept


# From the vocabulary's size to a logits processor.
PROCESSORS = {
    "top_n_sigma": lambda _: top_n_sigma,
    "eta": lambda _: transformers.EtaLogitsWarper(0.001),
    "xtc": lambda _: xtc,
    "mirostat": lambda _: Mirostat(),
    "typical": lambda _: transformers.TypicalLogitsWarper(0.9),
    "dry": lambda _: dry,
    "green-list": lambda size: transformers.WatermarkLogitsProcessor(size, "cpu"),
    "n_gram": lambda _: transformers.NoRepeatNGramLogitsProcessor(3),
}
TECHNIQUES = [*PROCESSORS, "ablation", "ablation of every layer"]


class Peer:
    """Decodes one batch from its KV cache, in the faster precision. The prefill is not timed."""

    @torch.inference_mode()
    def __init__(self, name: str, prompts: list[list[int]]) -> None:
        self._ids = torch.tensor(prompts)
        tried = {}
        for dtype in "float32", "bfloat16":
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype
            ).eval()
            self._cache = self._model(self._ids[:, :-1], logits_to_keep=1).cache
            tried[self.rate(4)] = self._model, self._cache
        self._model, self._cache = tried[max(tried)]

    @torch.inference_mode()
    def rate(self, steps: int, technique: str = "") -> float:
        model, ids, cache = self._model, self._ids, copy.deepcopy(self._cache)
        config = model.config
        process = PROCESSORS.get(technique, lambda _: lambda _, scores: scores)(config.vocab_size)
        direction = torch.full([config.hidden_size], config.hidden_size**-0.5, dtype=model.dtype)
        layers = model.model.layers if technique.startswith("ablation") else []
        with ExitStack() as stack:
            for layer in layers if "every" in technique else layers[len(layers) // 2 :][:1]:
                stack.enter_context(
                    layer.register_forward_hook(
                        lambda _, __, x: x - (x @ direction)[..., None] * direction
                    )
                )
            started = time.perf_counter()
            for _ in range(steps):
                scores = process(ids, model(ids[:, -1:], cache=cache).logits[:, -1].float())
                ids = torch.cat([ids, scores.softmax(-1).multinomial(1)], 1)
        return steps * len(ids) / (time.perf_counter() - started)
