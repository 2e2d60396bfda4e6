"""Native runs beside a daemon's guests, on its backends, which saves loading each model again."""

import asyncio
import json
import queue
import threading
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import cache

import psutil

from tartlet import TartletError
from tartlet.client import arrays
from tartlet.client.common import BaseRun
from tartlet.config import load_settings
from tartlet.naming import find_model
from tartlet.native_host.backends import attach
from tartlet.native_host.daemon_thread import DaemonThread
from tartlet.native_host.host import Host
from tartlet.native_host.run import NativeRun, new_loop
from tartlet.native_host.source import explaining, read_source
from tartlet_backend.protocol.endpoint import Endpoint

_hosts, _connections = {}, ExitStack()  # A connection ends with its backend.
_daemons, _threads = {}, AsyncExitStack()  # Shared, so that children need only one more worker.


@cache
def loop():
    threading.Thread(target=(made := new_loop()).run_forever, daemon=True).start()
    return made


async def host_of(backend_pids):
    if backend_pids not in _hosts:
        host = Host()
        for pid in backend_pids:
            sockets = (socket.laddr for socket in psutil.Process(pid).net_connections("unix"))
            await attach(host, Endpoint(f"unix:{next(filter(None, sockets))}"), _connections, True)
        _hosts[backend_pids] = host
    return _hosts[backend_pids]


async def daemon_of(run):
    if (key := (run.host, run.settings)) not in _daemons:
        _daemons[key] = await _threads.enter_async_context(DaemonThread(*key))
    return _daemons[key]


def stop_daemons():
    _daemons.clear()
    asyncio.run_coroutine_threadsafe(_threads.aclose(), loop()).result()


class NativeLaunch(BaseRun):
    """Has what the tests use of `tartlet.Run`."""

    def __init__(self, client, folder, args, settings):
        pids = tuple(model["backend_pid"] for model in client.status()["models"])
        host = asyncio.run_coroutine_threadsafe(host_of(pids), loop()).result()
        self._events, self._inputs = queue.SimpleQueue(), asyncio.Queue()
        run = NativeRun(host, load_settings(settings), self._report, self._messages())
        default = find_model(client._options.get("model"), list(host.links))
        run.links = {default: host.links[default]} | host.links
        work = self._execute(run, read_source(folder, run.settings), json.loads(arrays.dumps(args)))
        self._future = asyncio.run_coroutine_threadsafe(work, loop())

    def events(self):
        while not self._ending:
            yield self._note(self._events.get())

    def __iter__(self):
        yield from (event["value"] for event in self.events() if event["type"] == "output")
        self._outcome()

    def send(self, value):
        loop().call_soon_threadsafe(self._inputs.put_nowait, [json.loads(arrays.dumps(value))])

    def close_input(self):
        loop().call_soon_threadsafe(self._inputs.put_nowait, [])

    def result(self):
        list(self.events())
        return self._outcome()

    def cancel(self):
        self._future.cancel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cancel()
        with suppress(TartletError):
            self.result()

    def _report(self, type, value):
        self._events.put({"type": type, "value": arrays.loads(value)})

    async def _messages(self):
        while message := await self._inputs.get():
            yield message[0]

    async def _execute(self, run, program, args):
        outcome = "error", json.dumps({"kind": "cancelled", "message": "it was cancelled."})
        try:
            (await daemon_of(run)).serve(run)
            async with run.active():
                with explaining(program):
                    try:
                        main = program.load()
                    finally:
                        program.unload()  # The next run's folder has the same modules.
                    outcome = "result", await run.call(main, args)
        except TartletError as error:
            outcome = "error", json.dumps(error.to_json())
        finally:
            self._report("usage", json.dumps(run.usage))
            self._report(*outcome)
