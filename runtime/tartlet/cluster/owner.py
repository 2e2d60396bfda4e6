"""The one actor that has the data folder, and how the others call it."""

import asyncio
import time
from functools import partial
from typing import Any, NamedTuple

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tartlet.config import Settings
from tartlet.daemon.auth.key_file import Key, KeyFile
from tartlet.daemon.storage.data import Data
from tartlet.errors import TartletError

FORGET_SECONDS = 15  # A replica that is silent for so long is gone.
PATIENCE_SECONDS = 120  # For the owner to come back.
# Their answers depend on whether an earlier try has taken effect.
NOT_REPEATABLE = ("delete", "compare_and_set", "remove", "accept")


class Peer(NamedTuple):
    tag: str  # Starts the id of each of its runs.
    url: str
    secret: str


class Update(NamedTuple):
    peers: list[Peer]
    complete: bool  # False just after a restart, when it has not heard from all.
    key_stamp: tuple[int, ...] | None
    keys: list[Key] | TartletError | None  # None if the asker has them.


class Owner:
    def __init__(self, settings: Settings) -> None:
        self._data = Data.open(settings)
        self._keys = KeyFile(settings.data_path)
        self._heard: dict[Peer, float] = {}
        self._started = time.monotonic()

    async def call(self, part: str, method: str, *arguments: Any) -> Any:
        """An error is returned, since Ray would wrap it."""
        try:
            return await getattr(getattr(self._data, part), method)(*arguments)
        except TartletError as error:
            return error

    async def update(self, asker: Peer | None, key_stamp: object) -> Update:
        now = time.monotonic()
        self._heard = {p: at for p, at in self._heard.items() if now - at < FORGET_SECONDS}
        if asker:
            self._heard[asker] = now
        keys: list[Key] | TartletError | None = None
        if (stamp := self._keys.stamp()) != key_stamp:
            try:
                keys = self._keys.read()
            except TartletError as error:
                keys = error
        return Update(list(self._heard), now - self._started > FORGET_SECONDS, stamp, keys)


def data_of(owner: DeploymentHandle[Owner]) -> Data:
    parts: list[Any] = [_Part(owner, name) for name in Data._fields]
    return Data(*parts)


class _Part:
    def __init__(self, owner: DeploymentHandle[Owner], name: str) -> None:
        self._owner = owner
        self._name = name

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if method in NOT_REPEATABLE:  # So only a death at this very moment fails it.
                    await self._persist("uploads", "stamp")
                    answer = await self._owner.call.remote(self._name, method, *arguments)
                else:
                    answer = await self._persist(self._name, method, *arguments)
        except (RayActorError, RayServeException, TimeoutError):
            raise TartletError(
                "internal",
                "the actor that owns the data was lost meanwhile, and this may or may not have "
                "taken effect. Check, and try again.",
            ) from None
        if isinstance(answer, TartletError):
            raise answer
        return answer

    async def _persist(self, *call: Any) -> Any:
        while True:
            try:
                return await self._owner.call.remote(*call)
            except (RayActorError, RayServeException):
                await asyncio.sleep(0.2)
