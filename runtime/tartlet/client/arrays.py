"""NumPy arrays and tensors, to and from the JSON that carries them.

NumPy and the SDK are imported only once there is an array, and torch never.
"""

import io
import json
import sys
from typing import TYPE_CHECKING, Any

from tartlet.errors import TartletError, invalid

if TYPE_CHECKING:
    from tartlet_sdk import Array

_KEY = "$tartlet.array"


def loads(text: str | bytes) -> Any:
    """`json.loads`, with a NumPy array for each array. For `map`'s results and `--json`."""
    if not isinstance(text, str):
        text = text.decode(json.detect_encoding(text), "surrogatepass")
    return json.loads(text, object_hook=_revive) if _KEY in text else json.loads(text)


def dumps(value: Any, **options: Any) -> str:
    """`json.dumps`, which also takes arrays, tensors and NumPy's numbers."""
    try:
        return json.dumps(value, **options)
    except TypeError:
        from tartlet_sdk import _json

        return _json.encode(value, _convert, **options)


def read_npy(data: bytes, name: str) -> "Array":
    from numpy.lib import format

    advice = "Write one array with numpy.save."
    if not data.startswith(format.MAGIC_PREFIX):
        raise invalid(f"{name} is not a .npy file. {advice}")
    file = io.BytesIO(data)
    try:
        array = format.read_array(file, allow_pickle=False)
    except Exception as error:  # Its header goes through Python's tokenizer and parser.
        if "Object arrays" in str(error):
            cause = "holds pickled objects, which are never loaded. Save an array of numbers."
            raise invalid(f"{name} {cause}") from None
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise invalid(f"{name} is damaged or cut short ({cause}). {advice}") from None
    if file.read(1):
        raise invalid(f"{name} has more after its first array. {advice}")
    try:
        return to_array(array)
    except TartletError as error:
        raise invalid(f"{name}: {error.message}") from None


def to_array(value: Any) -> "Array":
    """Only float64 is rounded."""
    import numpy as np

    from tartlet_sdk import Array

    if _is_tensor(value):
        value = _from_tensor(value)
    if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(value):
        raise invalid("an array can't be sent with its mask. Use `.filled(...)`.")
    given = np.asarray(value)
    dtype = given.dtype
    if dtype.kind == "b":
        return Array(given.tobytes(), given.shape, "bool")
    if dtype.kind in "iu":
        if dtype.kind == "u" and (largest := int(given.max(initial=0))) >= 1 << 63:
            raise invalid(
                f"an array of {dtype.name} holds {largest:,}, which int64 can't. "
                "To send its bits, use `.view('int64')`."
            )
        return Array(given.astype("<i8", copy=False).tobytes(), given.shape, "int64")
    is_exact = np.can_cast(dtype, np.float32)  # Also for bfloat16, which NumPy itself lacks.
    if not is_exact and dtype.kind != "f":
        advice = "Send `.real` and `.imag`." if dtype.kind == "c" else "Convert it, or send a list."
        raise invalid(
            f"an array of {dtype.name} can't be sent: it must hold bools, integers or real "
            f"numbers. {advice}"
        )
    with np.errstate(all="ignore"):
        floats = given.astype("<f4", copy=False)
        if not is_exact and (huge := given[np.isinf(floats) & np.isfinite(given)]).size:
            raise invalid(
                f"an array of {dtype.name} holds {huge[0]}, which float32 can't. Clip it."
            )
    return Array(floats.tobytes(), given.shape, "float32")


def _convert(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return value.item()
    elif _is_tensor(value) or (hasattr(value, "__array__") and hasattr(value, "dtype")):
        return to_array(value)
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_tensor(tensor: Any) -> Any:
    try:
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks most of these.
            tensor = tensor.float()
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise invalid(
            f"a tensor of {tensor.dtype} can't be sent ({cause}). "
            "Give a dense one of bools, integers or real numbers."
        ) from None


def _revive(members: dict[str, Any]) -> Any:
    if _KEY not in members:
        return members
    from tartlet_sdk import _json

    found = _json.revive(members)
    return found if found is members else found.__array__()
