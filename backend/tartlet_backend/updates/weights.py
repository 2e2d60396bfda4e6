"""Checks new weights beside the running model, and then puts them in its place."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.stored import StoredTensor
from tartlet_backend.checkpoint.weights import Entry, Weights, safetensors_entries, usual_name
from tartlet_backend.executor.model_executor import ModelExecutor
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.families import parse_config
from tartlet_backend.models.native import NativeDecoder
from tartlet_backend.updates.receiving import settings_in

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Original(NamedTuple):
    """What an update is held against, of the checkpoint that was loaded."""

    is_plain: bool
    ignored: frozenset[str]  # Its tensors for which the model has no place.
    biases: frozenset[str]  # A missing one would count as zero.

    @staticmethod
    def of(weights: Any) -> "Original":
        ignored = frozenset(weights.unused())
        if not isinstance(weights, Weights):  # The long tail.
            return Original(True, ignored, frozenset())
        used = (name for name, entry in weights.entries.items() if entry.name not in ignored)
        biases = frozenset(name for name in used if name.endswith("_proj.bias"))
        return Original(weights.is_plain, ignored, biases)

    def refuse_unused(self, weights: Weights) -> None:
        if names := set(weights.unused()) - self.ignored:
            cure = " Merge the adapter, or upload it by itself." * (".lora_" in "".join(names))
            raise ModelError(f"the model has no place for {min(names)}.{cure}")


class FiniteWeights(Weights):
    def __init__(self, entries: dict[str, Entry], dtype: torch.dtype) -> None:
        super().__init__(entries.items())
        self._dtype = dtype

    def open(self, name: str, *shape: int) -> StoredTensor:
        if name not in self:
            raise _missing(name)
        stored = super().open(name, *shape)

        def split(rows: int) -> Iterator[Tensor]:
            for part in stored.split(rows):
                assert isinstance(part, Tensor)
                if not torch.stack(part.aminmax()).to(self._dtype).isfinite().all():
                    raise ModelError(f"{name} holds NaN or infinity. Has the training diverged?")
                yield part

        return stored._replace(split=split)


class NativeUpdate:
    """Making it checks the whole file, and changes nothing."""

    def __init__(
        self, file: Path, executor: ModelExecutor, decoder: NativeDecoder, original: Original
    ) -> None:
        self._executor = executor
        self._decoder = decoder
        config = decoder.config
        dtype = decoder.kernels.dtype
        if not original.is_plain:
            raise ModelError(
                "it was loaded from GGUF or a quantized checkpoint. Serve the original, with "
                "--quantize if need be."
            )
        _check_config(config, settings_in(file, "config"))
        self._entries = entries = Weights(safetensors_entries([file])).entries
        if decoder.is_tied and HEAD in entries:
            _check_tied(FiniteWeights(entries, dtype), config)
            del entries[HEAD]
        elif config.tied_embeddings and not decoder.is_tied and EMBEDDINGS in entries:
            entries.setdefault(HEAD, entries[EMBEDDINGS])

        if lacking := original.biases - entries.keys():
            raise _missing(min(lacking))
        weights = FiniteWeights(entries, dtype)
        unrounded = replace(config, rounding=None, layouts=frozenset())
        trial = NativeDecoder(unrounded, weights, Kernels(unrounded, torch.device("meta"), dtype))
        original.refuse_unused(weights)
        for name, value in decoder.constants.items():
            if trial.constants[name] != value:
                raise ModelError(f"{name} has changed, and it can't while the model is served.")
        _check_room(decoder)
        self.digest = weights.digest()

    def apply(self) -> None:
        """Part by part, so that the model is never in memory twice."""
        decoder = self._decoder
        parts = decoder.read_parts(Weights(self._entries.items()))
        if decoder.kernels.name == "triton":  # CUDA graphs hold the weights' addresses.
            for name, part in parts:
                _overwrite(decoder.part(name), part)
                del part  # Before the next one is made.
            return
        # A CPU keeps matrices in the type that they came in, which may be wider now.
        was_recorded = self._executor.replay is not None
        self._executor.replay = None
        for name, part in parts:
            decoder.set_part(name, part)
        if was_recorded:
            self._executor.record()


class ModuleUpdate:
    """The same for a model of the long tail, whose tensors are those of transformers' modules."""

    def __init__(self, file: Path, decoder: Any, original: Original) -> None:
        settings_in(file, "config")  # It checks the file.
        module = decoder.model.module
        entries = dict(safetensors_entries([file]))
        weights = FiniteWeights(entries, decoder.kernels.dtype)
        self._weights = weights
        self._targets: dict[str, Tensor] = {}
        tied: dict[int, list[tuple[str, Tensor]]] = {}
        for name, tensor in module.state_dict().items():
            # Old checkpoints leave the first part out.
            names = map(usual_name, (name, name.removeprefix(f"{module.base_model_prefix}.")))
            if found := next((each for each in names if each in entries), usual_name(name)):
                tied.setdefault(tensor.data_ptr(), []).append((found, tensor))
        for (first, tensor), *others in tied.values():
            given = [name for name in (first, *dict(others)) if name in entries] or [first]
            values = [weights.read(name, *tensor.shape) for name in given]
            if not all(values[0].equal(other) for other in values[1:]):
                raise ModelError(f"{' and '.join(given)} differ, but the model has them tied.")
            self._targets[given[0]] = tensor
        original.refuse_unused(weights)
        self.digest = weights.digest()

    def apply(self) -> None:
        for name, tensor in self._targets.items():
            tensor.copy_(self._weights.read(name, *tensor.shape))


def prepare(file: Path, executor: ModelExecutor, original: Original) -> NativeUpdate | ModuleUpdate:
    decoder: Decoder = executor.decoder
    if isinstance(decoder, NativeDecoder):
        return NativeUpdate(file, executor, decoder, original)
    return ModuleUpdate(file, decoder, original)


def _missing(name: str) -> ModelError:
    return ModelError(f"they lack {name}. Send all of the model's tensors.")


def _check_config(own: ModelConfig, raw: dict[str, Any] | None) -> None:
    if raw is None:
        return
    if not (given := parse_config(raw)):
        raise ModelError(f"its config.json is of the family {raw['model_type']!r}.")
    of_serving = ("context_length", "layouts", "rounding", "caveats", "tied_embeddings")
    for name in (field.name for field in fields(own) if field.name not in of_serving):
        if getattr(given, name) != getattr(own, name):
            raise ModelError(f"its config.json differs in {name}. Serve it as a model of its own.")


def _check_room(decoder: NativeDecoder) -> None:
    """On a GPU, where the pool has most of the memory. A failure later would end the process."""
    if (device := decoder.kernels.device).type != "cuda":
        return

    def size(value: Any) -> int:
        if isinstance(value, Tensor):
            return value.nbytes
        return 0 if value is decoder.kernels else sum(map(size, _members(value)))

    torch.cuda.empty_cache()
    needed = max(size(decoder.part(name)) for name in decoder.part_names)
    if needed > (free := torch.cuda.mem_get_info(device)[0]):
        raise ModelError(
            f"its largest part takes {needed >> 20:,} MiB, and the GPU has {free >> 20:,} free "
            "for a second copy. Lower --kv-tokens."
        )


def _check_tied(weights: Weights, config: ModelConfig) -> None:
    shape = config.vocab_rows, config.hidden
    parts = (weights.open(name, *shape).split(1024) for name in (EMBEDDINGS, HEAD))
    if not all(torch.equal(*pair) for pair in zip(*parts, strict=True)):
        raise ModelError(f"{HEAD} differs from the embeddings, but the model has them tied.")


def _overwrite(old: Any, new: Any) -> None:
    """Copies each tensor within one object into its counterpart within the other."""
    if old is new:
        return
    if isinstance(old, Tensor):
        old.copy_(new)
    else:
        for pair in zip(_members(old), _members(new), strict=True):
            _overwrite(*pair)


def _members(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, list | tuple):
        return list(value)
    return list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())
