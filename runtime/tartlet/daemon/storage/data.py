"""What the data folder holds for tenants.

Each public method of these parts is a coroutine whose values can be pickled. So in a cluster, where
one actor has the parts, a daemon calls them just as it calls its own.
"""

from typing import NamedTuple, Self

from tartlet.config import Settings
from tartlet.daemon.storage.adapters import Adapters
from tartlet.daemon.storage.responses import Responses
from tartlet.daemon.storage.snapshots import Snapshots
from tartlet.daemon.storage.store import Store
from tartlet.daemon.storage.uploads import Uploads
from tartlet.daemon.storage.weights import PassingWeights, Weights


class Data(NamedTuple):
    uploads: Uploads
    snapshots: Snapshots
    store: Store
    responses: Responses
    adapters: Adapters
    weights: Weights

    @classmethod
    def open(cls, settings: Settings, is_private: bool = False) -> Self:
        """The new weights of a private daemon last only as long as it does."""
        parts = Uploads(settings), Snapshots(settings), Store(settings), Responses(settings)
        weights = PassingWeights(settings) if is_private else Weights(settings)
        return cls(*parts, Adapters(settings), weights)

    async def close(self) -> None:
        await self.store.close()
        await self.responses.close()
