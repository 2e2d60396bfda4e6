"""What the data folder holds for tenants.

Each public method of these parts is a coroutine whose values can be pickled. So in a cluster, where
one actor has the parts, a daemon calls them just as it calls its own.
"""

from typing import NamedTuple, Self

from tartlet.config import Settings
from tartlet.daemon.storage.responses import Responses
from tartlet.daemon.storage.snapshots import Snapshots
from tartlet.daemon.storage.store import Store
from tartlet.daemon.storage.uploads import Uploads


class Data(NamedTuple):
    uploads: Uploads
    snapshots: Snapshots
    store: Store
    responses: Responses

    @classmethod
    def open(cls, settings: Settings) -> Self:
        return cls(Uploads(settings), Snapshots(settings), Store(settings), Responses(settings))

    async def close(self) -> None:
        await self.store.close()
        await self.responses.close()
