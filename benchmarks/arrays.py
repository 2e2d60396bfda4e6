"""16 MiB of hidden states on their way to the client: as arrays, and as JSON lists.

A run is timed from its request until the client has all states, with the model's passes. The model
is wide and has one thin layer, so that those are a small part of it.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import random_model
import tartlet
from harness import INFERLETS, median_ratio, prompts, report, seconds

SHAPE = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 4096,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
PASSES = 4
TOKENS = 256  # As lists, a pass reports no more.
ROOM_FOR_LISTS = ["--guest-memory", "1024", "--guest-output", "256"]


@contextmanager
def serving(model: str, checkout: Path | None, *flags: str) -> Iterator[tartlet.Client]:
    env = dict(os.environ)
    if checkout:
        folders = ("runtime", "backend", "inferlets")
        env["PYTHONPATH"] = os.pathsep.join(str(checkout.resolve() / name) for name in folders)
    command = [sys.executable, "-P", "-m", "tartlet", "serve", "--port", "0", "--model", model]
    command += ["--dtype", "float32", "--workers", "1", "--kv-tokens", "4096", *flags]
    command += ["--log-level", "warning"]
    with (
        TemporaryDirectory() as data,
        subprocess.Popen([*command, "--data-dir", data], stdout=subprocess.PIPE, env=env) as daemon,
    ):
        try:
            with tartlet.Client(daemon.stdout.readline().split()[-1].decode()) as client:
                yield client
        finally:
            daemon.terminate()


def fetch(client: tartlet.Client, arrays: bool, streamed: bool, tokens: list | None = None) -> list:
    tokens = tokens or (np.array(prompts(PASSES, TOKENS)) % SHAPE["vocab_size"]).tolist()
    args = {"prompts": tokens, "arrays": arrays, "streamed": streamed}
    inferlet = INFERLETS / "states.py"
    return list(client.launch(inferlet, **args)) if streamed else client.run(inferlet, **args)


def rows(options: argparse.Namespace) -> Iterator[dict[str, object]]:
    with ExitStack() as stack:
        model = stack.enter_context(TemporaryDirectory())
        random_model.make(SHAPE, Path(model), "cpu")
        ours = stack.enter_context(serving(model, None))
        theirs = stack.enter_context(serving(model, options.peer, *ROOM_FOR_LISTS))
        same = [list(range(16))]
        found = fetch(ours, True, False, same)
        np.testing.assert_allclose(found, fetch(theirs, False, False, same), atol=1e-4)
        for streamed in (False, True):
            (lists, arrays), ratio = median_ratio(
                partial(seconds, partial(fetch, theirs, False, streamed)),
                partial(seconds, partial(fetch, ours, True, streamed)),
                options.repeats,
            )
            what = f"{PASSES} events" if streamed else "the result"
            yield {"what": what, "arrays s": arrays, "lists s": lists, "times as fast": ratio}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of Tartlet that sends the lists")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    report(rows(options), options.json)
