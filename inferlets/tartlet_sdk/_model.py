"""Models and their tokenizers."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tartlet_sdk import _check, _wit
from tartlet_sdk._grammar import Grammar


class Model(_wit.Immutable):
    """A served model. Get one from `Model.open`."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.name: str = handle.name()
        self.vocab_size: int = handle.vocab_size()
        self.context_length: int = handle.context_length()
        self._bos: int | None = handle.bos_token()
        self._known_to_fit = 0  # The host has accepted a sequence with as many pages as this takes.

    @classmethod
    def open(cls, name: str | None = None) -> "Model":
        """A model by its name, or the run's default."""
        if name is not None:
            _check.text(name, "the model's name")
        opened: dict[str | None, Model] = _wit.run_state().setdefault("models", {})
        if name not in opened:
            model = cls(_wit.call(_wit.models.Model.open, name))
            opened[name] = opened.setdefault(model.name, model)
        return opened[name]

    @staticmethod
    def names() -> list[str]:
        """The served models, the run's default first."""
        return list(_wit.models.names())

    @cached_property
    def page_size(self) -> int:
        return int(self._handle.page_size())

    @cached_property
    def hidden_size(self) -> int:
        return int(self._handle.hidden_size())

    @cached_property
    def layers(self) -> int:
        return int(self._handle.layers())

    @cached_property
    def heads(self) -> int:
        """The query heads of each layer."""
        return int(self._handle.heads())

    @cached_property
    def capabilities(self) -> frozenset[str]:
        """Which it has of: hide, compact, join, mask, positions, attention, hooks and adapters."""
        return frozenset(self._handle.capabilities())

    @property
    def adapters(self) -> list[str]:
        """The LoRA adapters that fit this model: the operator's, and the tenant's uploads."""
        return list(self._handle.adapters())

    @property
    def weights_version(self) -> int:
        """0 for its weights as they were loaded. Each update raises it."""
        return int(self._handle.weights_version())

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a reply."""
        return list(self._handle.stop_tokens())

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return Tokenizer(self)

    def render(self, messages: Iterable[Mapping[str, Any]], **variables: Any) -> str:
        """The chat template's text. `add_generation_prompt=True` opens the assistant's turn."""
        return str(_wit.call(self._handle.render, *_conversation(messages, variables)))

    def render_tokens(
        self,
        messages: Iterable[Mapping[str, Any]],
        previous: Iterable[int] = (),
        /,
        **variables: Any,
    ) -> list[int]:
        """Like `render`, as a context would hold it. Users' text never becomes a special token.

        It begins with the tokens of `previous`, as far as those spell the same text.
        """
        old = _check.tokens(previous, self.vocab_size)
        keep, new = self._render_tokens(messages, variables, old)
        return old[:keep] + list(new)

    def tool_grammar(
        self,
        tools: Iterable[Mapping[str, Any]],
        *,
        required: bool = True,
        parallel: bool = True,
        schema: Mapping[str, Any] | None = None,
    ) -> Grammar:
        """For a reply that calls some of these tools with valid arguments, or only one of them.

        Unless a call is `required`, the reply may instead follow `schema`, or without one be text.
        """
        listed = _check.json_text(list(tools), "tools")
        other = None if schema is None else _check.json_text(schema, "the schema")
        options = bool(required), bool(parallel), other
        return Grammar.lark(_wit.call(self._handle.tool_grammar, listed, *options))

    def _split_reply(self, before: list[int], tools: Any, text: str) -> dict[str, Any]:
        given = _check.text(text, "the reply's text"), _check.json_text(tools, "tools")
        return dict(json.loads(_wit.call(self._handle.split_reply_with_tools, before, *given)))

    def _render_tokens(
        self, messages: Iterable[Mapping[str, Any]], variables: dict[str, Any], previous: list[int]
    ) -> tuple[int, list[int]]:
        splice = _wit.call(
            self._handle.render_tokens, *_conversation(messages, variables), previous
        )
        return splice.keep, splice.append

    def __repr__(self) -> str:
        return f"Model({self.name!r})"


class Tokenizer(_wit.Immutable):
    def __init__(self, model: Model) -> None:
        self._handle = _wit.call(_wit.tokenize.Tokenizer.open, model._handle)
        self._size = model.vocab_size

    def __repr__(self) -> str:
        return f"<Tokenizer of {self._size:,} tokens>"

    def tokenize(self, text: str, special: bool = True) -> list[int]:
        """Adds no BOS token. Without `special`, the spelling of a special token stays text."""
        return list(_wit.call(self._handle.tokenize, _check.text(text, "text"), bool(special)))

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of tokens, special ones included. Broken characters become U+FFFD."""
        return str(_wit.call(self._handle.detokenize, _check.tokens(ids, self._size)))

    def vocabulary(self, ids: Iterable[int] | None = None) -> list[bytes]:
        """The bytes of each token by id, or of these tokens alone."""
        if ids is not None:
            tokens = _check.tokens(ids, self._size)
            spelled = _wit.call(self._handle.token_bytes, tokens).split(",") if tokens else []
            return list(map(bytes.fromhex, spelled))
        pieces: list[bytes] = []
        for start in range(0, self._size, 8192):
            pieces += map(bytes.fromhex, _wit.call(self._handle.vocabulary, start, 8192).split(","))
        return pieces

    def _continue(self, text: str, special: bool) -> list[int]:
        text = _check.text(text, "text")
        return list(_wit.call(self._handle.tokenize_continuation, text, bool(special)))

    def _pieces(self, before: list[int], ids: list[int]) -> list[str]:
        """The whole characters that each token adds."""
        with _wit.call(_wit.tokenize.Decoder.create, self._handle) as decoder:
            decoder.push([token for token in before if token < self._size])
            pieces = [decoder.push([token]) for token in ids]
            pieces[-1] += decoder.flush()
        return pieces


def resolve(model: Model | str | None) -> Model:
    return model if isinstance(model, Model) else Model.open(model)


def _conversation(messages: Iterable[Any], variables: dict[str, Any]) -> tuple[str, str]:
    return _check.json_text(list(messages), "messages"), _check.json_text(variables, "template")
