"""A model that is a Python function."""

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tartlet.errors import invalid
from tartlet.native_host.host import Host
from tartlet.testing._backend import ScriptedLink
from tartlet.testing._sampling import Row
from tartlet.text.codec import Codec
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol import backend_pb2 as pb

Logprobs = Mapping[int | str, float] | Mapping[int, float] | Mapping[str, float] | Sequence[float]
Answers = str | Mapping[str, float]

START = "<|im_start|>"
END = "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# How far below the likeliest token an unnamed one is. No real model rules a token out, and a
# grammar or a `score` may ask for any.
UNLIKELY = 100.0


class ScriptedModel:
    """`script` takes the visible tokens, and gives the log-probabilities of the next one.

    It gives a dict by token or by a token's text, or a number for each token. They are normalised.
    The tokens are the 256 bytes, ChatML's two special tokens, and `words`.
    """

    def __init__(
        self,
        script: Callable[[list[int]], Logprobs],
        *,
        words: Iterable[str] = (),
        name: str = "scripted",
        context_length: int = 4096,
    ) -> None:
        if not callable(script):
            raise invalid("the script must be a function. For a text, use ScriptedModel.answering.")
        if not isinstance(context_length, int) or not 1 <= context_length <= 1 << 20:
            raise invalid(f"context_length is {context_length!r}, but must be from 1 to 1,048,576.")
        tokenizer = _tokenizer(words)
        self.name = name
        self.vocab_size = tokenizer.get_vocab_size()
        self.end_token: int = tokenizer.get_vocab()[END]
        self._script = script
        self._codec = Codec(tokenizer.to_str(), self.vocab_size)
        self._snapshots: dict[str, Any] = {}
        self._info = pb.ModelInfo(
            name=name,
            vocab_size=self.vocab_size,
            context_length=context_length,
            stop_tokens=[self.end_token],
            tokenizer_json=tokenizer.to_str(),
            chat_templates={"default": TEMPLATE},
            special_tokens={"eos_token": END},
            unsupported=dict.fromkeys(
                [Feature.RESIDUAL, Feature.ATTENTION], "a scripted model has no layers"
            ),
        )

    def __repr__(self) -> str:
        return f"<ScriptedModel {self.name!r} of {self.vocab_size:,} tokens>"

    @classmethod
    def answering(
        cls, answer: Answers | Callable[[list[dict[str, str]]], Answers], **options: Any
    ) -> Self:
        """A chat model that gives a text, or one of several in a dict of texts and probabilities.

        `answer` may also be a function from the messages so far to either.
        """

        def script(tokens: list[int]) -> dict[int, float]:
            messages, said = model._conversation(tokens)
            answers = answer(messages) if callable(answer) else answer
            return model._continuations({answers: 1} if isinstance(answers, str) else answers, said)

        model = cls(script, **options)
        return model

    def tokenize(self, text: str) -> list[int]:
        return self._codec.encode(text, special=True)

    def detokenize(self, ids: Sequence[int]) -> str:
        self._codec.check(ids)
        return self._codec.decode(ids)

    @contextmanager
    def _serving(self, host: Host) -> Iterator[None]:
        """On leaving, it raises what the script raised, even if the inferlet has coped with it."""
        link = host.links[self.name] = ScriptedLink(host, self._info, self._row, self._snapshots)
        try:
            yield
        finally:
            if fault := link.stop():
                raise fault from fault.__cause__

    def _row(self, tokens: list[int]) -> Row:
        given: Any = self._script(tokens)
        named = {self._token(k): v for k, v in given.items()} if isinstance(given, Mapping) else {}
        try:
            if named:
                row = np.full(self.vocab_size, max(map(float, named.values())) - UNLIKELY)
                row[list(named)] = list(named.values())
            else:
                row = np.array(given, np.float64)
            if row.shape == (self.vocab_size,) and math.isfinite(row.max()):
                return row
        except (TypeError, ValueError):
            pass
        raise invalid(
            f"the script gave {reprlib.repr(given)}, but must give log-probabilities: a dict such "
            f"as {{'a': 0.0}}, or {self.vocab_size:,} numbers. None may be NaN or +inf."
        )

    def _token(self, key: Any) -> int:
        if isinstance(key, str):
            if len(tokens := self.tokenize(key)) != 1:
                raise invalid(
                    f"the script gave {key!r}, which is not one token. Add it to `words`."
                )
            return tokens[0]
        if not isinstance(key, int | np.integer) or not 0 <= key < self.vocab_size:
            raise invalid(f"the script gave {key!r}, but tokens are 0 to {self.vocab_size - 1:,}.")
        return operator.index(key)

    def _conversation(self, tokens: list[int]) -> tuple[list[dict[str, str]], bytes]:
        """The messages, and what has been said in the last turn."""
        (start,) = self.tokenize(START)
        turns = list[list[bytes]]()
        for token in tokens:
            if token == start:
                turns.append([])
            elif turns:
                turns[-1].append(_ENDED if token == self.end_token else self._codec.pieces[token])
        if not turns:
            raise invalid(
                "ScriptedModel.answering needs a conversation, such as Context().user(...). "
                "For raw text, write a script."
            )
        *closed, (_, _, said) = (b"".join(turn).partition(b"\n") for turn in turns)
        messages = [
            {"role": _text(role), "content": _text(rest.partition(_ENDED)[0])}
            for role, _, rest in closed
        ]
        return messages, said

    def _continuations(self, answers: Mapping[str, float], said: bytes) -> dict[int, float]:
        """A turn that has left all the answers, or finished its own, ends."""
        if not isinstance(answers, Mapping) or not all(
            isinstance(text, str) and isinstance(weight, int | float) and weight >= 0
            for text, weight in answers.items()
        ):
            raise invalid(
                f"the answer is {reprlib.repr(answers)}, but must be a text, or a dict of texts "
                "and their probabilities."
            )
        weights: dict[int, float] = {}
        for text, weight in answers.items():
            if weight and (data := text.encode()).startswith(said):
                token = self._first_token(data[len(said) :])
                weights[token] = weights.get(token, 0) + weight
        return {token: math.log(w) for token, w in weights.items()} or {self.end_token: 0.0}

    def _first_token(self, data: bytes) -> int:
        if not data:
            return self.end_token
        if data[0] >> 6 == 2:  # Within a character.
            return data[0]
        return self._codec.encode(data.decode(), special=False)[0]


_ENDED = b"\xff"  # Stands for the end token: no text has this byte.


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _tokenizer(words: Iterable[str]) -> Tokenizer:
    """A byte's token is its value."""
    listed = list(words)
    if isinstance(words, str) or not all(isinstance(word, str) and word for word in listed):
        raise invalid(f"words is {reprlib.repr(words)}, but must be a list of texts, none empty.")
    listed = [word for word in listed if word not in (START, END)]
    # GPT-2's alphabet: a printable byte stands for itself, and the others follow U+0100.
    hidden = [*range(33), *range(127, 161), 173]
    alphabet = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    spellings = ("".join(alphabet[byte] for byte in word.encode()) for word in listed)
    vocabulary = {
        text: n for n, text in enumerate(dict.fromkeys([*alphabet, START, END, *spellings]))
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    # Not as added tokens, since a grammar takes one like <think> for a special token.
    longest_first = sorted(listed, key=len, reverse=True)
    pattern = "|".join("".join(rf"\x{{{ord(c):x}}}" for c in word) for word in longest_first)
    split = [pre_tokenizers.Split(Regex(pattern), "isolated")] if listed else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    return tokenizer
