"""Gathers a model's tokenizer, chat templates and special tokens for the workers."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.folder import TextFolder
from tartlet_backend.process.panics import panics_as_value_errors
from tartlet_backend.protocol import backend_pb2 as pb

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")


def describe_text(folder: TextFolder) -> pb.ModelInfo:
    try:
        with panics_as_value_errors():
            tokenizer = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"its tokenizer.json can't be read: {error}") from None
    try:
        with panics_as_value_errors():
            return _describe(folder, tokenizer)
    except ModelError:
        raise
    except Exception as error:  # Any value in those files can have the wrong type.
        raise ModelError(
            f"its tokenizer's settings, chat templates or end tokens can't be read: {error!r}"
        ) from None


def _describe(folder: TextFolder, tokenizer: Tokenizer) -> pb.ModelInfo:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = folder.optional_json("special_tokens_map.json") | {
        name: value
        for name, value in folder.optional_json("tokenizer_config.json").items()
        if value is not None
    }
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    _add_listed(tokenizer, settings.get("added_tokens_decoder", {}))
    # Like transformers, treat the named tokens as special even where tokenizer.json does not.
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    unmarked = [
        t for t in special.values() if t not in added and tokenizer.token_to_id(t) is not None
    ]
    tokenizer.add_special_tokens([AddedToken(t, special=True, normalized=False) for t in unmarked])

    vocab_size = min(max(tokenizer.get_vocab().values()) + 1, folder.vocab_rows)
    generation = folder.optional_json("generation_config.json")
    stops = _ids(generation.get("eos_token_id"))
    of_text_model = folder.settings.get("text_config") or {}
    stops += _ids(
        folder.settings.get("eos_token_id", None if stops else of_text_model.get("eos_token_id"))
    )
    stops += _ids(tokenizer.token_to_id(special.get("eos_token", "")))
    return pb.ModelInfo(
        vocab_size=vocab_size,
        stop_tokens=[token for token in dict.fromkeys(stops) if 0 <= token < vocab_size],
        bos_token=_bos_token(tokenizer, settings, special),
        tokenizer_json=tokenizer.to_str(),
        chat_templates=_chat_templates(folder, settings.get("chat_template")),
        special_tokens=special,
        sampling_defaults=sampling_defaults(generation),
    )


def sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    """Of settings with the names that generation_config.json has."""
    given = {name: generation.get(name) for name in _SAMPLING}
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    finite = {name: value for name, value in numbers.items() if abs(value) < 1e300}
    return finite | ({"temperature": 0} if generation.get("do_sample") is False else {})


def _add_listed(tokenizer: Tokenizer, listed: dict[str, Any]) -> None:
    """Some models list added tokens in tokenizer_config.json alone."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    entries = (listed[number] for number in sorted(listed, key=int))
    missing = [entry for entry in entries if tokenizer.token_to_id(entry["content"]) is None]
    tokenizer.add_tokens(
        [AddedToken(e["content"], **{f: e[f] for f in flags if f in e}) for e in missing]
    )


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else list(value or [])


def _bos_token(
    tokenizer: Tokenizer, settings: dict[str, Any], special: dict[str, str]
) -> int | None:
    """The token that the tokenizer puts before a text. Many name a BOS token and never add it."""
    encoding = tokenizer.encode("a")
    if encoding.ids and encoding.special_tokens_mask[0]:
        return int(encoding.ids[0])
    named: int | None = tokenizer.token_to_id(special.get("bos_token", ""))
    return named if settings.get("add_bos_token") else None


def _chat_templates(folder: TextFolder, configured: object) -> dict[str, str]:
    files = {file.stem: file for file in folder.path.glob("additional_chat_templates/*.jinja")}
    if (default := folder.path / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: file.read_text("utf-8-sig") for name, file in files.items()}
    # Some models with a vision tower have it only there.
    configured = configured or folder.optional_json("chat_template.json").get("chat_template")
    if isinstance(configured, list):
        return {entry["name"]: entry["template"] for entry in configured}
    return {"default": configured} if isinstance(configured, str) else {}
