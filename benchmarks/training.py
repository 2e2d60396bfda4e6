"""Rollouts beside TRL's own, and how soon a new adapter or new weights are in use."""

import os
import runpy
import statistics
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import tartlet
from harness import INFERLETS, daemon, median_ratio, parse_options, report, seconds

Row = dict[str, object]
EXAMPLE = Path(__file__).parents[1] / "examples/train_grpo.py"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def change(model: torch.nn.Module) -> None:
    """As a step of training does, so that neither a version nor a cached prefix is used twice."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.002)


def rollouts(trainer: object, tokens: int, repeats: int) -> Row:
    """Both sides are the trainer's `_generate`. Ours includes sending the adapter."""
    trainer.max_completion_length = trainer.generation_config.max_new_tokens = tokens
    own = trainer.rollout_func
    questions = trainer.train_dataset["prompt"][:4]
    if tokens > 32:  # The answer to a sum ends long before that.
        topics = "the sea", "a city", "winter", "music"
        questions = [
            [{"role": "user", "content": f"Write a long story about {x}."}] for x in topics
        ]
    prompts = [question for question in questions for _ in range(8)]

    def rate(rollout_func: object) -> float:
        change(trainer.model)
        trainer.rollout_func = rollout_func
        started = time.perf_counter()
        completions = trainer._generate(prompts)[1]
        return sum(map(len, completions)) / (time.perf_counter() - started)

    (ours, theirs), ratio = median_ratio(lambda: rate(own), lambda: rate(None), repeats)
    trainer.rollout_func = own
    row = {"what": f"tokens/s of 4 x 8 rollouts of up to {tokens}", "tartlet": ours, "trl": theirs}
    return row | {"ratio": ratio, "at least": 3}


def new_adapter(client: tartlet.Client, model: torch.nn.Module, streams: int, repeats: int) -> Row:
    """From the call of `upload_adapter` to a token that the adapter has made."""
    ref = client.upload(INFERLETS / "ticking.py")
    ticks: list[float] = []
    with client.launch(ref, streams=streams) as run:
        (reader := threading.Thread(target=collect, args=(run, ticks))).start()
        found = []
        for _ in range(2 * repeats + 1):
            change(model)
            time.sleep(1)
            step = statistics.median(b - a for a, b in pairwise(ticks[-12:]))
            first = len(ticks) - 1
            took = seconds(lambda: client.run(ref, adapter=client.upload_adapter("new", model)))
            gap = max(b - a for a, b in pairwise([*ticks[first:], time.perf_counter()]))
            found.append((took, step, took / step, gap / step))
        run.cancel()
        reader.join()
    names = "s", "s of a step", "in steps", "the streams' longest wait in steps"
    medians = dict(zip(names, map(statistics.median, zip(*found, strict=True)), strict=True))
    return {"what": f"a rank-16 adapter, beside {streams} streams"} | medians | {"at most": 20}


def collect(run: tartlet.Run, ticks: list[float]) -> None:
    try:
        for _ in run:
            ticks.append(time.perf_counter())
    except tartlet.TartletError:
        return


def rows(model: str, repeats: int) -> Iterator[Row]:
    with daemon(model, dtype="float32") as client, TemporaryDirectory() as folder:
        trainer = runpy.run_path(str(EXAMPLE))["make_trainer"](client, model, folder)
        for tokens in 20, 128:
            yield rollouts(trainer, tokens, repeats)
        for streams in 1, 16:
            yield new_adapter(client, trainer.model, streams, repeats)
        weights = trainer.model.merge_and_unload().state_dict()
        took = [seconds(lambda: client.update_weights(weights)) for _ in range(repeats)]
        yield {"what": "new weights in float32", "s": statistics.median(took)}


if __name__ == "__main__":
    options = parse_options(__doc__)
    report(rows(options.model, options.repeats), options.json)
