"""The shape of a model, read from its config.json."""

from dataclasses import dataclass
from typing import Any

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# What differs by family, and what transformers assumes where config.json is silent.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "use_sliding_window": False},
    "qwen3": {"max_position_embeddings": 32768, "use_sliding_window": False, "head_dim": 128},
}


class ModelError(Exception):
    """A model can't be served. The message is one line, for the user."""


@dataclass(frozen=True)
class ModelConfig:
    """Biases and the norms of queries and keys are not here: the checkpoint shows them."""

    vocab_rows: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    tied_embeddings: bool
    rope: dict[str, Any]
    window: int | None
    windowed_layers: frozenset[int]


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = raw.get("model_type")
    if family not in FAMILIES:
        raise ModelError(f"its family is {family!r}, and Tartlet runs {', '.join(FAMILIES)}.")
    if quantization := raw.get("quantization_config"):
        raise ModelError(
            f"it is quantized ({quantization.get('quant_method', 'unknown method')}), and Tartlet "
            "reads float32, float16 and bfloat16 weights. Use the original checkpoint."
        )
    if (activation := raw.get("hidden_act", "silu")) != "silu":
        raise ModelError(f"its activation is {activation!r}, and Tartlet supports silu.")
    raw = FAMILIES[family] | raw
    try:
        heads = raw["num_attention_heads"]
        windowed = _windowed_layers(raw)
        return ModelConfig(
            vocab_rows=raw["vocab_size"],
            hidden=raw["hidden_size"],
            intermediate=raw["intermediate_size"],
            layers=raw["num_hidden_layers"],
            heads=heads,
            kv_heads=raw.get("num_key_value_heads") or heads,
            head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
            context_length=raw["max_position_embeddings"],
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            tied_embeddings=raw.get("tie_word_embeddings", False),
            rope=_rope(raw),
            window=raw["sliding_window"] if windowed else None,
            windowed_layers=windowed,
        )
    except KeyError as error:
        raise ModelError(f"its config.json lacks {error}.") from None


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {
        "rope_theta": raw.get("rope_theta") or 10000.0,
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": raw["max_position_embeddings"],
    } | {name: value for name, value in given.items() if value is not None}
    if rope["rope_type"] not in ROPE_TYPES:
        raise ModelError(
            f"its rope type is {rope['rope_type']!r}, and Tartlet supports {', '.join(ROPE_TYPES)}."
        )
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1:
        raise ModelError("it has a partial_rotary_factor, and Tartlet rotates whole heads.")
    stretch = raw["max_position_embeddings"] / rope["original_max_position_embeddings"]
    return {"factor": stretch} | rope


def _windowed_layers(raw: dict[str, Any]) -> frozenset[int]:
    layers = range(raw["num_hidden_layers"])
    if raw["model_type"] == "llama" or not raw.get("sliding_window"):
        return frozenset()
    if raw["model_type"] == "mistral":
        return frozenset(layers)
    if not raw["use_sliding_window"]:
        return frozenset()
    if kinds := raw.get("layer_types"):
        return frozenset(layer for layer in layers if kinds[layer] == "sliding_attention")
    return frozenset(layers[raw.get("max_window_layers", 28) :])
