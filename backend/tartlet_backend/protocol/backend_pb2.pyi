from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("path", "data", "weights_version", "file")
    PATH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    path: str
    data: bytes
    weights_version: int
    file: str
    def __init__(self, path: _Optional[str] = ..., data: _Optional[bytes] = ..., weights_version: _Optional[int] = ..., file: _Optional[str] = ...) -> None: ...

class Found(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: bool
    def __init__(self, found: _Optional[bool] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "vocab_size", "context_length", "page_size", "pool_pages", "stop_tokens", "bos_token", "tokenizer_json", "chat_templates", "special_tokens", "device", "dtype", "hidden_size", "layers", "adapters", "swap_pages", "protocol", "threads", "kernels", "heads", "unsupported", "sampling_defaults", "adapter_rank", "weights", "state_layers", "pool_states", "swap_states", "state_pages")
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
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class UnsupportedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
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
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    SWAP_PAGES_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_RANK_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STATE_LAYERS_FIELD_NUMBER: _ClassVar[int]
    POOL_STATES_FIELD_NUMBER: _ClassVar[int]
    SWAP_STATES_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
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
    hidden_size: int
    layers: int
    adapters: _containers.ScalarMap[str, str]
    swap_pages: int
    protocol: str
    threads: int
    kernels: str
    heads: int
    unsupported: _containers.ScalarMap[str, str]
    sampling_defaults: _containers.ScalarMap[str, float]
    adapter_rank: int
    weights: str
    state_layers: _containers.RepeatedScalarFieldContainer[int]
    pool_states: int
    swap_states: int
    state_pages: int
    def __init__(self, name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., page_size: _Optional[int] = ..., pool_pages: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., bos_token: _Optional[int] = ..., tokenizer_json: _Optional[str] = ..., chat_templates: _Optional[_Mapping[str, str]] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., hidden_size: _Optional[int] = ..., layers: _Optional[int] = ..., adapters: _Optional[_Mapping[str, str]] = ..., swap_pages: _Optional[int] = ..., protocol: _Optional[str] = ..., threads: _Optional[int] = ..., kernels: _Optional[str] = ..., heads: _Optional[int] = ..., unsupported: _Optional[_Mapping[str, str]] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., adapter_rank: _Optional[int] = ..., weights: _Optional[str] = ..., state_layers: _Optional[_Iterable[int]] = ..., pool_states: _Optional[int] = ..., swap_states: _Optional[int] = ..., state_pages: _Optional[int] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("check", "tenants")
    CHECK_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    check: bool
    tenants: bool
    def __init__(self, check: _Optional[bool] = ..., tenants: _Optional[bool] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("pages", "steps", "computed_tokens", "sequences", "problems", "cached_tokens", "histograms", "tenants", "weights_version", "adapters_in_use", "states")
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
    class Sequences(_message.Message):
        __slots__ = ("idle", "queued", "active")
        IDLE_FIELD_NUMBER: _ClassVar[int]
        QUEUED_FIELD_NUMBER: _ClassVar[int]
        ACTIVE_FIELD_NUMBER: _ClassVar[int]
        idle: int
        queued: int
        active: int
        def __init__(self, idle: _Optional[int] = ..., queued: _Optional[int] = ..., active: _Optional[int] = ...) -> None: ...
    class Histogram(_message.Message):
        __slots__ = ("bounds", "counts", "sum")
        BOUNDS_FIELD_NUMBER: _ClassVar[int]
        COUNTS_FIELD_NUMBER: _ClassVar[int]
        SUM_FIELD_NUMBER: _ClassVar[int]
        bounds: _containers.RepeatedScalarFieldContainer[float]
        counts: _containers.RepeatedScalarFieldContainer[int]
        sum: float
        def __init__(self, bounds: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[int]] = ..., sum: _Optional[float] = ...) -> None: ...
    class HistogramsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Histogram
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Histogram, _Mapping]] = ...) -> None: ...
    class Tenant(_message.Message):
        __slots__ = ("weight", "computed_tokens", "cached_tokens", "waited_seconds", "pages_in_use", "pages_swapped", "states_in_use", "states_swapped")
        WEIGHT_FIELD_NUMBER: _ClassVar[int]
        COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
        WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
        PAGES_IN_USE_FIELD_NUMBER: _ClassVar[int]
        PAGES_SWAPPED_FIELD_NUMBER: _ClassVar[int]
        STATES_IN_USE_FIELD_NUMBER: _ClassVar[int]
        STATES_SWAPPED_FIELD_NUMBER: _ClassVar[int]
        weight: float
        computed_tokens: int
        cached_tokens: int
        waited_seconds: float
        pages_in_use: int
        pages_swapped: int
        states_in_use: int
        states_swapped: int
        def __init__(self, weight: _Optional[float] = ..., computed_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., pages_in_use: _Optional[int] = ..., pages_swapped: _Optional[int] = ..., states_in_use: _Optional[int] = ..., states_swapped: _Optional[int] = ...) -> None: ...
    class TenantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Tenant
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Tenant, _Mapping]] = ...) -> None: ...
    PAGES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAMS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    pages: Status.Pages
    steps: int
    computed_tokens: int
    sequences: Status.Sequences
    problems: _containers.RepeatedScalarFieldContainer[str]
    cached_tokens: int
    histograms: _containers.MessageMap[str, Status.Histogram]
    tenants: _containers.MessageMap[str, Status.Tenant]
    weights_version: int
    adapters_in_use: _containers.RepeatedScalarFieldContainer[str]
    states: Status.Pages
    def __init__(self, pages: _Optional[_Union[Status.Pages, _Mapping]] = ..., steps: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., sequences: _Optional[_Union[Status.Sequences, _Mapping]] = ..., problems: _Optional[_Iterable[str]] = ..., cached_tokens: _Optional[int] = ..., histograms: _Optional[_Mapping[str, Status.Histogram]] = ..., tenants: _Optional[_Mapping[str, Status.Tenant]] = ..., weights_version: _Optional[int] = ..., adapters_in_use: _Optional[_Iterable[str]] = ..., states: _Optional[_Union[Status.Pages, _Mapping]] = ...) -> None: ...

class Commands(_message.Message):
    __slots__ = ("commands", "settled", "yielding")
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    YIELDING_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    settled: int
    yielding: bool
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., settled: _Optional[int] = ..., yielding: _Optional[bool] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("open_run", "close_run", "create", "fork", "append", "truncate", "drop", "forward", "cancel", "credit", "hide", "join", "configure", "unshare", "compute", "keep", "derive", "echo", "put_array", "recompact", "refuse_adapter")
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
    HIDE_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    CONFIGURE_FIELD_NUMBER: _ClassVar[int]
    UNSHARE_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    DERIVE_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    PUT_ARRAY_FIELD_NUMBER: _ClassVar[int]
    RECOMPACT_FIELD_NUMBER: _ClassVar[int]
    REFUSE_ADAPTER_FIELD_NUMBER: _ClassVar[int]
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
    hide: Hide
    join: Join
    configure: Configure
    unshare: Unshare
    compute: int
    keep: Keep
    derive: Derive
    echo: int
    put_array: PutArray
    recompact: Recompact
    refuse_adapter: RefuseAdapter
    def __init__(self, open_run: _Optional[_Union[OpenRun, _Mapping]] = ..., close_run: _Optional[int] = ..., create: _Optional[_Union[Create, _Mapping]] = ..., fork: _Optional[_Union[Fork, _Mapping]] = ..., append: _Optional[_Union[Append, _Mapping]] = ..., truncate: _Optional[_Union[Truncate, _Mapping]] = ..., drop: _Optional[int] = ..., forward: _Optional[_Union[Forward, _Mapping]] = ..., cancel: _Optional[int] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., hide: _Optional[_Union[Hide, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., configure: _Optional[_Union[Configure, _Mapping]] = ..., unshare: _Optional[_Union[Unshare, _Mapping]] = ..., compute: _Optional[int] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ..., derive: _Optional[_Union[Derive, _Mapping]] = ..., echo: _Optional[int] = ..., put_array: _Optional[_Union[PutArray, _Mapping]] = ..., recompact: _Optional[_Union[Recompact, _Mapping]] = ..., refuse_adapter: _Optional[_Union[RefuseAdapter, _Mapping]] = ...) -> None: ...

class OpenRun(_message.Message):
    __slots__ = ("run", "priority", "tenant", "weight", "most_pages")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    run: int
    priority: int
    tenant: str
    weight: float
    most_pages: int
    def __init__(self, run: _Optional[int] = ..., priority: _Optional[int] = ..., tenant: _Optional[str] = ..., weight: _Optional[float] = ..., most_pages: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("sequence", "tokens", "positions", "embeddings", "unseen")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    embeddings: _containers.RepeatedScalarFieldContainer[bytes]
    unseen: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, sequence: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., embeddings: _Optional[_Iterable[bytes]] = ..., unseen: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Truncate(_message.Message):
    __slots__ = ("sequence", "length")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    length: int
    def __init__(self, sequence: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Hide(_message.Message):
    __slots__ = ("sequence", "start", "stop")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    start: int
    stop: int
    def __init__(self, sequence: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("sequence", "parts")
    class Part(_message.Message):
        __slots__ = ("sequence", "page")
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        PAGE_FIELD_NUMBER: _ClassVar[int]
        sequence: int
        page: int
        def __init__(self, sequence: _Optional[int] = ..., page: _Optional[int] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    parts: _containers.RepeatedCompositeFieldContainer[Join.Part]
    def __init__(self, sequence: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[Join.Part, _Mapping]]] = ...) -> None: ...

class Configure(_message.Message):
    __slots__ = ("sequence", "priority", "prefix_cache", "variant", "grammar", "hooks", "grammar_start")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_START_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    priority: int
    prefix_cache: bool
    variant: Variant
    grammar: str
    hooks: str
    grammar_start: int
    def __init__(self, sequence: _Optional[int] = ..., priority: _Optional[int] = ..., prefix_cache: _Optional[bool] = ..., variant: _Optional[_Union[Variant, _Mapping]] = ..., grammar: _Optional[str] = ..., hooks: _Optional[str] = ..., grammar_start: _Optional[int] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data", "digest")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    digest: str
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., digest: _Optional[str] = ...) -> None: ...

class PutArray(_message.Message):
    __slots__ = ("run", "id", "array")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    run: int
    id: int
    array: Array
    def __init__(self, run: _Optional[int] = ..., id: _Optional[int] = ..., array: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class PastToken(_message.Message):
    __slots__ = ("end", "records")
    class RecordsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    END_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    end: int
    records: _containers.ScalarMap[str, bytes]
    def __init__(self, end: _Optional[int] = ..., records: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Variant(_message.Message):
    __slots__ = ("adapter", "steering")
    class SteeringEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    STEERING_FIELD_NUMBER: _ClassVar[int]
    adapter: str
    steering: _containers.ScalarMap[int, bytes]
    def __init__(self, adapter: _Optional[str] = ..., steering: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class RefuseAdapter(_message.Message):
    __slots__ = ("run", "adapter", "error")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    run: int
    adapter: str
    error: Error
    def __init__(self, run: _Optional[int] = ..., adapter: _Optional[str] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Keep(_message.Message):
    __slots__ = ("sequence", "first", "indices")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    first: int
    indices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequence: _Optional[int] = ..., first: _Optional[int] = ..., indices: _Optional[_Iterable[int]] = ...) -> None: ...

class Derive(_message.Message):
    __slots__ = ("run", "id", "parts", "weights", "tokens", "probabilities")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    run: int
    id: int
    parts: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedScalarFieldContainer[float]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, run: _Optional[int] = ..., id: _Optional[int] = ..., parts: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[float]] = ..., tokens: _Optional[_Iterable[int]] = ..., probabilities: _Optional[_Iterable[float]] = ...) -> None: ...

class Unshare(_message.Message):
    __slots__ = ("run", "name")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    run: int
    name: str
    def __init__(self, run: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("tokens", "positions", "hidden", "note", "variant", "recomputable", "compacted", "hooks", "past", "arrays", "fed")
    class FedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTABLE_FIELD_NUMBER: _ClassVar[int]
    COMPACTED_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    FED_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    hidden: _containers.RepeatedScalarFieldContainer[int]
    note: str
    variant: Variant
    recomputable: bool
    compacted: int
    hooks: str
    past: _containers.RepeatedCompositeFieldContainer[PastToken]
    arrays: _containers.RepeatedCompositeFieldContainer[Array]
    fed: _containers.ScalarMap[int, bytes]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., hidden: _Optional[_Iterable[int]] = ..., note: _Optional[str] = ..., variant: _Optional[_Union[Variant, _Mapping]] = ..., recomputable: _Optional[bool] = ..., compacted: _Optional[int] = ..., hooks: _Optional[str] = ..., past: _Optional[_Iterable[_Union[PastToken, _Mapping]]] = ..., arrays: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., fed: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Compact(_message.Message):
    __slots__ = ("keep", "state")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    keep: _containers.RepeatedScalarFieldContainer[int]
    state: State
    def __init__(self, keep: _Optional[_Iterable[int]] = ..., state: _Optional[_Union[State, _Mapping]] = ...) -> None: ...

class Recompact(_message.Message):
    __slots__ = ("sequence", "compact")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    COMPACT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    compact: Compact
    def __init__(self, sequence: _Optional[int] = ..., compact: _Optional[_Union[Compact, _Mapping]] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("path", "space", "state", "name")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SPACE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    path: str
    space: int
    state: State
    name: str
    def __init__(self, path: _Optional[str] = ..., space: _Optional[int] = ..., state: _Optional[_Union[State, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("path", "expect", "name")
    PATH_FIELD_NUMBER: _ClassVar[int]
    EXPECT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    path: str
    expect: State
    name: str
    def __init__(self, path: _Optional[str] = ..., expect: _Optional[_Union[State, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("name", "seconds", "state", "most_pages")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    MOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    seconds: float
    state: State
    most_pages: int
    def __init__(self, name: _Optional[str] = ..., seconds: _Optional[float] = ..., state: _Optional[_Union[State, _Mapping]] = ..., most_pages: _Optional[int] = ...) -> None: ...

class Sampler(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "shaping")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHAPING_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    shaping: Shaping
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., shaping: _Optional[_Union[Shaping, _Mapping]] = ...) -> None: ...

class Shaping(_message.Message):
    __slots__ = ("repetition_penalty", "frequency_penalty", "presence_penalty", "bias_tokens", "biases", "allowed", "banned", "min_tokens", "count_from")
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BIAS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    BANNED_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FROM_FIELD_NUMBER: _ClassVar[int]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    bias_tokens: _containers.RepeatedScalarFieldContainer[int]
    biases: _containers.RepeatedScalarFieldContainer[float]
    allowed: _containers.RepeatedScalarFieldContainer[int]
    banned: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    count_from: int
    def __init__(self, repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., bias_tokens: _Optional[_Iterable[int]] = ..., biases: _Optional[_Iterable[float]] = ..., allowed: _Optional[_Iterable[int]] = ..., banned: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., count_from: _Optional[int] = ...) -> None: ...

class Probes(_message.Message):
    __slots__ = ("logits", "hidden", "attention", "distributions", "attention_layers")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_LAYERS_FIELD_NUMBER: _ClassVar[int]
    logits: bool
    hidden: _containers.RepeatedScalarFieldContainer[int]
    attention: bool
    distributions: _containers.RepeatedScalarFieldContainer[int]
    attention_layers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, logits: _Optional[bool] = ..., hidden: _Optional[_Iterable[int]] = ..., attention: _Optional[bool] = ..., distributions: _Optional[_Iterable[int]] = ..., attention_layers: _Optional[_Iterable[int]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("run", "distribution")
    RUN_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    run: int
    distribution: int
    def __init__(self, run: _Optional[int] = ..., distribution: _Optional[int] = ...) -> None: ...

class Forward(_message.Message):
    __slots__ = ("id", "sequence", "readouts", "sampler", "top", "entropy", "targets", "generate", "compact", "save", "load", "share", "take", "probes", "grammar", "query", "compacted", "past", "without_logits_hooks")
    ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    COMPACT_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    COMPACTED_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_LOGITS_HOOKS_FIELD_NUMBER: _ClassVar[int]
    id: int
    sequence: int
    readouts: _containers.RepeatedScalarFieldContainer[int]
    sampler: Sampler
    top: int
    entropy: bool
    targets: _containers.RepeatedScalarFieldContainer[int]
    generate: Generate
    compact: Compact
    save: Save
    load: Load
    share: Share
    take: str
    probes: Probes
    grammar: str
    query: Query
    compacted: int
    past: _containers.RepeatedCompositeFieldContainer[PastToken]
    without_logits_hooks: bool
    def __init__(self, id: _Optional[int] = ..., sequence: _Optional[int] = ..., readouts: _Optional[_Iterable[int]] = ..., sampler: _Optional[_Union[Sampler, _Mapping]] = ..., top: _Optional[int] = ..., entropy: _Optional[bool] = ..., targets: _Optional[_Iterable[int]] = ..., generate: _Optional[_Union[Generate, _Mapping]] = ..., compact: _Optional[_Union[Compact, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., take: _Optional[str] = ..., probes: _Optional[_Union[Probes, _Mapping]] = ..., grammar: _Optional[str] = ..., query: _Optional[_Union[Query, _Mapping]] = ..., compacted: _Optional[int] = ..., past: _Optional[_Iterable[_Union[PastToken, _Mapping]]] = ..., without_logits_hooks: _Optional[bool] = ...) -> None: ...

class Generate(_message.Message):
    __slots__ = ("max_tokens", "stop_tokens", "credit", "report_every", "begun")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    REPORT_EVERY_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    credit: int
    report_every: int
    begun: int
    def __init__(self, max_tokens: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., credit: _Optional[int] = ..., report_every: _Optional[int] = ..., begun: _Optional[int] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("id", "steps")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    id: int
    steps: int
    def __init__(self, id: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ("progress", "usage", "echoes", "busy", "weights_version")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    ECHOES_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    usage: _containers.RepeatedCompositeFieldContainer[Usage]
    echoes: _containers.RepeatedScalarFieldContainer[int]
    busy: bool
    weights_version: int
    def __init__(self, progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., usage: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., echoes: _Optional[_Iterable[int]] = ..., busy: _Optional[bool] = ..., weights_version: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("id", "tokens", "logprobs", "sampled_logprobs", "top_tokens", "top_logprobs", "entropies", "target_logprobs", "cached_tokens", "done", "error", "state", "starts", "visible", "logits", "hidden", "attention", "hooked_target_logprobs", "effects", "stopped_by")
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
    STATE_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    VISIBLE_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    HOOKED_TARGET_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    STOPPED_BY_FIELD_NUMBER: _ClassVar[int]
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
    state: State
    starts: _containers.RepeatedScalarFieldContainer[int]
    visible: _containers.RepeatedScalarFieldContainer[int]
    logits: _containers.RepeatedScalarFieldContainer[bytes]
    hidden: _containers.RepeatedScalarFieldContainer[bytes]
    attention: _containers.RepeatedScalarFieldContainer[bytes]
    hooked_target_logprobs: _containers.RepeatedScalarFieldContainer[float]
    effects: _containers.RepeatedCompositeFieldContainer[Effects]
    stopped_by: str
    def __init__(self, id: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., sampled_logprobs: _Optional[_Iterable[float]] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., entropies: _Optional[_Iterable[float]] = ..., target_logprobs: _Optional[_Iterable[float]] = ..., cached_tokens: _Optional[int] = ..., done: _Optional[bool] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., state: _Optional[_Union[State, _Mapping]] = ..., starts: _Optional[_Iterable[int]] = ..., visible: _Optional[_Iterable[int]] = ..., logits: _Optional[_Iterable[bytes]] = ..., hidden: _Optional[_Iterable[bytes]] = ..., attention: _Optional[_Iterable[bytes]] = ..., hooked_target_logprobs: _Optional[_Iterable[float]] = ..., effects: _Optional[_Iterable[_Union[Effects, _Mapping]]] = ..., stopped_by: _Optional[str] = ...) -> None: ...

class Effects(_message.Message):
    __slots__ = ("records", "fed")
    class RecordsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    FED_FIELD_NUMBER: _ClassVar[int]
    records: _containers.ScalarMap[str, bytes]
    fed: bool
    def __init__(self, records: _Optional[_Mapping[str, bytes]] = ..., fed: _Optional[bool] = ...) -> None: ...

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
