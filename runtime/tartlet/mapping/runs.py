"""Runs one row, and tells a row's own failure from the daemon's."""

from collections.abc import Callable
from typing import Any, Protocol

from tartlet.client.asynchronous import AsyncClient
from tartlet.errors import TartletError
from tartlet.events import NO_USAGE

_BAD_REQUEST = ("invalid-argument", "limit-exceeded")


def failure(error: TartletError, usage: dict[str, int] | None = None) -> dict[str, Any]:
    return {"error": error.to_json(), "usage": usage or NO_USAGE}


def success(result: Any, output: list[Any], usage: dict[str, int] | None) -> dict[str, Any]:
    emitted = {"output": output} if result is None and output else {}
    return {"result": result, **emitted, "usage": usage}


class Runner(Protocol):
    async def outcome(self, args: dict[str, Any], log: Callable[[str], None]) -> dict[str, Any]:
        """The row's `usage`, with its `result` or `error`. Raises what is not the row's fault."""


class Runs:
    def __init__(self, client: AsyncClient, ref: str, status: dict[str, Any]) -> None:
        """`status` is the daemon's before the first row."""
        self._client = client
        self._ref = ref
        self._workers = _workers(status)

    async def outcome(self, args: dict[str, Any], log: Callable[[str], None]) -> dict[str, Any]:
        run = None
        output = []
        try:
            async with await self._client.launch(self._ref, **args) as run:
                async for event in run.events():
                    if event["type"] == "output":
                        output.append(event["value"])
                    elif event["type"] == "log":
                        log(event["value"])
                    elif event["type"] == "receiving":
                        await run.close_input()
                result = await run.result()
        except TartletError as error:
            refused = run is None and error.kind not in _BAD_REQUEST
            if refused or error.kind in ("unreachable", "backend-lost"):
                raise TartletError(error.kind, error.message) from None  # No guest's traceback.
            await self._check_daemon(error)
            return failure(error, run.usage if run else None)
        return success(result, output, run.usage)

    async def _check_daemon(self, error: TartletError) -> None:
        """An error's kind can't tell: a guest may raise any, and may turn one into another."""
        status = await self._client.status()
        for model in status["models"]:
            if "error" in model:
                raise TartletError(**model["error"])
            if model["state"] == "unresponsive":
                raise TartletError("backend-lost", f"the backend of {model['name']} has stopped.")
        if not self._workers <= _workers(status):
            raise TartletError("internal", error.message)


def _workers(status: dict[str, Any]) -> set[int]:
    return {worker["pid"] for worker in status["workers"]}
