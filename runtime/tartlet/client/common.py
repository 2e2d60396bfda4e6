"""What the two clients share: everything but the waiting."""

import copy
import json
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import httpx

from tartlet.client import arrays
from tartlet.errors import TartletError, invalid
from tartlet.program import check_name, default_name, read_program

Inferlet = str | os.PathLike[str]
Event = dict[str, Any]
PATIENCE_SECONDS = 60  # For how long a request that gets 429 is sent again.
SESSION_HEADER = "Tartlet-Session"


class BaseClient:
    _http: httpx.Client | httpx.AsyncClient

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            parsed = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise invalid(f"{url!r} is not a URL: {error}.") from None
        if api_key is None:
            api_key = os.environ.get("TARTLET_API_KEY", "")
        self.api_key = api_key = api_key.strip() or None
        if api_key and not re.fullmatch("[!-~]+", api_key):  # httpx's error would show the key.
            raise invalid("the API key has a space or a character that no key has. Copy it again.")
        self._options: dict[str, Any] = {}
        self._headers: dict[str, str] = {}
        self._patience: float = PATIENCE_SECONDS
        self._http_settings: dict[str, Any] = {
            "base_url": parsed,
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": httpx.Timeout(None, connect=10),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),
            # A proxy from the environment can't reach this machine's loopback.
            "trust_env": parsed.host not in ("127.0.0.1", "localhost", "::1"),
        }

    def __repr__(self) -> str:
        """Without the key, or a password in the URL."""
        return f"<{type(self).__name__} of {httpx.URL(self.url).copy_with(userinfo=b'')}>"

    def options(
        self,
        *,
        model: str | None = None,
        priority: int | None = None,
        timeout: float | None = None,
        trace: bool | Literal["tokens"] | None = None,
        session: str | None = None,
        retry_for: float | None = None,
    ) -> Self:
        """A client on the same connections, whose runs have these options. Times are seconds.

        In a cluster, runs with one `session` go to one replica. `retry_for` is how long a request
        is sent again while the daemon is overloaded.
        """
        given = {"model": model, "priority": priority, "timeout": timeout, "trace": trace}
        client = copy.copy(self)
        client._options = self._options | {k: v for k, v in given.items() if v is not None}
        if session is not None:
            client._headers = {SESSION_HEADER: quote(str(session), errors="replace")}
        if retry_for is not None:
            client._patience = retry_for
        return client

    def _delay(self, response: httpx.Response, first_try: float) -> float | None:
        """How long to wait before the request is sent again. None if it is not to be."""
        if response.status_code != 429:
            return None
        asked = response.headers.get("retry-after", "")
        delay = max(int(asked) if asked.isdecimal() else 1, 0.1) * random.uniform(1, 1.5)
        return delay if time.monotonic() + delay < first_try + self._patience else None

    def _request(self, method: str, *path: str, **more: Any) -> httpx.Request:
        quoted = (quote(part, safe="@", errors="replace").replace(".", "%2E") for part in path)
        return self._http.build_request(method, "/v1/" + "/".join(quoted), **more)

    def _json_request(self, value: Any, *path: str) -> httpx.Request:
        try:
            text = arrays.dumps(value, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise invalid(
                f"only JSON values and arrays can be sent to an inferlet. {error}."
            ) from None
        content = text.encode("utf-8", "backslashreplace")  # Only half a surrogate pair is escaped.
        headers = self._headers | {"Content-Type": "application/json"}
        return self._request("POST", *path, content=content, headers=headers)

    def _put_request(self, content: Any, size: int, model: str | None, *path: str) -> httpx.Request:
        params = {} if model is None else {"model": model}
        headers = {"Content-Length": str(size)}
        return self._request("PUT", *path, content=content, params=params, headers=headers)

    def _upload_request(self, path: Inferlet, name: str | None) -> httpx.Request:
        name = default_name(Path(path)) if name is None else check_name(name)
        return self._file_request("PUT", path, name)

    def _file_request(self, method: str, path: Inferlet, *name: str) -> httpx.Request:
        program = read_program(Path(path))
        params = {"filename": program.filename.encode(errors="replace").decode()}
        return self._request(method, "inferlets", *name, content=program.body, params=params)

    def _run_request(self, ref: str, args: dict[str, Any], stream: bool) -> httpx.Request:
        body = {"inferlet": ref, "args": args, "stream": stream} | self._options
        return self._json_request(body, "runs")

    def _events_request(self, id: str, cursor: int, follow: bool = True) -> httpx.Request:
        params = {"cursor": cursor, "follow": follow}
        return self._request("GET", "runs", id, "events", params=params)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            message = f"no daemon answers at {self.url} ({error}). Start one with `tartlet serve`."
            raise TartletError("unreachable", message) from None
        except httpx.HTTPError as error:
            message = f"the connection to {self.url} broke ({error or type(error).__name__})."
            raise TartletError("unreachable", message) from None

    def _body(self, response: httpx.Response) -> Any:
        """The JSON of a response that has been read, unless the request was refused."""
        # An inferlet's description is JSON throughout, even where a default is an array.
        loads = arrays.loads if "/v1/runs" in response.request.url.path else json.loads
        try:
            body = loads(response.content) if response.status_code != 204 else {}
            if not response.is_success:
                raise as_error(body["error"])
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} is not a working Tartlet daemon (HTTP {response.status_code})."
            raise TartletError("unreachable", message) from None
        return body


class BaseRun:
    id: str
    usage: dict[str, int] | None = None
    """The tokens computed, cached and generated. None until the run's end has been read."""

    cursor: int = 0
    """How many of the run's events have been read. `attach` can go on from there."""

    _ending: Event | None = None
    _left = False

    def __repr__(self) -> str:
        ending = f", ended with its {self._ending['type']}" if self._ending else ""
        return f"<{type(self).__name__} {getattr(self, 'id', 'not started')}{ending}>"

    def _resume(self, state: dict[str, Any], cursor: int) -> Self:
        """The cursor may be past the run's ending, so that is taken from its state."""
        self.id = state["id"]
        self.cursor = cursor
        self.usage = state.get("usage")
        for type in state.keys() & {"result", "error"}:
            self._ending = {"type": type, "value": state[type]}
        return self

    def _note(self, event: Event) -> Event:
        self.cursor += 1
        if event["type"] == "started":
            self.id = event["value"]
        elif event["type"] == "usage":
            self.usage = event["value"]
        elif event["type"] in ("result", "error"):
            self._ending = event
        return event

    def _outcome(self) -> Any:
        if self._ending is None and self._left:
            raise TartletError("closed", f"run {self.id} is detached. Attach it to read on.")
        if self._ending is None:
            raise TartletError("unreachable", "the connection closed before the run had ended.")
        if self._ending["type"] == "error":
            raise as_error(self._ending["value"])
        return self._ending["value"]


def result_of(answer: dict[str, Any]) -> Any:
    if "error" in answer:
        raise as_error(answer["error"])
    return answer["result"]


def parse_event(line: str) -> Event | None:
    return arrays.loads(line[5:]) if line.startswith("data:") else None


def as_error(value: dict[str, str]) -> TartletError:
    return TartletError(value["kind"], value["message"], value.get("traceback", ""))
