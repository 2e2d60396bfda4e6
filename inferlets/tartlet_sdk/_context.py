"""A token history with its KV, its text and its conversation."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import NoneType
from typing import Any, Self

from tartlet_sdk import _check, _generated, _note
from tartlet_sdk._chat import Chat, Message, check_embeddings_survive
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._fixed import Fixed
from tartlet_sdk._grammar import Grammar
from tartlet_sdk._hook import Hook
from tartlet_sdk._model import Model
from tartlet_sdk._pass import Pass, Result
from tartlet_sdk._removed import Removed
from tartlet_sdk._reply import Reply, Step
from tartlet_sdk._sampler import Sampler
from tartlet_sdk._sequence import Adapter, NoHooks, Page, Sequence, steering_key
from tartlet_sdk._stream import Stop, Stream

_NO_TURN = nullcontext()


class Context:
    """`template` holds variables for the chat template, such as `enable_thinking` and `tools`."""

    template = Fixed(Mapping)
    adapter = Adapter()
    steering = Fixed(Mapping, list, tuple, NoneType, key=steering_key)
    hooks = NoHooks()

    def __init__(
        self,
        model: Model | str | None = None,
        template: Mapping[str, Any] | None = None,
        *,
        priority: int | None = None,
        prefix_cache: bool = True,
        adapter: str | None = None,
        steering: Mapping[int, Iterable[float]] | None = None,
        hooks: Iterable[Hook] | None = None,
    ) -> None:
        """`priority` is by default the run's. Without `prefix_cache`, it leaves that alone.

        `adapter` is a LoRA adapter's NAME or NAME@DIGEST. `steering` has, by layer, a vector to add
        to the residual stream at that layer's output. `hooks` run in their order.
        """
        _check.instance(template or {}, Mapping, "template")
        variables = copy.deepcopy(dict(template)) if template else {}
        self._adopt(
            Sequence(
                model,
                priority=priority,
                prefix_cache=prefix_cache,
                adapter=adapter,
                steering=steering,
                hooks=hooks,
            ),
            Chat(),
            Removed(),
            variables,
        )

    def _adopt(
        self, sequence: Sequence, chat: Chat, removed: Removed, template: dict[str, Any]
    ) -> Self:
        self._sequence = sequence
        self._chat = chat
        self._removed = removed
        self._template = template
        self._next: Pass | None = None
        self._constrained = False
        return self

    @classmethod
    def join(cls, pages: Iterable[Page]) -> Self:
        """A context of these pages, without a copy. They keep their positions and visibility."""
        return cls._around(Sequence.join(pages), "")

    @classmethod
    async def load(
        cls, name: str, model: Model | str | None = None, expect: Iterable[int] | None = None
    ) -> Self:
        """Restores a snapshot. With `expect`, its tokens must be a prefix of those."""
        return cls._around(*await Sequence._load(name, model, expect))

    @classmethod
    async def take(cls, name: str, model: Model | str | None = None) -> Self:
        """A fork of what is shared under a name."""
        return cls._around(*await Sequence._take(name, model))

    unshare = staticmethod(Sequence.unshare)

    @classmethod
    def _around(cls, sequence: Sequence, note: str) -> Self:
        return cls.__new__(cls)._adopt(sequence, *_note.read(note))

    @property
    def model(self) -> Model:
        return self._sequence.model

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, with the assistant's open turn."""
        return copy.deepcopy(list(self._chat.all_messages(self.model, self._whole())))

    def __len__(self) -> int:
        return len(self._sequence)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._sequence._summary()}>"

    def append(self, text_or_ids: str | Iterable[int], special: bool = True) -> Self:
        """Adds raw input. Without `special`, the spelling of a special token stays text."""
        ids = self._encode(text_or_ids, special) if isinstance(text_or_ids, str) else text_or_ids
        self._sequence.append(ids)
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
        self._advance([], ids)
        return self

    def tool(self, text: str) -> Self:
        return self._add("tool", text)

    def extend(
        self, messages: Iterable[Mapping[str, Any]] | None, prompt: str | None = None
    ) -> Self:
        """Adds messages in the form of OpenAI's API, then `prompt` as a user's. One may be None."""
        if messages is None and prompt is None:
            raise InvalidArgument("give a prompt, or messages.")
        _check.instance(messages or [], Iterable, "messages")
        added = json.loads(_check.json_text(list(messages or ()), "messages"))  # A deep copy.
        if not all(isinstance(message, dict) and "role" in message for message in added):
            raise InvalidArgument('each message must be like {"role": "user", "content": "Hi"}.')
        if prompt is not None:
            added.append({"role": "user", "content": _check.text(prompt, "the prompt")})
        return self._add_all(added) if added else self

    def fork(self) -> Self:
        """A copy-on-write branch. What waits to be computed is computed once for all branches."""
        branch = object.__new__(type(self))
        vars(branch).update(vars(self), _sequence=self._sequence.fork(), _next=None)
        return branch

    def truncate(self, length: int) -> Self:
        """Goes back to the first `length` tokens, and to the conversation as it was then."""
        _check.whole(length, "length", len(self))
        whole = self._removed.whole_length(length) if length else 0
        chat = self._chat.truncated(self.model, self._whole(), whole)
        self._sequence.truncate(length)
        self._chat = chat
        self._removed = self._removed.before(whole)
        return self

    def set_priority(self, priority: int) -> Self:
        """From 0 to 255, higher first. Later forks inherit it."""
        self._sequence.set_priority(priority)
        return self

    def annotate(
        self, *, label: str | None = None, score: float | None = None, chosen: bool | None = None
    ) -> Self:
        """Marks its present end on the page and in a trace. It may be closed already.

        What is left out stays as it was. The page shows the path to a `chosen` one as a winner's.
        """
        self._sequence.annotate(label=label, score=score, chosen=chosen)
        return self

    def constrain(self, grammar: Grammar | None) -> Self:
        """From here on, samples follow the grammar: up to an end token, a message, or None.

        It opens the assistant's turn. Its state follows `fork` and `truncate`.
        """
        with self._in_turn() if grammar else nullcontext():
            self._sequence.constrain(grammar)
        self._constrained = grammar is not None
        return self

    def set_hooks(self, hooks: Iterable[Hook]) -> Self:
        """Replaces its hooks. A `truncate` to before this call undoes it.

        Residual hooks belong to the tokens appended from now on, and logits hooks apply from the
        next readout.
        """
        self._sequence.set_hooks(hooks)
        return self

    def hide(self, start: int, stop: int) -> Self:
        """Later tokens don't see that range. Indices stay, and pages hidden whole go back."""
        self._sequence.hide(start, stop)
        return self

    def pages(self) -> list[Page]:
        """The pages that have a visible token."""
        return self._sequence.pages()

    async def compact(self, keep: Iterable[int], renumber: bool = False) -> Self:
        """Keeps only the tokens at these ascending indices, in as few pages as they need.

        With `renumber`, their keys are rotated to the positions 0, 1, 2 and so on. A conversation
        goes on, and keeps all its `messages`.
        """
        indices = _check.wholes(keep, "keep")
        before = self.tokens
        await self._sequence.compact(indices, renumber)
        if self._chat.messages:
            self._removed = self._removed.after_compact(before, indices)
        return self

    async def save(self, name: str) -> None:
        """Writes a durable snapshot, in place of any of that name."""
        await self._sequence._export("save", name, self._note())

    async def share(self, name: str, ttl: float = 600) -> None:
        """Lets other runs `take` this context, without a copy, for `ttl` seconds."""
        await self._sequence._export("share", name, self._note(), _check.number(ttl, "ttl"))

    async def prefill(self) -> Self:
        """Computes now what would otherwise wait until it is needed."""
        sequence = self._sequence
        await Pass(sequence.fork() if sequence._work else sequence)._only_compute()
        return self

    async def generate(
        self,
        max_tokens: int | None = None,
        *,
        sampler: Sampler | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        grammar: Grammar | None = None,
        top: int = 0,
        entropy: bool = False,
    ) -> Reply:
        """Appends a reply, or nothing if it fails or is cancelled. Greedy without a sampler.

        `stop` takes strings and token ids. `top` and `entropy` fill those fields of each step.
        """
        with self._in_turn():
            options = max_tokens, sampler, stop, ignore_eos, top, entropy, grammar
            return await Stream(self._sequence, *options, self._tools, batched=True)._collect()

    def stream(
        self,
        max_tokens: int | None = None,
        *,
        sampler: Sampler | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        grammar: Grammar | None = None,
        top: int = 0,
        entropy: bool = False,
    ) -> Stream:
        """Like `generate`, a `Step` at a time. It starts at once."""
        with self._in_turn():
            options = max_tokens, sampler, stop, ignore_eos, top, entropy, grammar
            return Stream(self._sequence, *options, self._tools, batched=False)

    async def next(self, top: int = 10) -> list[tuple[int, float]]:
        """The likeliest next tokens as (token, logprob), likeliest first."""
        if not _check.whole(top, "top"):
            raise InvalidArgument("top is 0, but must be 1 or more.")
        with self._in_turn():
            if self._sequence._work:  # Looking doesn't disturb a stream.
                with self._sequence.fork() as branch:
                    return await Pass(branch, top=top)._next_tokens()
            if not self._next or self._next._top != top:
                self._next = Pass(self._sequence, top=top)
            return await self._next._next_tokens()

    async def score(
        self, text_or_ids: str | Iterable[int], *, top: int = 0, entropy: bool = False
    ) -> list[Step]:
        """A step for each token of a continuation, which is not appended. Calls may overlap."""
        return await self._score(text_or_ids, top, entropy, keep=False)

    async def read(
        self, text_or_ids: str | Iterable[int], *, top: int = 0, entropy: bool = False
    ) -> list[Step]:
        """Like `score` and then `append`, computing each token once."""
        return await self._score(text_or_ids, top, entropy, keep=True)

    async def forward(
        self,
        tokens: Iterable[int] = (),
        *,
        embeddings: Iterable[Iterable[float]] | None = None,
        positions: Iterable[int] | None = None,
        mask: Iterable[Iterable[bool]] | None = None,
        readouts: Iterable[int] | None = None,
        sampler: Sampler | None = None,
        top: int = 0,
        entropy: bool = False,
        targets: Iterable[Iterable[int]] | None = None,
        logits: bool = False,
        hidden: int | Iterable[int] | None = None,
        attention: bool = False,
        distribution: bool = False,
        arrays: bool = False,
        attention_layers: Iterable[int] | None = None,
    ) -> Result:
        """One `Pass`. Its tokens are appended, and the result's `keep` can take some back.

        `readouts` count from its first token, so -1 is the context's last token before it.
        """
        with self._in_turn():
            if readouts is not None:
                readouts = [len(self) + i if _check.is_integer(i) else i for i in readouts]
            work = Pass(
                self._sequence,
                sampler=sampler,
                top=top,
                entropy=entropy,
                logits=logits,
                hidden=hidden,
                attention=attention,
                distribution=distribution,
                arrays=arrays,
                attention_layers=attention_layers,
            )
            found = await work.run(
                tokens,
                embeddings=embeddings,
                positions=positions,
                mask=mask,
                readouts=readouts,
                targets=targets,
            )
        return Result(found, work)

    def rollout(self, **extra: Any) -> dict[str, Any]:
        """For a trainer: `prompt_ids`, `completion_ids`, `logprobs`, `env_mask`, and the extras.

        The prompt ends before the first generated token. Other tokens after that have a
        log-probability and a mask of 0.
        """
        sequence = self._sequence
        sequence._check_open()
        if not sequence._handle.is_plain():
            raise InvalidArgument(
                "a trainer can't repeat this context from its tokens: it has had `hide`, "
                "`compact`, `join`, a mask, positions or embeddings. Take the rollout earlier."
            )
        rollout = _generated.rollout(sequence._generated, sequence._tokens)
        if taken := extra.keys() & rollout.keys():
            raise InvalidArgument(f"a rollout has its own {min(taken)}. Choose another name.")
        return rollout | extra

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The tokens that `append` would add: with the BOS token if this is the first text."""
        return self._encode(_check.text(text, "text"), special)

    def close(self) -> None:
        """Returns the pages now. Closing again is harmless, and so is never closing."""
        self._sequence.close()
        self._next = None

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _score(
        self, text_or_ids: str | Iterable[int], top: int, entropy: bool, keep: bool
    ) -> list[Step]:
        if not self and not self._chat.messages:
            raise InvalidArgument("an empty context has no next token. Append something first.")
        ids = self._encode(text_or_ids, special=True, continuation=True)
        with (
            self._in_turn(),
            nullcontext(self._sequence) if keep else self._sequence.fork() as sequence,
        ):
            before = sequence._tokens[-4:]
            last = len(sequence) - 1
            work = Pass(sequence, top=top, entropy=entropy)
            readouts = await work.run(
                ids if keep else ids[:-1],
                readouts=range(last, last + len(ids)),
                targets=[[token] for token in ids],
            )
            hooked = work._hooked_target_logprobs() if ids else []
            version = work._handle.weights_version()
        steps = []
        texts = self.model.tokenizer._pieces(before, ids) if ids else []
        for number, (token, text, readout) in enumerate(zip(ids, texts, readouts, strict=True)):
            assert readout.target_logprobs
            logprob = readout.target_logprobs[0]
            sampled = hooked[number] if hooked else logprob
            details = readout.top or [], readout.entropy, readout.records
            steps.append(Step(token, text, logprob, sampled, *details, weights_version=version))
        return steps

    @property
    def _made_with(self) -> dict[str, Any]:
        return self._sequence._made_with | {"template": self._template}

    @property
    def _exact_adapter(self) -> str | None:
        return self._sequence._exact_adapter

    @property
    def _tools(self) -> Any:
        return self._template.get("tools")

    def _whole(self) -> list[int]:
        """The tokens as the conversation counts them."""
        return self._removed.restore(self._sequence._tokens)

    def _note(self) -> str:
        return _check.json_text(_note.write(self._chat, self._removed, self._template), "template")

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
        return self._add_all([{"role": role, "content": _check.text(text, "a message's text")}])

    def _add_all(self, messages: list[Message]) -> Self:
        self._advance(messages, [])
        if self._constrained:
            self.constrain(None)
        return self

    def _in_turn(self) -> AbstractContextManager[None]:
        """Opens the assistant's turn if one is due, and takes that back if the block raises."""
        chat = self._chat
        if chat.messages and chat.awaits_turn(len(self) + len(self._removed.indices)):
            return _undoing_on_error(self._advance([], []))
        return _NO_TURN

    def _advance(self, messages: list[Message], ids: list[int]) -> Callable[[], None]:
        """Adds messages or opens a turn, then adds `ids`. Returns how to undo that."""
        sequence = self._sequence
        before = self._chat
        removed = self._removed
        sequence._check_open()
        whole, new, after = before.advance(self.model, self._whole(), self._template, messages)
        keep = removed.kept_length(whole)
        check_embeddings_survive(self.model, keep, sequence._tokens[keep:], new)
        put_back = sequence._rewrite_from(keep)
        try:
            sequence.append(new + ids)
        except BaseException:
            put_back()
            raise
        self._chat = after
        self._removed = removed.before(whole)
        length = len(sequence)

        def undo() -> None:
            untouched = self._chat is after and len(sequence) == length
            if untouched and sequence._handle is not None and not sequence._work:
                put_back()
                self._chat = before
                self._removed = removed

        return undo


@contextmanager
def _undoing_on_error(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise
