"""The `models` interface."""

import json
from asyncio import Future
from typing import Any, NamedTuple

from tartlet.errors import TartletError, invalid
from tartlet.files import json_size, parse_json
from tartlet.host import adapters
from tartlet.host.link import Link
from tartlet.host.run import INLINE_BYTES, Resource, Run, may_block
from tartlet.naming import find_model
from tartlet.text.codec import Codec
from tartlet.text.messages import plain_messages, schemas_of
from tartlet.text.replies import split_reply
from tartlet_backend.protocol import EMBEDDED, Feature

READING_COST = 8  # A reply's character takes as long to read as so many take to tokenize.
# Those that some models lack, with what each needs.
CAPABILITIES = {
    "attention": Feature.ATTENTION,
    "compact": Feature.COMPACTING,
    "hide": Feature.HIDING,
    "hooks": Feature.RESIDUAL,
    "join": Feature.JOINING,
    "mask": Feature.MASKS,
}


class Splice(NamedTuple):
    keep: int
    append: list[int]


def text_size(codec: Codec, tokens: list[int]) -> int:
    """Also checks them. One token can stand for hundreds of bytes."""
    codec.check(tokens)
    return max(len(tokens), sum(map(len, map(codec.pieces.__getitem__, tokens))))


def names(run: Run) -> list[str]:
    return list(run.links)


class Model(Resource):
    def __init__(self, run: Run, link: Link) -> None:
        super().__init__(run)
        self.link = link

    @staticmethod
    def open(run: Run, name: str | None) -> "Model":
        if not run.links:
            raise TartletError(
                "not-found", "no model is served while an inferlet loads. Open it inside main."
            )
        return Model(run, run.links[find_model(name, list(run.links))])

    def name(self) -> str:
        return self.link.name

    def vocab_size(self) -> int:
        return self.link.info.vocab_size

    def context_length(self) -> int:
        return self.link.info.context_length

    def hidden_size(self) -> int:
        return self.link.info.hidden_size

    def layers(self) -> int:
        return self.link.info.layers

    def heads(self) -> int:
        return self.link.info.heads

    @may_block
    def adapters(self) -> list[str] | Future[list[str]]:
        return adapters.names(self.run.services, self.link)

    def capabilities(self) -> list[str]:
        info = self.link.info
        found = [name for name, needed in CAPABILITIES.items() if needed not in info.unsupported]
        if info.adapter_rank or not all(info.adapters.values()):
            found.append("adapters")
        return sorted([*found, "positions"])

    def weights_version(self) -> int:
        return self.link.weights_version

    def page_size(self) -> int:
        return self.link.info.page_size

    def stop_tokens(self) -> list[int]:
        return list(self.link.info.stop_tokens)

    def bos_token(self) -> int | None:
        return self.link.bos

    @may_block
    def render(self, messages: str, variables: str) -> str | Future[str]:
        def work() -> str:
            return self.link.template.render(*self._conversation(messages, variables))

        return self.run.offload(json_size(messages) + json_size(variables), work)

    @may_block
    def render_tokens(
        self, messages: str, variables: str, previous: list[int]
    ) -> Splice | Future[Splice]:
        text = [token for token in previous if token != EMBEDDED]
        size = max(json_size(messages) + json_size(variables), text_size(self.link.codec, text))

        def work() -> Splice:
            try:
                tokens = self.link.chat.encode(*self._conversation(messages, variables))
            except RecursionError:
                raise invalid("the messages are nested too deeply.") from None
            return Splice(*self.link.chat.continue_from(previous, tokens))

        return self.run.offload(size, work)

    @may_block
    def split_reply(self, before: list[int], text: str) -> str | Future[str]:
        return self.split_reply_with_tools(before, text, "[]")

    @may_block
    def split_reply_with_tools(self, before: list[int], text: str, tools: str) -> str | Future[str]:
        tokens = [token for token in before if token != EMBEDDED]

        def work() -> str:
            schemas = schemas_of(parse_json(tools, "tools"))
            parts = split_reply(self.link.codec.decode(tokens), text, schemas)
            calls = [call._asdict() for call in parts.tool_calls]
            return json.dumps(parts._asdict() | {"tool_calls": calls})

        size = text_size(self.link.codec, tokens) + READING_COST * len(text) + json_size(tools)
        return self.run.offload(size, work)

    @may_block
    def tool_grammar(
        self, tools: str, required: bool, parallel: bool, schema: str | None
    ) -> str | Future[str]:
        def work() -> str:
            # Most workers never need its libraries.
            from tartlet.text.calls.grammar import tool_grammar

            listed = parse_json(tools, "tools")
            other = None if schema is None else parse_json(schema, "the schema")
            habits = self.link.template.habits(listed)
            added = self.link.codec.added
            return tool_grammar(listed, required, parallel, other, habits, added)

        # Always in a thread: even a short schema can take long.
        size = json_size(tools) + json_size(schema or "")
        return self.run.offload(max(size, INLINE_BYTES + 1), work)

    def _conversation(self, messages: str, variables: str) -> tuple[list[Any], dict[str, Any]]:
        turns = plain_messages(parse_json(messages, "messages"))
        if not isinstance(values := parse_json(variables, "variables"), dict):
            raise invalid("the template's variables must be an object.")
        return turns, values
