"""16 clients of /v1/completions beside an inferlet's, and of the other APIs beside chat's."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx

from harness import (
    INFERLETS,
    alternate,
    daemon,
    median_ratio,
    parse_options,
    prompts,
    report,
    seconds,
)

STREAMS = 16
PROMPT = 64
OUTPUT = 128


def post(http: httpx.Client, path: str, body: dict) -> list[dict]:
    """One light client for all contenders: it shares its cores with the model."""
    if not body["stream"]:
        return [http.post(path, json=body).raise_for_status().json()]
    with http.stream("POST", path, json=body) as response:
        lines = response.raise_for_status().iter_lines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def inferlet(http: httpx.Client, ref: str, stream: bool, prompt: list[int]) -> int:
    args = {"prompt": prompt, "count": OUTPUT, "streamed": stream}
    last = post(http, "/v1/runs", {"inferlet": ref, "args": args, "stream": stream})[-1]
    return len(last["value" if stream else "result"])


def route(http: httpx.Client, model: str, stream: bool, prompt: list[int]) -> int:
    body = {"model": model, "prompt": prompt, "max_tokens": OUTPUT, "temperature": 0}
    body |= {"ignore_eos": True, "stream": stream, "stream_options": {"include_usage": True}}
    return post(http, "/v1/completions", body)[-1]["usage"]["completion_tokens"]


def converse(http: httpx.Client, model: str, stream: bool, path: str, prompt: list[int]) -> int:
    """Responses are stored, as they are by default."""
    messages = [{"role": "user", "content": " ".join(map(str, prompt[:8]))}]
    body = {"model": model, "temperature": 0, "ignore_eos": True, "stream": stream}
    if path == "/v1/responses":
        last = post(http, path, body | {"input": messages, "max_output_tokens": OUTPUT})[-1]
        return last.get("response", last)["usage"]["output_tokens"]
    body |= {"messages": messages, "max_tokens": OUTPUT}
    if path == "/v1/messages":
        return post(http, path, body)[-2 if stream else -1]["usage"]["output_tokens"]
    body["stream_options"] = {"include_usage": True}
    return post(http, path, body)[-1]["usage"]["completion_tokens"]


def rate(request) -> float:
    batch, counts = prompts(STREAMS, PROMPT), []
    with ThreadPoolExecutor(STREAMS) as pool:
        took = seconds(lambda: counts.extend(pool.map(request, batch)))
    if set(counts) != {OUTPUT}:
        raise SystemExit(f"a stream was cut short: {counts}")
    return sum(counts) / took


def row(what: str, ours: float, peer: float, ratio: float) -> dict:
    return {"what": what, "route": ours, "peer": peer, "ratio": ratio}


def main() -> None:
    options, rows = parse_options(__doc__), []
    with (
        daemon(options.model, prefix_cache_tokens=0, keyless=True) as client,
        httpx.Client(base_url=client.url, timeout=600, trust_env=False) as http,
    ):
        ref = client.upload(INFERLETS / "decode.py")
        for stream in (True, False):
            contenders = {
                "/v1/completions": partial(rate, partial(route, http, options.model, stream)),
                "inferlet": partial(rate, partial(inferlet, http, ref, stream)),
            }
            rates = alternate(contenders, options.repeats)
            what = f"tokens/s, {STREAMS} {'streams' if stream else 'whole answers'}"
            ratio = rates["/v1/completions"] / rates["inferlet"]
            ours, peer = rates.values()
            rows.append(row(f"{what}: /v1/completions, an inferlet", ours, peer, ratio))
            through = partial(converse, http, options.model, stream)
            chat = partial(rate, partial(through, "/v1/chat/completions"))
            for path in ("/v1/responses", "/v1/messages"):
                pair, ratio = median_ratio(
                    partial(rate, partial(through, path)), chat, options.repeats
                )
                rows.append(row(f"{what}: {path}, chat", *pair, ratio))
    report(rows, options.json)


if __name__ == "__main__":
    main()
