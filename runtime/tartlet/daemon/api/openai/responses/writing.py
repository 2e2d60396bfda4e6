"""Writes a response: its items, and the events that tell of them."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable

from tartlet.daemon.api.generation.answering import Update
from tartlet.daemon.api.generation.giving import status_of, typed_event
from tartlet.daemon.api.generation.runs import Piece, Runs
from tartlet.daemon.api.openai.choices import logprob_entries
from tartlet.daemon.api.openai.errors import error_body
from tartlet.daemon.api.openai.responses.body import ResponseBody
from tartlet.daemon.api.openai.responses.ids import item_id
from tartlet.daemon.api.openai.responses.logprobs import Logprobs
from tartlet.daemon.api.responses import Json
from tartlet.errors import TartletError

Keep = Callable[[Json, list[int]], Awaitable[None]]  # Gets the response, and all its tokens.
# By the type of an item, what the events of its text are called.
_TEXT_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
}


class ResponseWriter:
    def __init__(
        self, id: str, body: ResponseBody, runs: Runs, defaults: dict[str, float], keep: Keep
    ) -> None:
        self._id = id
        self._body = body
        self._runs = runs
        self._keep = keep
        self._items: list[Json] = []
        self._open: Json | None = None  # The last item, while it is written.
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._untold = Logprobs()
        self._last = Piece(0, "")
        self._numbers = itertools.count()
        self._events: list[str] = []
        self._response: Json = body.echo(defaults) | {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
        }
        self._tell("response.created", response=self._response)
        self._tell("response.in_progress", response=self._response)

    async def whole(self, updates: list[Update]) -> Json:
        self.events(updates)
        await self.last_events()
        return self._response

    def events(self, updates: list[Update]) -> str:
        for update in updates:
            self._last = update.piece
            self._untold.add(logprob_entries(update.logprobs or []))
            for kind, text in update.deltas:
                if kind != "content":
                    self._untold.skip(text if kind == "reasoning" else "")
                if kind == "call":
                    call = {"call_id": f"call_{secrets.token_hex(12)}"} | self._body.called(text)
                    self._begin("fc", {"type": "function_call", "arguments": ""} | call)
                elif kind in ("called", "broken"):
                    self._end("completed" if kind == "called" else "incomplete")
                else:
                    self._begin_text(kind)
                    self._add(text, self._untold.take(text) if kind == "content" else None)
        return self._take_events()

    async def last_events(self) -> str:
        is_cut = self._last.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not is_cut and all(item["type"] == "reasoning" for item in self._items):
            self._begin_text("content")
        self._end(status)
        self._response |= {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": self._usage(),
        }
        if self._last.result is not None:
            self._response["inferlet_result"] = self._last.result
        await self._keep(self._response, self._last.tokens or [])
        self._tell(f"response.{status}", response=self._response)
        return self._take_events()

    def error_events(self, error: TartletError) -> str:
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(
            status_of(error), "server_error"
        )
        failure = {"code": code, "message": error.message}
        self._tell("error", **_error_fields(error))
        self._tell(
            "response.failed", response=self._response | {"status": "failed", "error": failure}
        )
        return self._take_events()

    def _begin_text(self, kind: str) -> None:
        """Unless its item is open already."""
        ongoing = self._open and self._open["type"]
        if kind == "content" and ongoing != "message":
            self._begin("msg", {"type": "message", "role": "assistant", "content": []})
        elif kind == "reasoning" and ongoing != "reasoning":
            self._begin("rs", {"type": "reasoning", "summary": [], "content": []})

    def _begin(self, prefix: str, fields: Json) -> None:
        self._end("completed")
        index = len(self._items)
        self._open = {"id": item_id(prefix, self._id, index), "status": "in_progress"} | fields
        self._items.append(self._open)
        self._tell("response.output_item.added", output_index=index, item=self._open)
        if "content" in fields:
            self._tell("response.content_part.added", **self._place(), part=self._part(""))

    def _add(self, text: str, logprobs: list[Json] | None) -> None:
        self._texts.append(text)
        self._logprobs += logprobs or []
        more = {} if logprobs is None else {"logprobs": logprobs}
        name = _TEXT_EVENTS[self._items[-1]["type"]]
        self._tell(f"{name}.delta", **self._place(), delta=text, **more)

    def _end(self, status: str) -> None:
        if not (item := self._open):
            return
        text = "".join(self._texts)
        done = f"{_TEXT_EVENTS[item['type']]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._tell(done, **self._place(), name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(text)]
            more = {"logprobs": self._logprobs} if item["type"] == "message" else {}
            self._tell(done, **self._place(), text=text, **more)
            self._tell("response.content_part.done", **self._place(), part=part)
        item["status"] = status
        self._tell("response.output_item.done", output_index=len(self._items) - 1, item=item)
        self._open = None
        self._texts = []
        self._logprobs = []

    def _part(self, text: str) -> Json:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _place(self) -> Json:
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return place | {"content_index": 0} if "content" in item else place

    def _usage(self) -> Json:
        runs = self._runs
        cached = {"cached_tokens": runs.cached_prompt_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": runs.prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": runs.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._last.reasoning_tokens},
            "total_tokens": runs.prompt_tokens + runs.generated_tokens,
        }

    def _tell(self, type: str, **fields: object) -> None:
        if self._body.stream:
            head = {"type": type, "sequence_number": next(self._numbers)}
            self._events.append(typed_event(head | fields))

    def _take_events(self) -> str:
        text = "".join(self._events)
        self._events = []
        return text


def error_event(error: TartletError) -> str:
    """For one who doesn't know how far the stream has come."""
    return typed_event({"type": "error", "sequence_number": 0} | _error_fields(error))


def _error_fields(error: TartletError) -> Json:
    """The specification has them in the event, and OpenAI's clients look for them in `error`."""
    body = error_body(error)
    return {key: body["error"][key] for key in ("code", "message", "param")} | body
