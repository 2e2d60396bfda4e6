"""What an inferlet imports. The names below are public; all other submodules are private."""

from tartlet_sdk import xp
from tartlet_sdk._children import Child, Inferlet, spawn
from tartlet_sdk._context import Context
from tartlet_sdk._errors import (
    BackendLost,
    Busy,
    Cancelled,
    Closed,
    ContextFull,
    Damaged,
    Denied,
    InvalidArgument,
    LimitExceeded,
    NotFound,
    OutOfMemory,
    TartletError,
    Timeout,
    Unreachable,
)
from tartlet_sdk._fetch import Response, fetch
from tartlet_sdk._grammar import Grammar
from tartlet_sdk._hook import Hook
from tartlet_sdk._messages import emit, receive
from tartlet_sdk._model import Model, Tokenizer
from tartlet_sdk._pass import Pass, Result
from tartlet_sdk._readout import Distribution, Readout
from tartlet_sdk._reply import Reply, Step, ToolCall
from tartlet_sdk._sampler import Sampler
from tartlet_sdk._sequence import Page, Sequence
from tartlet_sdk._store import store
from tartlet_sdk._stream import Stream
from tartlet_sdk._topics import Subscription, publish, subscribe
from tartlet_sdk._values import Array

__all__ = [
    "Array",
    "BackendLost",
    "Busy",
    "Cancelled",
    "Child",
    "Closed",
    "Context",
    "ContextFull",
    "Damaged",
    "Denied",
    "Distribution",
    "Grammar",
    "Hook",
    "Inferlet",
    "InvalidArgument",
    "LimitExceeded",
    "Model",
    "NotFound",
    "OutOfMemory",
    "Page",
    "Pass",
    "Readout",
    "Reply",
    "Response",
    "Result",
    "Sampler",
    "Sequence",
    "Step",
    "Stream",
    "Subscription",
    "TartletError",
    "Timeout",
    "Tokenizer",
    "ToolCall",
    "Unreachable",
    "emit",
    "fetch",
    "publish",
    "receive",
    "spawn",
    "store",
    "subscribe",
    "xp",
]

for _name in __all__:  # So that tracebacks and help() show the public name.
    globals()[_name].__module__ = __name__
