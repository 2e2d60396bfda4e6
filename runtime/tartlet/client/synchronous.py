"""The blocking client."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Self

import httpx

from tartlet.client.common import BaseClient, BaseRun, Event, Inferlet, parse_event, result_of
from tartlet.client.connections import Connections
from tartlet.client.tensor_files import TensorFile, adapter_file, weights_file
from tartlet.program import is_path


class Client(BaseClient):
    """Safe to share among threads. An inferlet is a name, NAME@DIGEST, or a path."""

    _http: httpx.Client

    def __init__(self, url: str, api_key: str | None = None) -> None:
        super().__init__(url, api_key)
        self._connections = Connections(self._http_settings)
        self._http = self._connections.shared

    def upload(self, path: Inferlet, name: str | None = None) -> str:
        """Stores a .py file, a folder with main.py or a component, and returns NAME@DIGEST."""
        return str(self._send(self._upload_request(path, name))["ref"])

    def run(self, inferlet: Inferlet, /, **args: Any) -> Any:
        """Returns the inferlet's result, or raises its `TartletError`."""
        return result_of(self._send(self._run_request(self._ref(inferlet), args, stream=False)))

    def launch(self, inferlet: Inferlet, /, **args: Any) -> "Run":
        """Starts a run, and returns without waiting for its end."""
        run = Run(self, self._events(self._run_request(self._ref(inferlet), args, stream=True)))
        if next(run.events(), None) is None:
            run._outcome()
        return run

    def attach(self, id: str, cursor: int = 0) -> "Run":
        """A handle on a run, from its start or from another's `cursor`. Leaving it ends nothing."""
        state = self._ask("GET", "runs", id)
        return Run(self, self._events(self._events_request(id, cursor)))._resume(state, cursor)

    def upload_adapter(
        self, name: str, source: Any, config: Any = None, model: str | None = None
    ) -> str:
        """Stores a PEFT folder or model, or tensors with their `config`. Returns NAME@DIGEST."""
        file = adapter_file(source, config)
        return str((self._put(file, model, "adapters", name))["ref"])

    def adapters(self) -> list[dict[str, Any]]:
        """The tenant's uploads, each in its newest version."""
        return list((self._send(self._request("GET", "adapters")))["adapters"])

    def remove_adapter(self, name: str) -> None:
        """Contexts and snapshots that use it keep their version."""
        self._send(self._request("DELETE", "adapters", name))

    def update_weights(self, source: Any, model: str | None = None) -> int:
        """From a folder, or from pairs of a name and a tensor. Returns the new version."""
        file = weights_file(source)
        model = model or self._options.get("model")
        return int((self._put(file, model, "weights"))["weights_version"])

    def status(self) -> dict[str, Any]:
        return dict(self._ask("GET", "status"))

    def close(self) -> None:
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ref(self, inferlet: Inferlet) -> str:
        if is_path(inferlet):
            return str(self._send(self._file_request("POST", inferlet))["ref"])
        return str(inferlet)

    def _ask(self, method: str, *path: str, **more: Any) -> Any:
        return self._send(self._request(method, *path, **more))

    def _put(self, file: TensorFile, model: str | None, *path: str) -> Any:
        return self._send(self._put_request(file, file.size, model, *path))

    def _send(self, request: httpx.Request) -> Any:
        with self._reaching():
            return self._body(self._exchange(self._http, request, stream=False))

    def _exchange(self, http: httpx.Client, request: httpx.Request, stream: bool) -> httpx.Response:
        first_try = time.monotonic()
        while delay := self._delay(response := http.send(request, stream=stream), first_try):
            response.close()
            time.sleep(delay)
        return response

    def _events(self, request: httpx.Request) -> Generator[Event, None, None]:
        with (
            self._reaching(),
            self._connections.for_stream() as http,
            closing(self._exchange(http, request, stream=True)) as response,
        ):
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                response.read()
                self._body(response)
            yield from filter(None, map(parse_event, response.iter_lines()))


class Run(BaseRun):
    """Iterating gives the values that the inferlet emits. Leaving a `with` block ends the run."""

    def __init__(self, client: Client, events: Generator[Event, None, None]) -> None:
        self._client = client
        self._events = events

    def events(self) -> Iterator[Event]:
        """The events not yet read, as {"type": ..., "value": ...}."""
        return map(self._note, self._events)

    def __iter__(self) -> Iterator[Any]:
        for event in self.events():
            if event["type"] == "output":
                yield event["value"]
        self._outcome()

    def send(self, value: Any) -> None:
        """Gives the inferlet's `receive` a JSON value."""
        self._client._send(self._client._json_request(value, "runs", self.id, "input"))

    def close_input(self) -> None:
        self._client._ask("DELETE", "runs", self.id, "input")

    def result(self) -> Any:
        """Waits for the end, skipping output that was not read."""
        for _ in self.events():
            pass
        return self._outcome()

    def cancel(self) -> None:
        """Ends the run; `result` then raises an error of kind `cancelled`."""
        if not self._ending:
            self._client._ask("DELETE", "runs", self.id)

    def detach(self) -> str:
        """Stops reading and lets the run go on. Returns its id, for `Client.attach`."""
        self._client._ask("POST", "runs", self.id, "detach")
        self._left = True
        self._events.close()
        return self.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()
