"""Read a prompt. Then, whenever asked, sample from its end with one of the library's hooks.

The benchmark puts the library's files beside this one.
"""

import asyncio
import importlib
import math
import time

from tartlet_sdk import Array, Context, Hook, Model, Sampler, emit, receive


def hooks_of(technique: str, model: Model) -> list[Hook]:
    def function(file: str, name: str) -> object:
        return getattr(importlib.import_module(file), name)

    if technique.startswith("ablation"):
        direction = Array([model.hidden_size**-0.5 * (-1) ** n for n in range(model.hidden_size)])
        layers = range(model.layers) if "every" in technique else [model.layers // 2]
        return [
            Hook.residual(k, function("ablation", "ablate"), direction=direction) for k in layers
        ]
    if technique == "sparse autoencoder":
        rows = Array([math.sin(n) for n in range(model.hidden_size + 1)]).tobytes() * 16384
        encoder = Array(rows[: 4 * 16384 * model.hidden_size], (16384, -1))
        weights = {"encoder": encoder, "bias": Array([0] * 16384), "direction": encoder[0]}
        clamp = function("clamp_feature", "clamp")
        return [Hook.residual(model.layers // 2, clamp, k=32, feature=7, to=0.1, **weights)]
    file, name, parameters = {
        "dry": ("no_repeat", "dry", {"n": 2, "window": 512, "breakers": [198]}),
        "n_gram": ("no_repeat", "n_gram", {"n": 3, "window": 512}),
        "green-list": ("green_list", "favour_green", {"secret": 1, "strength": 2.0}),
        "dola": (
            "dola",
            "dola",
            {"layers": list(range(model.layers - 2, 0, -2))[:7], "alpha": 0.1, "penalty": 1.2},
        ),
        "soft thinking": (
            "soft_thinking",
            "think_softly",
            {"top": 10, "temperature": 0.6, "cold": 0, "patience": 1},
        ),
    }.get(technique, ("samplers", technique, {}))
    return [Hook.logits(function(file, name), **parameters)]


async def main(prompt: list[int], endings: list, technique: str = "") -> None:
    hooks = hooks_of(technique, Model.open()) if technique else None
    context = await Context(hooks=hooks).append(prompt).prefill()
    emit("ready")
    while order := await receive():
        await asyncio.sleep(order["at"] - time.time())
        reply = await context.generate(order["count"], sampler=Sampler(1.0), ignore_eos=True)
        context.truncate(len(prompt))
        emit({"ended": time.time(), "outputs": [reply.tokens]})
