"""Runs a daemon on a port until it is told to stop."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tartlet import logs
from tartlet.config import Settings
from tartlet.daemon.api.app import create_app
from tartlet.daemon.auth.keyring import Keyring
from tartlet.daemon.core import Daemon
from tartlet.errors import invalid

log = logging.getLogger(__name__)
LAST_WORDS_SECONDS = 1  # For clients to read the ends of their answers, when the daemon stops.


def serve(
    settings: Settings, keyring: Keyring, announce: Callable[[str], None], private: bool
) -> None:
    """Returns after SIGINT or SIGTERM, when every child has ended. The first SIGTERM drains.

    `announce` gets the URL: once the models are ready, or for a private daemon before.
    """
    logs.start(settings.log_level or ("warning" if private else "info"))
    with (
        bind(settings.host, settings.port, keyring.required or settings.allow_keyless) as listener,
        contextlib.suppress(asyncio.CancelledError),
    ):
        asyncio.run(_serve(settings, keyring, listener, announce, private))


async def _serve(
    settings: Settings,
    keyring: Keyring,
    listener: socket.socket,
    announce: Callable[[str], None],
    private: bool,
) -> None:
    task = asyncio.current_task()
    loop = asyncio.get_running_loop()
    told = asyncio.Event()
    assert task

    def stop() -> None:
        if not task.cancelling():
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    daemon = Daemon(settings, is_private=private)
    try:
        async with serving(daemon, create_app(daemon, keyring), keyring, listener):
            if not private:
                await daemon.loaded()
                loop.add_signal_handler(signal.SIGTERM, told.set)
                _log_start(url_of(listener), settings, keyring)
            gc.freeze()
            announce(url_of(listener))
            await told.wait()
            loop.add_signal_handler(signal.SIGTERM, stop)
            log.info("draining", extra=logs.fields(runs=len(daemon.records.running)))
            await daemon.drain()
    finally:
        await daemon.data.close()


@contextlib.asynccontextmanager
async def serving(
    daemon: Daemon, app: ASGIApp, keyring: Keyring, listener: socket.socket
) -> AsyncIterator[None]:
    """Enters while the models may still be loading."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            if not server.should_exit:
                raise

    config = uvicorn.Config(
        answer,
        log_config=None,
        access_log=False,
        interface="asgi3",
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # Above the clients', so that it is they who close an idle one.
        timeout_graceful_shutdown=5 * LAST_WORDS_SECONDS,
    )
    raise_file_limit()
    server = _Server(config)
    answering = None
    watching = asyncio.create_task(keyring.watch())
    try:
        async with daemon.running():
            answering = asyncio.create_task(server.serve([listener]))
            yield
    finally:
        watching.cancel()
        if answering:  # Only now, so that clients have heard why their runs ended.
            server.should_exit = True
            await asyncio.wait([answering], timeout=LAST_WORDS_SECONDS)
            await server.cut_off()
            await answering


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def raise_file_limit() -> None:
    """Each client's connection is a file, and a common soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _log_start(url: str, settings: Settings, keyring: Keyring) -> None:
    about = logs.fields(url=url, needs_key=keyring.required, data_dir=str(settings.data_path))
    log.info("listening", extra=about)
    for tenant in sorted(settings.tenants.keys() - keyring.tenants):  # It may be mistyped.
        log.warning("a tenant of the config has no key", extra=logs.fields(tenant=tenant))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def cut_off(self) -> None:
        """Ends the requests that are left. uvicorn would log a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # They learn that their clients are gone.
        for task in self.server_state.tasks:
            task.cancel()


def bind(host: str, port: int, beyond_loopback: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        if not beyond_loopback and not ipaddress.ip_address(address[0]).is_loopback:
            raise invalid(
                f"without keys, anyone who reaches {host} could use this daemon. Make one with "
                "`tartlet keys create TENANT` in the same --data-dir, or give --allow-keyless."
            )
        # With the protocol named, asyncio turns Nagle's algorithm off for each connection.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise invalid(
            f"cannot listen on {host}:{port}: {cause}. Check --host and --port."
        ) from None
    return listener
