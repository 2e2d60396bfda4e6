"""Decoding beside transformers, the cost of a launch, and memory, all through a daemon."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import torch
from transformers import AutoModelForCausalLM

import tartlet
from harness import INFERLETS, alternate, daemon, parse_options, prompts, report, seconds

PROMPT, OUTPUT = 64, 64


def ours(
    client: tartlet.Client, ref: str, batch: list[list[int]], streamed: bool = False
) -> list[list[int]]:
    def one(prompt: list[int]) -> list[int]:
        return client.launch(ref, prompt=prompt, count=OUTPUT, streamed=streamed).result()

    with ThreadPoolExecutor(len(batch)) as pool:
        return list(pool.map(one, batch))


def theirs(model, batch: list[list[int]]) -> None:
    ids = torch.tensor(batch, device=model.device)
    lengths = {"max_new_tokens": OUTPUT, "min_new_tokens": OUTPUT}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()


def check(reference, batch: list[list[int]], outputs: list[list[int]]) -> None:
    """Each of our tokens is the reference's choice, or within rounding of it."""
    ids = torch.tensor(
        [p + o for p, o in zip(batch, outputs, strict=True)], device=reference.device
    )
    with torch.inference_mode():
        logits = reference(ids).logits[:, PROMPT - 1 : -1]
    gap = logits.amax(-1) - logits.gather(2, ids[:, PROMPT:, None])[..., 0]
    if ids.shape[1] != PROMPT + OUTPUT or gap.max() > 0.5:
        raise SystemExit(f"wrong output: a token is {gap.max():.2f} below the likeliest")


def launch_ms(client: tartlet.Client) -> float:
    ref, times = client.upload(INFERLETS / "launch.py"), []
    for _ in range(51):
        time.sleep(0.1)
        sent = time.time()
        times.append(client.run(ref, prompt="Hello") - sent)
    return statistics.median(times) * 1e3


def memory_mb(client: tartlet.Client) -> float:
    status = client.status()
    backend = psutil.Process(status["models"][0]["backend_pid"])
    processes = [backend, backend.parent(), *(psutil.Process(w["pid"]) for w in status["workers"])]
    return sum(process.memory_info().rss for process in processes) / 1e6


def main() -> None:
    options, rows = parse_options(__doc__), []
    device = "cuda" if torch.cuda.is_available() else "cpu"
    peers = {
        f"transformers {name}": AutoModelForCausalLM.from_pretrained(options.model, dtype=name).to(
            device
        )
        for name in ("float32", "bfloat16")
    }
    reference = peers["transformers float32"]
    with daemon(options.model, prefix_cache_tokens=0) as client:
        ref = client.upload(INFERLETS / "decode.py")
        for streams in (1, 16):

            def rate(generate, streams: int = streams) -> float:
                return streams * OUTPUT / seconds(partial(generate, prompts(streams, PROMPT)))

            batch = prompts(streams, PROMPT)
            check(reference, batch, ours(client, ref, batch))
            contenders = {"tartlet": partial(rate, partial(ours, client, ref))}
            contenders["streamed"] = partial(rate, partial(ours, client, ref, streamed=True))
            contenders |= {n: partial(rate, partial(theirs, peer)) for n, peer in peers.items()}
            rates = alternate(contenders, options.repeats)
            ratio = rates["tartlet"] / max(rates[name] for name in peers)
            rows.append({"what": f"tokens/s, {streams} streams"} | rates | {"ratio": ratio})
        rows.append({"what": "ms from request to first pass", "median": launch_ms(client)})
        size = getattr(torch, client.status()["models"][0]["dtype"]).itemsize
        weights, resident = reference.num_parameters() * size / 1e6, memory_mb(client)
        memory = {
            "resident": resident,
            "weights": weights,
            "rest, pool included": resident - weights,
        }
        rows.append({"what": "MB in daemon, workers and backend"} | memory)
    report(rows, options.json)


if __name__ == "__main__":
    main()
