"""The part of config.json for the architectures that have layers with a state.

The tensors give the sizes and the kinds of the layers, and the settings must agree with them.
"""

from fractions import Fraction

from tartlet_backend.checkpoint.config import Recurrence
from tartlet_backend.checkpoint.gguf.metadata import Metadata
from tartlet_backend.checkpoint.settings import Raw

_SSM = ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")


def qwen3_5(file: Metadata, raw: Raw) -> Raw:
    _check_pattern(file)
    # For text the axes of time, height and width have the same position. A fourth would have none.
    if any(file.get("rope.dimension_sections", [])[3:]):
        raise file.unusable("rope.dimension_sections")
    file.require("ssm.v_head_reordered", True)  # Only Ollama says so.
    own = {"model_type": "qwen3_5_text", "layer_types": _layer_types(file, "linear_attention")}
    if not (sizes := _recurrence(file, delta=True)):
        return own
    rule, taps = sizes
    return own | {
        "linear_conv_kernel_dim": taps,
        "linear_num_value_heads": rule.heads,
        "linear_num_key_heads": rule.key_heads,
        "linear_key_head_dim": rule.key_dim,
        "linear_value_head_dim": rule.value_dim,
    }


def qwen_with_experts(file: Metadata, raw: Raw, family: str) -> Raw:
    file.get("expert_shared_feed_forward_length", None)
    return qwen3_5(file, raw) | {
        "model_type": family,
        "shared_expert_intermediate_size": (file.first_shape("ffn_down_shexp") or (0,))[-1],
    }


def lfm2(file: Metadata, raw: Raw) -> Raw:
    taps = file.count("shortconv.l_cache")
    if convolution := file.first_shape("shortconv.conv"):
        file.require("shortconv.l_cache", convolution[-1])
    return {
        "model_type": "lfm2",
        "layer_types": _layer_types(file, "conv"),
        "conv_L_cache": taps,
        "norm_eps": raw["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def granite(file: Metadata, raw: Raw) -> Raw:
    has_experts = "num_experts" in raw
    if not has_experts:
        file.get("expert_used_count", None)
    mlp = file.first_shape("ffn_down_shexp" if has_experts else "ffn_down") or (0,)
    own = {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_types(file, "mamba"),
        "num_local_experts": raw.get("num_local_experts", 0),
        "shared_intermediate_size": mlp[-1],
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
    }
    if not (sizes := _recurrence(file, delta=False)):
        return own
    rule, taps = sizes
    return own | {
        "mamba_d_conv": taps,
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in file.tensors),
        "mamba_n_heads": rule.heads,
        "mamba_n_groups": rule.key_heads,
        "mamba_d_state": rule.key_dim,
        "mamba_expand": Fraction(rule.width, raw["hidden_size"]),
    }


def _layer_types(file: Metadata, with_state: str) -> list[str]:
    return ["full_attention" if n in file.attending else with_state for n in file.layers]


def _check_pattern(file: Metadata) -> None:
    """Older files have only the interval, and the first of Qwen3-Next not even that."""
    key = "attention.recurrent_layers"
    interval = file.count("full_attention_interval", None)
    if (pattern := file.get(key, None)) is None:
        if not interval:
            return
        key = "full_attention_interval"
        pattern = [(layer + 1) % interval for layer in file.layers]
    if [n for n, recurs in zip(file.layers, pattern, strict=False) if not recurs] != file.attending:
        raise file.unusable(key)


def _recurrence(file: Metadata, delta: bool) -> tuple[Recurrence, int] | None:
    """With the tokens that its convolution spans. None if no layer has one."""
    layer = next((n for n in file.layers if n not in file.attending), None)
    if layer is None:
        for name in _SSM:
            file.get(f"ssm.{name}", None)
        return None
    taps, width, key_dim, heads, key_heads = (file.count(f"ssm.{name}") for name in _SSM)
    convolution = file.shape(f"blk.{layer}.ssm_conv1d")
    file.require("ssm.conv_kernel", convolution[-1])
    file.require("ssm.inner_size", file.shape(f"blk.{layer}.ssm_out")[-1])
    if width % heads:
        raise file.unusable("ssm.time_step_rank")
    if heads % key_heads:
        raise file.unusable("ssm.group_count")
    rule = Recurrence(heads, key_heads, key_dim, width // heads, delta)
    if rule.channels != convolution[0]:
        raise file.unusable("ssm.state_size")
    return rule, taps
