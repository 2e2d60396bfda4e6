"""The settings of rotary position embeddings in config.json."""

from typing import Any

from tartlet_backend.checkpoint.config import ModelConfig, ModelError, Rotary

# The settings that each type can't do without.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
TRAINED = "original_max_position_embeddings"
DIVISORS = "gguf_divisors"  # One for each frequency. GGUF stores some types of rope that way.


def read_rotary(raw: dict[str, Any], head_dim: int, partial: bool = False) -> Rotary:
    """For a family that rotates all layers alike. With `partial` it may rotate a part of a head."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if nested := [name for name in given if name.endswith("attention")]:
        raise ModelError(
            f"it has rope_parameters of their own for {nested[0]}, but its family rotates all "
            "layers alike."
        )
    return _rotary(raw, given, raw.get("rope_theta") or 10000.0, head_dim, partial)


def rotary_by_kind(raw: dict[str, Any], head_dim: int, windowed: bool, theta: float) -> Rotary:
    """For a family with settings for each kind of layer. `rope_scaling` is for full attention."""
    nested = raw.get("rope_parameters") or {}
    if "rope_type" in nested:
        raise ModelError(
            "its rope_parameters must have an entry for full_attention and for sliding_attention."
        )
    given = nested.get("sliding_attention" if windowed else "full_attention") or {}
    if not windowed and (scaling := raw.get("rope_scaling")):
        given = {"rope_type": "default"} | given | scaling
    return _rotary(raw | {TRAINED: None}, given, theta, head_dim, partial=False)


def stretched_length(raw: dict[str, Any], rotary: Rotary) -> int:
    """Qwen's model cards add a YaRN factor, and leave max_position_embeddings as it was."""
    length: int = raw["max_position_embeddings"]
    rope = rotary.settings
    return (
        max(length, int(rope["factor"] * rope[TRAINED])) if rope["rope_type"] == "yarn" else length
    )


def uses_long_factors(rotary: Rotary, context_length: int) -> bool:
    """transformers chooses by each batch's longest text, which would let guests affect others."""
    rope = rotary.settings
    return bool(rope["rope_type"] == "longrope" and context_length > rope[TRAINED])


def longrope_caveats(config: ModelConfig) -> list[str]:
    long = [each for each in config.rotaries if uses_long_factors(each, config.context_length)]
    return [
        f"its rope has the long factors for every text. Up to {trained:,} tokens transformers "
        f"takes the short ones: for those, give --context-length {trained}."
        for trained in {each.settings[TRAINED] for each in long}
    ]


def _rotary(
    raw: dict[str, Any], given: dict[str, Any], theta: float, head_dim: int, partial: bool
) -> Rotary:
    """Snapshots hold a hash of the settings, so they must stay the same for the same model."""
    rope = {
        "rope_theta": theta,
        "rope_type": given.get("type", "default"),
        TRAINED: raw["max_position_embeddings"],
    } | {name: value for name, value in given.items() if value is not None}
    kind = rope["rope_type"]
    if kind == "dynamic":
        raise ModelError(
            "its rope type is 'dynamic', whose frequencies follow the longest text in a batch, so "
            "that one guest would change another's logits. Remove it from config.json, or use YaRN."
        )
    if kind not in ROPE_TYPES:
        known = ", ".join(ROPE_TYPES)
        raise ModelError(f"its rope type is {kind!r}, and Tartlet supports {known}.")
    if missing := [name for name in ROPE_TYPES[kind] if name not in rope]:
        raise ModelError(f"its rope of type {kind!r} lacks {missing[0]!r} in config.json.")
    if kind in ("llama3", "yarn", "longrope") and raw.get(TRAINED):
        rope[TRAINED] = raw[TRAINED]  # The outer one wins.
    if kind == "yarn" and given.get("truncate", True) is None:
        rope["truncate"] = False

    share = rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) or 1
    dims = head_dim
    if kind == "proportional":  # The slowest pairs stand still.
        rope["partial_rotary_factor"] = share
    elif partial:
        rope["partial_rotary_factor"] = share
        dims = int(head_dim * share)
    elif kind != "default" and share != 1:  # These families' default rope ignores it.
        raise ModelError("it has a partial_rotary_factor, but its family rotates whole heads.")
    if dims % 2 or not 0 < dims <= head_dim:
        raise ModelError(f"it rotates {dims} of each head's {head_dim} numbers, and not pairs.")
    for name in ROPE_TYPES[kind] if kind == "longrope" else ():
        if len(rope[name]) != dims // 2:
            raise ModelError(f"its {name} has {len(rope[name])} numbers, and not {dims // 2}.")
    return Rotary(dims, {"factor": raw["max_position_embeddings"] / rope[TRAINED]} | rope)
