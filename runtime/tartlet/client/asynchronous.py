"""The asyncio client. See the blocking one for what each method does."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Self

import httpx

from tartlet.client.common import BaseClient, BaseRun, Event, Inferlet, parse_event, result_of
from tartlet.client.tensor_files import TensorFile, adapter_file, weights_file
from tartlet.program import is_path


class AsyncClient(BaseClient):
    """`Client`, with `await`."""

    _http: httpx.AsyncClient

    def __init__(self, url: str, api_key: str | None = None) -> None:
        super().__init__(url, api_key)
        self._http = httpx.AsyncClient(**self._http_settings)

    async def upload(self, path: Inferlet, name: str | None = None) -> str:
        request = await asyncio.to_thread(self._upload_request, path, name)  # It may run pip.
        return str((await self._send(request))["ref"])

    async def run(self, inferlet: Inferlet, /, **args: Any) -> Any:
        request = self._run_request(await self._ref(inferlet), args, stream=False)
        return result_of(await self._send(request))

    async def launch(self, inferlet: Inferlet, /, **args: Any) -> "AsyncRun":
        request = self._run_request(await self._ref(inferlet), args, stream=True)
        run = AsyncRun(self, self._events(request))
        if (started := await anext(run._events, None)) is None:
            run._outcome()
        else:
            run._note(started)
        return run

    async def attach(self, id: str, cursor: int = 0) -> "AsyncRun":
        state = await self._send(self._request("GET", "runs", id))
        return AsyncRun(self, self._events(self._events_request(id, cursor)))._resume(state, cursor)

    async def upload_adapter(
        self, name: str, source: Any, config: Any = None, model: str | None = None
    ) -> str:
        file = await asyncio.to_thread(adapter_file, source, config)
        return str((await self._put(file, model, "adapters", name))["ref"])

    async def adapters(self) -> list[dict[str, Any]]:
        return list((await self._send(self._request("GET", "adapters")))["adapters"])

    async def remove_adapter(self, name: str) -> None:
        await self._send(self._request("DELETE", "adapters", name))

    async def update_weights(self, source: Any, model: str | None = None) -> int:
        file = await asyncio.to_thread(weights_file, source)
        model = model or self._options.get("model")
        return int((await self._put(file, model, "weights"))["weights_version"])

    async def status(self) -> dict[str, Any]:
        return dict(await self._send(self._request("GET", "status")))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ref(self, inferlet: Inferlet) -> str:
        if is_path(inferlet):
            request = await asyncio.to_thread(self._file_request, "POST", inferlet)
            return str((await self._send(request))["ref"])
        return str(inferlet)

    async def _put(self, file: TensorFile, model: str | None, *path: str) -> Any:
        return await self._send(self._put_request(_InThreads(file), file.size, model, *path))

    async def _send(self, request: httpx.Request) -> Any:
        with self._reaching():
            return self._body(await self._exchange(request, stream=False))

    async def _exchange(self, request: httpx.Request, stream: bool) -> httpx.Response:
        first_try = time.monotonic()
        send = self._http.send
        while delay := self._delay(response := await send(request, stream=stream), first_try):
            await response.aclose()
            await asyncio.sleep(delay)
        return response

    async def _events(self, request: httpx.Request) -> AsyncGenerator[Event, None]:
        with self._reaching():
            async with aclosing(await self._exchange(request, stream=True)) as response:
                if not response.headers.get("content-type", "").startswith("text/event-stream"):
                    await response.aread()
                    self._body(response)
                async for line in response.aiter_lines():
                    if event := parse_event(line):
                        yield event


class AsyncRun(BaseRun):
    """`Run`, with `await`, `async for` and `async with`."""

    def __init__(self, client: AsyncClient, events: AsyncGenerator[Event, None]) -> None:
        self._client = client
        self._events = events

    async def events(self) -> AsyncIterator[Event]:
        async for event in self._events:
            yield self._note(event)

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for event in self.events():
            if event["type"] == "output":
                yield event["value"]
        self._outcome()

    async def send(self, value: Any) -> None:
        await self._client._send(self._client._json_request(value, "runs", self.id, "input"))

    async def close_input(self) -> None:
        await self._client._send(self._client._request("DELETE", "runs", self.id, "input"))

    async def result(self) -> Any:
        async for _ in self.events():
            pass
        return self._outcome()

    async def cancel(self) -> None:
        if not self._ending:
            await self._client._send(self._client._request("DELETE", "runs", self.id))

    async def detach(self) -> str:
        await self._client._send(self._client._request("POST", "runs", self.id, "detach"))
        self._left = True
        await self._events.aclose()
        return self.id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._events.aclose()


class _InThreads:
    """It can be sent again after a 429, which a generator could not."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self._file)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk
