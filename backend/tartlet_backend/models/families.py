"""The families that run on our own layers, by the `model_type` of config.json."""

from collections.abc import Callable
from typing import Protocol

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.settings import Raw, refuse_unservable
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import (
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    lfm2,
    llama,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)


class Family(Protocol):
    """A module."""

    DEFAULTS: Raw  # What transformers assumes where config.json is silent.

    @property
    def read_config(self) -> Callable[[Raw], ModelConfig]:
        """Follows or refuses each setting that transformers acts on for the family."""

    @property
    def block(self) -> Callable[[Scope, ModelConfig, int], Block]: ...


FAMILIES: dict[str, Family] = {
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoe": granitemoe,
    "granitemoehybrid": granitemoehybrid,
    "lfm2": lfm2,
    "llama": llama,
    "mistral": mistral,
    "mixtral": mixtral,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "smollm3": smollm3,
}
# Models with a vision tower: the usual family of their text model, and whether its head is tied.
WITH_TOWERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "mistral3": ("mistral", True),
    "idefics3": ("llama", False),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "smolvlm": ("llama", False),
}


def parse_config(raw: Raw) -> ModelConfig | None:
    """None for a family of the long tail."""
    try:
        refuse_unservable(raw)
        raw = _text_settings(raw)
        if not (family := FAMILIES.get(raw["model_type"])):
            return None
        return family.read_config(family.DEFAULTS | raw)
    except KeyError as error:
        raise ModelError(f"its config.json lacks {error}.") from None
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"its config.json has a value that can't be used: {error}.") from None


def _text_settings(raw: Raw) -> Raw:
    if raw["model_type"] not in WITH_TOWERS:
        return raw
    family, tied = WITH_TOWERS[raw["model_type"]]
    text: Raw = {"model_type": family} | raw["text_config"]
    if raw["model_type"] == "gemma3":  # With the tower, transformers doesn't cap its logits.
        text["final_logit_softcapping"] = None
    return text | {"tie_word_embeddings": raw.get("tie_word_embeddings", tied)}
