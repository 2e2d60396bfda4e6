"""Any inferlet that takes `messages`, as a chat model."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from tartlet.daemon.api.generation.chat import ChatBody
from tartlet.daemon.api.generation.runs import Piece, Runs
from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.catalog import Inferlet
from tartlet.daemon.runs.records import Record
from tartlet.errors import TartletError
from tartlet.text.calls.forms import THINK
from tartlet.text.stops import StopMatcher

# What the route honours itself, whatever the inferlet takes.
_ROUTE_FIELDS = {
    "model",
    "n",
    "stream",
    "stream_options",
    "stop",
    "max_completion_tokens",
    "parallel_tool_calls",
    "modalities",
    "inferlet_args",
}


def takes(technique: Inferlet, name: str) -> bool:
    parameters = technique.description["parameters"]
    return parameters.get("additionalProperties") is True or name in parameters["properties"]


async def choices(
    runs: Runs, technique: Inferlet, adapter: str | None, body: ChatBody, demanded: Sequence[str]
) -> AsyncIterator[list[Piece]]:
    """Each choice is a run. They all start at once, and are read in turn.

    It need not take the `demanded` fields. If it lacks `max_tokens`, its answer is cut to that.
    """
    lacking = {name for name in demanded if not takes(technique, name)}
    arguments = _arguments(technique, body, _ROUTE_FIELDS | lacking)
    if adapter:
        if not takes(technique, "adapter"):
            message = f"{technique.name} can't use an adapter: its main has no argument `adapter`."
            raise BadParameter("model", message)
        arguments["adapter"] = adapter
    records = []
    for seed in body.seeds():
        seeded = arguments | ({} if seed is None else {"seed": seed})
        records.append(record := await runs.launch(technique.ref, seeded | body.inferlet_args))
        record.deliver(None)
    for index, record in enumerate(records):
        limit = _Limit(runs, body.max_tokens if "max_tokens" in lacking else None)
        stops = StopMatcher([] if body.is_all_grammar() else body.stop)
        async for piece in _read(index, record, stops, limit):
            yield [piece]
    runs.count(records)
    if not body.stream or body.stream_options.include_usage:
        runs.prompt_tokens = await _prompt_tokens(runs, body)


def _arguments(technique: Inferlet, body: ChatBody, honoured: set[str]) -> dict[str, Any]:
    parameters = technique.description["parameters"]
    arguments = {}
    for name in sorted(body.model_fields_set - honoured):
        value = getattr(body, name)
        default = ChatBody.model_fields[name].default
        if name in ("logprobs", "top_logprobs"):
            if value:
                raise BadParameter(name, f"{technique.name} gives text, and no {name}.")
        elif takes(technique, name):
            arguments[name] = value
        elif value != default:
            raise BadParameter(
                name,
                f"{technique.name} can't honour {name}: its main has no such argument. "
                f"It takes: {', '.join(parameters['properties'])}.",
            )
    return arguments


class _Limit:
    """Cuts a text at so many tokens. A token has a byte at least, so few pieces need a count."""

    def __init__(self, runs: Runs, most: int | None) -> None:
        self._runs = runs
        self._most = most
        self._texts: list[str] = []
        self._spare_bytes = most or 0
        self.reached = False

    async def push(self, text: str) -> str:
        if self._most is None:
            return text
        self._texts.append(text)
        self._spare_bytes -= len(text.encode(errors="replace"))
        if self._spare_bytes >= 0:
            return text
        whole = "".join(self._texts)
        tokens = (await self._runs.tokenize(prompt=whole, bos=False))["tokens"]
        self._spare_bytes = self._most - len(tokens)
        if self._spare_bytes >= 0:
            return text
        self.reached = True
        kept = (await self._runs.tokenize(tokens=tokens[: self._most]))["prompt"]
        return str(kept[len(whole) - len(text) :])


async def _read(
    index: int, record: Record, stops: StopMatcher, limit: _Limit
) -> AsyncIterator[Piece]:
    emitted = False
    async for _, events in record.read(0, follow=True, paces=True):
        texts = [json.loads(v) for type, v in events if type == "output" and v.startswith('"')]
        emitted |= any(texts)
        if text := await limit.push(stops.push("".join(texts), last=False)):
            yield Piece(index, text)
        if stops.matched or limit.reached:
            record.stop("cancelled", "its answer has reached a stop string or max_tokens.")
            await record.ended.wait()
            yield Piece(index, "", None, "length" if limit.reached else "stop", None, stops.matched)
            return
    result = await record.result()
    text = await limit.push(stops.push("" if emitted else _text_of(result), last=True))
    cut = isinstance(result, dict) and result.get("finish_reason") == "length"
    reason = "length" if limit.reached or (cut and not stops.matched) else "stop"
    yield Piece(
        index, text, None, reason, None if isinstance(result, str) else result, stops.matched
    )


def _text_of(result: Any) -> str:
    match result:
        case None:
            return ""
        case {"text": str(text), "thinking": str(thinking)} if thinking:
            return f"{THINK.opening}{thinking}{THINK.closing}{text}"
        case str(text) | {"text": str(text)}:
            return text
    return json.dumps(result, ensure_ascii=False)


async def _prompt_tokens(runs: Runs, body: ChatBody) -> int:
    """A run's usage doesn't tell the conversation from its other input. This computes nothing."""
    with suppress(TartletError):  # A technique may do without the template.
        return int((await runs.tokenize(**body.to_count()))["count"])
    return 0
