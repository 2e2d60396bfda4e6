"""A tiny model of each family, with the settings that set it apart."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import tiny

WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.7,
}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2, 4, 8, 16, 32],
}
NATIVE = {
    "qwen3_moe": EXPERTS | {"num_experts": 5, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen2_moe": EXPERTS
    | {"num_experts": 6, "shared_expert_intermediate_size": 40}
    | {"use_sliding_window": True, "sliding_window": 9},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9, "intermediate_size": 20},
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 9, "swiglu_limit": 2.0},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | {"num_experts_per_tok": 3, "tie_word_embeddings": True},
    "gemma2": {"sliding_window": 9, "query_pre_attn_scalar": 9}
    | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 200},
    "gemma4_text": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 5.0},
    "gemma4_text, small": GEMMA4
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
    | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text, experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_unified_text": WINDOWS
    | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}
    | {"sliding_window": 9},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    "olmo2": {"attention_bias": True},
    "olmo3": WINDOWS
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}},
}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED = EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 40}
MAMBA = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 40,
    "mamba_n_heads": 8,
    "mamba_d_state": 24,
}
HYBRID = {
    "qwen3_5_text": DELTA | {"attention_bias": True},
    "qwen3_5_moe_text": DELTA | SHARED | {"intermediate_size": None, "linear_num_key_heads": 4},
    "qwen3_next": DELTA | SHARED | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 3},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32}
    | {"conv_bias": True},
    "granitemoehybrid": MAMBA | {"num_local_experts": 4, "mamba_n_groups": 2},
    "granitemoehybrid, dense": MAMBA
    | {"num_local_experts": 0, "position_embedding_type": "rope"}
    | {"mamba_proj_bias": True, "mamba_conv_bias": False},
}
NATIVE |= HYBRID
LONG_TAIL = {
    "gpt2": {"head_dim": None, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"head_dim": None, "hidden_size": 48},  # Heads of 12.
    "cohere2": WINDOWS | {"logit_scale": 0.7},
    "deepseek_v3": {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "head_dim": None}
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | EXPERTS,
}
_folder = TemporaryDirectory()


@cache
def model(name):
    """Shared, so it must not be changed."""
    settings = {"pad_token_id": 0} | (NATIVE | LONG_TAIL)[name]
    return tiny.make_model(Path(_folder.name, name), name.partition(",")[0], **settings)


def settings_of(path):
    return json.loads((path / "config.json").read_text())
