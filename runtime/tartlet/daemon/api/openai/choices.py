"""Turns the pieces of a choice into OpenAI's objects: chunks of a stream, or one whole choice."""

import codecs
import secrets

from tartlet.daemon.api.generation.answering import Update
from tartlet.daemon.api.generation.runs import Piece, Row
from tartlet.daemon.api.responses import Json
from tartlet.text.replies import Delta


class TextChoice:
    def __init__(self) -> None:
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def chunks(self, piece: Piece) -> list[Json]:
        return [self.whole([piece])] if piece.text or piece.logprobs or piece.finish_reason else []

    def whole(self, pieces: list[Piece]) -> Json:
        last = pieces[-1]
        text = "".join(piece.text for piece in pieces)
        found: Json | None = None
        if last.logprobs is not None:
            found = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            for piece in pieces:
                self._add_logprobs(piece, found)
        fields = {"text": text, "logprobs": found, "finish_reason": last.finish_reason}
        return {"index": last.index} | fields

    def _add_logprobs(self, piece: Piece, found: Json) -> None:
        rows = piece.logprobs or []
        lengths = [len(self._characters.decode(bytes.fromhex(row[0][0]))) for row in rows]
        if rows and rows[0][0][1] is None:  # A prompt, whose tokens may start with a BOS token.
            self._offset = len(piece.text) - sum(lengths)
        for ((own, logprob), *others), length in zip(rows, lengths, strict=True):
            top: Json = {}
            for token, value in others:  # Of two tokens that are spelled alike, the likelier stays.
                top.setdefault(spelling(token), value)
            top[name := spelling(own)] = logprob
            found["tokens"].append(name)
            found["token_logprobs"].append(logprob)
            found["top_logprobs"].append(None if logprob is None else top)
            found["text_offset"].append(max(0, self._offset))
            self._offset += length


class ChatChoice:
    def __init__(self) -> None:
        self._begun = False
        self._calls = 0

    def chunks(self, update: Update) -> list[Json]:
        chunks = []
        empty = {"index": update.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if not self._begun:
            self._begun = True
            chunks.append(empty | {"delta": {"role": "assistant", "content": ""}})
        if (delta := self._fields(update.deltas)) or update.logprobs:
            chunks.append(empty | {"delta": delta, "logprobs": _chat_logprobs(update.logprobs)})
        return [*chunks, empty | _ending(update)] if update.finish_reason else chunks

    def whole(self, updates: list[Update]) -> Json:
        fields = self._fields([delta for update in updates for delta in update.deltas])
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        message = {"role": "assistant", "content": content, "refusal": None} | fields
        rows = [update.logprobs for update in updates if update.logprobs is not None]
        logprobs = _chat_logprobs([row for some in rows for row in some] if rows else None)
        last = updates[-1]
        return {"index": last.index, "message": message, "logprobs": logprobs} | _ending(last)

    def _fields(self, deltas: list[Delta]) -> Json:
        """Those of the message that they add to."""
        fields: Json = {}
        for kind, text in deltas:
            if kind in ("content", "reasoning"):
                fields[kind] = fields.get(kind, "") + text
            elif kind == "call":
                call = {"index": self._calls, "id": f"call_{secrets.token_hex(12)}"}
                call |= {"type": "function", "function": {"name": text, "arguments": ""}}
                fields.setdefault("tool_calls", []).append(call)
                self._calls += 1
            elif kind == "arguments":
                ongoing = {"index": self._calls - 1, "function": {"arguments": ""}}
                fields.setdefault("tool_calls", [ongoing])[-1]["function"]["arguments"] += text
        if "reasoning" in fields:  # Clients know it by either name.
            fields["reasoning_content"] = fields["reasoning"]
        return fields


def _ending(last: Update) -> Json:
    ending = {"finish_reason": last.finish_reason}
    return ending if last.piece.result is None else ending | {"inferlet_result": last.piece.result}


def _chat_logprobs(rows: list[Row] | None) -> Json | None:
    return None if rows is None else {"content": logprob_entries(rows), "refusal": None}


def logprob_entries(rows: list[Row]) -> list[Json]:
    def entry(token: str, logprob: float | None) -> Json:
        return {"token": spelling(token), "logprob": logprob, "bytes": list(bytes.fromhex(token))}

    return [entry(*own) | {"top_logprobs": [entry(*o) for o in others]} for own, *others in rows]


def spelling(token: str) -> str:
    """A part of a character is spelled by its bytes, so that no two such tokens look alike."""
    try:
        return bytes.fromhex(token).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(token))
