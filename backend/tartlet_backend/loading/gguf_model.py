"""A model in GGUF: its config, its tokenizer and its weights, all from the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.gguf.header import Header, read_header
from tartlet_backend.checkpoint.gguf.settings import caveats, original_config
from tartlet_backend.checkpoint.gguf.weights import GgufWeights
from tartlet_backend.checkpoint.settings import ATTENTION, MLP
from tartlet_backend.loading.gguf_text import describe_gguf_text
from tartlet_backend.models.families import FAMILIES
from tartlet_backend.process.panics import panics_as_value_errors
from tartlet_backend.protocol import backend_pb2 as pb


class GgufModel:
    def __init__(self, path: Path) -> None:
        self._header = read_header(path)
        with _explaining("settings"):
            self.config = _read_config(self._header)

    def weights(self) -> GgufWeights:
        return GgufWeights(self._header, self.config)

    def describe_text(self, original: str | None) -> pb.ModelInfo:
        with _explaining("tokenizer"), panics_as_value_errors():
            return describe_gguf_text(self._header.settings, self.config, original)


def _read_config(header: Header) -> ModelConfig:
    raw = original_config(header)
    family = FAMILIES[raw["model_type"]]
    config = family.read_config(family.DEFAULTS | raw)
    # No setting says which of these have a bias: they have one if the file does.
    biased = frozenset([*ATTENTION, *MLP, "qkv_proj", "gate_up_proj"])
    if config.states:
        biased |= {"in_proj", "out_proj", *config.biased}
    if config.context_length >= 1 << 31:
        raise ModelError("its rope's scaling gives an impossible context length. Fetch it again.")
    noted = (*config.caveats, *caveats(header))
    # The converter has added the norms' offset to their weights.
    return replace(config, biased=biased, norm_offset=0.0, caveats=noted)


@contextmanager
def _explaining(part: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # Any value in the file can have the wrong type.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else repr(error)
        raise ModelError(f"its {part} can't be read ({cause:.200}). Fetch it again.") from None
