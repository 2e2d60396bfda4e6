"""Answers the inner request, and divides the answer into reasoning, content and calls."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from tartlet.daemon.api.generation import names, techniques
from tartlet.daemon.api.generation.chat import ChatBody
from tartlet.daemon.api.generation.runs import Piece, Row, Runs
from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.auth.keyring import Caller
from tartlet.daemon.core import Daemon
from tartlet.text.calls.forms import Form
from tartlet.text.messages import schemas_of
from tartlet.text.replies import Delta, ReplyReader

SLICE = 2048  # Characters that are read before other requests get a turn.


@dataclass(slots=True)
class Update:
    """What a piece adds to its choice."""

    index: int
    deltas: list[Delta]
    logprobs: list[Row] | None
    finish_reason: str | None  # On a choice's last: stop, length or tool_calls.
    piece: Piece


async def begin(
    daemon: Daemon,
    caller: Caller,
    body: ChatBody,
    previous: Sequence[int] | None = None,
    demanded: Sequence[str] = (),
) -> tuple[Runs, AsyncIterator[list[Update]]]:
    """Nothing runs until the updates are read.

    With `previous`, the tokens of an earlier turn or none, the prompt keeps those as far as they
    spell the same text, and the last piece has all its own. `demanded` are the fields that an API
    sets whatever its user wants, so a technique is not refused for lack of them.
    """
    target = await names.resolve(daemon, caller.tenant, body.model)
    runs = Runs(daemon, caller, target)
    defaults = target.defaults(daemon)
    form = None
    if technique := target.technique:
        taken = {name: defaults[name] for name in defaults if techniques.takes(technique, name)}
        body = body.with_defaults(taken)
        pieces = techniques.choices(runs, technique, target.adapter, body, demanded)
    elif body.inferlet_args:
        raise BadParameter("inferlet_args", "inferlet_args needs the model TECHNIQUE@MODEL.")
    else:
        arguments = body.with_defaults(defaults).arguments()
        arguments |= {"previous": previous, "detailed": previous is not None}
        pieces = runs.choices("openai-chat", arguments)
        if body.holds_calls():
            form = daemon.backends[target.model].template.habits(body.tools).form
    return runs, _updates(body, form, pieces)


async def _updates(
    body: ChatBody, form: Form | None, batches: AsyncIterator[list[Piece]]
) -> AsyncIterator[list[Update]]:
    choices: dict[int, _Choice] = defaultdict(lambda: _Choice(body, form))
    async for pieces in batches:
        yield [await choices[piece.index].read(piece) for piece in pieces]


class _Choice:
    def __init__(self, body: ChatBody, form: Form | None) -> None:
        self._reader = ReplyReader(schemas_of(body.callable_tools()[0]), body.stream, only=form)
        self._is_parallel = body.parallel_tool_calls
        self._whole_calls = 0
        self._has_broken_call = False

    async def read(self, piece: Piece) -> Update:
        text = piece.text
        deltas = []
        for start in range(0, len(text) - SLICE, SLICE):
            deltas += self._reader.push(text[start : start + SLICE], last=False)
            await asyncio.sleep(0)
        rest = text[max(0, len(text) - 1) // SLICE * SLICE :]
        deltas += self._reader.push(rest, last=piece.finish_reason is not None)
        deltas = self._wanted(deltas)
        reason = piece.finish_reason
        if reason == "stop" and self._whole_calls and not self._has_broken_call:
            reason = "tool_calls"
        return Update(piece.index, deltas, piece.logprobs, reason, piece)

    def _wanted(self, deltas: list[Delta]) -> list[Delta]:
        """Counts the calls, and drops those after the first unless they may be parallel."""
        wanted = []
        for delta in deltas:
            is_text = delta.kind in ("reasoning", "content")
            if is_text or self._is_parallel or not self._whole_calls:
                wanted.append(delta)
                self._whole_calls += delta.kind == "called"
                self._has_broken_call |= delta.kind == "broken"
        return wanted
