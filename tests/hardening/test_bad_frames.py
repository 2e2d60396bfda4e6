"""A worker that breaks the protocol loses its connection, and nobody else loses anything."""

import math
import random

import pytest

from driver import Driver
from fake import BruteForce, fake_engine
from stack import FUZZ
from tartlet_backend.protocol import backend_pb2 as pb

PROMPT, STEPS = list(range(10, 45)), 40
KINDS = [field.name for field in pb.Command.DESCRIPTOR.fields]
LIKELY = KINDS + ["forward"] * 8 + ["append", "fork", "hide", "keep", "cancel"] * 2


class Vandal(Driver):
    """Fills in any message from the protocol's own description, with numbers that often fit."""

    def __init__(self, engine, rng):
        super().__init__(engine)
        self.rng, self.run = rng, self.open_run(tenant="vandal")
        for length in (0, 5, 20, 40):
            self.send(compute=self.create(range(length)))
        if rng.random() < 0.5:
            self.generate(self.create([1, 2]), 30)

    def frame(self):
        field = pb.Command.DESCRIPTOR.fields_by_name[self.rng.choice(LIKELY)]
        return pb.Commands(commands=[{field.name: self._value(field)}])

    def _value(self, field, parent=""):
        rng, connection = self.rng, self.connection
        if field.message_type:
            if field.message_type.GetOptions().map_entry:
                return {}
            return self._message(field.message_type, field.name)
        if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            text = "" if field.name == "grammar" else rng.choice(["", "a", "b"])
            return text.encode() if field.type == field.TYPE_BYTES else text
        if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT):
            return rng.choice([0, 0.001, 1, 1, -1, math.inf, math.nan])
        if field.type == field.TYPE_BOOL:
            return rng.random() < 0.5
        if rng.random() < 0.9:
            if (parent, field.name) in [("create", "sequence"), ("fork", "sequence")]:
                return next(self.ids)
            if field.name in ("sequence", "parent", "drop", "compute"):
                return rng.choice([*connection.sequences, 0][: len(connection.sequences) or 1])
            if field.name == "run":
                return self.run
            if (parent, field.name) == ("forward", "id"):
                return next(self.ids)
            if field.name in ("cancel", "id"):
                return rng.choice([*connection.requests, 0])
        return rng.choice([0, 0, 1, 2, 3, 4, 5, 15, 16, 17, 20, 39, 41])

    def _message(self, descriptor, name):
        rng, fields = self.rng, {}
        for field in descriptor.fields:
            is_number = not (field.is_repeated or field.message_type or field.containing_oneof)
            if rng.random() < (0.95 if is_number or field.name in ("tokens", "indices") else 0.25):
                is_map = field.message_type and field.message_type.GetOptions().map_entry
                if field.is_repeated and not is_map:
                    values = [self._value(field, name) for _ in range(rng.choice([1, 2, 3, 20]))]
                    tidy = field.type == field.TYPE_UINT32 and rng.random() < 0.7
                    fields[field.name] = sorted(set(values)) if tidy else values
                else:
                    fields[field.name] = self._value(field, name)
        if rng.random() < 0.9:
            fields.pop("query", None)
        return fields

    def _receive(self, results):
        pass


@pytest.mark.parametrize("overlap", [False, True])
def test_random_frames_harm_no_other_connection(overlap, caplog):
    expected, accepted = BruteForce().append(PROMPT).generate(STEPS), set()
    caplog.set_level("CRITICAL")
    for seed in range(40 * FUZZ):
        rng, engine = random.Random(seed), fake_engine(pages=48, overlap=overlap)
        good = Driver(engine)
        work, bad = good.generate(good.create(PROMPT), STEPS), Vandal(engine, rng)
        for _ in range(120):
            engine.apply(bad.connection, frame := bad.frame())
            if bad.connection.closed:
                bad = Vandal(engine, rng)
            else:
                accepted.add(frame.commands[0].WhichOneof("kind"))
            if rng.random() < 0.4:
                good.step()
                assert 0 < (engine.transfers.expire() or 1) < 1e6, seed
                while rng.random() < 0.5 and not engine.inbox.empty():
                    engine.inbox.get()()
        engine.disconnect(bad.connection)
        assert good.finish(work)[0].tokens == expected, seed
        while not engine.inbox.empty():
            engine.inbox.get()()
        for key in list(engine.transfers.shared):
            engine.transfers.unshare(*key)
        good.close()
        assert not engine.scheduler.pool.sequences and not engine.scheduler.pool.swapped, seed
        assert not engine.scheduler.requests and not engine.scheduler.changed, seed
    assert accepted == set(KINDS)
