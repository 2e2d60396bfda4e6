"""From a GGUF file's settings to the config.json that its original would have.

Widths come from the tensors. What the format doesn't store is as llama.cpp assumes it.
"""

import math
from collections.abc import Callable

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.gguf import hybrids
from tartlet_backend.checkpoint.gguf.header import Header
from tartlet_backend.checkpoint.gguf.metadata import Metadata
from tartlet_backend.checkpoint.rotary import DIVISORS, TRAINED
from tartlet_backend.checkpoint.settings import Raw, not_causal

_ROTATE_A_PART = ("phi3", "qwen35", "qwen35moe", "qwen3next")


def original_config(header: Header) -> Raw:
    architecture = header.settings.get("general.architecture")
    if (kind := header.settings.get("general.type", "model")) != "model":
        raise ModelError(f"it is of the type {kind!r:.40}, and not a model. Give the model's file.")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ModelError(
            f"its architecture is {architecture!r:.60}, and from GGUF Tartlet reads "
            f"{', '.join(ARCHITECTURES)}. Use the original checkpoint."
        )
    if any(key.startswith("prism.hadamard.") for key in header.settings):
        raise ModelError(
            "its weights are rotated (prism.hadamard), and Tartlet doesn't rotate their inputs. "
            "Choose another quantization, such as Q4_K_M."
        )
    file = Metadata(header, architecture)
    raw = _common(file)
    raw |= ARCHITECTURES[architecture](file, raw)
    if file.unread:
        raise file.unusable(min(file.unread))
    return raw


def caveats(header: Header) -> tuple[str, ...]:
    """The converter writes two settings of different meanings to this one."""
    prefix = f"{header.settings['general.architecture']}.rope.scaling"
    given = header.settings.get(f"{prefix}.yarn_attn_factor")
    usual = 1 + 0.1 * math.log(header.settings.get(f"{prefix}.factor") or 1)
    if not given or math.isclose(given, usual, rel_tol=1e-4):
        return ()
    return (f"its yarn_attn_factor, {given:.4g}, is ignored, as in llama.cpp.",)


def _common(file: Metadata) -> Raw:
    if not file.get("attention.causal", True):
        raise not_causal("attention.causal is false")
    vocab_rows, hidden = file.shape("token_embd")
    experts = file.first_shape("ffn_down_exps")
    raw = {
        "vocab_size": vocab_rows,
        "hidden_size": hidden,
        "intermediate_size": (file.first_shape("ffn_down") or experts or (0,))[-1],
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": file.heads,
        "num_key_value_heads": file.get("attention.head_count_kv", file.heads),
        "head_dim": file.head_dim,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.real("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not file.has("output"),
        "rope_parameters": _rope(file),
        "sliding_window": None,
    }
    if not file.get("attention.key_length_swa", None):
        raw["num_key_value_heads"] = file.kv_heads()
        file.require("attention.key_length", file.head_dim)
        dims = file.count("rope.dimension_count", file.head_dim)
        if file.architecture in _ROTATE_A_PART:  # With a half more, since the families round down.
            raw["rope_parameters"]["partial_rotary_factor"] = (dims + 0.5) / file.head_dim
        else:
            file.require("rope.dimension_count", file.head_dim)
        if file.has("rope_freqs"):
            raw["rope_parameters"][DIVISORS] = file.factors("rope_freqs", dims // 2)
    if experts:
        chosen = file.count("expert_used_count")
        raw |= {"num_local_experts": experts[0], "num_experts_per_tok": chosen}
        raw |= {"num_experts": experts[0], "moe_intermediate_size": experts[-1]}
    return raw


def _rope(file: Metadata) -> Raw:
    rope: Raw = {"rope_type": "default", "rope_theta": file.real("rope.freq_base", 10000.0)}
    if rope["rope_theta"] <= 1:
        raise file.unusable("rope.freq_base")
    factor = file.real("rope.scaling.factor", None) or file.real("rope.scale_linear", None)
    kind = file.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn") and not file.has("rope_factors_long"):
        raise file.unusable("rope.scaling.type")
    if not factor or kind not in ("linear", "yarn"):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        file.require("rope.scaling.yarn_ext_factor", 1)
        rope[TRAINED] = file.count("rope.scaling.original_context_length", None)
        rope["truncate"] = bool(file.get("rope.scaling.yarn_truncate", True))
        for name in "beta_fast", "beta_slow":
            rope[name] = file.real(f"rope.scaling.yarn_{name}", None)
    return rope


def _windows(file: Metadata, period: int) -> Raw:
    """In each period all layers but the last have the window, unless the file says otherwise."""
    window = file.count("attention.sliding_window", 0, least=0)
    pattern = file.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern for layer in file.layers]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in pattern]
    return {"sliding_window": window or None, "layer_types": kinds}


def _two_ropes(file: Metadata, raw: Raw, theta: float) -> Raw:
    """`theta` is for layers with a window, whose rope is never scaled."""
    windowed = {"rope_type": "default", "rope_theta": file.real("rope.freq_base_swa", theta)}
    ropes = {"full_attention": raw["rope_parameters"], "sliding_attention": windowed}
    return {"rope_parameters": ropes}


def _llama(file: Metadata, raw: Raw) -> Raw:
    """Mistral's window is not stored."""
    return {"model_type": "mixtral" if "num_experts" in raw else "llama"}


def _smollm3(file: Metadata, raw: Raw) -> Raw:
    return {"model_type": "smollm3", "no_rope_layers": file.get("attention.rope_pattern", None)}


def _qwen_moe(file: Metadata, raw: Raw, family: str) -> Raw:
    file.get("expert_shared_feed_forward_length", None)
    return {
        "model_type": family,
        "norm_topk_prob": family == "qwen3_moe",
        "shared_expert_intermediate_size": (file.first_shape("ffn_down_shexp") or (0,))[-1],
    }


def _granite(file: Metadata, raw: Raw) -> Raw:
    factors = {
        "attention_multiplier": file.real("attention.scale", file.head_dim**-0.5),
        "embedding_multiplier": file.real("embedding_scale", 1.0),
        "residual_multiplier": file.real("residual_scale", 1.0),
        "logits_scaling": file.real("logit_scale"),
    }
    # Granite 4 without a Mamba layer is converted to Granite 3's architectures.
    has_shared_mlp = file.get("expert_shared_feed_forward_length", None)
    if has_shared_mlp or file.architecture == "granitehybrid":
        return factors | hybrids.granite(file, raw)
    file.require("rope.scaling.finetuned", True)  # For Granite, false means that it has no rope.
    return factors | {"model_type": "granitemoe" if "num_experts" in raw else "granite"}


def _gemma(file: Metadata, raw: Raw, layers_of_27b: int) -> Raw:
    is_27b = len(file.layers) == layers_of_27b  # Only that size scales its queries otherwise.
    return {
        "query_pre_attn_scalar": raw["hidden_size"] // file.heads if is_27b else file.head_dim,
        "final_logit_softcapping": file.real("final_logit_softcapping", None),
    }


def _gemma2(file: Metadata, raw: Raw) -> Raw:
    own = {
        "model_type": "gemma2",
        "attn_logit_softcapping": file.real("attn_logit_softcapping", 50),
    }
    return own | _gemma(file, raw, 46) | _windows(file, 2)


def _gemma3(file: Metadata, raw: Raw) -> Raw:
    own = {"model_type": "gemma3_text"} | _gemma(file, raw, 62)
    return own | _windows(file, 6) | _two_ropes(file, raw, 1e4)


def _gemma4(file: Metadata, raw: Raw) -> Raw:
    windows = _windows(file, 6)
    dims = [file.shape(f"blk.{n}.attn_output")[1] // file.heads for n in file.layers]
    full = windows["layer_types"].index("full_attention")
    for key in "attention.key_length", "rope.dimension_count":
        file.require(key, dims[full])
        file.require(f"{key}_swa", dims[0])
    if file.has("rope_freqs"):
        raw["rope_parameters"][DIVISORS] = file.factors("rope_freqs", dims[full] // 2)
    kv_heads = raw["num_key_value_heads"]
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(dims)
    if not all(type(count) is int and count > 0 and not file.heads % count for count in kv_heads):
        raise file.unusable("attention.head_count_kv")
    widths = {file.shape(f"blk.{n}.ffn_down")[1] for n in file.layers}
    own = {
        "model_type": "gemma4_text",
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            n: {"head_dim": dims[n], "num_key_value_heads": kv_heads[n]} for n in file.layers
        },
        "attention_k_eq_v": not file.has(f"blk.{full}.attn_v"),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": len(widths) > 1,
        "hidden_size_per_layer_input": (file.first_shape("inp_gate") or (0,))[0],
        "vocab_size_per_layer_input": raw["vocab_size"],
        "enable_moe_block": "num_experts" in raw,
        "top_k_experts": raw.get("num_experts_per_tok"),
        "final_logit_softcapping": file.real("final_logit_softcapping", None),
    }
    file.get("embedding_length_per_layer_input", None)
    return own | windows | _two_ropes(file, raw, 1e4)


def _gpt_oss(file: Metadata, raw: Raw) -> Raw:
    # Older files don't say that its YaRN is not truncated.
    truncate = {"truncate": bool(file.get("rope.scaling.yarn_truncate", False))}
    own = {"model_type": "gpt_oss", "rope_parameters": raw["rope_parameters"] | truncate}
    return own | _windows(file, 2)


def _olmo(file: Metadata, raw: Raw) -> Raw:
    if not (windows := _windows(file, 4))["sliding_window"]:
        return {"model_type": "olmo2"}
    ropes = _two_ropes(file, raw, raw["rope_parameters"]["rope_theta"])
    return {"model_type": "olmo3"} | windows | ropes


def _phi3(file: Metadata, raw: Raw) -> Raw:
    dims = file.count("rope.dimension_count", file.head_dim)
    rope = raw["rope_parameters"]
    if file.has("rope_factors_long"):
        rope["rope_type"] = "longrope"
        rope["attention_factor"] = file.real("rope.scaling.attn_factor", None)
        for kind in "long", "short":
            rope[f"{kind}_factor"] = file.factors(f"rope_factors_{kind}", dims // 2)
    return {
        "model_type": "phi3",
        "rope_parameters": rope,
        TRAINED: file.count("rope.scaling.original_context_length", None),
        "sliding_window": file.count("attention.sliding_window", 0, least=0) or None,
    }


ARCHITECTURES: dict[str, Callable[[Metadata, Raw], Raw]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": hybrids.lfm2,
    "llama": _llama,
    "mistral3": _llama,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda file, raw: {"model_type": "qwen2"},
    "qwen2moe": lambda file, raw: _qwen_moe(file, raw, "qwen2_moe"),
    "qwen3": lambda file, raw: {"model_type": "qwen3"},
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": lambda file, raw: hybrids.qwen_with_experts(file, raw, "qwen3_5_moe_text"),
    "qwen3moe": lambda file, raw: _qwen_moe(file, raw, "qwen3_moe"),
    "qwen3next": lambda file, raw: hybrids.qwen_with_experts(file, raw, "qwen3_next"),
    "smollm3": _smollm3,
}
