"""Converts between Python values and `wasmtime_component_val_t`, by functions made once per type.

Such a value is 32 bytes: its kind, then a union at byte 8. It owns what it points to, so each
lowered value must be handed to Wasmtime exactly once.
"""

from array import array
from collections.abc import Callable
from ctypes import c_void_p, sizeof, string_at
from struct import Struct
from typing import Any, NamedTuple

from wasmtime import _ffi

from tartlet.errors import TartletError
from tartlet.sandbox.wasm import capi
from tartlet.sandbox.wasm.shapes import Shape

SIZE = 32
MAX_ELEMENTS = 1 << 21  # In a list from a guest: each costs the host 32 bytes.
MAX_OBJECTS = 1 << 17  # In a list of strings, which are converted one by one.
_WORDS = Struct("<B7xQQQ")
_NUMBERS = {"bool": "?", "u8": "B", "u32": "I", "u64": "Q", "s64": "q", "f32": "f", "f64": "d"}
assert sizeof(_ffi.wasmtime_component_val_t) == SIZE

_out = (c_void_p * 2)()
_resource_types: dict[str, int] = {}


class Err(NamedTuple):
    """The error case of a `result`. Any other value is the `ok` case."""

    value: Any


class Handles:
    """One store's resources, by the number that Wasmtime knows them by."""

    def __init__(self, context: int, limit: int) -> None:
        self.context = context
        self._limit = limit
        self.objects: dict[int, Any] = {}
        self._last = 0

    def add(self, value: Any) -> int:
        # The host refuses politely at the limit. This ends a guest that hoards errors and streams.
        if len(self.objects) >= 2 * self._limit:
            message = f"a guest may hold {self._limit:,} handles (--guest-handles)."
            raise TartletError("limit-exceeded", message)
        self._last = number = (self._last + 1) % (1 << 32)  # Wasmtime keeps 32 bits.
        while number in self.objects:
            self._last = number = (number + 1) % (1 << 32)
        self.objects[number] = value
        return number


Lift = Callable[[Handles, bytes, int], Any]  # Reads the value at an offset.
Lower = Callable[[Handles, Any], bytes]


def too_large(what: str) -> TartletError:
    # The last is Wasmtime's "hostcall fuel", for which its C API has no setting.
    limit = f"{MAX_ELEMENTS:,} numbers or {MAX_OBJECTS:,} strings in a list, and 128 MiB in a call"
    return TartletError("limit-exceeded", f"{what} is too large. The fixed limit is {limit}.")


def resource_type(name: str) -> int:
    return _resource_types.setdefault(name, len(_resource_types))


def lifter(shape: Shape | None) -> Lift:
    if shape is None:
        return lambda handles, data, at: None
    kind = shape[0]
    words = _WORDS.unpack_from
    if kind in _NUMBERS:
        number = Struct(f"<8x{_NUMBERS[kind]}").unpack_from
        return lambda handles, data, at: number(data, at)[0]
    if kind == "string":

        def string(handles: Handles, data: bytes, at: int) -> str:
            _, size, address, _ = words(data, at)
            return string_at(address, size).decode()

        return string
    if kind == "borrow":
        return _lift_borrow
    if kind == "list":
        return _list_lifter(shape[1])
    if kind == "option":
        payload = lifter(shape[1])
        return lambda handles, data, at: _unbox(payload, handles, words(data, at)[1])
    if kind == "result":
        ok = lifter(shape[1])
        err = lifter(shape[2])

        def result(handles: Handles, data: bytes, at: int) -> Any:
            _, is_ok, address, _ = words(data, at)  # The bytes beside the flag are garbage.
            if is_ok & 0xFF:
                return _unbox(ok, handles, address)
            return Err(_unbox(err, handles, address))

        return result
    if kind == "record":
        fields = [(name, lifter(field)) for name, field in shape[1:]]

        def record(handles: Handles, data: bytes, at: int) -> dict[str, Any]:
            _, count, address, _ = words(data, at)
            entries = string_at(address, count * (16 + SIZE))  # A name, then a value.
            return {
                name: lift(handles, entries, number * (16 + SIZE) + 16)
                for number, (name, lift) in enumerate(fields)
            }

        return record
    return lambda handles, data, at: None  # Only in functions that refuse whatever they are given.


def lowerer(shape: Shape) -> Lower:
    name = shape[0]
    pack = _WORDS.pack
    kind = getattr(
        _ffi, f"WASMTIME_COMPONENT_{'RESOURCE' if name == 'own' else name.upper()}"
    ).value
    if name in _NUMBERS:
        code = _NUMBERS[name]
        number = Struct(f"<B7x{code}{24 - Struct(code).size}x").pack
        return lambda handles, value: number(kind, value)
    if name in ("string", "enum", "variant"):  # A variant only in a case without a payload.
        return lambda handles, value: pack(kind, *_new_string(value), 0)
    if name == "own":
        type_id = resource_type(shape[1])

        def own(handles: Handles, value: Any) -> bytes:
            handle = capi.new_handle(True, handles.add(value), type_id)
            error = capi.handle_to_guest(handles.context, handle, _out)
            capi.delete_handle(handle)
            capi.check(error)
            return pack(kind, _out[0], 0, 0)

        return own
    if name == "list":
        elements = _elements_lowerer(shape[1])

        def sequence(handles: Handles, values: Any) -> bytes:
            capi.new_list(_out, len(values), elements(handles, values))
            return pack(kind, len(values), _out[1] or 0, 0)

        return sequence
    if name == "option":
        some = _boxer(shape[1])
        return lambda handles, value: pack(kind, 0 if value is None else some(handles, value), 0, 0)
    if name == "result":
        ok = _boxer(shape[1])
        err = _boxer(shape[2])
        return lambda handles, value: (
            pack(kind, 0, err(handles, value.value), 0)
            if type(value) is Err
            else pack(kind, 1, ok(handles, value), 0)
        )
    parts = [lowerer(part[1] if name == "record" else part) for part in shape[1:]]
    labels = [part[0] for part in shape[1:]] if name == "record" else None
    label = Struct("<QQ").pack

    def product(handles: Handles, values: Any) -> bytes:
        """A record or a tuple, from a tuple."""
        members = [lower(handles, value) for lower, value in zip(parts, values, strict=True)]
        if labels:
            members = [label(*_new_string(n)) + m for n, m in zip(labels, members, strict=True)]
        (capi.new_record if labels else capi.new_list)(_out, len(parts), b"".join(members))
        return pack(kind, len(parts), _out[1], 0)

    return product


def _unbox(lift: Lift, handles: Handles, address: int) -> Any:
    return lift(handles, string_at(address, SIZE), 0) if address else None


def _boxer(shape: Shape | None) -> Callable[[Handles, Any], int]:
    if shape is None:
        return lambda handles, value: 0
    lower = lowerer(shape)
    return lambda handles, value: capi.box(lower(handles, value))


def _lift_borrow(handles: Handles, data: bytes, at: int) -> Any:
    # This also ends the borrow. One that is still open when the call returns traps the guest.
    capi.check(capi.handle_from_guest(handles.context, _WORDS.unpack_from(data, at)[1], _out))
    number = capi.handle_number(_out[0])
    capi.delete_handle(_out[0])
    return handles.objects[number]


def _list_lifter(element: Shape) -> Lift:
    code = _NUMBERS.get(element[0])
    lift = lifter(element)

    def sequence(handles: Handles, data: bytes, at: int) -> Any:
        _, count, address, _ = _WORDS.unpack_from(data, at)
        if count > (MAX_ELEMENTS if code else MAX_OBJECTS):
            raise too_large(f"a list of {count:,} elements")
        elements = string_at(address, count * SIZE)
        if code == "B":
            return elements[8::SIZE]
        if code:
            numbers = memoryview(elements).cast(code)  # type: ignore[call-overload]
            return numbers[8 // numbers.itemsize :: SIZE // numbers.itemsize].tolist()
        return [lift(handles, elements, offset) for offset in range(0, count * SIZE, SIZE)]

    return sequence


def _elements_lowerer(element: Shape) -> Lower:
    code = _NUMBERS.get(element[0])
    lower = lowerer(element)
    if code is None or code == "?":
        return lambda handles, values: b"".join([lower(handles, value) for value in values])
    zero = array(code, lower(Handles(0, 0), 0))

    def numbers(handles: Handles, values: Any) -> bytes:
        elements = zero * len(values)
        elements[8 // zero.itemsize :: len(zero)] = array(code, values)
        return elements.tobytes()

    return numbers


def _new_string(text: str) -> tuple[int, int]:
    data = text.encode("utf-8", "replace")
    capi.new_bytes(_out, len(data), data)
    return len(data), _out[1] or 0
