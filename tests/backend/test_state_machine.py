"""The host and the backend together, under random calls and failures, against brute force."""

import logging

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tiny
from fake import BruteForce, fake_engine, turned
from stack import FUZZ
from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.host import kv
from tartlet.host.forward import Generation, Pass
from tartlet.host.link import Link
from tartlet.host.models import Model
from tartlet.host.run import Run
from tartlet.host.sampling import Sampler
from tartlet.host.transfers import Transfer
from tartlet_backend.engine.connection import Connection
from tartlet_backend.kv.evictor import pages_of
from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.protocol import backend_pb2 as pb

TOKENIZER = tiny.byte_level_tokenizer()[0].to_str()
picks = st.integers(0, 1000)
# Few kinds of text, so that prefixes often match.
texts = st.builds(
    lambda token, count: [token] * count,
    st.integers(0, 1),
    st.sampled_from([0, 1, 3, 15, 16, 17, 40]),
)
of_pages_alone = precondition(lambda self: not self.hybrid)


class Machine(RuleBasedStateMachine):
    engine = None
    hybrid = False

    @initialize(
        pages=st.sampled_from([4, 7, 64]),
        cache=st.sampled_from([0, 2, 64, 64]),
        swap=st.sampled_from([1000, 1000, 8]),
        tokens=st.sampled_from([3, 20, 200]),
        window=st.sampled_from([None, 5, 20]),
        overlap=st.booleans(),
        states=st.sampled_from([(3, 0), (4, 2), (7, 100), (100, 0)]),
        checkpoint_interval=st.sampled_from([16, 48, 256]),
    )
    def start(self, window, **options):
        logging.disable(logging.ERROR)
        self.options, self.window = options, window
        if not self.hybrid:
            del options["states"], options["checkpoint_interval"]
        self.is_tight = options["swap"] < 1000  # KV is dropped, and work may be refused.
        self.unreplayable = set()  # Sequences that were ever joined or restored, or their forks.
        info = pb.ModelInfo(
            vocab_size=9,
            context_length=150,
            page_size=16,
            pool_pages=options["pages"],
            swap_pages=100_000,
            tokenizer_json=TOKENIZER,
        )
        self.link, self.crashes = Link(info, lambda: None, None), 0
        self.start_backend({})
        self.runs = [Run(Settings(), {"m": self.link}, None) for _ in range(2)]
        self.models = [Model(run, self.link) for run in self.runs]
        self.live, self.pages, self.work, self.stored = {}, {}, {}, {}
        self.faults = 0
        for number in range(2):
            self.create(number, [0] * 20, 128, True)

    def start_backend(self, files):
        self.engine = fake_engine(window=self.window, readouts=3, **self.options)
        self.engine.executor.files, self.frames = files, []
        self.connection = Connection(self.engine, self.frames.append)
        self.engine.connections.append(self.connection)
        self.link.resume(self.connection.apply)

    def pick(self, number, idle=False):
        choices = [sequence for sequence in self.live if not (idle and sequence.abort)]
        if not choices:
            self.create(number, [1], 128, True)
            return self.pick(number, idle)
        sequence = choices[number % len(choices)]
        return sequence, self.live[sequence]

    def allowed(self, call, *arguments):
        """The result in a list, or an empty one after a refusal that the limits explain."""
        try:
            return [call(*arguments)]
        except TartletError as error:
            if error.kind not in ("context-full", "out-of-memory"):
                raise
            return []

    @rule(
        number=picks,
        tokens=texts,
        priority=st.sampled_from([0, 128, 128]),
        cache=st.sampled_from([True, True, False]),
    )
    def create(self, number, tokens, priority, cache):
        sequence = kv.Sequence.create(self.runs[number % 2], self.models[number % 2])
        sequence.set_priority(priority)
        sequence.set_prefix_cache(cache)
        sequence.append(tokens)
        self.live[sequence] = BruteForce(self.window, hybrid=self.hybrid).append(tokens)

    @rule(number=picks, tokens=texts)
    def append(self, number, tokens):
        sequence, model = self.pick(number, idle=True)
        if self.allowed(sequence.append, tokens):
            model.append(tokens)

    @rule(number=picks)
    def fork(self, number):
        sequence, model = self.pick(number)
        self.live[fork := sequence.fork()] = model.part(range(sequence.length()))
        if sequence in self.unreplayable:
            self.unreplayable.add(fork)

    @rule(number=picks, less=st.integers(0, 20))
    def truncate(self, number, less):
        sequence, model = self.pick(number, idle=True)
        sequence.truncate(max(0, sequence.length() - less))
        self.live[sequence] = model.part(range(sequence.length()))

    @of_pages_alone
    @rule(number=picks, start=st.integers(0, 40), count=st.integers(0, 40))
    def hide(self, number, start, count):
        sequence, model = self.pick(number, idle=True)
        start, stop = min(start, sequence.length()), min(start + count, sequence.length())
        sequence.hide(start, stop)
        model.visible[start:stop] = [False] * (stop - start)

    @rule(number=picks)
    def drop(self, number):
        sequence, _ = self.pick(number)
        sequence.drop()
        del self.live[sequence]

    @of_pages_alone
    @rule(number=picks, chosen=st.lists(picks, min_size=1, max_size=4), keep=st.booleans())
    def join(self, number, chosen, keep):
        sequence, model = self.pick(number)
        starts = sequence.layout.starts
        spans = [
            range(*starts[n : n + 2]) for n, bits in enumerate(sequence.layout.visible) if bits
        ]
        self.pages |= zip(sequence.pages(), map(model.part, spans), strict=True)
        if own := [page for page in self.pages if page.run is sequence.run]:
            pages = [own[n % len(own)] for n in chosen]
            for joined in self.allowed(kv.Sequence.join, sequence.run, pages):
                self.unreplayable.add(joined)
                kvs = [kv for page in pages for kv in self.pages[page].kvs]
                self.live[joined] = BruteForce(
                    self.window, kvs, [v for page in pages for v in page.visible()]
                )
        for page in [] if keep else own:
            page.drop()
            del self.pages[page]

    @rule(
        number=picks,
        tokens=texts,
        back=st.sets(st.integers(0, 30), max_size=5),
        moved=st.booleans(),
    )
    def start_pass(self, number, tokens, back, moved):
        sequence, model = self.pick(number, idle=True)
        length, work = sequence.length(), Pass(sequence)
        positions = list(range(7, 7 + len(tokens))) if moved and len(tokens) < 4 else None
        after = model.part(range(length)).append(tokens, positions)
        indices = sorted(i for n in back if (i := len(after.kvs) - 1 - n) >= 0 and after.visible[i])
        if indices:
            work.set_sampler(Sampler(sequence.run))
            work.set_readouts(indices)
        if positions:
            work.set_positions(positions)
        if not self.allowed(work.start, tokens):
            return work.drop()
        self.live[sequence] = after

        def check():
            assert [*zip(*work.samples()[:2], strict=True)] == expected
            return True

        expected = [after.read(index) for index in indices]
        self.work[work] = check, sequence

    @rule(number=picks, count=st.sampled_from([1, 2, 5, 20]), stop=st.booleans())
    def start_generation(self, number, count, stop):
        sequence, model = self.pick(number, idle=True)
        if not model.kvs or not model.visible[-1]:
            return
        work = Generation(sequence)
        work.set_max_tokens(count)
        work.set_stop_tokens([2] * stop)
        if not self.allowed(work.start):
            return work.drop()

        def check():
            steps, model = work.read(), self.live.get(sequence)
            for pair in zip(*steps.samples[:2], strict=True):
                assert pair == model.read(len(model.kvs) - 1)
                model.append(pair[:1])
            return steps.finished

        if work.finish_reason():
            return work.drop()
        self.work[work] = check, sequence

    @of_pages_alone
    @rule(number=picks, stride=st.integers(1, 3), renumber=st.booleans())
    def compact(self, number, stride, renumber):
        sequence, model = self.pick(number)
        keep = [index for index, seen in enumerate(model.visible) if seen][::stride]
        model = model.part(keep)
        if renumber:
            model.kvs = [turned(kv, index - kv[1]) for index, kv in enumerate(model.kvs)]
        self.expect_sequence(
            sequence.compact(keep, renumber), model, sequence not in self.unreplayable
        )

    @rule(number=picks, how=st.sampled_from(["save", "share"]))
    def store(self, number, how):
        sequence, model = self.pick(number)
        name, model = f"n{next(self.link.ids)}", model.part(range(sequence.length()))
        work = sequence.save(name, "") if how == "save" else sequence.share(name, "", 1000)

        def check():
            work.take()
            self.stored[name] = kv.Sequence.load if how == "save" else kv.Sequence.take, model
            return True

        self.work[work] = check, None

    @precondition(lambda self: self.stored)
    @rule(number=picks)
    def restore(self, number):
        name, (start, model) = list(self.stored.items())[number % len(self.stored)]
        more = [None] if start is kv.Sequence.load else []
        self.expect_sequence(
            start(self.runs[number % 2], self.models[number % 2], name, *more), model, False
        )

    def expect_sequence(self, work, model, is_replayable):
        def check():
            for sequence in self.allowed(work.take):
                self.live[sequence] = model.part(range(len(model.kvs)))
                if not is_replayable:
                    self.unreplayable.add(sequence)
            return True

        self.work[work] = check, None

    @precondition(lambda self: self.work)
    @rule(number=picks)
    def cancel(self, number):
        self.end(list(self.work)[number % len(self.work)])

    def end(self, work):
        work.drop()
        self.take_back(self.work.pop(work)[1])

    def take_back(self, sequence):
        if sequence in self.live:
            self.live[sequence] = self.live[sequence].part(range(sequence.length()))

    @rule(when=st.sampled_from(["launch", "finish"]))
    def fail(self, when):
        self.engine.executor.faults.append(when)
        self.faults += 1

    @rule()
    def crash(self):
        """What can be replayed goes on in a new backend. The rest says that it is lost."""
        self.crashes += 1
        self.link.interrupt()
        by_hand = [work for work in self.work if work._sequence.lost]
        self.start_backend(self.engine.executor.files)
        self.stored = {n: s for n, s in self.stored.items() if s[0] is kv.Sequence.load}
        self.pages.clear()
        for work in list(self.work):
            if work in by_hand or (self.crashes > 2 and getattr(work, "_error", None)):
                self.end(work)
        for sequence in [sequence for sequence in self.live if sequence.lost]:
            assert sequence in self.unreplayable or self.crashes > 2
            with pytest.raises(TartletError, match="built by hand"):
                sequence.append([1])
            del self.live[sequence]
            sequence.drop()

    def may_be_lost(self, work, error):
        if error.kind == "not-found":  # A share that was acknowledged before a crash.
            return self.crashes and work._kind == "take"
        moved = isinstance(work, Transfer)
        return error.kind == "backend-lost" and (self.crashes > 2 or (self.crashes and moved))

    @rule(steps=st.sampled_from([1, 1, 2, 5, 30]), deliver=st.booleans())
    def run(self, steps, deliver):
        self.link.flush(True)
        for _ in range(steps):
            if not self.engine.step() and self.engine._stuck_since:
                self.engine._stuck_since = 1  # Long ago.
            while not self.engine.inbox.empty():
                self.engine.inbox.get()()
            self.engine.report(idle=True)
        while deliver and self.frames:
            self.link._dispatch(self.frames.pop(0))
        for work, (check, _) in list(self.work.items()):
            try:
                done = work._ticket in work.run.ready and check()
            except TartletError as error:
                explained = {"closed": True, "internal": self.faults >= 3}
                explained["out-of-memory"] = self.is_tight
                assert explained.get(error.kind) or self.may_be_lost(work, error), error
                done = True
            if done:
                self.end(work)

    @rule(number=picks)
    def drop_kv(self, number):
        """Any that a full pool could."""
        self.link.flush(True)
        scheduler = self.engine.scheduler
        evictor = scheduler.new_evictor()
        evictor._needed_pages = pages_of(scheduler._needing_kv())
        for place, page in enumerate(pages_of(scheduler.pool.sequences)):
            if evictor._can_drop(page) and not number >> place % 6 & 1:
                scheduler.pool.drop_kv(page)

    @precondition(lambda self: self.hybrid)
    @rule(number=picks)
    def drop_states(self, number):
        states = self.engine.scheduler.pool.states
        held = (each for owner in states.owners for each in (*owner.states, *owner.swapped_states))
        for place, checkpoint in enumerate([*states.cached, *held]):
            if number >> place % 6 & 1:
                states.empty(checkpoint)

    @precondition(lambda self: self.is_tight)
    @rule()
    def lose_kv_to_another_tenant(self):
        self.link.flush(True)
        newcomer = Sequence(self.engine.scheduler.pool, Owner(), 128, None)
        self.engine.scheduler.reclaim_for(newcomer, [])
        newcomer.close()

    @invariant()
    def mirrors_hold(self):
        for sequence, model in self.live.items():
            assert sequence.tokens() == [kv[0] for kv in model.kvs[: sequence.length()]]
            assert sequence.layout.visible_indices() == [
                i for i in range(sequence.length()) if model.visible[i]
            ]

    def teardown(self):
        """All work ends, every sequence still reads rightly, and then nothing is left."""
        logging.disable(logging.NOTSET if self.engine is None else logging.ERROR)
        try:
            if self.engine:
                self.drain()
                for number in range(len(self.live)):
                    self.start_pass(number, [], {0, 17}, False)
                    self.drain()
                self.connection.close()
                for name in list(self.engine.transfers.shared):
                    self.engine.transfers.unshare(*name)
                while self.engine.step():
                    pass
                status = self.engine.status(check=True)
                for counts in status.pages, status.states:
                    assert (counts.in_use, counts.swapped, status.problems) == (0, 0, [])
        finally:
            logging.disable(logging.NOTSET)

    def drain(self):
        for _ in range(100):
            if self.work:
                self.run(10, deliver=True)
        assert not self.work


class HybridMachine(Machine):
    hybrid = True


TestMachine, TestHybridMachine = Machine.TestCase, HybridMachine.TestCase
TestMachine.settings = TestHybridMachine.settings = settings(
    max_examples=200 * FUZZ,
    stateful_step_count=60,
    derandomize=True,
    phases=[Phase.generate],  # Shrinking takes minutes.
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
