"""The backend's own engine in this process, on a device whose KV of a token is that token."""

from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tartlet.errors import invalid
from tartlet.host.link import Link
from tartlet.native_host.host import Host
from tartlet.testing._sampling import NumpyArrays, Row, sample
from tartlet_backend.engine.connection import Connection
from tartlet_backend.engine.loop import Engine
from tartlet_backend.grammar.masks import Grammars
from tartlet_backend.graph.graph import NO_INSIDES
from tartlet_backend.graph.types import ModelSizes
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.hooks.runner import HookRunner
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.store import Address
from tartlet_backend.plan import OFFSET, SLOT, TOKEN, Launched, StepPlan
from tartlet_backend.plan.readouts import Readings
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.sampling.distributions import RowDistributions
from tartlet_backend.sampling.reader import Reader
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.scheduler import Scheduler

POOL_PAGES = 1 << 16
STEP_TOKENS = 4096


class ScriptedLink(Link):
    """Makes a step at each flush. So guests react to each, and nothing runs ahead of them."""

    def __init__(
        self,
        host: Host,
        info: pb.ModelInfo,
        script: Callable[[list[int]], Row],
        snapshots: dict[str, Any],
    ) -> None:
        device = _Device(script, snapshots, info.vocab_size)
        scheduler = _Scheduler(Pool(device, POOL_PAGES, 0, POOL_PAGES), Budget(STEP_TOKENS), None)
        sizes = ModelSizes.of(info)
        self._host = host
        self._engine = _Engine(scheduler, device, device, Grammars(info), False, sizes=sizes)
        connection = Connection(self._engine, lambda results: host.enter(self.receive, results))
        self._engine.connections.append(connection)
        self._fault: BaseException | None = None
        facts: Any = _Facts(info)
        super().__init__(facts, host.request_flush, connection.apply, sizes)

    def flush(self, settled: bool, yielding: bool = False) -> None:
        super().flush(settled)
        self._host.loop.call_soon(self._step)

    def stop(self) -> BaseException | None:
        """Returns what the script raised, if it did."""
        self.lose("the scripted model has stopped.")
        return self._fault

    def _step(self) -> None:
        if self.lost:
            return
        try:
            self._engine.transfers.expire()
            busy = self._engine.step()
        except _Fault as fault:
            (self._fault,) = fault.args
            return self._host.post(self.lose, f"the script of {self.name} raised {self._fault!r}.")
        while not self._engine.inbox.empty():
            self._engine.inbox.get()()
        self._engine.report(idle=True)
        if busy:
            self.request_flush()


class _Facts:
    """A ModelInfo. Whatever needs a model's insides asks for their size first."""

    page_size = PAGE_SIZE
    pool_pages = POOL_PAGES
    swap_pages = 0

    def __init__(self, info: pb.ModelInfo) -> None:
        self._info = info

    def __getattr__(self, name: str) -> Any:
        if name in ("hidden_size", "layers"):
            raise invalid(NO_INSIDES)
        return getattr(self._info, name)


class _Fault(BaseException):
    """Carries the script's exception past the engine, which would log it and try again."""


class _Scheduler(Scheduler):
    def submit(self, request: Request) -> None:
        if request.spec.probes and request.spec.probes.attention:
            return self.fail(request, "invalid-argument", NO_INSIDES)
        super().submit(request)


class _Engine(Engine):
    def _in_background(
        self, work: Callable[[], Any], then: Callable[[Callable[[], Any]], None]
    ) -> None:
        self.inbox.put(lambda: then(work))


class _Device:
    """The executor, the store and the archive."""

    shifting_rounds = False

    def __init__(
        self, script: Callable[[list[int]], Row], snapshots: dict[str, Any], vocab_size: int
    ) -> None:
        self._reader = Reader(NumpyArrays(), sample, vocab_size)
        self.distributions = RowDistributions(self._reader)
        self.arrays = Operations()
        self._hooks = HookRunner(self.arrays, None)
        self._script = script
        self._snapshots = snapshots
        self._blocks: dict[int, list[int]] = defaultdict(lambda: [0] * PAGE_SIZE)

    def launch(self, plan: StepPlan) -> Launched:
        """Steps don't overlap here, so no token is fed and no mask is late."""
        self._blocks.update({target: self._blocks[source][:] for source, target in plan.copies})
        self.write(plan.rows[TOKEN].tolist(), plan.rows[SLOT].tolist())
        rows = plan.readouts.rows
        try:
            logits = [self._script(self._attended(plan, row)) for row in rows]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise _Fault(error) from None
        readings = Readings()
        hooks = self._hooks.begin(plan, lambda: plan.rows[TOKEN])
        if logits:
            with np.errstate(all="ignore"):
                own_tokens = plan.rows[TOKEN, rows]
                _, pending = self._reader.start(
                    np.stack(logits), plan.readouts, lambda: own_tokens, hooks=hooks
                )
                readings = pending.finish()
        if hooks:
            readings = Readings(readings.samples, readings.details, *self._hooks.end(hooks)())
        return SimpleNamespace(read_out=lambda masks: None, finish=lambda: readings)

    def swap_out(self, block: int, slot: int) -> None:
        raise OSError("there is no swap space")

    def swap_in(self, slot: int, block: int) -> None:
        raise OSError("there is no swap space")

    def clear_swap(self) -> None:
        pass

    def read(self, addresses: list[Address]) -> list[int]:
        return [self._blocks[block][at] for block, _, at in addresses]

    def shift_keys(self, data: Any, shifts: list[int]) -> None:
        """A script sees no positions."""

    def write(self, data: list[int], slots: list[int]) -> None:
        for token, slot in zip(data, slots, strict=True):
            self._blocks[slot // PAGE_SIZE][slot % PAGE_SIZE] = token

    def save(self, order: pb.Save, data: Any) -> None:
        self._snapshots[order.name] = order.state, data

    def load(self, order: pb.Load) -> tuple[pb.State, Any]:
        if (name := order.name) not in self._snapshots:
            raise TartletError("not-found", f"there is no snapshot {name!r}.")
        state, data = self._snapshots[name]
        if order.HasField("expect") and state.tokens[:] != order.expect.tokens[: len(state.tokens)]:
            raise TartletError(
                "invalid-argument", f"snapshot {name!r} is not a prefix of `expect`."
            )
        return state, data

    def end_load(self, order: pb.Load) -> None:
        """Its snapshots stay."""

    def _attended(self, plan: StepPlan, row: int) -> list[int]:
        """The tokens that a row attends to, its own included."""
        first = plan.page_starts[plan.row_starts.searchsorted(row, "right") - 1]
        last, own = divmod(int(plan.rows[OFFSET, row]), PAGE_SIZE)
        tokens: list[int] = []
        for number, entry in enumerate(plan.page_table[first : first + last + 1].tolist()):
            block, bits = divmod(entry, 1 << PAGE_SIZE)
            if number == last:
                bits &= (2 << own) - 1
            page = self._blocks[block]
            whole = bits == (1 << PAGE_SIZE) - 1
            tokens += page if whole else [t for at, t in enumerate(page) if bits >> at & 1]
        return tokens
