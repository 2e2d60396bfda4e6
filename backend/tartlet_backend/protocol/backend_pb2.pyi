from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "vocab_size", "context_length", "page_size", "pool_pages", "stop_tokens", "bos_token", "tokenizer_json", "chat_templates", "special_tokens", "device", "dtype")
    class ChatTemplatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    POOL_PAGES_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BOS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    vocab_size: int
    context_length: int
    page_size: int
    pool_pages: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    bos_token: int
    tokenizer_json: str
    chat_templates: _containers.ScalarMap[str, str]
    special_tokens: _containers.ScalarMap[str, str]
    device: str
    dtype: str
    def __init__(self, name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., page_size: _Optional[int] = ..., pool_pages: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., bos_token: _Optional[int] = ..., tokenizer_json: _Optional[str] = ..., chat_templates: _Optional[_Mapping[str, str]] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("pages", "steps", "computed_tokens")
    class Pages(_message.Message):
        __slots__ = ("total", "free", "cached", "in_use", "swapped")
        TOTAL_FIELD_NUMBER: _ClassVar[int]
        FREE_FIELD_NUMBER: _ClassVar[int]
        CACHED_FIELD_NUMBER: _ClassVar[int]
        IN_USE_FIELD_NUMBER: _ClassVar[int]
        SWAPPED_FIELD_NUMBER: _ClassVar[int]
        total: int
        free: int
        cached: int
        in_use: int
        swapped: int
        def __init__(self, total: _Optional[int] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., in_use: _Optional[int] = ..., swapped: _Optional[int] = ...) -> None: ...
    PAGES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    pages: Status.Pages
    steps: int
    computed_tokens: int
    def __init__(self, pages: _Optional[_Union[Status.Pages, _Mapping]] = ..., steps: _Optional[int] = ..., computed_tokens: _Optional[int] = ...) -> None: ...

class Commands(_message.Message):
    __slots__ = ("commands", "settled")
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    settled: int
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., settled: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("open_run", "close_run", "create", "fork", "append", "truncate", "drop", "forward", "cancel", "credit")
    OPEN_RUN_FIELD_NUMBER: _ClassVar[int]
    CLOSE_RUN_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    FORK_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    open_run: OpenRun
    close_run: int
    create: Create
    fork: Fork
    append: Append
    truncate: Truncate
    drop: int
    forward: Forward
    cancel: int
    credit: Credit
    def __init__(self, open_run: _Optional[_Union[OpenRun, _Mapping]] = ..., close_run: _Optional[int] = ..., create: _Optional[_Union[Create, _Mapping]] = ..., fork: _Optional[_Union[Fork, _Mapping]] = ..., append: _Optional[_Union[Append, _Mapping]] = ..., truncate: _Optional[_Union[Truncate, _Mapping]] = ..., drop: _Optional[int] = ..., forward: _Optional[_Union[Forward, _Mapping]] = ..., cancel: _Optional[int] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ...) -> None: ...

class OpenRun(_message.Message):
    __slots__ = ("run", "priority", "tenant")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    run: int
    priority: int
    tenant: str
    def __init__(self, run: _Optional[int] = ..., priority: _Optional[int] = ..., tenant: _Optional[str] = ...) -> None: ...

class Create(_message.Message):
    __slots__ = ("sequence", "run")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    run: int
    def __init__(self, sequence: _Optional[int] = ..., run: _Optional[int] = ...) -> None: ...

class Fork(_message.Message):
    __slots__ = ("sequence", "parent", "length")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    parent: int
    length: int
    def __init__(self, sequence: _Optional[int] = ..., parent: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Append(_message.Message):
    __slots__ = ("sequence", "tokens", "positions")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequence: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class Truncate(_message.Message):
    __slots__ = ("sequence", "length")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    length: int
    def __init__(self, sequence: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Sampler(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Forward(_message.Message):
    __slots__ = ("id", "sequence", "readouts", "sampler", "top", "entropy", "targets", "generate")
    ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    id: int
    sequence: int
    readouts: _containers.RepeatedScalarFieldContainer[int]
    sampler: Sampler
    top: int
    entropy: bool
    targets: _containers.RepeatedScalarFieldContainer[int]
    generate: Generate
    def __init__(self, id: _Optional[int] = ..., sequence: _Optional[int] = ..., readouts: _Optional[_Iterable[int]] = ..., sampler: _Optional[_Union[Sampler, _Mapping]] = ..., top: _Optional[int] = ..., entropy: _Optional[bool] = ..., targets: _Optional[_Iterable[int]] = ..., generate: _Optional[_Union[Generate, _Mapping]] = ...) -> None: ...

class Generate(_message.Message):
    __slots__ = ("max_tokens", "stop_tokens", "credit", "report_every")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    REPORT_EVERY_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    credit: int
    report_every: int
    def __init__(self, max_tokens: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., credit: _Optional[int] = ..., report_every: _Optional[int] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("id", "steps")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    id: int
    steps: int
    def __init__(self, id: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ("progress", "usage")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    usage: _containers.RepeatedCompositeFieldContainer[Usage]
    def __init__(self, progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., usage: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("id", "tokens", "logprobs", "sampled_logprobs", "top_tokens", "top_logprobs", "entropies", "target_logprobs", "cached_tokens", "done", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ENTROPIES_FIELD_NUMBER: _ClassVar[int]
    TARGET_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    sampled_logprobs: _containers.RepeatedScalarFieldContainer[float]
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    entropies: _containers.RepeatedScalarFieldContainer[float]
    target_logprobs: _containers.RepeatedScalarFieldContainer[float]
    cached_tokens: int
    done: bool
    error: Error
    def __init__(self, id: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., sampled_logprobs: _Optional[_Iterable[float]] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., entropies: _Optional[_Iterable[float]] = ..., target_logprobs: _Optional[_Iterable[float]] = ..., cached_tokens: _Optional[int] = ..., done: _Optional[bool] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("run", "computed_tokens", "cached_tokens")
    RUN_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    run: int
    computed_tokens: int
    cached_tokens: int
    def __init__(self, run: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...
