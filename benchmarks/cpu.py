"""The CPU table: inferlets on a daemon beside llama.cpp and transformers, on the same threads."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llamacpp
import on_transformers
import tartlet
from harness import (
    INFERLETS,
    MODEL,
    alternate,
    daemon,
    parse_options,
    peak_memory,
    prompts,
    report,
    seconds,
)
from on_transformers import check_greedy
from steady import Steady

EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = [MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", EXPERTS]
PROMPT = 64
PREFILL = 512
LONG = 2000
ENDING = 8
THREADS = torch.get_num_threads()
Row = dict[str, object]


def row(what: str, figures: dict[str, float], target: float, **notes: object) -> Row:
    ours, theirs = figures.values()
    ratio = theirs / ours if what.startswith("s ") else ours / theirs
    return {"what": what} | figures | {"ratio": ratio, "target": target} | notes


class Table:
    def __init__(
        self,
        model: str,
        client: tartlet.Client,
        repeats: int,
        setups: list[llamacpp.Setup],
        reference: torch.nn.Module,
    ) -> None:
        self.model = model
        self.client = client
        self.repeats = repeats
        self.setups = setups
        self.reference = reference
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.most_pages = 0
        self._weights = ""  # The faster of llama.cpp's two types, for 16 streams.

    def rows(self) -> Iterator[Row]:
        if self.model == EXPERTS:
            yield self.decode(streams=1, steps=64, target=1.0)
            yield self.decode(streams=16, steps=16, target=1.5)
            yield self.prefill(target=1.2)
            return
        yield self.decode(streams=1, steps=64, target=0.9)
        yield self.decode(streams=16, steps=32, target=1.4)
        yield self.prefill(target=1.3)
        yield from self.long_contexts()
        yield from self.searches()
        yield self.perplexity()
        yield self.memory()

    def decode(self, streams: int, steps: int, target: float) -> Row:
        def trial(setup: llamacpp.Setup) -> float:
            with closing(self._peer(setup, prompts(1, PROMPT) * streams, copied=True)) as peer:
                return min(peer.decode([1] * streams, steps // 8)[0] for _ in range(2))

        batch, setup = prompts(streams, PROMPT), min(self.setups, key=trial)
        self._weights = setup.weights
        with Steady(self.client, batch, [[[]]] * streams) as ours:
            peer = self._peer(setup, batch)
            rates = self._race({"tartlet": ours}, peer, batch, steps)
        self.most_pages = max(self.most_pages, streams * math.ceil((PROMPT + steps) / 16))
        what = f"tokens/s, decode, {streams} stream{'s' * (streams > 1)}"
        return row(what, rates, target, peer=str(setup))

    def prefill(self, target: float) -> Row:
        ref, answers = self.client.upload(INFERLETS / "first_token.py"), {}

        def theirs(setup: llamacpp.Setup) -> float:
            with closing(llamacpp.Streams(self.model, setup, 1, PREFILL, THREADS)) as peer:
                peer.extend(prompts(1, 32))  # Touches its buffers.
                peer.clear()
                return rate("llama.cpp", lambda prompt: peer.extend([prompt])[0])

        def rate(who: str, first_token: Callable[[list[int]], int]) -> float:
            (prompt,) = prompts(1, PREFILL)
            return PREFILL / seconds(lambda: answers.update({who: (prompt, first_token(prompt))}))

        trials = {setup: theirs(setup) for setup in self.setups}
        smaller = max(trials, key=trials.get)._replace(micro_batch=128)
        trials[smaller] = theirs(smaller)
        setup = max(trials, key=trials.get)
        ours = partial(rate, "tartlet", lambda prompt: self.client.run(ref, prompt=prompt))
        rates = alternate({"tartlet": ours, "llama.cpp": partial(theirs, setup)}, self.repeats)
        for who, (prompt, token) in answers.items():
            check_greedy(self.reference, prompt, [token], 1, who)
        return row(f"tokens/s, prefill of {PREFILL}", rates, target, peer=str(setup))

    def long_contexts(self) -> Iterator[Row]:
        """Both sides compute the start once, and copy it into each stream's own memory."""
        (start,), endings = prompts(1, LONG - ENDING), prompts(16, ENDING)
        batch = [start + ending for ending in endings]
        self.client.run(INFERLETS / "first_token.py", prompt=start, save=True)
        setups = [setup for setup in self.setups if setup.weights == self._weights]

        def trial(setup: llamacpp.Setup) -> float:
            with closing(self._peer(setup, batch, copied=True)) as peer:
                return peer.decode([1] * 16, 3)[0]

        setup = min(setups, key=trial)
        peer = self._peer(setup, batch, copied=True)
        with (
            Steady(self.client, [start] * 16, [[e] for e in endings], snapshot="prefix") as apart,
            Steady(self.client, [start], [endings], snapshot="prefix") as forks,
        ):
            self.most_pages = self.client.status()["models"][0]["pages"]["in_use"]
            if self.most_pages < 16 * LONG // 16:
                raise SystemExit("the streams share pages, which they should not")
            rates = self._race({"tartlet": apart, "forks": forks}, peer, batch, 16)
        forked = rates.pop("forks")
        yield row(f"tokens/s, decode, 16 streams at {LONG}", rates, 1.0, peer=str(setup))
        figures = {"tartlet": forked, "unshared": rates["tartlet"]}
        yield row(f"tokens/s, decode, 16 forks at {LONG}", figures, 1.5)

    def searches(self) -> Iterator[Row]:
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        question = encode("\nIs this reasoning correct so far? Answer Yes or No.\n")
        tree = {"depth": 2, "n": 3, "beams": 2, "question": question, "yes": encode("Yes")[0]}
        searches = {"best_of_n": {"n": 16}, "beam_search": {"beams": 4}, "tree_of_thought": tree}
        halved = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.bfloat16)
        run, trial = on_transformers.search, ("best_of_n", [1] * 8, {"n": 8, "count": 3})
        peer = min(
            self.reference,
            halved,
            key=lambda m: min(seconds(partial(run, m, *trial)) for _ in "12"),
        )
        ours = partial(self.client.run, self.client.upload(INFERLETS / "searches.py"))
        for name, options in searches.items():
            given, found = {"search": name, "options": options | {"count": 32}}, {}
            # Text, since the model's choices after random tokens are all near ties.
            prompt = encode(TEXT[: 20 * PROMPT])[:PROMPT]

            def timed(who: str, search: Callable, given=given, found=found, prompt=prompt) -> float:
                return seconds(lambda: found.update({who: search(prompt=prompt, **given)}))

            sides = {"tartlet": ours, "transformers": partial(run, peer)}
            times = alternate({w: partial(timed, w, s) for w, s in sides.items()}, self.repeats)
            mine, theirs = (self._mean_logprob(prompt, tokens) for tokens in found.values())
            slack = 0.2 if name == "beam_search" else 2.0  # The others draw at random.
            if len(set(map(len, found.values()))) != 1 or not mine > theirs - slack:
                raise SystemExit(f"{name} found a log-probability of {mine}, the peer {theirs}")
            what = f"s for {name.replace('_', ' ').replace('of n', 'of 16')}"
            yield row(what, times, 4.0, peer=str(peer.dtype).removeprefix("torch."))

    def perplexity(self) -> Row:
        tokens = self.tokenizer.encode(TEXT[:8000])[:1024]
        ours = math.exp(-self.client.run(INFERLETS / "perplexity.py", tokens=tokens))
        exact = math.exp(-self._mean_logprob(tokens[:1], tokens[1:]))
        figures = {"tartlet": ours, "float32": exact, "ratio": ours / exact, "at most": 1.005}
        return {"what": "perplexity"} | figures

    def memory(self) -> Row:
        """The sum of each process's own peak, over all the rows above."""
        status, config = self.client.status(), self.reference.config
        backend = psutil.Process(status["models"][0]["backend_pid"])
        pids = [backend.pid, backend.ppid(), *(worker["pid"] for worker in status["workers"])]
        peak = sum(map(peak_memory, pids))
        numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        allowed = 2 * 2 * self.reference.num_parameters() + self.most_pages * 16 * numbers * 2 + 1e9
        return {"what": "MB of memory at the peak", "tartlet": peak / 1e6, "at most": allowed / 1e6}

    def _peer(self, setup: llamacpp.Setup, batch: list[list[int]], copied: bool = False):
        """With all but each prompt's last token read."""
        peer = llamacpp.Streams(self.model, setup, len(batch), len(batch[0]) + 64, THREADS)
        shared = len(batch[0]) - ENDING if copied else 0
        if copied:
            peer.extend([batch[0][:shared]])
            peer.copy_first()
        peer.extend([prompt[shared:-1] for prompt in batch])
        return peer

    def _race(self, ours: dict[str, Steady], peer, batch: list[list[int]], steps: int) -> dict:
        outputs = []
        starts = [peer.save(number) for number in range(len(batch))]

        def theirs() -> float:
            for number, saved in enumerate(starts):
                peer.restore(number, saved)
            time, outputs[:] = peer.decode([prompt[-1] for prompt in batch], steps)
            return len(batch) * steps / time

        with closing(peer):
            contenders = {name: partial(streams.rate, steps) for name, streams in ours.items()}
            rates = alternate(contenders | {"llama.cpp": theirs}, self.repeats)
        found = {tuple(outputs[0]): "llama.cpp"} | {
            tuple(s.first_output): n for n, s in ours.items()
        }
        for output, who in found.items():
            check_greedy(self.reference, batch[0], list(output), steps, who)
        return rates

    def _mean_logprob(self, prompt: list[int], tokens: list[int]) -> float:
        rows = on_transformers.logprobs(self.reference, prompt + tokens, len(tokens))
        return rows[range(len(tokens)), tokens].mean().item()


TEXT = " ".join(topics["execmodel"].split())

if __name__ == "__main__":
    options, rows = parse_options(__doc__, model=None, quick="the smallest model alone"), []
    for model in [options.model] if options.model else MODELS[: 1 if options.quick else None]:
        with daemon(model, device="cpu", threads=THREADS, prefix_cache_tokens=0) as client:
            reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            for found in Table(model, client, options.repeats, llamacpp.SETUPS, reference).rows():
                rows.append(found | {"model": Path(model).name})
                print("measured:", found, file=sys.stderr)
    report(rows, options.json)
