"""What a worker guarantees about its commands, as far as the pool's books depend on it.

Token ids and other values that only the model reads are left to the worker.
"""

from collections.abc import Iterable
from itertools import pairwise

from tartlet_backend.engine.transfers import LOAN_SECONDS
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.protocol import backend_pb2 as pb


class Violation(Exception):
    """Ends the connection."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Violation(rule)


def check_pages_alone(sequence: Sequence) -> None:
    require(not sequence.trail, "with states, each token sees all before it")


def check_append(sequence: Sequence, command: pb.Append) -> None:
    if any(command.unseen):
        check_pages_alone(sequence)
    count = len(command.tokens)
    for each in (command.positions, command.embeddings, command.unseen):
        require(len(each) in (0, count), "an append has one of each thing for each token")


def check_indices(sequence: Sequence, indices: Iterable[int], first: int = 0) -> None:
    for before, index in pairwise([first - 1, *indices]):
        require(before < index < len(sequence), "indices ascend within the sequence")
        require(sequence.is_visible(index), "indices are visible")


def check_forward(sequence: Sequence, command: pb.Forward) -> None:
    kind = command.WhichOneof("then")
    readouts = command.readouts
    if command.HasField("generate"):
        require(command.generate.max_tokens and not readouts and not kind, "it only generates")
        require(command.HasField("sampler"), "a generation has a sampler")
        require(not command.probes.distributions, "a generation keeps no distributions")
        check_indices(sequence, [len(sequence) - 1])
    check_indices(sequence, readouts)
    require(len(command.probes.distributions) in (0, len(readouts)), "each readout has a name")
    if kind == "compact":
        check_compact(sequence, command.compact)
    elif kind == "save":
        _check_state(command.save.state)
    elif kind == "share":
        require(0 <= command.share.seconds <= LOAN_SECONDS, "a share lasts at most a day")
    elif kind:
        require(not sequence, "only an empty sequence loads or takes")


def check_compact(sequence: Sequence, order: pb.Compact) -> None:
    check_pages_alone(sequence)
    check_indices(sequence, order.keep)
    _check_state(order.state)
    require(len(order.state.tokens) == len(order.keep), "a state has the kept tokens")


def _check_state(state: pb.State) -> None:
    require(len(state.tokens) == len(state.positions), "a state has a position for each token")
    edges = [*state.hidden, len(state.tokens)]
    require(len(edges) % 2 and edges == sorted(edges), "hidden ranges ascend within a state")
