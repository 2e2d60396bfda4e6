"""The settings of a GGUF file's architecture, and the shapes of its tensors."""

import math
import re
from typing import Any

import numpy as np

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.gguf.header import Header

# Each layer has one of these.
_MIXER = re.compile(r"blk\.([0-9]{1,9})\.(attn_output|ssm_out|shortconv\.out_proj)\.weight")
_NEEDED: Any = object()
# The tensors say the same, or they change no logit of a text.
_REDUNDANT = {
    "vocab_size",
    "embedding_length",
    "feed_forward_length",
    "expert_count",
    "expert_feed_forward_length",
    "attention.value_length",
    "attention.value_length_swa",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",  # See `caveats`.
    "use_parallel_residual",  # Old files of Qwen say so, wrongly.
    "pooling_type",
    "deepstack_mapping",
}


class Metadata:
    """It notes which settings were asked for, so that no other is ignored."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.architecture = architecture
        self._prefix = prefix = f"{architecture}."
        given = header.settings.items()
        self._values = {key[len(prefix) :]: value for key, value in given if key.startswith(prefix)}
        self.tensors = header.tensors
        said = (key for key, value in self._values.items() if value != 0)
        self.unread = {key for key in said if not key.startswith(("vision.", "mm."))} - _REDUNDANT
        self.layers = self._own_layers()
        self.attending = [n for n in self.layers if self.has(f"blk.{n}.attn_output")]
        if not self.attending:
            raise ModelError("none of its layers has attention, and Tartlet's pages need one.")
        self.heads = self.count("attention.head_count")
        self.head_dim = self.shape(f"blk.{self.attending[0]}.attn_output")[1] // self.heads

    def _own_layers(self) -> range:
        """After them may come layers that draft further tokens, with or without their tensors."""
        blocks = self.count("block_count")
        drafting = range(blocks - self.count("nextn_predict_layers", 0, least=0), blocks)
        if drafting.start < 1:
            raise self.unusable("nextn_predict_layers")
        numbers = {int(found[1]) for found in map(_MIXER.fullmatch, self.tensors) if found}
        own = sum(number not in drafting for number in numbers)
        if numbers and not own:
            raise ModelError("it has only the layers that draft tokens. Give the model's file.")
        if own != drafting.start:
            raise ModelError(
                f"it claims {drafting.start:,} layers, and has the tensors of {own:,}. "
                "Fetch it again."
            )
        return range(own)

    def kv_heads(self) -> int:
        """A list has a count for each layer, which is 0 for one without attention."""
        key = "attention.head_count_kv"
        counts = self.get(key, None)
        if not isinstance(counts, list):
            return int(self.count(key, self.heads))
        most = max(counts, default=0)
        expected = [most if layer in self.attending else 0 for layer in self.layers]
        if type(most) is not int or most < 1 or counts[: len(expected)] != expected:
            raise self.unusable(key)
        return most

    def get(self, key: str, default: Any = _NEEDED) -> Any:
        self.unread.discard(key)
        if key not in self._values and default is _NEEDED:
            raise ModelError(f"it lacks the setting {self._prefix}{key}. Convert it again.")
        return self._values.get(key, default)

    def count(self, key: str, default: Any = _NEEDED, least: int = 1) -> Any:
        value = self.get(key, default)
        if value is not default and not (type(value) is int and least <= value < 1 << 31):
            raise self.unusable(key)
        return value

    def real(self, key: str, default: Any = _NEEDED) -> Any:
        """Above zero. Where there is a default, zero stands for it."""
        value = self.get(key, default)
        if value is default or (value == 0 and default is not _NEEDED):
            return default
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.unusable(key)
        return float(value)

    def require(self, key: str, *known: object) -> None:
        if self.get(key, known[0]) not in known:
            raise self.unusable(key)

    def unusable(self, key: str) -> ModelError:
        return ModelError(
            f"its setting {self._prefix + key!r:.99} is {self._values[key]!r:.60}, which Tartlet "
            "can't follow. Fetch it again, or use the original checkpoint with --quantize."
        )

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors

    def shape(self, module: str) -> tuple[int, ...]:
        if not self.has(module):
            raise ModelError(f"it has no tensor {module}.weight. Fetch it again.")
        return self.tensors[f"{module}.weight"].shape

    def first_shape(self, module: str) -> tuple[int, ...] | None:
        """In the first layer that has it."""
        names = (f"blk.{layer}.{module}" for layer in self.layers)
        return next(map(self.shape, filter(self.has, names)), None)

    def factors(self, module: str, count: int) -> list[float]:
        entry = self.tensors[f"{module}.weight"]
        if (entry.dtype, entry.shape) == ("F32", (count,)):
            values = np.fromfile(entry.file, np.float32, count, offset=entry.start)
            if (values > 0).all():
                return list(map(float, values))
        raise ModelError(f"its {entry.name} is not {count} positive floats. Fetch it again.")
