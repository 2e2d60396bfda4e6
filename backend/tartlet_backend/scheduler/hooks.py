"""The scheduler's side of hooks: which rows have them, and how much of them a step may run."""

import itertools
from bisect import bisect_right
from operator import itemgetter

from tartlet_backend.graph.hooks import Chain
from tartlet_backend.graph.types import Cost
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.plan.hooks import NO_READOUT, Draw, HookedRow, Records, Windows
from tartlet_backend.protocol import EMBEDDED
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.readout_spec import ReadoutSpec

_owners = itertools.count()
_end = itemgetter(0)


class HookBudget:
    """For one step. Nodes count once for all rows that run together. The first row always fits."""

    def __init__(self, limit: Cost) -> None:
        self._nodes, self._elements, self._products = limit
        self._keys: set[bytes] = set()
        self.has_refused = False

    def take(self, chains: list[Chain]) -> bool:
        """For one row."""
        nodes = self._nodes
        elements = self._elements
        products = self._products
        for chain in chains:
            # Each hook costs some calls of its own, however short it is.
            nodes -= 0 if chain.key in self._keys else chain.cost.nodes + 4 * len(chain.hooks)
            elements -= chain.cost.elements
            products -= chain.cost.products
        if chains and self._keys and min(nodes, elements, products) < 0:
            self.has_refused = True
            return False
        self._keys.update(chain.key for chain in chains)
        self._nodes = nodes
        self._elements = elements
        self._products = products
        return True


class RequestHooks:
    def __init__(self, forward: pb.Forward, sequence: Sequence, spec: ReadoutSpec) -> None:
        self._sequence = sequence
        self._spec = spec
        self._history = sequence.hooks
        self._logits = None if forward.without_logits_hooks else self._history.current.logits
        self._owner = next(_owners)
        # For generated tokens: the sequence's length with each, and its records.
        self._past = [(x.end, dict(x.records)) for x in forward.past]
        self._generates = forward.HasField("generate")
        self._begun = forward.generate.begun
        self._min_tokens = forward.sampler.shaping.min_tokens
        self._last: tuple[int, int, list[Chain]] | None = None  # A step, an index and its chains.

    def chains(self, index: int, is_readout: bool) -> list[Chain]:
        residual = self._history.at(index).residual
        chains = [residual] if residual and (is_readout or residual.writers_digest) else []
        return [*chains, self._logits] if is_readout and self._logits else chains

    def rows(
        self, chains: list[Chain], step: int, row: int, readout: int, index: int
    ) -> list[HookedRow]:
        """`readout` may be NO_READOUT."""
        last = self._last
        carried = last[2] if last and last[:2] == (step - 1, index - 1) else []
        if self._generates and readout != NO_READOUT:
            self._last = step, index, chains
        rows = []
        for chain in chains:
            windows = None if chain in carried else self._windows(chain, index)
            draw = self._draw(index) if chain is self._logits else None
            rows.append(HookedRow(chain, row, readout, index, self._owner, windows, draw))
        return rows

    def note_generated(self, length: int, records: Records) -> None:
        if (chain := self._logits) and chain.pasts:
            # Each value is kept only as long as its own window reaches it.
            self._past.append((length, {k: records[k] for k in chain.pasts_by_key if k in records}))
            for key, count in chain.pasts_by_key.items():
                if count < len(self._past):
                    self._past[-count - 1][1].pop(key, None)
            del self._past[: -chain.longest_past]

    def may_stop(self, received: int) -> bool:
        return self._begun + received > self._min_tokens

    def rewind(self) -> None:
        self._last = None

    def _windows(self, chain: Chain, index: int) -> Windows:
        tokens = []
        if (count := chain.recent - 1) > 0:
            known = self._sequence.tokens(max(0, index - count), index) if index else []
            tokens = [-1] * (count - len(known)) + [-1 if t == EMBEDDED else t for t in known]
        end = bisect_right(self._past, index + 1, key=_end) if chain.pasts else 0
        past = self._past[max(0, end - chain.longest_past) : end]
        return Windows(tokens, [records for _, records in past])

    def _draw(self, index: int) -> Draw:
        spec = self._spec
        temperature = spec.sampling.temperature if spec.sampling else 0
        return Draw(bool(spec.sampling), temperature or 1, spec.seed, spec.noise_index(index))
