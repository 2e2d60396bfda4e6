"""The shape of a model, as the layers, the kernels and the KV cache need it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tartlet_backend.checkpoint.layouts import Q8_0, Layout


class ModelError(Exception):
    """A model can't be served. The message is one line, for the user."""


class Activation(NamedTuple):
    """g * sigmoid(slope * g + cubic * g³) * (up + offset), for a gate g.

    With a limit, the gate is first cut off above it, and `up` on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = 0.0


SILU = Activation()


@dataclass(frozen=True)
class Rotary:
    dims: int  # How many of a head's numbers rotate, from the first.
    settings: dict[str, Any] = field(hash=False)  # With the names of transformers.


NO_ROTARY = Rotary(2, {"rope_type": "none"})


class AttentionConfig(NamedTuple):
    """Of one layer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # Of the scores,
    softcap: float = 0.0  # which then become softcap * tanh(score / softcap), unless it is 0.
    rotary: Rotary = NO_ROTARY
    windowed: bool = False
    has_sinks: bool = False
    head_norms: str = ""  # The heads that are normed before the rotation: "qk" or "qkv".
    # What it projects. With "qk" the keys are the values too, and with "q" it reads another's KV.
    # With "" the layer has a state instead.
    projections: str = "qkv"

    @property
    def group_size(self) -> int:
        return self.heads // self.kv_heads

    def count_heads(self, kinds: str) -> int:
        return sum(self.heads if kind == "q" else self.kv_heads for kind in kinds)


class ExpertsConfig(NamedTuple):
    total: int
    chosen: int  # For each token.
    intermediate: int
    normalised: bool = True  # The softmax is over the chosen ones, and not over all.


class Recurrence(NamedTuple):
    """Each head has a matrix S. A token decays it, adds outer(key, update), and reads query @ S.

    The update is strength * (value - key @ S) by the *delta* rule, and in Mamba 2 strength * value.
    """

    heads: int
    key_heads: int  # The heads of a group share their queries and keys.
    key_dim: int
    value_dim: int
    delta: bool

    @property
    def group_size(self) -> int:
        return self.heads // self.key_heads

    @property
    def width(self) -> int:
        return self.heads * self.value_dim

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def channels(self) -> int:
        """Of a token's queries, keys and values together."""
        return 2 * self.key_width + self.width

    @property
    def columns(self) -> tuple[int, int, int]:
        """Where these three begin."""
        if self.delta:
            return 0, self.key_width, 2 * self.key_width
        return self.width + self.key_width, self.width, 0

    @property
    def gates(self) -> int:
        """For each head: by the delta rule one for its strength, and then one for its step."""
        return self.heads * (1 + self.delta)

    @property
    def norm_group(self) -> int:
        """The outputs that are normed together."""
        return self.value_dim if self.delta else self.width // self.key_heads

    @property
    def size(self) -> int:
        return self.width * self.key_dim


class StateConfig(NamedTuple):
    """Of the layers that have a state, which are all alike."""

    layers: tuple[int, ...]
    channels: int  # Of their convolution,
    taps: int  # and the tokens that it spans.
    recurrence: Recurrence | None = None

    @property
    def matrix_size(self) -> int:
        return self.recurrence.size if self.recurrence else 0

    @property
    def size(self) -> int:
        """The numbers of one layer's state."""
        return self.matrix_size + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_rows: int
    hidden: int
    intermediate: int
    layers: int
    attention: tuple[AttentionConfig, ...]  # For each layer.
    context_length: int
    window: int | None = None
    norm_eps: float = 0.0
    norm_offset: float = 0.0  # Is added to the weights of the norms.
    activation: Activation = SILU
    experts: ExpertsConfig | None = None
    states: StateConfig | None = None
    final_norm: str = "norm"  # Its name in the checkpoint.
    embedding_scale: float = 1.0
    layer_input_width: int = 0  # Of what each layer gets from a table of its own, by the token.
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    tied_embeddings: bool = False
    layouts: frozenset[Layout] = frozenset()  # Of its quantized weights,
    rounding: Layout | None = None  # among them that of --quantize.
    biased: frozenset[str] = frozenset()  # The projections with a bias: q_proj, or conv.out_proj.
    caveats: tuple[str, ...] = ()  # Settings that transformers follows only sometimes.
    own: Mapping[str, Any] = field(default_factory=dict)  # What only its family reads, as JSON.

    @cached_property
    def attention_kinds(self) -> list[AttentionConfig]:
        return list(dict.fromkeys(layer for layer in self.attention if layer.projections))

    @property
    def state_layers(self) -> tuple[int, ...]:
        return self.states.layers if self.states else ()

    @cached_property
    def rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(layer.rotary for layer in self.attention))

    @cached_property
    def kv_layers(self) -> list[int]:
        """Those that store keys and values."""
        return [number for number, layer in enumerate(self.attention) if "k" in layer.projections]

    def kv_source(self, number: int) -> int:
        """The layer whose KV this one reads: the last one of its kind that stores any."""
        windowed = self.attention[number].windowed
        stores = (n for n in self.kv_layers if self.attention[n].windowed == windowed)
        return max(n for n in stores if n <= number)

    @property
    def kv_numbers(self) -> int:
        """For one token."""
        layers = (self.attention[number] for number in self.kv_layers)
        return sum(2 * layer.kv_heads * layer.head_dim for layer in layers)

    @property
    def table_rounding(self) -> Layout | None:
        """For embeddings and the head, which suffer most from fewer bits."""
        return self.rounding and Q8_0

    def with_attention(self, changes: Callable[[int], dict[str, Any]]) -> "ModelConfig":
        """`changes` takes a layer's number."""
        layers = (layer._replace(**changes(number)) for number, layer in enumerate(self.attention))
        return replace(self, attention=tuple(layers))

    def serving(self, length: int | None) -> "ModelConfig":
        """With the context length that the operator has chosen, if any."""
        if length and length > self.context_length:
            raise ModelError(
                f"--context-length is {length:,}, but it takes at most {self.context_length:,}."
            )
        return replace(self, context_length=length or self.context_length)


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"it has no {file.name}. Give a model in Hugging Face's format.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"its {file.name} can't be read: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"its {file.name} is not a JSON object.")
    return value
