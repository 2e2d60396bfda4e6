"""The settings of config.json that say which layers have a state."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tartlet_backend.checkpoint.config import SILU, ModelConfig, ModelError, Recurrence, StateConfig
from tartlet_backend.checkpoint.settings import Raw

# transformers takes the second of each as an older name of the first.
ATTENDING = ("full_attention", "attention")
RECURRENT = ("linear_attention", "mamba")


def state_layers(
    raw: Raw, usual: Callable[[int], Any], names: Sequence[str] = RECURRENT
) -> tuple[int, ...]:
    """Those that `layer_types` gives one of these names, or else those for which `usual` holds."""
    layers = range(raw["num_hidden_layers"])
    if not (kinds := raw.get("layer_types")):
        return tuple(filter(usual, layers))
    if unknown := [kind for kind in kinds if kind not in (*names, *ATTENDING)]:
        known = f"{ATTENDING[0]} and {names[0]}"
        raise ModelError(f"its layer_types have {unknown[0]!r}, and its family has {known}.")
    if len(kinds) < len(layers):
        raise ModelError(f"its layer_types name {len(kinds)} of its {len(layers)} layers.")
    return tuple(layer for layer in layers if kinds[layer] in names)


def with_states(config: ModelConfig, states: StateConfig) -> ModelConfig:
    if not states.layers:
        return config
    if len(states.layers) == config.layers:
        raise ModelError("none of its layers has attention, and Tartlet's pages need one that has.")
    if operator.index(states.taps) < 2:
        raise ModelError(f"its convolution is over {states.taps} tokens, and not over 2 or more.")
    config = config.with_attention(lambda n: {"projections": ""} if n in states.layers else {})
    return replace(config, states=states)


def with_recurrence(
    config: ModelConfig, layers: tuple[int, ...], taps: int, rule: Recurrence
) -> ModelConfig:
    if layers and config.activation != SILU:
        raise ModelError("its hidden_act is not silu, which Tartlet's recurrent layers have.")
    if layers and (min(map(operator.index, rule[:4])) < 1 or rule.heads % rule.key_heads):
        raise ModelError(
            f"its recurrent layers' {rule.heads} heads of {rule.key_dim} by {rule.value_dim} don't "
            f"divide among {rule.key_heads} key heads."
        )
    return with_states(config, StateConfig(layers, rule.channels, taps, rule))
