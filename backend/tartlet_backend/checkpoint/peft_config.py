"""An adapter's adapter_config.json, read as PEFT reads it.

A setting that changes what PEFT computes with a saved adapter is followed or refused. Those that
only matter in training are ignored, and so are those that PEFT itself doesn't know.
"""

import json
import re
import subprocess
import sys
from functools import cache
from typing import Any, NamedTuple

from tartlet_backend.checkpoint.config import ModelError

PEFT_VERSION = 0, 22  # The release that these lists were checked against.
FOLLOWED = (
    "peft_type",
    "peft_version",
    "init_lora_weights",
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
)
REFUSED = (
    "use_dora",
    "modules_to_save",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
    "lora_bias",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# They say how it was trained, are for other kinds of layers, or act only through tensors, and a
# tensor that is not understood is refused.
HARMLESS = (
    "task_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "bias",
    "fan_in_fan_out",
    "ensure_weight_tying",
    "megatron_config",
    "megatron_core",
    "use_qalora",
    "qalora_group_size",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "velora_config",
    "monteclora_config",
)
# After any other initialization, PEFT changes the model's own weights as it loads the adapter.
PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga")
MATCHING_SECONDS = 10
SHORT_SETTINGS = 8192  # Characters.


class Module(NamedTuple):
    name: str  # Such as model.layers.0.mlp.up_proj.
    layer: int
    rank: int


def check_plain_lora(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ModelError(f"its peft_type is {kind!r}, and Tartlet serves plain LoRA.")
    used = [name for name in REFUSED if settings.get(name) not in (None, False, [])]
    if used := used + _newer_variants(settings):
        raise ModelError(
            f"it uses {', '.join(used)}, not plain LoRA. Merge it into the model with PEFT's "
            "merge_and_unload, and serve that."
        )
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in PLAIN_INITIALIZATIONS:
        raise ModelError(
            f"its init_lora_weights is {start!r}, so it was trained on changed weights of the "
            "model. Merge it with PEFT's merge_and_unload, or convert it to plain LoRA with "
            "save_pretrained(path_initial_model_for_weight_conversion=...)."
        )


def scales_of(settings: dict[str, Any], modules: list[Module]) -> list[float]:
    """The factor of the update to each."""
    try:
        return [_scale_of(settings, *module) for module in modules]
    except (TypeError, AttributeError, ArithmeticError, RecursionError, re.error) as error:
        raise ModelError(f"its adapter_config.json can't be used: {error}.") from None


def scales_in_time(settings: dict[str, Any], modules: list[Module]) -> list[float]:
    """For a tenant's settings. A slow regular expression would stop every thread of a process."""
    lists = ("target_modules", "target_parameters", "exclude_modules")
    patterns = ("rank_pattern", "alpha_pattern", "layers_pattern")
    has_patterns = any(map(settings.get, patterns))
    has_patterns |= any(isinstance(settings.get(name), str) for name in lists)
    if not has_patterns and len(json.dumps(settings)) <= SHORT_SETTINGS:
        return scales_of(settings, modules)
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps([settings, modules]).encode(),
            capture_output=True,
            check=True,
            timeout=MATCHING_SECONDS,
        )
    except subprocess.SubprocessError:
        raise ModelError(
            f"the patterns in its adapter_config.json take over {MATCHING_SECONDS} seconds to "
            "match, or too much memory. List the modules' names in their place."
        ) from None
    if isinstance(answer := json.loads(ended.stdout), str):
        raise ModelError(answer)
    return list(answer)


def _scale_of(settings: dict[str, Any], module: str, layer: int, rank: int) -> float:
    name = module
    if _is_listed(f"{module}.weight", settings.get("target_parameters") or []):
        name = f"{module}.weight"
    elif setting := _setting_that_excludes(settings, module, layer):
        raise ModelError(
            f"it has weights for {module}, which its {setting} leaves out. Remove those weights, "
            "or correct adapter_config.json."
        )
    stated_rank = _by_pattern(settings.get("rank_pattern"), name, settings.get("r", rank))
    if stated_rank != rank:
        raise ModelError(
            f"its {module} has rank {rank}, but its r or rank_pattern says {stated_rank}. "
            "Correct adapter_config.json."
        )
    alpha = _by_pattern(settings.get("alpha_pattern"), name, settings.get("lora_alpha", 8))
    return float(alpha / rank ** (0.5 if settings.get("use_rslora") else 1))


def _newer_variants(settings: dict[str, Any]) -> list[str]:
    """A later PEFT turns a new method on as it does today's: by use_NAME or NAME_config."""
    version = tuple(map(int, re.findall(r"\d{1,9}", str(settings.get("peft_version")))[:2]))
    if version <= PEFT_VERSION:
        return []
    unknown = settings.keys() - {*FOLLOWED, *REFUSED, *HARMLESS}
    return sorted(n for n in unknown if settings[n] and re.fullmatch(r"use_\w+|\w+_config", n))


def _setting_that_excludes(settings: dict[str, Any], module: str, layer: int) -> str | None:
    if _is_listed(module, settings.get("exclude_modules") or []):
        return "exclude_modules"
    targets = settings.get("target_modules") or ["q_proj", "v_proj"]
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return None
    if not _is_listed(module, targets):
        return "target_modules"
    layers = settings.get("layers_to_transform")
    if isinstance(targets, str) or module in targets or layers in (None, []):
        return None
    if layer not in ([layers] if isinstance(layers, int) else layers):
        return "layers_to_transform"
    patterns = settings.get("layers_pattern") or "layers"
    either = patterns if isinstance(patterns, str) else "|".join(patterns)
    return None if re.match(rf"(.*\.)?({either})\.\d+\.", module) else "layers_pattern"


def _is_listed(name: str, listed: str | list[str]) -> bool:
    """A string is a regular expression, and a list has the last parts of names."""
    if isinstance(listed, str):
        return bool(re.fullmatch(listed, name))
    return any(f".{name}".endswith(f".{ending}") for ending in listed)


def _by_pattern(values: dict[str, float] | None, name: str, default: float) -> float:
    matching = (value for key, value in (values or {}).items() if _ending(key).fullmatch(name))
    return next(matching, default)


@cache  # There may be one for each module, which is more than `re` keeps.
def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


if __name__ == "__main__":
    try:
        print(json.dumps(scales_of(*json.load(sys.stdin))))
    except ModelError as refusal:
        print(json.dumps(str(refusal)))
