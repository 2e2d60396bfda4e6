"""Every kind of work that a backend gives its device."""

import numpy as np

from hooking import set_hooks
from tartlet_backend.protocol import EMBEDDED
from tartlet_sdk import Hook, xp

SAMPLERS = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "seed": 1},
    {"temperature": 1.0, "top_p": 1.0, "seed": 2, "shaping": {"presence_penalty": 1.0}},
    {"shaping": {"repetition_penalty": 1.3, "banned": [5], "bias_tokens": [7], "biases": [1.0]}},
]


def hooks(vector, scale):
    """With each operation that could tempt torch to wait."""

    def residual(at):
        return at.hidden - (at.hidden @ vector) * vector / (50 * scale)

    def logits(at):
        best, tokens = xp.top_k(at.logits + at.unembed(at.layer(0)) / 9, 5)
        counts = xp.scatter_add(len(at.logits), at.recent(4), 1) // (at.index % 3)
        floor = xp.quantile(at.logits, 0.5, weights=xp.softmax(at.logits)) - xp.std(at.logprobs)
        noise = at.uniform(len(at.logits)) * xp.entropy(at.logits)
        token, _ = yield xp.where(at.logits > floor, at.logits - counts + noise, -xp.inf)
        at.record(sum=at.past("sum", 2, 0.0)[1] + xp.cumulative_sum(best)[::-1][0] * scale)
        at.feed(xp.softmax(best) @ at.embed(tokens), token % 2 == 0)
        at.stop(token < 0)

    return [Hook.residual(0, residual), Hook.logits(logits)]


def everything(driver, info):
    """Gives the results, but for those that only move KV."""
    tokens, vector = list(range(10, 31)), np.linspace(-1, 1, info.hidden_size, dtype=np.float32)
    root, results = driver.create(tokens), []

    def fork():
        return driver.fork(root, len(tokens))

    for samplers in SAMPLERS[:2], SAMPLERS:  # The first pair can use the sampler's graph.
        results += driver.finish(*(driver.generate(fork(), 3, each) for each in samplers))

    unusual = driver.create()
    driver.send(configure={"sequence": unusual, "variant": {"steering": {0: vector.tobytes()}}})
    if info.adapters:
        adapted = driver.create()
        driver.send(configure={"sequence": adapted, "variant": {"adapter": min(info.adapters)}})
        driver.append(adapted, tokens[:5])
        results += driver.finish(driver.generate(adapted, 3), driver.generate(fork(), 3))
    set_hooks(driver, unusual, [Hook.logits(lambda at: at.record(token=at.token))])
    driver.append(unusual, tokens[:3])
    extras = {"embeddings": [vector.tobytes()] * 2}
    if not info.state_layers:
        extras["unseen"] = [b"", b"\1"]
    driver.send(append={"sequence": unusual, "tokens": [EMBEDDED] * 2} | extras)
    probes = {"logits": True, "hidden": [1], "attention": True, "distributions": [1, 2]}
    asked = {"top": 3, "entropy": True, "targets": [4, 5], "probes": probes}
    results += driver.finish(driver.forward(unusual, readouts=[2, 4], **asked))
    driver.send(derive={"run": driver.run, "id": 3, "parts": [1, 2], "weights": [1.5, -0.5]})
    proposal = {"tokens": [4], "probabilities": [0.5]}
    driver.send(derive={"run": driver.run, "id": 4, "parts": [3]} | proposal)
    query = {"run": driver.run, "distribution": 4}
    results += driver.finish(driver.forward(0, query=query, readouts=[4], sampler=SAMPLERS[1]))

    hooked = [fork(), fork()]
    for sequence, scale in zip(hooked, (1, 2), strict=True):
        set_hooks(driver, sequence, hooks(vector, scale), start=len(tokens))
    apart = hooked[0], fork(), hooked[1]
    results += driver.finish(*(driver.generate(each, 3, SAMPLERS[1]) for each in apart))

    if info.state_layers:
        results += swap_states(driver, info, root)
    else:
        results += _take_apart(driver, info, tokens, fork(), fork())
    assert [result.error.message for result in results if result.HasField("error")] == []
    return results


def swap_states(driver, info, sequence):
    """Others take all slots, and then it goes on from the swap space."""
    others = [driver.create([token]) for token in range(info.pool_states)]
    driver.finish(*map(driver.forward, others))
    assert driver.engine.status().states.swapped
    for other in others:
        driver.send(drop=other)
    return driver.finish(driver.generate(sequence, 2))


def _take_apart(driver, info, tokens, kept, compacted):
    driver.send(keep={"sequence": kept, "first": 17, "indices": [18, 20]})
    if info.pool_pages <= 8:  # Another takes the pool, so what is compacted lies in the swap space.
        driver.finish(driver.forward(driver.create([1] * 16 * info.pool_pages)))
        assert driver.engine.status().pages.swapped
    state = {"tokens": tokens[6:], "positions": range(15)}
    order = {"keep": range(6, 21), "state": state}
    driver.finish(driver.forward(compacted, compact=order))
    return driver.finish(*(driver.generate(each, 2) for each in (kept, compacted)))
