"""What the daemon's calls do. They run in gRPC's threads, beside the engine."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tartlet_backend.checkpoint.adapters import Misfit
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.engine.loop import Engine
from tartlet_backend.executor.model_executor import ModelExecutor
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.snapshots.files import SnapshotFiles
from tartlet_backend.updates.adapters import read_upload
from tartlet_backend.updates.receiving import in_own_thread, received
from tartlet_backend.updates.weights import Original, prepare

log = logging.getLogger(__name__)


class Updates:
    def __init__(
        self,
        engine: Engine,
        info: pb.ModelInfo,
        executor: ModelExecutor,
        snapshots: SnapshotFiles,
        original: Original,
    ) -> None:
        self._engine = engine
        self._info = info
        self._executor = executor
        self._snapshots = snapshots
        self._original = original
        self._updating = threading.Lock()

    def put_adapter(self, ref: str, file: Path) -> None:
        limits = self._executor.decoder, self._info.adapter_rank
        try:
            adapter = in_own_thread(lambda: read_upload(file, *limits))
        except Misfit as misfit:
            message = f"the adapter is not for {self._info.name}: {misfit}."
            raise TartletError("invalid-argument", message) from None
        except ModelError as error:
            raise TartletError("invalid-argument", f"the adapter can't be used: {error}") from None
        self._engine.ask(lambda: self._engine.adapters.add(ref, adapter))

    @contextmanager
    def checked_weights(
        self, chunks: Iterable[bytes], folder: Path
    ) -> Iterator[Callable[[int], None]]:
        """Enters if they pass all checks. Gives what puts them in use, as a version."""
        with received(chunks, folder) as file:
            try:
                update = in_own_thread(lambda: prepare(file, self._executor, self._original))
            except ModelError as error:
                message = f"{self._info.name} can't take these weights: {error}"
                raise TartletError("invalid-argument", message) from None
            yield partial(self._apply, update.apply, update.digest)

    def _apply(self, apply: Callable[[], None], digest: str, version: int) -> None:
        with self._updating:
            if version <= self._engine.scheduler.weights_version:
                return
            self._engine.pause()
            try:
                in_own_thread(apply)
            except BaseException:  # The next backend gets them whole from the daemon.
                log.exception("the weights are half replaced, and the backend stops")
                os._exit(1)
            self._snapshots.set_weights(digest)
            self._engine.ask(partial(self._engine.resume, version))
