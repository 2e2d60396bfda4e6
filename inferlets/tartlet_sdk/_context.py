"""A token history with its KV, its text and its conversation."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from tartlet_sdk import _check
from tartlet_sdk._chat import Chat, Message
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._model import Model
from tartlet_sdk._pass import Pass
from tartlet_sdk._sampler import Sampler
from tartlet_sdk._sequence import Sequence
from tartlet_sdk._stream import Reply, Step, Stop, Stream


class Context:
    """`template` holds variables for the chat template, such as `enable_thinking` and `tools`."""

    def __init__(
        self, model: Model | str | None = None, template: Mapping[str, Any] | None = None
    ) -> None:
        _check.instance(template or {}, Mapping, "template")
        self._sequence = Sequence(model)
        self._template = copy.deepcopy(dict(template)) if template else {}
        self._chat = Chat()
        self._next: Pass | None = None

    @property
    def model(self) -> Model:
        return self._sequence.model

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, with the assistant's open turn."""
        return [dict(m) for m in self._chat.all_messages(self.model, self._sequence._tokens)]

    def __len__(self) -> int:
        return len(self._sequence)

    def append(self, text_or_ids: str | Iterable[int], special: bool = True) -> Self:
        """Adds raw input. Without `special`, the spelling of a special token stays text."""
        self._sequence.append(self._encode(text_or_ids, special))
        return self

    def system(self, text: str) -> Self:
        return self._add("system", text)

    def user(self, text: str) -> Self:
        return self._add("user", text)

    def assistant(self, text: str, open: bool = False) -> Self:
        """With `open`, the text is the start of an answer that the model continues."""
        if not open:
            return self._add("assistant", text)
        ids = self.model.tokenizer._continue(text, special=False)
        self._advance(None, ids)
        return self

    def tool(self, text: str) -> Self:
        return self._add("tool", text)

    def fork(self) -> Self:
        """A copy-on-write branch. What waits to be computed is computed once for all branches."""
        branch = object.__new__(type(self))
        vars(branch).update(vars(self), _sequence=self._sequence.fork(), _next=None)
        return branch

    def truncate(self, length: int) -> Self:
        """Goes back to the first `length` tokens, and to the conversation as it was then."""
        _check.whole(length, "length", len(self))
        chat = self._chat.truncated(self.model, self._sequence._tokens, length)
        self._sequence.truncate(length)
        self._chat = chat
        return self

    async def prefill(self) -> Self:
        """Computes now what would otherwise wait until it is needed."""
        with self._sequence.fork() as branch:
            await Pass(branch).run()
        return self

    async def generate(
        self,
        max_tokens: int | None = None,
        *,
        sampler: Sampler | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        top: int = 0,
        entropy: bool = False,
    ) -> Reply:
        """Appends a reply, or nothing if it fails or is cancelled. Greedy without a sampler.

        `stop` takes strings and token ids. `top` and `entropy` fill those fields of each step.
        """
        undo = self._open_turn()
        try:
            options = max_tokens, sampler, stop, ignore_eos, top, entropy
            return await Stream(self._sequence, *options, batched=True)._collect()
        except BaseException:
            undo()
            raise

    def stream(
        self,
        max_tokens: int | None = None,
        *,
        sampler: Sampler | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        top: int = 0,
        entropy: bool = False,
    ) -> Stream:
        """Like `generate`, a `Step` at a time. It starts at once."""
        undo = self._open_turn()
        try:
            options = max_tokens, sampler, stop, ignore_eos, top, entropy
            return Stream(self._sequence, *options, batched=False)
        except BaseException:
            undo()
            raise

    async def next(self, top: int = 10) -> list[tuple[int, float]]:
        """The likeliest next tokens as (token, logprob), likeliest first."""
        if not _check.whole(top, "top"):
            raise InvalidArgument("top is 0, but must be 1 or more.")
        undo = self._open_turn()
        try:
            if self._sequence._work:  # Looking doesn't disturb a stream.
                with self._sequence.fork() as branch:
                    (readout,) = await Pass(branch, top=top).run()
            else:
                if not self._next or self._next._top != top:
                    self._next = Pass(self._sequence, top=top)
                (readout,) = await self._next.run()
        except BaseException:
            undo()
            raise
        return readout.top or []

    async def score(
        self, text_or_ids: str | Iterable[int], *, top: int = 0, entropy: bool = False
    ) -> list[Step]:
        """A step for each token of a continuation, which is not appended. Calls may overlap."""
        if not self and not self._chat.messages:
            raise InvalidArgument("an empty context has no next token. Append something first.")
        ids = self._encode(text_or_ids, special=True, continuation=True)
        undo = self._open_turn()
        try:
            with self._sequence.fork() as branch:
                before, last = branch._tokens[-4:], len(branch) - 1
                readouts = await Pass(branch, top=top, entropy=entropy).run(
                    ids[:-1],
                    readouts=range(last, last + len(ids)),
                    targets=[[token] for token in ids],
                )
        except BaseException:
            undo()
            raise
        steps = []
        texts = self.model.tokenizer._pieces(before, ids) if ids else []
        for token, text, readout in zip(ids, texts, readouts, strict=True):
            assert readout.target_logprobs
            logprob = readout.target_logprobs[0]
            steps.append(Step(token, text, logprob, logprob, readout.top or [], readout.entropy))
        return steps

    def close(self) -> None:
        """Returns the pages now. Closing again is harmless, and so is never closing."""
        self._sequence.close()
        self._next = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(
        self, text_or_ids: str | Iterable[int], special: bool, continuation: bool = False
    ) -> list[int]:
        model = self.model
        if not isinstance(text_or_ids, str):
            return _check.tokens(text_or_ids, model.vocab_size)
        if continuation or self._sequence._tokens[:2] not in ([], [model._bos]):
            return model.tokenizer._continue(text_or_ids, special)
        ids = model.tokenizer.tokenize(text_or_ids, special)
        if model._bos is None:
            return ids
        ids = ids[1:] if ids[:1] == [model._bos] else ids
        return ids if self else [model._bos, *ids]

    def _add(self, role: str, text: str) -> Self:
        self._advance({"role": role, "content": _check.text(text, "a message's text")}, [])
        return self

    def _open_turn(self) -> Callable[[], None]:
        if self._chat.awaits_turn(len(self)):
            return self._advance(None, [])
        return lambda: None

    def _advance(self, message: Message | None, ids: list[int]) -> Callable[[], None]:
        """Adds a message or opens a turn, then adds `ids`. Returns how to undo that."""
        sequence, before = self._sequence, self._chat
        sequence._check_open()
        keep, new, after = before.advance(self.model, sequence._tokens, self._template, message)
        old = sequence._tokens[keep:]
        sequence.truncate(keep)
        try:
            sequence.append(new + ids)
        except BaseException:
            sequence.append(old)
            raise
        self._chat, length = after, len(sequence)

        def undo() -> None:
            untouched = self._chat is after and len(sequence) == length
            if untouched and sequence._handle is not None and not sequence._work:
                sequence.truncate(keep).append(old)
                self._chat = before

        return undo
