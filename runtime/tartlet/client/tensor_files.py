"""Adapters and weights on their way to a daemon: one safetensors file, never whole in memory."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tartlet import files
from tartlet.errors import invalid

CHUNK_BYTES = 1 << 20
DTYPES = {"float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}
INDEX = "model.safetensors.index.json"
_NAMED_ADAPTER = re.compile(r"(\.lora_[AB])\.[^.]+(\.weight)$")  # As `named_parameters` has it.


class Part(NamedTuple):
    dtype: str
    shape: list[int]
    size: int
    read: Callable[[], Iterator[bytes]]


class TensorFile:
    """Iterating gives its bytes, as often as need be."""

    def __init__(self, parts: dict[str, Part], metadata: dict[str, str]) -> None:
        # The widest first, for alignment, and in one order, so that equals have one digest.
        width = {"F32": 4, "I64": 8}
        self._parts = sorted(parts.items(), key=lambda x: (-width.get(x[1].dtype, 2), x[0]))
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for name, (dtype, shape, size, _) in self._parts:
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + end

    def __iter__(self) -> Iterator[bytes]:
        gathered = bytearray(self._header)
        for _, part in self._parts:
            for data in part.read():
                gathered += data
                if len(gathered) >= CHUNK_BYTES:
                    yield bytes(gathered)
                    gathered.clear()
        if gathered:
            yield bytes(gathered)


def adapter_file(source: Any, config: Any) -> TensorFile:
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        if config is None:
            config = _read_json(folder / "adapter_config.json")
        parts = _parts_in(folder / "adapter_model.safetensors")
    elif hasattr(source, "peft_config"):
        tensors, own = _of_peft_model(source)
        parts = _parts_of(tensors.items())
        config = own if config is None else config
    elif not isinstance(source, Mapping):
        kinds = "a PEFT folder, a PEFT model or a dict of tensors"
        raise invalid(f"an adapter is {kinds}, and not a {type(source).__name__}.")
    elif config is None:
        raise invalid("a dict of tensors needs its `config`: PEFT's LoraConfig, or that as a dict.")
    else:
        parts = _parts_of((_NAMED_ADAPTER.sub(r"\1\2", str(n)), x) for n, x in source.items())
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    try:
        text = json.dumps({"peft_type": "LORA"} | dict(settings), sort_keys=True, default=sorted)
    except (TypeError, ValueError) as error:
        raise invalid(f"the adapter's config is not a JSON object: {error}.") from None
    return TensorFile(parts, {"adapter_config": text})


def weights_file(source: Any) -> TensorFile:
    if isinstance(source, Mapping):
        source = source.items()
    if not isinstance(source, str | os.PathLike):
        return TensorFile(_parts_of(source), {})
    folder = Path(source).expanduser()
    names = ["model.safetensors"]
    if (folder / INDEX).exists() and not (folder / names[0]).exists():
        shards = _read_json(folder / INDEX).get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    parts = {name: part for each in names for name, part in _parts_in(folder / each).items()}
    has_config = (config := folder / "config.json").exists()
    return TensorFile(parts, {"config": json.dumps(_read_json(config))} if has_config else {})


def _of_peft_model(model: Any) -> tuple[dict[str, Any], Any]:
    active = model.active_adapters
    names = active() if callable(active) else active  # A method in transformers' own models.
    if len(names) != 1:
        raise invalid(f"the model has {len(names)} active adapters. Choose one with `set_adapter`.")
    (name,) = names
    config = model.peft_config[name]
    trains_biases = getattr(config, "bias", "none") != "none"  # The backend refuses those.
    # PEFT's own way to list them takes as long as the whole upload.
    own = re.compile(rf"(\.(?:lora_\w+|modules_to_save|trainable_\w+))\.{re.escape(name)}(?=\.|$)")
    tensors = {
        own.sub(r"\1", key).replace("_orig_mod.", ""): tensor  # torch.compile adds that.
        for key, tensor in model.named_parameters()
        if own.search(key) or (trains_biases and tensor.requires_grad and key.endswith(".bias"))
    }
    prefix = "base_model.model."
    prefixed = {prefix + key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    return prefixed, config


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := files.parse_json(files.read_text(path), str(path)), dict):
        raise invalid(f"{path} is not a JSON object.")
    return value


def _parts_in(path: Path) -> dict[str, Part]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise invalid(
            f"there is no {path}. Tartlet reads only safetensors, which `save_pretrained` writes."
        )
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # It checks the header.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise invalid(f"{path} is cut short or damaged: {error}.") from None
    header.pop("__metadata__", None)
    parts = {}
    for name, fields in header.items():
        first, end = fields["data_offsets"]
        read = partial(_read_span, path, start + first, end - first)
        parts[name] = Part(fields["dtype"], fields["shape"], end - first, read)
    return parts


def _read_span(path: Path, start: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while size:
            if not (data := file.read(min(size, CHUNK_BYTES))):
                raise invalid(f"{path} was cut short as it was read. Try again.")
            size -= len(data)
            yield data


def _parts_of(pairs: Iterable[tuple[str, Any]]) -> dict[str, Part]:
    parts = {}
    try:
        for name, tensor in pairs:
            kind = str(tensor.dtype).removeprefix("torch.")
            if kind not in DTYPES:
                raise invalid(f"{name} is {kind}, and not one of {', '.join(DTYPES)}.")
            if name in parts:
                raise invalid(f"{name} is given twice.")
            dtype, width = DTYPES[kind]
            shape = list(tensor.shape)
            parts[str(name)] = Part(dtype, shape, width * math.prod(shape), partial(_bytes, tensor))
    except (TypeError, ValueError, AttributeError):
        raise invalid("give a folder, or pairs of a name and a torch or NumPy tensor.") from None
    return parts


def _bytes(tensor: Any) -> Iterator[bytes]:
    flat = tensor.reshape(-1)
    for start in range(0, len(flat), CHUNK_BYTES):
        piece = flat[start : start + CHUNK_BYTES]
        if hasattr(piece, "detach"):  # NumPy has no bfloat16.
            piece = piece.detach().cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
        yield piece.tobytes()
