"""Copies values between guest and host as the sandbox does, by functions made once per type."""

import keyword
import operator
from array import array
from collections.abc import Callable
from dataclasses import make_dataclass
from functools import cache
from typing import Any, Protocol, Self

from tartlet.native_host.host import Host
from tartlet.native_host.wit import Shape
from tartlet_sdk import Closed, InvalidArgument


class Owner(Protocol):
    """What a handle knows of its run."""

    host: Host
    ended: bool


Convert = Callable[[Owner, Any], Any]
_NUMBERS = {"u8": "B", "u32": "I", "u64": "Q", "s64": "q", "f32": "f", "f64": "d"}


class Handle:
    """The guest's hold on a resource. It ends with a `with` block, or with the last reference."""

    def __init__(self, run: Owner, resource: Any) -> None:
        self._run = run
        self._resource = resource

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if drop := self._let_go():
            self._run.host.enter(drop)

    def __del__(self) -> None:
        if drop := self._let_go():
            self._run.host.defer(drop)

    def _let_go(self) -> Callable[[], None] | None:
        resource = self._resource
        self._resource = None
        return None if self._run.ended else getattr(resource, "drop", None)


def identifier(name: str) -> str:
    name = name.replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


def class_name(name: str) -> str:
    return name.title().replace("-", "")


@cache
def handle_class(resource: str) -> type[Handle]:
    """By the resource's full name. The bindings add its functions."""
    return type(class_name(resource.rpartition(".")[2]), (Handle,), {})


@cache
def record_class(shape: Shape) -> type:
    return make_dataclass("Record", [identifier(name) for name, _ in shape[1:]])


def to_host(shape: Shape) -> Convert:
    if shape[0] == "borrow":
        expected = handle_class(shape[1])

        def borrow(run: Owner, handle: Any) -> Any:
            if not isinstance(handle, expected) or handle._resource is None:
                raise TypeError(f"expected a handle to a {shape[1]} that has not been dropped")
            if handle._run is not run:
                error = Closed if handle._run.ended else InvalidArgument
                raise error(f"the {expected.__name__.lower()} is of another run. Make it anew.")
            return handle._resource

        return borrow
    if shape[0] == "record":
        fields = [(name, identifier(name), to_host(field)) for name, field in shape[1:]]
        return lambda run, record: {
            name: convert(run, getattr(record, attribute)) for name, attribute, convert in fields
        }
    return _copier(shape, to_host)


def to_guest(shape: Shape | None) -> Convert:
    if shape is None:
        return lambda run, value: None
    if shape[0] == "own":
        return handle_class(shape[1])
    if shape[0] == "record":
        record = record_class(shape)
        members = _copier(("tuple", *(field for _, field in shape[1:])), to_guest)
        return lambda run, value: record(*members(run, value))
    if shape[0] == "string":
        return lambda run, text: text.encode("utf-8", "replace").decode()
    return _copier(shape, to_guest)


def _copier(shape: Shape, converter: Callable[[Shape], Convert]) -> Convert:
    """For what crosses alike in both directions. An array checks the range, and rounds an f32."""
    match shape:
        case ("bool",):
            return lambda run, value: operator.index(value) != 0
        case ("string",):
            return lambda run, text: str.encode(text).decode()
        case (number,) if number in _NUMBERS:
            return lambda run, value: array(_NUMBERS[number], [value])[0]
        case ("list", ("u8",)):
            return lambda run, values: array("B", values).tobytes()
        case ("list", (number,)) if number in _NUMBERS:
            return lambda run, values: array(_NUMBERS[number], values).tolist()
        case ("list", element):
            each = converter(element)
            return lambda run, values: [each(run, value) for value in values]
        case ("option", payload):
            some = converter(payload)
            return lambda run, value: None if value is None else some(run, value)
        case ("tuple", *members):
            parts = [converter(member) for member in members]
            return lambda run, values: tuple(
                part(run, value) for part, value in zip(parts, values, strict=True)
            )
    raise NotImplementedError(f"a value of the type {shape} can't cross natively")
