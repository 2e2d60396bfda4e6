"""Writes and reads snapshots of one model's KV. This runs in threads, beside the engine."""

import json
import re
import reprlib
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tartlet_backend.checkpoint.config import SILU, ModelConfig, Rotary
from tartlet_backend.checkpoint.rotary import uses_long_factors
from tartlet_backend.graph.types import ModelSizes
from tartlet_backend.kv.store import Saved
from tartlet_backend.protocol import EMBEDDED, TartletError, snapshot
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.snapshots import hooks
from tartlet_backend.snapshots.spool import Spool

# With SiLU, the first part of a fingerprint says all about these.
_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_KINDS = ("keys", "values")
_DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.bool: "BOOL",
}


def fingerprint(config: ModelConfig, weights: str, dtype: torch.dtype) -> dict[str, str]:
    """All that KV depends on. Stored snapshots hold it, so its derivation must not change."""
    first = config.attention[0]
    shape = [first.heads, first.kv_heads, first.head_dim, config.layers, config.norm_eps]
    windowed = [number for number, layer in enumerate(config.attention) if layer.windowed]
    parts: list[Any] = [shape, _rope(first.rotary, config), config.window, windowed]
    if config.family not in _FIRST_FAMILIES or config.activation != SILU:
        layers = [
            [x.heads, x.kv_heads, x.head_dim, x.scale, x.softcap, x.projections, x.rotary.dims]
            for x in config.attention
        ]
        ropes = [_rope(layer.rotary, config) for layer in config.attention]
        parts += [config.family, layers, ropes, config.activation, config.experts]
        parts += [config.embedding_scale, config.own]
    if config.states:
        parts.append(config.states)
    formats = ", ".join(sorted({layout.name for layout in config.layouts}))
    return ({"format": formats} if formats else {}) | {
        "weights": weights,
        "config": xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode()),
        "dtype": str(dtype).removeprefix("torch."),
    }


def _rope(rotary: Rotary, config: ModelConfig) -> dict[str, Any]:
    rope = {name: value for name, value in rotary.settings.items() if name != "type"}
    if rope["rope_type"] == "default":
        rope = {"rope_theta": rope["rope_theta"]}
    if uses_long_factors(rotary, config.context_length):
        rope["long"] = 1
    return {k: float(v) if isinstance(v, int) else v for k, v in rope.items()}


class SnapshotFiles:
    def __init__(
        self,
        info: pb.ModelInfo,
        config: ModelConfig,
        weights: str,
        dtype: torch.dtype,
        adapters: dict[str, str],
        spool: Spool,
    ) -> None:
        """`weights` is a digest, and `adapters` has one for each name."""
        self._adapters = adapters
        self._spool = spool
        self._info = info
        self._config = config
        self._dtype = dtype
        self._fingerprint = fingerprint(config, weights, dtype)

    def set_weights(self, digest: str) -> None:
        self._fingerprint["weights"] = digest

    def save(self, order: pb.Save, data: Saved) -> None:
        state = order.state
        path = self._spool.locate(order.path)
        visible = torch.ones(len(state.tokens), dtype=torch.bool)
        for start, stop in zip(state.hidden[::2], state.hidden[1::2], strict=True):
            visible[start:stop] = False
        of_hooks, arrays = hooks.write(state)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        for number, halves in zip(self._config.kv_layers, data.kv, strict=True):
            pairs = zip(_KINDS, halves.cpu(), strict=True)
            tensors |= {f"layers.{number}.{kind}": half for kind, half in pairs}
        if data.state_index:
            by_layer = zip(self._config.state_layers, data.state.cpu(), strict=True)
            tensors |= {f"layers.{number}.state": state for number, state in by_layer}
            tensors["state_index"] = torch.tensor([data.state_index])
        tensors["visible"] = visible
        tensors["tokens"] = torch.tensor(state.tokens[:], dtype=torch.int64)
        tensors["positions"] = torch.tensor(state.positions[:], dtype=torch.int64)
        metadata = of_hooks | {
            "tartlet_snapshot": str(snapshot.FORMAT),
            "model": self._info.name,
            "fingerprint": json.dumps(self._fingerprint_with(state.variant)),
            "note": state.note,
        }
        if state.recomputable:
            metadata["plain"] = "true"  # The format's name for it.
        if state.compacted:
            metadata["compacted"] = str(state.compacted)
        if state.variant.adapter or state.variant.steering:
            vectors = {
                n: np.frombuffer(v, np.float32).tolist() for n, v in state.variant.steering.items()
            }
            metadata["variant"] = json.dumps(
                {"adapter": state.variant.adapter, "steering": vectors}
            )
        entries = {
            name: snapshot.Entry(
                _DTYPES[x.dtype], list(x.shape), x.flatten().view(torch.uint8).numpy().data
            )
            for name, x in tensors.items()
        }
        metadata["checksum"] = snapshot.checksum(metadata, entries)
        # An eighth of the header is left to the list of tensors.
        if len(json.dumps(metadata, ensure_ascii=False).encode()) > snapshot.MAX_HEADER * 7 // 8:
            raise TartletError("limit-exceeded", "a snapshot's note and hooks are too long.")
        size = sum(x.nbytes for x in tensors.values()) + len(state.note) + len(state.hooks)
        snapshot.check_space(path, size, order.space)
        with snapshot.replacing(path, order.name) as partial:
            try:
                save_file(tensors, partial, metadata)
            except SafetensorError as error:
                raise OSError(None, str(error)) from None

    def load(self, order: pb.Load) -> tuple[pb.State, Saved]:
        name = order.name
        config = self._config
        metadata, entries = snapshot.read(self._spool.locate(order.path), name)

        def tensor(key: str, dtype: torch.dtype, *shape: int) -> Tensor:
            if not (entry := entries.pop(key, None)):
                raise snapshot.damaged(name, f"it lacks the tensor {key}")
            size = int(np.prod(shape)) * dtype.itemsize
            if (entry.dtype, entry.shape, len(entry.data)) != (_DTYPES[dtype], list(shape), size):
                raise snapshot.damaged(name, f"its {key} have the wrong shape")
            if not size:
                return torch.empty(shape, dtype=dtype)
            return torch.frombuffer(entry.data, dtype=dtype).view(shape)

        variant = self._read_variant(name, metadata)
        self._check_fingerprint(name, metadata, variant)
        if (length := len(entries["tokens"].data) // 8) > snapshot.MAX_LENGTH:
            raise snapshot.damaged(name, f"it has over {snapshot.MAX_LENGTH:,} tokens")
        tokens, positions = (
            tensor(key, torch.int64, length).tolist() for key in ("tokens", "positions")
        )
        visible = tensor("visible", torch.bool, length).view(torch.uint8).numpy() != 0
        count = int(visible.sum())
        shapes = {n: (count, x.kv_heads, x.head_dim) for n, x in enumerate(config.attention)}
        data: list[Any]
        if int(metadata["tartlet_snapshot"]) < 2:
            halves = (tensor(kind, self._dtype, config.layers, *shapes[0]) for kind in _KINDS)
            data = list(zip(*halves, strict=True))
        else:
            data = [
                [tensor(f"layers.{number}.{kind}", self._dtype, *shapes[number]) for kind in _KINDS]
                for number in config.kv_layers
            ]
        saved = Saved(data)
        if config.states and "state_index" in entries:
            size = config.states.size
            states = [tensor(f"layers.{n}.state", torch.float32, size) for n in config.state_layers]
            saved = Saved(data, torch.stack(states), int(tensor("state_index", torch.int64, 1)))
            if not 0 < saved.state_index < length:
                raise snapshot.damaged(name, "its state lies outside its tokens")
        if config.states and count < length:
            raise snapshot.damaged(name, "it has hidden tokens, which this model can't have")
        if not all(0 <= token < self._info.vocab_size or token == EMBEDDED for token in tokens):
            raise snapshot.damaged(name, "it has a token outside the vocabulary")
        if not all(0 <= position < 1 << 31 for position in positions):
            raise snapshot.damaged(name, "it has a position out of range")
        if not re.fullmatch("[0-9]{1,18}", compacted := metadata.get("compacted", "0")):
            raise snapshot.damaged(name, "its count of compacted tokens can't be read")
        if count > config.context_length:
            counts = f"{count:,} tokens, but {self._info.name} takes {config.context_length:,}"
            raise TartletError("context-full", f"snapshot {name!r} has {counts}.")
        if order.HasField("expect"):
            _check_prefix(name, tokens, order.expect.tokens[:])
        hidden = np.flatnonzero(np.diff(visible, prepend=True, append=True)).tolist()
        in_order = not hidden and positions == list(range(length)) and EMBEDDED not in tokens
        state = pb.State(
            recomputable=in_order and metadata.get("plain") == "true",
            tokens=tokens,
            positions=positions,
            hidden=hidden,
            note=metadata["note"],
            variant=variant,
            compacted=int(compacted),
        )
        hooks.read(name, metadata, entries, ModelSizes.of(self._info), state)
        if entries:
            unknown = reprlib.repr(min(entries))
            raise snapshot.damaged(name, f"this model has no place for its tensor {unknown}")
        return state, saved

    def end_load(self, order: pb.Load) -> None:
        self._spool.discard(order.path)

    def _fingerprint_with(self, variant: pb.Variant) -> dict[str, str]:
        parts = self._fingerprint.copy()
        if variant.adapter:
            parts["adapter"] = self._adapter_digest(variant.adapter) or "not served"
        if variant.steering:
            vectors = (b"%d:%s" % pair for pair in sorted(variant.steering.items()))
            parts["steering"] = xxhash.xxh3_128_hexdigest(b"".join(vectors))
        return parts

    def _adapter_digest(self, name: str) -> str | None:
        """An upload has it in its name. The worker asks the daemon whether the tenant has that."""
        return name.partition("@")[2] or self._adapters.get(name)

    def _read_variant(self, name: str, metadata: dict[str, str]) -> pb.Variant:
        try:
            given = json.loads(metadata.get("variant", '{"adapter": "", "steering": {}}'))
            vectors = {
                int(n): np.array(v, np.float32).tobytes() for n, v in given["steering"].items()
            }
            variant = pb.Variant(adapter=given["adapter"], steering=vectors)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise snapshot.damaged(name, "its adapter or steering can't be read") from None
        # What doesn't fit is left out, and so shows in the fingerprint.
        for layer, vector in vectors.items():
            if len(vector) != 4 * self._config.hidden or layer >= self._config.layers:
                del variant.steering[layer]
        return variant

    def _check_fingerprint(self, name: str, metadata: dict[str, str], variant: pb.Variant) -> None:
        try:
            theirs = dict(json.loads(metadata["fingerprint"]))
            ours = self._fingerprint_with(variant)
        except (ValueError, TypeError, RecursionError):
            raise snapshot.damaged(name, "its fingerprint can't be read") from None
        differing = [str(part) for part in ours | theirs if ours.get(part) != theirs.get(part)]
        if variant.adapter and not self._adapter_digest(variant.adapter) and not differing:
            differing = ["adapter"]
        if differing:
            parts = " and ".join("quantization" if x == "format" else x for x in differing)
            raise TartletError(
                "invalid-argument",
                f"snapshot {name!r} doesn't fit {self._info.name} in {_precision(ours)}: its "
                f"fingerprint differs in {parts}. It was saved with "
                f"{metadata['model']} in {_precision(theirs)}: serve that, or compute it anew.",
            )


def _precision(fingerprint: dict[str, str]) -> str:
    quantized = f" with weights in {fingerprint['format']}" if "format" in fingerprint else ""
    return f"{fingerprint.get('dtype')}{quantized}"


def _check_prefix(name: str, tokens: list[int], expected: list[int]) -> None:
    if tokens != expected[: len(tokens)]:
        pairs = enumerate(zip(tokens, expected, strict=False))
        index = next((index for index, (a, b) in pairs if a != b), len(expected))
        message = f"snapshot {name!r} is not a prefix of `expect`: they part at index {index:,}."
        raise TartletError("invalid-argument", message)
