"""A model as transformers loads it. No other module imports transformers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.settings import refuse_other_layers, refuse_unservable

# It takes queries, keys and values as [heads, rows, head_dim], a mask, and the layer's keywords.
# It gives [rows, heads, head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]
_PAGED = "tartlet"
_attend: ContextVar[Attend] = ContextVar("attend")
_auto: Any = transformers.models.auto.modeling_auto


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    if not len(query) == len(key) == 1:
        raise ModelError("its attention doesn't take the tokens as one sequence.")
    return _attend.get()(query[0], key[0], value[0], attention_mask, given)[None], None


def _mask(mask_function: Callable[..., Tensor], **given: Any) -> Tensor:
    """Pages need no mask. This stands for one, and tells who would see whom."""
    stand_in: Any = torch.zeros(1, 1, 1, 1, device=given.get("device"))
    stand_in.rule = mask_function
    return stand_in  # type: ignore[no-any-return]


transformers.AttentionInterface.register(_PAGED, _attention)
transformers.AttentionMaskInterface.register(_PAGED, _mask)
transformers.logging.set_verbosity_error()
if not sys.stderr.isatty():
    transformers.logging.disable_progress_bar()


def read_config(path: Path, family: str) -> Any:
    """The settings of the text model. It refuses what it can before any weights are there."""
    if family not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"its family is {family!r}, which transformers {transformers.__version__} doesn't "
            "know either. Tartlet never runs a model's own code. A newer transformers may help."
        )
    with explaining("transformers can't read its config.json"):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        model_class = _model_class(config)
        text = config.get_text_config()
        settings = text.to_dict()
    if not model_class or config.is_encoder_decoder:
        raise ModelError(f"its family is {family!r}, which is no causal language model.")
    refuse_other_layers(settings.get("layer_types") or [])
    refuse_unservable(settings)
    if settings.get("attn_temperature_tuning"):  # No check of a bearable length would show it.
        raise ModelError("its attn_temperature_tuning counts the rows of a batch, not positions.")
    return text


def ropes_of(text_config: Any) -> list[dict[str, Any]]:
    given = text_config.to_dict().get("rope_parameters") or {}
    return [each for each in (given, *given.values()) if isinstance(each, dict)]


class TransformersModel:
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        with explaining("transformers can't load it"):
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
            config.return_dict = config.get_text_config().return_dict = True
            module, report = _model_class(config).from_pretrained(
                path,
                config=config,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
            )
        if missing := report["missing_keys"]:
            raise ModelError(f"its checkpoint has no tensor {min(missing)}.")
        for name, stored, expected in sorted(report["mismatched_keys"])[:1]:
            raise ModelError(
                f"{name} has shape {tuple(stored)}; config.json says {tuple(expected)}."
            )
        self._unused = sorted(report["unexpected_keys"])
        digest = xxhash.xxh3_128()
        for _, tensor in sorted(module.state_dict().items()):
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        self._digest = digest.hexdigest()
        self.module: Any = module.to(device).eval().requires_grad_(False)
        self.settings: Any = module.config.get_text_config()
        with explaining("its layers can't be told from its head"):
            self.body: Any = _body(module)
        self.embeddings: nn.Module = module.get_input_embeddings()
        self._output: Any = None  # One of the body's, for `head`.

    def digest(self) -> str:
        return self._digest

    def unused(self) -> list[str]:
        return self._unused

    def use_pages(self, paged: bool) -> None:
        self.module.set_attn_implementation(_PAGED if paged else "eager")

    def run(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The input of the head, for rows of any sequences."""
        reset = _attend.set(attend)
        try:
            output = self.body(**_inputs(tokens, positions))
        finally:
            _attend.reset(reset)
        self._output = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        """A family scales or caps its logits in the whole model's pass, so that runs, bodiless."""
        self.body.forward = lambda *_, **__: self._output(last_hidden_state=hidden[None])
        try:
            zeros = hidden.new_zeros(len(hidden), dtype=torch.int64)
            logits: Tensor = self.module(**_inputs(zeros, zeros)).logits[0]
        finally:
            del self.body.forward
        return logits

    @torch.inference_mode()
    def own_logits(self, tokens: list[int], positions: list[int] | None) -> Tensor:
        """Of its plain forward pass, for one sequence. It must not `use_pages`."""
        given = _inputs(*torch.tensor([tokens, positions or tokens], device=self.module.device))
        if positions is None:
            del given["position_ids"]
        logits: Tensor = self.module(**given).logits[0]
        return logits


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """A family's code can raise anything."""
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        line = " ".join(str(error).split())[:200].rstrip(".")
        raise ModelError(f"{what}: {type(error).__name__}: {line}.") from error


def _model_class(config: Any) -> Any:
    causal = _auto.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    with_tower = _auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return with_tower or causal if config.get_text_config() is not config else causal


def _body(module: Any) -> nn.Module:
    """All of the text model but its head."""
    found = module.get_decoder()
    body = found if isinstance(found, transformers.PreTrainedModel) else module
    while body.get_output_embeddings() is not None:
        body = next(x for x in body.children() if isinstance(x, transformers.PreTrainedModel))
    return body


def _inputs(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    # Without a mask, a jump in the positions would be read as a new sequence.
    mask = torch.ones_like(tokens)[None]
    given = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask}
    return given | {"use_cache": False}
