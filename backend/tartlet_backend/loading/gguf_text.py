"""Gathers a GGUF file's tokenizer, chat templates and special tokens for the workers."""

from gguf import TokenType
from tokenizers import Tokenizer

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.gguf.tokenizer import (
    ENDINGS,
    Settings,
    adds_bos,
    build_tokenizer,
    vocabulary_of,
)
from tartlet_backend.loading.folder import open_tokenizer
from tartlet_backend.loading.text import describe_text, sampling_defaults
from tartlet_backend.protocol import backend_pb2 as pb

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_TEMPLATE = "tokenizer.chat_template"


def describe_gguf_text(
    settings: Settings, config: ModelConfig, original: str | None
) -> pb.ModelInfo:
    """`original` is what --tokenizer names."""
    info = _own_text(settings, config)
    if original:
        return _with_original(settings, config, info, original)
    info.tokenizer_json = build_tokenizer(settings).to_str()
    return info


def _own_text(settings: Settings, config: ModelConfig) -> pb.ModelInfo:
    """All but the tokenizer itself."""
    tokens = vocabulary_of(settings)
    if not 0 < len(tokens) <= config.vocab_rows:
        raise ValueError(f"{len(tokens):,} tokens, for {config.vocab_rows:,} embeddings")

    def number(kind: str) -> int | None:
        found = settings.get(f"tokenizer.ggml.{kind}_token_id")
        return found if found is not None and 0 <= found < len(tokens) else None

    # In gpt-oss, <|end|> only ends one message of a turn.
    endings = ENDINGS - {"<|end|>"} if config.family == "gpt_oss" else ENDINGS
    stops = [number(kind) for kind in ("eos", "eot", "eom")]
    stops += [n for n, (token, _) in enumerate(tokens) if token in endings]
    named = {f"{name}_token": number(kind) for name, kind in _NAMED_TOKENS.items()}
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": text
        for key, text in settings.items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    return pb.ModelInfo(
        vocab_size=len(tokens),
        stop_tokens=[token for token in dict.fromkeys(stops) if token is not None],
        bos_token=number("bos") if adds_bos(settings) else None,
        chat_templates=templates,
        special_tokens={name: tokens[n][0] for name, n in named.items() if n is not None},
        sampling_defaults=sampling_defaults(
            {name: settings.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        ),
    )


def _with_original(
    settings: Settings, config: ModelConfig, own: pb.ModelInfo, name: str
) -> pb.ModelInfo:
    """What that lacks still comes from the file."""
    try:
        info = describe_text(open_tokenizer(name, config.vocab_rows))
    except ModelError as error:
        raise ModelError(f"--tokenizer is {name}, but {error}") from None
    theirs = Tokenizer.from_str(info.tokenizer_json)
    added = theirs.get_added_tokens_decoder()
    for number, (token, kind) in enumerate(vocabulary_of(settings)):
        other = theirs.id_to_token(number)
        if kind == TokenType.NORMAL and other != token and number not in added:
            raise ModelError(
                f"--tokenizer is {name}, whose token {number:,} is {other!r:.40} and not "
                f"{token!r:.40}. Name the model that this file was made from."
            )
    missing = (n for n in own.stop_tokens if n not in info.stop_tokens and n < info.vocab_size)
    info.stop_tokens.extend(list(missing))
    if not info.chat_templates:
        info.chat_templates.update(own.chat_templates)
    if not info.sampling_defaults:
        info.sampling_defaults.update(own.sampling_defaults)
    info.special_tokens.update(dict(own.special_tokens) | dict(info.special_tokens))
    return info
