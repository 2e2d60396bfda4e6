"""Writes the answers of the routes that give choices, whole or as a stream."""

import json
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tartlet.daemon.api.generation.bodies import Generating
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.openai.errors import error_body
from tartlet.daemon.api.responses import Json
from tartlet.errors import TartletError


class Kind(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


TEXT = Kind("cmpl", "text_completion", "text_completion")
CHAT = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")


class Choice(Protocol):
    def chunks(self, piece: Any) -> list[Json]: ...

    def whole(self, pieces: list[Any]) -> Json: ...


class ChoicesWriter:
    def __init__(
        self, kind: Kind, body: Generating, runs: Runs, new_choice: Callable[[], Choice]
    ) -> None:
        self._runs = runs
        self._choices: dict[int, Choice] = defaultdict(new_choice)
        self._with_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk if body.stream else kind.whole,
            "created": int(time.time()),
            "model": body.model,
        }
        self._start = json.dumps(self._head | ({"usage": None} if self._with_usage else {}))[:-1]

    async def whole(self, pieces: list[Any]) -> Json:
        gathered = defaultdict(list)
        for piece in pieces:
            gathered[piece.index].append(piece)
        choices = [self._choices[i].whole(gathered[i]) for i in sorted(gathered)]
        return self._head | {"choices": choices, "usage": self._runs.usage()}

    def events(self, pieces: list[Any]) -> str:
        return "".join(
            f'data: {self._start}, "choices": [{json.dumps(chunk)}]}}\n\n'
            for piece in pieces
            for chunk in self._choices[piece.index].chunks(piece)
        )

    async def last_events(self) -> str:
        last = self._head | {"choices": [], "usage": self._runs.usage()}
        return _ending(last if self._with_usage else None)

    def error_events(self, error: TartletError) -> str:
        return error_event(error)


def error_event(error: TartletError) -> str:
    return _ending(error_body(error))


def _ending(last: Json | None) -> str:
    return (f"data: {json.dumps(last)}\n\n" if last else "") + "data: [DONE]\n\n"
