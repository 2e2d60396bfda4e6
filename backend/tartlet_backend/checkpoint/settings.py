"""The settings of config.json that most families read alike.

A setting that transformers acts on for the family is followed or refused. The others are ignored.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tartlet_backend.checkpoint.config import (
    SILU,
    Activation,
    AttentionConfig,
    ExpertsConfig,
    ModelConfig,
    ModelError,
    Rotary,
)
from tartlet_backend.checkpoint.rotary import read_rotary, stretched_length

Raw = dict[str, Any]
LAYER_TYPES = ("full_attention", "sliding_attention", "attention")  # The last is the first's alias.
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
# tanh(x) is 2 * sigmoid(2 * x) - 1.
_GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": _GELU, "gelu_new": _GELU}


def standard_config(
    raw: Raw,
    windowed: frozenset[int] = frozenset(),
    biased: Iterable[str] = (),
    ignored: Iterable[str] = (),
    rotary: Callable[[int], Rotary] | None = None,
    attention: Raw | None = None,
    **fields: Any,
) -> ModelConfig:
    """`ignored` are settings that only transformers' generate follows for the family.

    `rotary` gives that of a layer. `attention` and `fields` are of the two kinds of config.
    """
    refuse_unservable(raw)
    if raw.get("per_layer_config"):
        raise ModelError("it has a per_layer_config, which its family's layers don't follow here.")
    heads = raw["num_attention_heads"]
    kv_heads = raw.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ModelError(f"its {heads} attention heads don't divide among its {kv_heads} KV heads.")
    dim = head_dim(raw)
    usual = AttentionConfig(heads, kv_heads, dim, scale=dim**-0.5)._replace(**attention or {})
    rotary = rotary or (lambda _: read_rotary(raw, dim))
    numbers = range(operator.index(raw["num_hidden_layers"]))
    layers = tuple(usual._replace(rotary=rotary(n), windowed=n in windowed) for n in numbers)
    return ModelConfig(
        family=raw["model_type"],
        vocab_rows=raw["vocab_size"],
        hidden=raw["hidden_size"],
        intermediate=raw["intermediate_size"],
        layers=len(layers),
        attention=layers,
        context_length=max(stretched_length(raw, layer.rotary) for layer in layers),
        window=raw["sliding_window"] if windowed else None,
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        tied_embeddings=raw.get("tie_word_embeddings", False),
        biased=frozenset(biased),
        caveats=_caveats(raw, ["attention_chunk_size", *ignored]),
        **fields if "activation" in fields else fields | {"activation": read_activation(raw)},
    )


def head_dim(raw: Raw) -> int:
    return int(raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"])


def biases(raw: Raw, **switches: Iterable[str]) -> list[str]:
    """Each keyword is a setting, with the projections to which it gives a bias."""
    return [name for switch, names in switches.items() if raw.get(switch) for name in names]


def read_activation(raw: Raw, key: str = "hidden_act") -> Activation:
    if (name := raw.get(key, "silu")) not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise ModelError(f"its activation is {name!r}, and Tartlet supports {known}.")
    return ACTIVATIONS[name]


def read_experts(count: int, chosen: int, width: int, normalised: bool = True) -> ExpertsConfig:
    if not 0 < operator.index(chosen) <= operator.index(count):
        raise ModelError(f"its config.json chooses {chosen} of {count} experts for each token.")
    return ExpertsConfig(count, chosen, operator.index(width), bool(normalised))


def all_windowed(raw: Raw) -> frozenset[int]:
    """For a family whose window is in every layer or in none."""
    return frozenset(range(raw["num_hidden_layers"]) if raw.get("sliding_window") else ())


def windowed_layers(raw: Raw, usual: Callable[[int], Any], enabled: bool = True) -> frozenset[int]:
    """Those that `layer_types` names, or else those for which `usual` holds."""
    layers = range(raw["num_hidden_layers"])
    has_window = raw["sliding_window"] and enabled
    if not (kinds := raw.get("layer_types")):
        return frozenset(layer for layer in layers if has_window and usual(layer))

    refuse_other_layers(kinds)
    if len(kinds) < len(layers):
        raise ModelError(f"its layer_types name {len(kinds)} of its {len(layers)} layers.")
    windowed = frozenset(layer for layer in layers if kinds[layer] == "sliding_attention")
    if windowed and not has_window:
        raise ModelError(
            "its layer_types have sliding_attention, but it has no window. Set sliding_window in "
            "its config.json, and for Qwen use_sliding_window too."
        )
    return windowed


def refuse_other_layers(kinds: list[str]) -> None:
    if unknown := [kind for kind in kinds if kind not in LAYER_TYPES]:
        raise ModelError(
            f"its layer_types have {unknown[0]!r}, and Tartlet supports full_attention and "
            "sliding_attention."
        )


def refuse_unservable(raw: Raw) -> None:
    """What holds for any family."""
    if raw.get("is_causal") not in (None, True):
        raise not_causal("is_causal is false")
    if raw.get("configuration_files"):
        raise ModelError(
            "its configuration_files name other configs, and Tartlet reads config.json alone. "
            "Copy the right one over it."
        )


def not_causal(cause: str) -> ModelError:
    return ModelError(
        f"its {cause}, so its tokens attend to later ones too, which a KV cache can't serve. "
        "Use a causal model."
    )


def _caveats(raw: Raw, names: list[str]) -> tuple[str, ...]:
    return tuple(
        f"its {name} is ignored, as in transformers' forward pass. transformers' generate cuts "
        f"its cache to it, and so differs past {raw[name]:,} tokens."
        for name in names
        if raw.get(name) and raw[name] < raw["max_position_embeddings"]
    )
