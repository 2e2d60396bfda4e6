"""The names of a model's GGUF files and tensors, and those by which our layers ask for them."""

import re

from tartlet_backend.checkpoint.config import ModelError

PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(\.gguf)$", re.IGNORECASE)
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_OF_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A name without .weight or .bias stands for both.
_OF_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


def _experts(scope: str) -> dict[str, str]:
    return {
        f"ffn_{part}_exps.{kind}": f"{scope}.{part}_proj{suffix}"
        for part in ("gate", "up", "gate_up", "down")
        for kind, suffix in (("weight", ""), ("bias", "_bias"))
    }


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_OF_ARCHITECTURE = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA
    | _experts("experts")
    | {
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
    "granitemoe": _experts("block_sparse_moe.experts")
    | {"ffn_gate_inp": "block_sparse_moe.router"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_OF_LAYER |= _experts("mlp.experts")


def parts_of(name: str) -> list[str]:
    """The names of all files of a model, from that of any one."""
    if not (found := PART.search(name)):
        return [name]
    numbers = range(1, max(int(found[2]), 1) + 1)
    return [f"{name[: found.start()]}-{n:05}-of-{found[2]}{found[3]}" for n in numbers]


def usual_name(name: str, architecture: str) -> str:
    known = _OF_MODEL
    prefix = ""
    rest = name
    if found := re.fullmatch(r"blk\.([0-9]{1,9})\.(.*)", name):
        known = _OF_LAYER | _OF_ARCHITECTURE.get(architecture, {})
        prefix = f"model.layers.{found[1]}."
        rest = found[2]
    module, _, kind = rest.rpartition(".")
    if module in known and kind in ("weight", "bias"):
        return f"{prefix}{known[module]}.{kind}"
    if module and rest in known:
        return prefix + known[rest]
    raise ModelError(
        f"it has a tensor {name!r:.99}, for which Tartlet's {architecture} has no place. "
        "Use the original checkpoint, with --quantize if you like."
    )
