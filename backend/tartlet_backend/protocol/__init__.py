"""What the runtime and the backend share: the gRPC messages, and how a backend is started."""

from dataclasses import dataclass
from enum import StrEnum

EMBEDDED = (1 << 32) - 1  # Stands among the tokens for an input embedding.
# Events of the log.
SLOW_KERNELS = "serving on the slower torch kernels"
WIDE_WEIGHTS = "some weights are not quantized"
# Ends the message of a refusal that passes by itself. It shows even after a guest has raised that.
TRY_AGAIN = "Try again when other work has ended."
# The kind of a refusal to save or share KV of older weights. The worker then computes it anew.
STALE = "stale"


def weight_of(priority: int) -> float:
    return float(2 ** ((priority - 128) / 16))


class Feature(StrEnum):
    """What some models lack. Each is worded to follow "has no"."""

    EMBEDDINGS = "input embeddings"
    RESIDUAL = "hidden states, steering or hooks within the layers"
    ATTENTION = "attention weights to read"
    RENUMBERING = "renumbering"
    FAR_POSITIONS = "positions past its context length"
    HIDING = "hiding of tokens"
    COMPACTING = "compacting"
    PICKING = "way to keep a pass's tokens but from its first on"
    JOINING = "pages to join"
    MASKS = "mask but the causal one"


class TartletError(Exception):
    """`kind` is for programs and `message` for people. `traceback` is a failed guest's."""

    def __init__(self, kind: str, message: str, traceback: str = "") -> None:
        super().__init__(kind, message, traceback)
        self.kind = kind
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}" if self.traceback else self.message

    def to_json(self) -> dict[str, str]:
        fields = {"kind": self.kind, "message": self.message}
        return fields | {"traceback": self.traceback} if self.traceback else fields


@dataclass(frozen=True)
class BackendOptions:
    """Given to a backend process at its start. None lets the backend choose."""

    model: str
    device: str = "auto"
    dtype: str = "auto"
    kv_tokens: int | None = None
    step_tokens: int | None = None
    threads: int | None = None
    adapter: tuple[str, ...] = ()  # Each is NAME=FOLDER.
    adapter_rank: int | None = None
    swap_tokens: int | None = None
    swap_dir: str | None = None
    prefix_cache_tokens: int | None = None
    eager: bool = False
    kernels: str = "auto"
    array_memory: int | None = None  # In MiB.
    context_length: int | None = None
    quantize: str | None = None
    tokenizer: str | None = None
    states: int | None = None


@dataclass(frozen=True)
class Listening:
    """Also given at its start."""

    address: str  # unix:PATH or HOST:PORT.
    folder: str  # For its files. It removes this when its parent ends.
    secret: str = ""
    tls_cert: str = ""  # Both as PEM.
    tls_key: str = ""
