"""The arrays that guests have given for their hooks, and the limit on all of them together."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from tartlet_backend.engine.device_errors import DeviceErrors
from tartlet_backend.graph import history
from tartlet_backend.graph.hooks import HookList
from tartlet_backend.graph.types import ModelSizes, Type
from tartlet_backend.plan import Executor
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.run import Run

SMALLEST = 512  # The bytes that any array counts for, as on a GPU.


class HeldArray:
    """Counts for as long as a run, a sequence or a share refers to it."""

    def __init__(self, owner: "HeldArrays", type: Type) -> None:
        self._owner = owner
        self.size = max(type.nbytes, SMALLEST)
        owner.used += self.size
        self.type = type
        self.digest = ""
        self.data = bytearray()  # Snapshots are written from this.
        self.filled = 0
        self.on_device: Any = None

    def __del__(self) -> None:
        self._owner.used -= self.size


class HeldArrays:
    """Equal arrays are held once. A run may hold no more than stays free."""

    def __init__(
        self, executor: Executor, model: ModelSizes, limit: int, device_errors: DeviceErrors
    ) -> None:
        self._executor = executor
        self.model = model
        self._limit = limit
        self._device_errors = device_errors
        self._whole: WeakValueDictionary[str, HeldArray] = WeakValueDictionary()
        self.used = 0

    def put(self, run: Run, command: pb.PutArray) -> None:
        """Nobody waits for this, so an error is kept for whoever uses the array."""
        part = command.array
        held = run.arrays.get(command.id)
        self.drop(run, command.id)
        try:
            if not isinstance(held, TartletError):
                held = self._add(run, held, part)
                run.array_bytes += held.size
        except TartletError as error:
            held = error.with_traceback(None)
        run.arrays[command.id] = held

    def drop(self, run: Run, id: int) -> None:
        if isinstance(held := run.arrays.pop(id, None), HeldArray):
            run.array_bytes -= held.size

    def read_hooks(
        self, run: Run, text: str, arrays: Iterable[pb.Array] = ()
    ) -> list[tuple[int, HookList]]:
        """`arrays` are those of a snapshot, which the backend may not have yet."""
        loaded = {array.digest: self._add(run, None, array) for array in arrays}

        def find(digest: str) -> HeldArray:
            if held := loaded.get(digest) or self._whole.get(digest):
                return held
            errors = (each for each in run.arrays.values() if isinstance(each, TartletError))
            error = next(errors, None) or TartletError("internal", "an array is missing.")
            raise TartletError(error.kind, error.message)

        return list(history.parse(text, self.model, find))

    def _add(self, run: Run, held: HeldArray | None, part: pb.Array) -> HeldArray:
        if known := self._whole.get(part.digest):
            return known
        with self._device_errors.blaming("storing an array"):
            held = held or self._allocate(run, Type.checked(part.dtype, part.shape[:]))
            data = part.data
            memoryview(held.data)[held.filled : held.filled + len(data)] = data
            self._executor.arrays.fill(held.on_device, held.filled, data)
            held.filled += len(data)
        if part.digest:
            held.digest = part.digest
            self._whole[held.digest] = held
        return held

    def _allocate(self, run: Run, type: Type) -> HeldArray:
        if run.array_bytes + type.nbytes > self._limit - self.used - type.nbytes:
            raise TartletError(
                "out-of-memory",
                f"an array of {type.nbytes / (1 << 20):,.1f} MiB doesn't fit: the backend has "
                f"{self._limit >> 20:,} MiB for arrays (--array-memory) and holds "
                f"{self.used >> 20:,}, and a run may hold no more than stays free. Drop those "
                "that are done, and make this one anew.",
            )
        held = HeldArray(self, type)
        held.data = bytearray(type.nbytes)
        held.on_device = self._executor.arrays.allocate(held.data, type)
        return held
