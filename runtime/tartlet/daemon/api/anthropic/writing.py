"""Writes a message: its blocks, and the events that tell of them."""

import hashlib
import json
import secrets

from tartlet.daemon.api.anthropic.body import MessageBody
from tartlet.daemon.api.anthropic.errors import error_event
from tartlet.daemon.api.generation.answering import Update
from tartlet.daemon.api.generation.giving import typed_event
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.responses import Json
from tartlet.errors import TartletError

INVALID_CALL = 'the model wrote an invalid tool call. Try again, or make the tool "strict".'
_EMPTY: dict[str, Json] = {
    "content": {"type": "text", "text": ""},
    "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
}
# By the type of a block: that of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    def __init__(self, body: MessageBody, runs: Runs) -> None:
        self._body = body
        self._runs = runs
        self._blocks: list[Json] = []
        self._open: Json | None = None  # The last block, while it is written.
        self._texts: list[str] = []
        self._last: Update | None = None
        self._events: list[str] = []
        self._message = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    async def whole(self, updates: list[Update]) -> Json:
        self.events(updates)
        await self.last_events()
        return self._message | self._ending() | {"usage": self._usage()}

    def events(self, updates: list[Update]) -> str:
        if not self._last:
            self._tell("message_start", message=self._message | {"usage": self._usage()})
        for update in updates:
            self._last = update
            is_cut = update.finish_reason == "length" or update.piece.stop_string
            for kind, text in update.deltas:
                if kind == "call":
                    id = f"toolu_{secrets.token_hex(12)}"
                    self._begin({"type": "tool_use", "id": id, "name": text, "input": {}})
                elif kind == "broken" and not is_cut:
                    # Clients would take the arguments so far for all of them.
                    raise TartletError("failed", INVALID_CALL)
                elif kind in ("called", "broken"):
                    self._end()
                elif kind == "arguments":
                    self._add(text)
                else:
                    if not self._open or self._open["type"] != _EMPTY[kind]["type"]:
                        self._begin(dict(_EMPTY[kind]))
                    if kind == "content" or self._body.thinking.display != "omitted":
                        self._add(text)
        return self._take_events()

    async def last_events(self) -> str:
        if not self._blocks:
            self._begin(dict(_EMPTY["content"]))
        self._end()
        self._tell("message_delta", delta=self._ending(), usage=self._usage())
        self._tell("message_stop")
        return self._take_events()

    def error_events(self, error: TartletError) -> str:
        return self._take_events() + error_event(error)

    def _begin(self, block: Json) -> None:
        self._end()
        self._tell("content_block_start", index=len(self._blocks), content_block=block)
        self._open = block
        self._blocks.append(block)

    def _add(self, text: str) -> None:
        self._texts.append(text)
        kind, field = _DELTAS[self._blocks[-1]["type"]]
        self._tell_delta({"type": kind, field: text})

    def _end(self) -> None:
        if not (block := self._open):
            return
        text = "".join(self._texts)
        if block["type"] == "thinking":
            # Clients send a thought back only if it has one. Nothing checks it.
            signature = hashlib.sha256(text.encode(errors="replace")).hexdigest()
            block |= {"thinking": text, "signature": signature}
            self._tell_delta({"type": "signature_delta", "signature": signature})
        elif block["type"] == "text":
            block["text"] = text
        elif not self._body.stream:  # Only in a stream can a call be broken.
            block["input"] = json.loads(text)
        self._tell("content_block_stop", index=len(self._blocks) - 1)
        self._open = None
        self._texts = []

    def _ending(self) -> Json:
        assert self._last
        piece = self._last.piece
        reason = "stop_sequence" if piece.stop_string else "end_turn"
        if self._last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self._last.finish_reason == "length":
            is_full = piece.prompt_tokens and self._runs.generated_tokens < self._body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        stop_string = piece.stop_string if reason == "stop_sequence" else None
        result = {} if piece.result is None else {"inferlet_result": piece.result}
        return {"stop_reason": reason, "stop_sequence": stop_string} | result

    def _usage(self) -> Json:
        runs = self._runs
        return {
            "input_tokens": runs.prompt_tokens - runs.cached_prompt_tokens,
            "cache_read_input_tokens": runs.cached_prompt_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": runs.generated_tokens,
        }

    def _tell_delta(self, delta: Json) -> None:
        self._tell("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _tell(self, type: str, **fields: object) -> None:
        if self._body.stream:
            self._events.append(typed_event({"type": type, **fields}))

    def _take_events(self) -> str:
        text = "".join(self._events)
        self._events = []
        return text
