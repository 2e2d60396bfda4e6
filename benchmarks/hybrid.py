"""Random weights of Qwen3.5-0.8B's shape: inferlets beside llama.cpp, and what checkpoints save."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llamacpp
import random_model
import tartlet
from cpu import LONG, THREADS, Row, Table, row
from harness import INFERLETS, MODEL, alternate, daemon, parse_options, prompts, report, seconds
from tartlet.files import cache_dir
from techniques import EDIT

LOOKUP = Path(__file__).parents[1] / "inferlets/library/prompt-lookup.py"


def random_hybrid() -> Path:
    """llama.cpp's converter needs a tokenizer that it knows. SmolLM2's is filled up to the size."""
    folder = cache_dir() / "peers/random-Qwen3.5-0.8B"
    if not (folder / "made").exists():
        shape = random_model.QWEN3_5_08B
        random_model.make(shape, folder, "cpu")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {f"filler{n}": n for n in range(len(vocabulary), shape["vocab_size"])}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "made").touch()
    return folder


def forks(client: tartlet.Client) -> Row:
    (prompt,) = prompts(1, LONG)
    run = client.launch(INFERLETS / "steady.py", prompt=prompt, endings=prompts(16, 1))
    run.close_input()
    run.result()
    what = f"tokens computed for 16 forks of {LONG}, each with one of its own"
    return {"what": what, "computed": run.usage["computed_tokens"]}


def editing(client: tartlet.Client, repeats: int) -> Row:
    """Random weights copy no text, so each pass is told what SmolLM2 picks there."""
    with daemon(MODEL) as smol:
        real = smol.run("prompt-lookup", prompt=EDIT, max_tokens=192)
    count = len(real["tokens"])
    with TemporaryDirectory() as folder:
        shutil.copy(LOOKUP, Path(folder, "lookup.py"))
        shutil.copy(INFERLETS / "told_lookup.py", Path(folder, "main.py"))
        told = client.upload(Path(folder), name="told-lookup")

    def lookup() -> None:
        if client.run(told, prompt=EDIT, answer=real["tokens"])["passes"] != real["passes"]:
            raise SystemExit("the drafts are not those of the real model")

    def chat() -> None:
        run = client.launch("chat", prompt=EDIT, max_tokens=count)
        run.result()
        if run.usage["generated_tokens"] != count:
            raise SystemExit("chat has ended early")

    times = alternate(
        {"prompt-lookup": lambda: seconds(lookup), "chat": lambda: seconds(chat)}, repeats
    )
    return row("s to edit a text", times, 1.0, tokens=count, passes=real["passes"])


def rows(model: str, repeats: int) -> Iterator[Row]:
    with daemon(model, device="cpu", threads=THREADS, prefix_cache_tokens=0) as client:
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        table = Table(model, client, repeats, llamacpp.SETUPS, reference)
        yield table.decode(streams=1, steps=32, target=1.0)
        yield table.decode(streams=16, steps=16, target=1.5)
        yield table.prefill(target=1.2)
        yield forks(client)
    with daemon(model, device="cpu", threads=THREADS) as client:
        yield editing(client, repeats)


if __name__ == "__main__":
    options = parse_options(__doc__, model=None)
    report(rows(options.model or str(random_hybrid()), options.repeats), options.json)
