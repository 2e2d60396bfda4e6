"""The names of a model's GGUF files and tensors, and those by which our layers ask for them."""

import re

from tartlet_backend.checkpoint.config import ModelError

PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(\.gguf)$", re.IGNORECASE)
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
_OF_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_BARE = ("ssm_a", "ssm_d")  # These have no .weight.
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


def _recurrent(scope: str, **own: str) -> dict[str, str]:
    """Only `own` and the output's projection may have a bias."""
    names = {
        "ssm_conv1d.weight": "conv1d.weight",
        "ssm_norm.weight": "norm.weight",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "A",  # It is -exp(A_log).
        "ssm_out": "out_proj",
    }
    return {name: f"{scope}.{usual}" for name, usual in (names | own).items()}


def _unbiased(scope: str, **names: str) -> dict[str, str]:
    return {f"{name}.weight": f"{scope}.{usual}.weight" for name, usual in names.items()}


_DELTA = _recurrent("linear_attn")
_DELTA |= _unbiased("linear_attn", attn_qkv="in_proj_qkv", attn_gate="in_proj_z")
# A name with a + is of a tensor that holds two of the original's.
_QWEN3_5 = _DELTA | _unbiased(
    "linear_attn",
    ssm_beta="in_proj_b",
    ssm_alpha="in_proj_a",
    attn_qkv_gate="in_proj_qkv+in_proj_z",
    ssm_beta_alpha="in_proj_b+in_proj_a",
)
# These go by the family, since Granite 4 comes in three architectures.
_OF_FAMILY = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_next": _DELTA | _unbiased("linear_attn", ssm_in="in_proj_qkvz", ssm_ba="in_proj_ba"),
    "lfm2": {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv.weight": "conv.conv.weight",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    },
    "granitemoehybrid": _OF_ARCHITECTURE["granitemoe"]
    | _recurrent("mamba", ssm_in="in_proj", ssm_conv1d="conv1d", ssm_d="D")
    | {
        f"ffn_{part}{suffix}": f"shared_mlp.{usual}"
        for part, usual in (("gate", "gate"), ("up", "up"), ("down", "output_linear"))
        for suffix in ("", "_shexp")
    },
}


def parts_of(name: str) -> list[str]:
    """The names of all files of a model, from that of any one."""
    if not (found := PART.search(name)):
        return [name]
    numbers = range(1, max(int(found[2]), 1) + 1)
    return [f"{name[: found.start()]}-{n:05}-of-{found[2]}{found[3]}" for n in numbers]


def layer_of(name: str) -> int:
    """-1 for a tensor of no layer."""
    found = _IN_LAYER.fullmatch(name)
    return int(found[1]) if found else -1


def usual_name(name: str, architecture: str, family: str) -> str:
    known = _OF_MODEL | ({"token_embd_norm": "model.embedding_norm"} if family == "lfm2" else {})
    prefix = ""
    rest = name
    if found := _IN_LAYER.fullmatch(name):
        known = _OF_LAYER | _OF_ARCHITECTURE.get(architecture, {}) | _OF_FAMILY.get(family, {})
        prefix = f"model.layers.{found[1]}."
        rest = found[2]
    module, _, kind = rest.rpartition(".")
    if module in known and module not in _BARE and kind in ("weight", "bias"):
        return f"{prefix}{known[module]}.{kind}"
    if rest in known and (module or rest in _BARE):
        return prefix + known[rest]
    raise no_place(name, architecture)


def no_place(name: str, architecture: str) -> ModelError:
    return ModelError(
        f"it has a tensor {name!r:.99}, for which Tartlet's {architecture} has no place. "
        "Use the original checkpoint, with --quantize if you like."
    )
