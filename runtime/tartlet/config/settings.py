"""The settings, with their defaults and their help."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from tartlet.config import values
from tartlet.config.values import matching, seconds, switch, whole
from tartlet_backend.protocol import weight_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_TENANT = "default"  # Of whoever needs no key.
T = TypeVar("T")


def _setting(default: T, parse: Callable[[Any], T], metavar: str, help: str) -> T:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Settings:
    model: tuple[str, ...] = _setting(
        (DEFAULT_MODEL,),
        values.models,
        "M",
        "a folder, a GGUF file, or on the hub OWNER/NAME or OWNER/NAME:Q4_K_M; repeatable",
    )
    quantize: str | None = _setting(
        None,
        matching("int8|int4", "int8 or int4"),
        "FORMAT",
        "int8 or int4: quantizes 16-bit weights as they load",
    )
    tokenizer: str | None = _setting(
        None,
        matching(".+", "a hub name or a folder"),
        "M",
        "for a GGUF file: the hub name or folder of the original model, to use its tokenizer",
    )
    adapter: tuple[str, ...] = _setting(
        (), values.adapters, "NAME=FOLDER", "a LoRA adapter in PEFT's format; repeatable"
    )
    adapter_rank: int | None = _setting(
        None,
        whole(0, 512),
        "N",
        "the highest rank of an uploaded adapter; by default 64 on a CPU and 16 on a GPU",
    )
    generation_defaults: bool = _setting(
        False, switch, "", "a model's own sampling defaults serve requests that leave them out"
    )
    backend: tuple[str, ...] = _setting(
        (),
        values.backends,
        "URL",
        "grpc://HOST:PORT or grpcs://, of a `tartlet backend`; repeatable",
    )
    backend_secret: str | None = _setting(
        None, matching(".+", "text"), "SECRET", "of such backends; better, TARTLET_BACKEND_SECRET"
    )
    backend_ca: str | None = _setting(
        None, matching(".+", "a path"), "FILE", "the certificates to trust for grpcs://, as PEM"
    )
    device: str = _setting(
        "auto",
        matching(r"auto|cpu|cuda(:[0-9]+)?", "auto, cpu, cuda or cuda:N"),
        "DEVICE",
        "cpu, cuda or cuda:N; auto takes the GPU if there is one",
    )
    dtype: str = _setting(
        "auto",
        matching("auto|float32|float16|bfloat16", "auto, float32, float16 or bfloat16"),
        "DTYPE",
        "float32, float16 or bfloat16; auto takes the fastest",
    )
    kernels: str = _setting(
        "auto",
        matching("auto|fast|torch", "auto, fast or torch"),
        "KERNELS",
        "fast or torch; auto takes the fast ones if they pass a check at the start",
    )
    context_length: int | None = _setting(
        None, whole(16), "N", "the longest context that is served; by default the model's own"
    )
    kv_tokens: int | None = _setting(
        None, whole(16), "N", "the size of the KV pool; by default it follows the free memory"
    )
    swap_tokens: int | None = _setting(
        None, whole(0), "N", "the size of the swap space; by default half of what is free"
    )
    states: int | None = _setting(
        None, whole(3), "N", "for a model with recurrent layers: the states that the pool holds"
    )
    prefix_cache_tokens: int | None = _setting(
        None, whole(0), "N", "the most unused tokens that stay cached; 0 turns the cache off"
    )
    array_memory: int | None = _setting(
        None,
        whole(0),
        "MIB",
        "for the arrays of all hooks; by default 2048, or less if little is free",
    )
    max_priority: int = _setting(255, whole(0, 255), "N", "higher priorities are lowered to this")
    step_tokens: int | None = _setting(
        None,
        whole(1),
        "N",
        "the most tokens in one step; by default 512 or fewer, 4096 with Triton",
    )
    threads: int | None = _setting(None, whole(1), "N", "CPU threads for the model")
    eager: bool = _setting(
        False, switch, "", "for debugging: no overlapped steps, and no recorded graphs"
    )
    workers: int = _setting(
        min(8, max(1, (os.cpu_count() or 1) // 4)), whole(1, 256), "N", "sandbox processes"
    )
    data_dir: str = _setting(
        platformdirs.user_data_dir("tartlet"),
        matching(".+", "a path"),
        "DIR",
        "holds uploads, adapters, new weights, snapshots, the store, responses and the keys",
    )
    guest_memory: int = _setting(256, whole(1, 4096), "MIB", "the memory of one guest")
    guest_cpu: float = _setting(
        30.0, seconds, "SECONDS", "how long a guest may compute without a wait"
    )
    guest_stack: int = _setting(2048, whole(64, 1 << 16), "KIB", "the stack of one guest")
    guest_tokens: int | None = _setting(
        None, whole(16), "N", "the KV that one guest holds; by default half of pool and swap space"
    )
    tenant_tokens: int | None = _setting(
        None, whole(16), "N", "the KV that all runs of a tenant hold; by default there is no limit"
    )
    # Wasmtime allows 100,000, and a guest may hold as many errors as other resources.
    guest_handles: int = _setting(
        16384, whole(16, 49_000), "N", "the resources that one guest may hold"
    )
    guest_output: int = _setting(64, whole(1), "MIB", "all that one run may emit, print and return")
    guest_children: int = _setting(
        256, whole(0), "N", "the children that run at once under one run, at any depth"
    )
    guest_depth: int = _setting(8, whole(1), "N", "the levels of children under one run")
    message_size: int = _setting(
        1024, whole(1), "KIB", "a message, a value in the store, or a child's arguments"
    )
    unread_space: int = _setting(64, whole(1), "MIB", "the messages that wait for one run")
    store_space: int = _setting(256, whole(0), "MIB", "all keys and values of a tenant's store")
    allow_fetch: tuple[str, ...] = _setting(
        (),
        values.hosts,
        "HOST[:PORT]",
        "a host, or *.DOMAIN, that guests may fetch from; repeatable",
    )
    fetch_size: int = _setting(8, whole(1, 900), "MIB", "a body that is fetched or sent")
    fetch_timeout: float = _setting(30.0, seconds, "SECONDS", "the longest that a fetch may take")
    upload_size: int = _setting(64, whole(1, 900), "MIB", "the size of an upload or a request")
    upload_space: int = _setting(1024, whole(0), "MIB", "all versions of a tenant's uploads")
    snapshot_space: int = _setting(16384, whole(0), "MIB", "all snapshots of a tenant")
    adapter_space: int = _setting(4096, whole(0), "MIB", "all versions of a tenant's adapters")
    response_space: int = _setting(
        1024, whole(0), "MIB", "a tenant's stored responses; the oldest make room for a new one"
    )
    response_ttl: float = _setting(
        30 * 86400.0, seconds, "SECONDS", "how long a response is stored"
    )
    max_runs: int = _setting(4096, whole(0), "N", "a tenant's runs at once, with their children")
    max_requests: int = _setting(8192, whole(1), "N", "a tenant's HTTP requests at once")
    buffer_space: int = _setting(
        2048, whole(1), "MIB", "the output and the unread messages of a tenant's running runs"
    )
    run_timeout: float = _setting(86400.0, seconds, "SECONDS", "the longest that a run may last")
    worker_runs: int = _setting(8192, whole(1), "N", "the runs of all tenants in one worker")
    worker_memory: int | None = _setting(
        None, whole(1), "MIB", "all guests of one worker; by default its share of half the RAM"
    )
    compile_timeout: float = _setting(300.0, seconds, "SECONDS", "for compiling a component")
    compile_memory: int = _setting(4096, whole(256), "MIB", "for compiling a component")
    hang_timeout: float = _setting(
        60.0, seconds, "SECONDS", "a backend or a worker that is silent so long is replaced"
    )
    drain_timeout: float = _setting(30.0, seconds, "SECONDS", "how long runs go on after SIGTERM")
    log_level: str | None = _setting(
        None,
        matching("info|warning|error", "info, warning or error"),
        "LEVEL",
        "info, warning or error; by default info, and warning for a private daemon",
    )
    host: str = _setting("127.0.0.1", matching(".+", "an address"), "H", "the address to listen on")
    port: int = _setting(8642, whole(0, 65535), "P", "the port to listen on; 0 picks one")
    allow_keyless: bool = _setting(
        False, switch, "", "listen beyond loopback although the data folder has no keys"
    )
    allow_host: tuple[str, ...] = _setting(
        (), values.host_names, "NAME", "another name of a daemon without keys; repeatable"
    )
    replicas: int | None = _setting(
        None, whole(1), "N", "serve from so many replicas on Ray, each with its own device"
    )
    ray_address: str | None = _setting(
        None, matching(".+", "an address"), "ADDRESS", "a Ray cluster to join, or auto"
    )
    weight: float | None = None  # Only a tenant's table sets it.
    # The config's [tenants.NAME] tables, which have no flag.
    tenants: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)

    @property
    def data_path(self) -> Path:
        return Path(self.data_dir).expanduser().absolute()

    @property
    def tenant_weight(self) -> float:
        """A tenant whose priority is capped below the usual one weighs that much less."""
        return self.weight or weight_of(min(self.max_priority, 128))

    def of(self, tenant: str) -> "Settings":
        """With that tenant's own quotas."""
        return replace(self, **self.tenants[tenant]) if tenant in self.tenants else self


REPEATABLE = ("model", "adapter", "backend", "allow_fetch", "allow_host")
# A private daemon has none of these.
LISTENING = (
    "host",
    "port",
    "allow_keyless",
    "allow_host",
    "drain_timeout",
    "replicas",
    "ray_address",
)
QUOTAS = (
    "max_runs",
    "max_requests",
    "max_priority",
    "run_timeout",
    "guest_tokens",
    "tenant_tokens",
    "buffer_space",
    "upload_space",
    "store_space",
    "snapshot_space",
    "adapter_space",
    "response_space",
    "response_ttl",
)
SETTINGS = {setting.name: setting for setting in fields(Settings) if setting.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
