"""Which replica has a request's KV, as far as that can be told from the requests before it."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from tartlet.daemon.api.anthropic.body import is_billing_header

PROMPT_FIELDS = ("args", "system", "instructions", "messages", "prompt", "input")
BLOCK = 128
LONG_PREFIX = 256
MOST_CHARACTERS = 1 << 18
REMEMBERED = 1 << 18  # Keys.
# A replica is overloaded when it has more requests than this times the idlest one's, and so many.
OVERLOAD_FACTOR = 1.25
OVERLOAD_MARGIN = 4


def keys_of(tenant: str, session: str | None, body: bytes) -> list[int]:
    """The session's hash; or else those of longer and longer prefixes of a request's text."""
    digest = xxhash.xxh3_64(f"{tenant}\0{session}\0".encode())
    if session:
        return [digest.intdigest()]
    try:
        fields = json.loads(body)
        prompt = [fields.get(name) for name in PROMPT_FIELDS]
        text = "\0".join(_leaves(prompt))[:MOST_CHARACTERS]
    except (ValueError, AttributeError, RecursionError):  # The replica will say what is wrong.
        return []
    keys = []
    start = 0
    stop = LONG_PREFIX
    while stop <= len(text):
        digest.update(text[start:stop].encode(errors="replace"))
        keys.append(digest.intdigest())
        start = stop
        stop = stop + max(BLOCK, stop // 32)
    return keys


def _leaves(value: Any) -> Iterator[str]:
    """Texts and lists of tokens. Other values are options, on which no KV depends."""
    if isinstance(value, str):
        yield "" if is_billing_header(value) else value
    elif isinstance(value, list) and value and isinstance(value[0], int):
        yield ",".join(map(str, value[:MOST_CHARACTERS]))
    elif isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)


class Affinity:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()

    def choose(self, keys: list[int], loads: Mapping[str, int]) -> str | None:
        """`loads` has the replicas by name. None means that any idle one will do."""
        if not keys:
            return None
        known = (home for key in reversed(keys) if (home := self._homes.get(key)) in loads)
        # By a hash, so that several fronts agree on what none of them has seen.
        home = next(known, None) or max(
            loads, key=lambda n: xxhash.xxh3_64_digest(n.encode(), keys[0])
        )
        overloaded = loads[home] > OVERLOAD_FACTOR * min(loads.values()) + OVERLOAD_MARGIN
        return None if overloaded else home

    def note(self, keys: list[int], replica: str) -> None:
        for key in keys:
            self._homes[key] = replica
            self._homes.move_to_end(key)
        while len(self._homes) > REMEMBERED:
            self._homes.popitem(last=False)
