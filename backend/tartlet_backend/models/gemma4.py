"""Gemma 4's text model (Google, 2026): Gemma 3 with wider heads in the global layers.

The small sizes share KV among layers and have per-layer embeddings. One size has experts.
"""

from dataclasses import replace

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.rotary import rotary_by_kind
from tartlet_backend.checkpoint.settings import Raw, read_experts, windowed_layers
from tartlet_backend.layers.block import Block, ScaleOutput
from tartlet_backend.layers.experts import NormedExperts
from tartlet_backend.layers.layer_inputs import LayerInputGate
from tartlet_backend.layers.mlp import GatedMLP, Sum
from tartlet_backend.layers.norm import PostNorm
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import gemma2, gemma3

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
}
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}


def read_config(raw: Raw) -> ModelConfig:
    count = raw["num_hidden_layers"]
    windowed = windowed_layers(raw, lambda layer: (layer + 1) % 6) - {count - 1}
    first_shared = count - raw["num_kv_shared_layers"]
    if {n in windowed for n in range(first_shared)} != {n in windowed for n in range(count)}:
        raise ModelError("its num_kv_shared_layers leaves some layers without any KV to read.")
    table = raw.get("vocab_size_per_layer_input", 262144)
    if raw["hidden_size_per_layer_input"] and table != raw["vocab_size"]:
        raise ModelError("its vocab_size_per_layer_input differs from its vocab_size.")
    ropes = raw | {"rope_parameters": raw.get("rope_parameters") or ROPES}

    def attention(layer: int) -> Raw:
        own = raw | _overrides(raw, layer, layer in windowed)
        projections = "qk" if raw.get("attention_k_eq_v") and layer not in windowed else "qkv"
        return {
            "head_dim": own["head_dim"],
            "kv_heads": own["num_key_value_heads"],
            "scale": 1.0,
            "rotary": rotary_by_kind(ropes, own["head_dim"], layer in windowed, 1e4),
            "projections": projections if layer < first_shared else "q",
            "head_norms": "qkv" if layer < first_shared else "q",
        }

    config = gemma2.gemma_config(
        raw | {"per_layer_config": None},
        windowed=windowed,
        rotary=lambda layer: attention(layer)["rotary"],
        layer_input_width=raw["hidden_size_per_layer_input"] or 0,
        own={"first_wide_mlp": first_shared if raw.get("use_double_wide_mlp") else count},
    ).with_attention(attention)
    if raw.get("enable_moe_block"):
        sizes = raw["num_experts"], raw["top_k_experts"], raw["moe_intermediate_size"]
        config = replace(config, experts=read_experts(*sizes))
    return config


def _overrides(raw: Raw, layer: int, is_windowed: bool) -> Raw:
    if "per_layer_config" in raw:
        given: Raw = {int(n): x for n, x in (raw["per_layer_config"] or {}).items()}.get(layer, {})
        if unknown := given.keys() - {"head_dim", "num_key_value_heads"}:
            raise ModelError(
                f"its per_layer_config sets {min(unknown)}, which must be one for all."
            )
        return given
    kv_heads = raw.get("attention_k_eq_v") and raw.get("num_global_key_value_heads")
    wider = {"head_dim": raw["global_head_dim"]}
    return {} if is_windowed else wider | ({"num_key_value_heads": kv_heads} if kv_heads else {})


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    width = config.intermediate * (2 if number >= config.own["first_wide_mlp"] else 1)
    dense = GatedMLP(scope / "mlp", config, width)
    both = config.experts and Sum(
        PostNorm(dense, scope / "post_feedforward_layernorm_1", config),
        PostNorm(NormedExperts(scope, config), scope / "post_feedforward_layernorm_2", config),
    )
    gates = [LayerInputGate(scope, config, number)] if config.layer_input_width else []
    scale = ScaleOutput(scope, scope.constant("layer_scalar"))
    return replace(gemma2.block(scope, config, number, both or dense), then=[*gates, scale])
