"""What the scheduler hands to an executor for one step, and what comes back. All is plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.graph.types import Type
from tartlet_backend.plan.hooks import HookedRow
from tartlet_backend.plan.readouts import Masks, Readings, Readouts
from tartlet_backend.protocol import backend_pb2 as pb

Numbers = NDArray[np.int64]
PLACEHOLDER = 0  # Stands for a token that the step in flight is still sampling.
NO_FEED = -1
# The numbers that a plan has for each row.
TOKEN, FEED, POSITION, SLOT, OFFSET, WINDOW_START = range(ROW_FIELDS := 6)
# Three more, for a model with states. A state's slot of 0 is the empty state, or none to write.
DEPTH, SOURCE, TARGET = range(RUN_FIELDS := 3)
# How many different adapters and steerings one step may have. An executor has a slot for each.
ADAPTER_SLOTS = 8
STEERING_SLOTS = 64

Steering = tuple[tuple[int, bytes], ...]  # Layers, and their vectors.


class Variant(NamedTuple):
    """What KV depends on, besides the model and the tokens."""

    adapter: str = ""
    steering: Steering = ()

    @staticmethod
    def of(given: pb.Variant) -> "Variant | None":
        variant = Variant(given.adapter, tuple(sorted(given.steering.items())))
        return variant if any(variant) else None


@dataclass(slots=True)
class StepPlan:
    """Tokens (rows) in chunks. The rows of a chunk attend to the same pages.

    A row's *feed* is the readout of the step before that samples its token, if that has not reached
    the host. Its *slot* is where its KV goes: block * PAGE_SIZE + its index in the page. Its
    *offset* is where it lies when the chunk's pages are laid end to end. It attends to the visible
    offsets up to its own, and in a sliding-window layer only to those from its *window's start*.

    For layers with a state, rows also come in *runs* of consecutive tokens. A row's *depth* counts
    those before it in its run, which starts from the state in the slot *source*. The state after it
    goes to the slot *target*. No slot is both in one step.
    """

    rows: Numbers  # [ROW_FIELDS, rows]
    # For each chunk, and one more: where its rows and its pages begin.
    row_starts: Numbers
    page_starts: Numbers
    # For each page of each chunk: its block << PAGE_SIZE, and a bit for each visible token.
    page_table: Numbers
    readouts: Readouts
    copies: list[tuple[int, int]]  # From block, to block; done first.
    embeddings: dict[int, bytes]  # By row.
    variants: dict[Variant, list[int]]  # The rows of each.
    hooks: list[HookedRow] = field(default_factory=list)
    embedded: list[int] = field(default_factory=list)  # The rows that have no token.
    given_runs: Numbers | None = None  # [RUN_FIELDS, rows]

    @property
    def runs(self) -> Numbers:
        """Without any, each row starts from the empty state, and writes none."""
        if self.given_runs is None:
            return np.zeros((RUN_FIELDS, self.row_count), np.int64)
        return self.given_runs

    @property
    def row_count(self) -> int:
        return int(self.rows.shape[1])

    @property
    def has_feeds(self) -> bool:
        return bool((self.rows[FEED] != NO_FEED).any())

    @property
    def is_decoding(self) -> bool:
        """Each chunk is a single row, and so is each run."""
        has_long_runs = self.given_runs is not None and self.given_runs[DEPTH].any()
        return self.row_count == len(self.row_starts) - 1 and not has_long_runs


class DeviceLost(BaseException):
    """The device fails every call from now on, and only a new process can use it again.

    It is no Exception, so that it passes all that would try again or blame one request.
    """


class Launched(Protocol):
    """A step on the device. Its `read_out` comes before the next step's launch."""

    def read_out(self, late_masks: Masks) -> None:
        """Starts the sampling, with the masks that had to wait for the last step's tokens."""

    def finish(self) -> Readings:
        """Waits for the device."""


class Distributions(Protocol):
    def mix(self, parts: list[tuple[Any, float]]) -> Any: ...

    def residual(self, row: Any, tokens: list[int], probabilities: list[float]) -> Any: ...

    def read(self, row: Any, readouts: Readouts) -> Readings: ...


class ArrayStore(Protocol):
    """Puts guests' arrays on the device. `fill` follows each write to their `data`."""

    def allocate(self, data: bytearray, type: Type) -> Any: ...

    def fill(self, array: Any, offset: int, data: bytes) -> None: ...


class Executor(Protocol):
    @property
    def distributions(self) -> Distributions: ...

    @property
    def arrays(self) -> ArrayStore: ...

    def launch(self, plan: StepPlan) -> Launched:
        """Starts the model. Steps run on the device in the order of their launch."""
