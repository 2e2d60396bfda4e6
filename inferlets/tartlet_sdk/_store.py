"""JSON values that outlive runs and restarts."""

from typing import Any

from tartlet_sdk import _check, _json, _wit
from tartlet_sdk._requests import ask

PAGE = 1000  # The keys in one answer of the host.


class _Store:
    """Durable JSON values by key, for all runs. None stands for no value."""

    async def get(self, key: str, default: Any = None) -> Any:
        value = await ask(_wit.agents.store_get, _check.text(key, "key"))
        return default if value is None else value

    async def set(self, key: str, value: Any) -> None:
        """Returns once the value is on the disk."""
        await ask(_wit.agents.store_set, _check.text(key, "key"), _json.dumps(value, "value"))

    async def delete(self, key: str) -> bool:
        """Returns whether there was a value."""
        return bool(await ask(_wit.agents.store_delete, _check.text(key, "key")))

    async def compare_and_set(self, key: str, expected: Any, value: Any) -> bool:
        """Sets the value only if it now equals `expected`. Returns whether it did."""
        values = _json.dumps(expected, "expected"), _json.dumps(value, "value")
        return bool(await ask(_wit.agents.store_compare_and_set, _check.text(key, "key"), *values))

    async def keys(self, prefix: str = "") -> list[str]:
        """The keys that begin with `prefix`, in order."""
        found = page = await ask(_wit.agents.store_keys, _check.text(prefix, "prefix"), "")
        while len(page) == PAGE:
            page = await ask(_wit.agents.store_keys, prefix, found[-1])
            found = found + page
        return list(found)


store = _Store()
