"""What the library's hooks cost 16 streams, and what the same techniques cost on transformers."""

import argparse
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import hooks_on_transformers
import tartlet
from harness import INFERLETS, MODEL, daemon, median_ratio, prompts, report
from steady import Steady
from tartlet.files import LIBRARY

STREAMS = 16
PROMPT = 64
STEPS = 24
ONE_OF_16 = "one stream with top_n_sigma"
TARGETS = (
    dict.fromkeys(["top_n_sigma", "eta", "xtc", "mirostat", "ablation"], 0.93)
    | {"ablation of every layer": 0.93}
    | dict.fromkeys(["typical", "dry", "green-list"], 0.85)
    | {ONE_OF_16: 0.95}
    | dict.fromkeys(["adaptive", "n_gram", "soft thinking", "sparse autoencoder", "dola"])
)


def with_library(folder: Path) -> Path:
    folder.mkdir()
    shutil.copy(INFERLETS / "hooked.py", folder / "main.py")
    for path in LIBRARY.glob("*.py"):
        if "Hook" in path.read_text():
            shutil.copy(path, folder / path.name.replace("-", "_"))
    return folder


def rows(
    client: tartlet.Client, inferlet: Path, options: argparse.Namespace
) -> Iterator[dict[str, object]]:
    given = prompts(STREAMS, PROMPT)
    streams = partial(Steady, client, given, [[[]]] * STREAMS, inferlet=inferlet)
    peer = None if options.alone else hooks_on_transformers.Peer(options.model, given)
    with streams() as plain:
        for name in options.only or TARGETS:
            chosen = (
                {"first": {"technique": "top_n_sigma"}}
                if name == ONE_OF_16
                else {"technique": name}
            )
            with streams(**chosen) as hooked:
                rates, share = median_ratio(
                    partial(hooked.rate, STEPS), partial(plain.rate, STEPS), options.repeats
                )
            row = {"what": name, "tokens/s": rates[0], "plain": rates[1], "share": share}
            row |= {"target": TARGETS[name]} if TARGETS[name] else {}
            if peer and name in hooks_on_transformers.TECHNIQUES:
                rates, share = median_ratio(
                    partial(peer.rate, STEPS, name), partial(peer.rate, STEPS), repeats=3
                )
                row |= {"transformers": rates[0], "its plain": rates[1], "its share": share}
            yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=list(TARGETS), metavar="TECHNIQUE")
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    options = parser.parse_args()
    with TemporaryDirectory() as folder, daemon(options.model) as client:
        report(rows(client, with_library(Path(folder) / "hooked"), options), options.json)
