"""The ids of responses and their items.

A response's id starts with its conversation's, by which a cluster finds the replica that has its
KV. An item's id holds its response's, by which a reference to it is looked up.
"""

import json
import re
import secrets
from contextlib import suppress

CONVERSATION_HEADER = "tartlet-conversation"  # From a cluster's front.
_CONVERSATION = "[0-9a-f]{12}"
_RESPONSE = re.compile(f"resp_({_CONVERSATION})[0-9a-f]{{28}}")
_ITEM = re.compile("[a-z]+_([0-9a-f]{40})_[0-9]+")


def conversation_of(body: bytes) -> str:
    """That of the response which a request follows, or a new one."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if found := _RESPONSE.fullmatch(json.loads(body)["previous_response_id"]):
            return found[1]
    return secrets.token_hex(6)


def new_response_id(conversation: str) -> str:
    start = conversation if re.fullmatch(_CONVERSATION, conversation) else secrets.token_hex(6)
    return f"resp_{start}{secrets.token_hex(14)}"


def is_response_id(id: str) -> bool:
    return bool(_RESPONSE.fullmatch(id))


def item_id(prefix: str, response_id: str, number: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{number}"


def response_of(item_id: str) -> str:
    found = _ITEM.fullmatch(item_id)
    return f"resp_{found[1]}" if found else ""
