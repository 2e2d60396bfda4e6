"""Finds out what a model is made of, by watching it read a few tokens."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tartlet_backend.checkpoint.config import AttentionConfig, ModelConfig, ModelError
from tartlet_backend.checkpoint.rotary import TRAINED
from tartlet_backend.long_tail import FAMILY
from tartlet_backend.long_tail.model import TransformersModel, explaining, ropes_of

ROWS = 7
FARTHEST_MASK = 1 << 20
# The tensors that attention may be given. The first are its sinks, and the others change nothing.
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")
_NOT_OF_THE_MODEL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype")


class Anatomy(NamedTuple):
    """`config.attention` has an entry for each call of attention, which may not be one a layer."""

    config: ModelConfig
    layers: list[nn.Module]  # Empty unless a plain residual stream runs through them,
    norm: nn.Module  # and then through this.
    linears: dict[str, tuple[nn.Module, int, int]]  # By name, with their inputs and outputs.
    needs_tokens: bool  # For more than their embeddings.


class _Call(NamedTuple):
    given: Any  # Its first argument,
    result: Any  # and its first result.


@torch.inference_mode()
def study(model: TransformersModel, settings: dict[str, Any], length: int | None) -> Anatomy:
    """`settings` are those of config.json, and `length` is the context length to serve."""
    with explaining("it fails with another attention function than its own"):
        model.use_pages(True)
        tokens = torch.arange(ROWS, device=model.module.device)
        hidden, calls, attentions = _watch(model, tokens)
        if not attentions:
            raise ModelError("its layers don't use transformers' attention interface.")
        longest = getattr(model.settings, "max_position_embeddings", None) or 2048
        windows = [_window(mask, longest, tokens.device) for *_, mask, _ in attentions]
        pairs = zip(attentions, windows, strict=True)
        attention = tuple(_attention(bool(window), *call) for call, window in pairs)
        if len(sizes := set(filter(None, windows))) > 1:
            raise ModelError(f"its layers have windows of {len(sizes)} sizes, and Tartlet has one.")
        layers, norm = _stream(model, hidden, calls)
        config = ModelConfig(
            family=FAMILY,
            vocab_rows=model.head(hidden).shape[1],
            hidden=hidden.shape[1],
            intermediate=0,
            layers=len(layers) or len(attention),
            attention=attention,
            context_length=longest,
            window=max(sizes, default=None),
            own={name: value for name, value in settings.items() if name not in _NOT_OF_THE_MODEL},
        ).serving(length)
        _refuse_longrope(model, config.context_length)

        embedded = model.embeddings(tokens[None])
        with model.embeddings.register_forward_hook(lambda *_: embedded.clone()):
            needs_tokens = not torch.equal(_watch(model, tokens.flip(0))[0], hidden)
        return Anatomy(config, layers, norm, _linears(model, calls), needs_tokens)


def first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def _watch(
    model: TransformersModel, tokens: Tensor
) -> tuple[Tensor, dict[nn.Module, list[_Call]], list[tuple[Any, ...]]]:
    """The input of the head, the calls of each module, and the arguments of each attention."""
    calls: defaultdict[nn.Module, list[_Call]] = defaultdict(list)
    attentions = []

    def note(module: nn.Module, arguments: Any, keywords: Any, result: Any) -> None:
        pair = first_of(arguments) if arguments else keywords.get("hidden_states"), first_of(result)
        calls[module].append(_Call(*pair))

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, given: Any) -> Tensor:
        attentions.append((queries, keys, values, mask, given))
        return queries.new_zeros(queries.shape[1], len(queries), values.shape[2])

    with ExitStack() as stack:
        for module in model.body.modules():
            stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
        hidden = model.run(tokens, torch.arange(ROWS, device=tokens.device), attend)
    return hidden, calls, attentions


def _attention(
    windowed: bool, queries: Tensor, keys: Tensor, values: Tensor, _: Any, given: dict[str, Any]
) -> AttentionConfig:
    """Our heads are as wide as the widest of the three, and a multiple of 8."""
    tensors = [name for name, value in given.items() if isinstance(value, Tensor)]
    if unknown := [name for name in tensors if name not in _KNOWN_TENSORS]:
        raise ModelError(f"its attention also takes a {unknown[0]}, which ours has no place for.")
    if not queries.shape[1] == keys.shape[1] == ROWS or len(keys) != len(values):
        raise ModelError("its attention doesn't have one query, key and value for each token.")
    width = max(queries.shape[2], values.shape[2])
    return AttentionConfig(
        heads=len(queries),
        kv_heads=len(keys),
        head_dim=width + -width % 8,
        scale=float(given.get("scaling") or queries.shape[2] ** -0.5),
        softcap=float(given.get("softcap") or 0),
        windowed=windowed,
        has_sinks="s_aux" in tensors,
    )


def _window(mask: Any, context_length: int, device: torch.device) -> int | None:
    """From the rule of its mask, at the far end of the context, where any window shows."""
    if not (rule := getattr(mask, "rule", None)):
        raise ModelError("its attention has no mask, or one of its own making.")
    end = min(context_length, FARTHEST_MASK)
    keys = torch.arange(end, device=device)
    queries = keys[[-1, -2, end // 2, 1]][:, None]
    allowed = rule(keys[0], keys[0], queries, keys).expand(len(queries), end)
    window = int(allowed[0].sum())
    if not torch.equal(allowed, (keys <= queries) & (keys > queries - window)):
        raise ModelError(
            "its tokens attend neither to all earlier ones nor to a sliding window of them, as in "
            "an encoder or with chunked attention."
        )
    return window if window < end else None


def _stream(
    model: TransformersModel, hidden: Tensor, calls: dict[nn.Module, list[_Call]]
) -> tuple[list[nn.Module], nn.Module]:
    """The longest list of modules in which each takes the last one's output, and the final norm."""
    shape = 1, *hidden.shape

    def only_call(module: nn.Module) -> _Call | None:
        fits = [call for call in calls[module] if getattr(call.result, "shape", None) == shape]
        return fits[0] if len(fits) == len(calls[module]) == 1 else None

    def follows(module: nn.Module, before: nn.Module) -> bool:
        call, earlier = only_call(module), only_call(before)
        return bool(call and earlier and call.given is earlier.result)

    lists = [list(x) for x in model.body.children() if isinstance(x, nn.ModuleList) and len(x)]
    chains = [x for x in lists if only_call(x[0]) and all(map(follows, x[1:], x))]
    if layers := max(chains, key=len, default=[]) if only_call(model.embeddings) else []:
        if torch.equal(calls[layers[-1]][0].result[0], hidden):
            return layers, nn.Identity()
        for norm in model.body.children():
            if follows(norm, layers[-1]) and torch.equal(calls[norm][0].result[0], hidden):
                return layers, norm
    return [], nn.Identity()


def _linears(
    model: TransformersModel, calls: dict[nn.Module, list[_Call]]
) -> dict[str, tuple[nn.Module, int, int]]:
    """Those that all rows pass through together, unlike an expert's."""
    found = {}
    for name, module in model.module.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D") and len(calls[module]) == 1:
            given, result = calls[module][0]
            has_all_rows = isinstance(given, Tensor) and given.shape[:-1].numel() == ROWS
            if has_all_rows and ".experts." not in name:
                found[name] = module, given.shape[-1], result.shape[-1]
    return found


def _refuse_longrope(model: TransformersModel, context_length: int) -> None:
    for rope in ropes_of(model.settings):
        if rope.get("rope_type") == "longrope" and context_length > rope[TRAINED]:
            raise ModelError(
                f"past {rope[TRAINED]:,} tokens transformers changes its rope for a whole batch, "
                "so one guest would change another's logits. "
                f"Give --context-length {rope[TRAINED]}."
            )
