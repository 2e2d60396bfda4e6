"""Hooks without a worker."""

from types import SimpleNamespace

import numpy as np

from tartlet.testing._hooks import Builder
from tartlet_backend.graph import hooks
from tartlet_backend.graph.history import to_json, to_message

EVERYTHING = {"embedding", "embed", "unembed", *(f"layers[{k}]" for k in range(99))}


def traced(hook, sizes):
    builder = hook._build(lambda: Builder(sizes, hook._layer, EVERYTHING))
    return hooks.Hook(hook._name, builder.graph, tuple(builder.data))


def set_hooks(driver, sequence, listed, start=0, run=None):
    chosen = hooks.HookList([traced(hook, driver.engine.held_arrays.model) for hook in listed])
    for array in (array for hook in chosen.hooks for array in hook.arrays):
        whole = SimpleNamespace(**vars(array), data=array.on_device.tobytes())
        name = {"run": run or driver.run, "id": next(driver.ids)}
        driver.send(put_array=name | {"array": to_message(whole)})
    driver.send(configure={"sequence": sequence, "hooks": to_json([(start, chosen)])})


def recorded(result, name, dtype="float32"):
    """For each readout that has it."""
    values = (v for each in result.effects for k, v in each.records.items() if k.endswith(name))
    return np.array([np.frombuffer(value, dtype) for value in values])
