"""Hooks without a worker."""

from contextlib import suppress
from types import SimpleNamespace

import numpy as np

from tartlet.testing._hooks import Builder
from tartlet_backend.graph import graph, hooks
from tartlet_backend.graph.history import to_json, to_message
from tartlet_backend.graph.types import DTYPES, Node
from tartlet_backend.protocol import TartletError

OPERATIONS = set(graph._COUNTS)
EVERYTHING = {"embedding", "embed", "unembed", *(f"layers[{k}]" for k in range(99))}


def traced(hook, sizes):
    builder = hook._build(lambda: Builder(sizes, hook._layer, EVERYTHING))
    return hooks.Hook(hook._name, builder.graph, tuple(builder.data))


def set_hooks(driver, sequence, listed, start=0, run=None):
    sizes = driver.engine.held_arrays.model
    give_hooks(driver, sequence, [traced(hook, sizes) for hook in listed], start, run)


def give_hooks(driver, sequence, finished, start=0, run=None):
    chosen = hooks.HookList(finished)
    for array in (array for hook in chosen.hooks for array in hook.arrays):
        whole = SimpleNamespace(**vars(array), data=array.on_device.tobytes())
        name = {"run": run or driver.run, "id": next(driver.ids)}
        driver.send(put_array=name | {"array": to_message(whole)})
    driver.send(configure={"sequence": sequence, "hooks": to_json([(start, chosen)])})


def recorded(result, name, dtype="float32"):
    """For each readout that has it."""
    values = (v for each in result.effects for k, v in each.records.items() if k.endswith(name))
    return np.array([np.frombuffer(value, dtype) for value in values])


def random_graph(rng, model, layer=None):
    """Most nodes are refused, which must be by name and change nothing. The others make it."""
    built = graph.Graph(model, layer)
    likely = [0, 1, 1, 2, model.hidden, model.vocab, 600]

    def record(number, name):
        with suppress(TartletError):
            if built.types[number].size < 2000:
                built.add(Node("record", (number,), (), name))

    for attempt in range(400):
        name = rng.choice([*sorted(OPERATIONS), "", "sort", "data", "data", "logits", "hidden"])
        count = len(built.nodes)
        inputs = [rng.randrange(-1, count + 1) for _ in range(rng.randrange(4))]
        sizes = rng.choices([*likely, (1 << 32) - 1, -1], k=rng.choice([0, 1, 2, 4]))
        text = rng.choice(["", "\n", *DTYPES]) if name != "past" else f"{layer} {attempt}"
        if name in OPERATIONS and rng.random() < 0.8:  # It has at least the right form.
            counts = [rng.choice(each[:3]) for each in graph._COUNTS[name]]
            inputs = rng.choices(range(count or 1), k=counts[0])
            sizes = rng.choices(likely[: 4 if name == "slice" else None], k=counts[1])
            text = text if name in graph._TAKE_TEXT else ""
        if name == "record" or count > 200 or built.cost.elements > 1 << 20:
            continue
        if name == "data" and np.prod(sizes, dtype=float) > 40_000:
            continue
        if name == "past" and not (
            inputs and 0 <= inputs[0] < count and built.types[inputs[0]].size < 99
        ):
            continue
        before = count, built.cost
        try:
            built.add(Node(name, tuple(inputs), tuple(sizes), text))
        except TartletError as refusal:
            assert (
                refusal.kind in ("invalid-argument", "limit-exceeded") and len(str(refusal)) < 300
            )
            assert (len(built.nodes), built.cost) == before
            continue
        record(count, f"{layer} value {attempt}")
        if name == "past":
            built.add(Node("record", tuple(inputs), (), text))
    return built


def random_data(rng, built):
    odd = {"bool": [True, False], "int64": [0, -1, 3, -(1 << 63)], "float32": [0.0, 2.5, -1.0]}
    data = []
    for node, type in zip(built.nodes, built.types, strict=True):
        if node.operation == "data" and not type.shape:
            data.append(rng.choice(odd[type.dtype]))
        elif node.operation == "data":
            values = np.resize(np.array(rng.choices(odd[type.dtype], k=7), type.dtype), type.shape)
            (digest := hooks.start_digest(type)).update(values.tobytes())
            data.append(
                SimpleNamespace(type=type, digest=digest.hexdigest(), on_device=values[None])
            )
    return tuple(data)
