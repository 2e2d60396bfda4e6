"""What the runtime and the backend share: the gRPC messages, and how a backend is started."""

from dataclasses import dataclass

GRPC_OPTIONS = [
    # gRPC's default of 4 MB is less than a tokenizer or a large readout.
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),
]


@dataclass(frozen=True)
class BackendOptions:
    """Given to a backend process at its start. None lets the backend choose."""

    model: str
    device: str = "auto"
    dtype: str = "auto"
    kv_tokens: int | None = None
    step_tokens: int | None = None
    threads: int | None = None
