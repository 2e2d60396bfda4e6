"""A model in GGUF: its config, its tokenizer and its weights, all from the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gguf import TokenType
from tokenizers import Tokenizer

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.gguf import tokenizer as vocabulary
from tartlet_backend.checkpoint.gguf.header import Header, read_header
from tartlet_backend.checkpoint.gguf.settings import original_config
from tartlet_backend.checkpoint.gguf.weights import GgufWeights
from tartlet_backend.checkpoint.settings import ATTENTION, MLP
from tartlet_backend.loading.folder import open_tokenizer
from tartlet_backend.loading.text import describe_text
from tartlet_backend.models.families import FAMILIES
from tartlet_backend.process.panics import panics_as_value_errors
from tartlet_backend.protocol import backend_pb2 as pb

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Models end their turns with several tokens, of which a file often names only one.
_ENDINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_TEMPLATE = "tokenizer.chat_template"


class GgufModel:
    def __init__(self, path: Path) -> None:
        self._header = read_header(path)
        with _explaining("settings"):
            self.config = _read_config(self._header)

    def weights(self) -> GgufWeights:
        return GgufWeights(self._header, self.config)

    def describe_text(self, original: str | None) -> pb.ModelInfo:
        """`original` is what --tokenizer names."""
        with _explaining("tokenizer"), panics_as_value_errors():
            info = self._own_text()
            if original:
                return self._with_original(info, original)
            info.tokenizer_json = vocabulary.build_tokenizer(self._header.settings).to_str()
            return info

    def _own_text(self) -> pb.ModelInfo:
        """All but the tokenizer itself."""
        settings = self._header.settings
        tokens = vocabulary.vocabulary_of(settings)
        if not 0 < len(tokens) <= self.config.vocab_rows:
            raise ValueError(f"{len(tokens):,} tokens, for {self.config.vocab_rows:,} embeddings")

        def number(kind: str) -> int | None:
            found = settings.get(f"tokenizer.ggml.{kind}_token_id")
            return found if found is not None and 0 <= found < len(tokens) else None

        # In gpt-oss, <|end|> only ends one message of a turn.
        endings = _ENDINGS - {"<|end|>"} if self.config.family == "gpt_oss" else _ENDINGS
        added = (TokenType.CONTROL, TokenType.USER_DEFINED)
        stops = [number(kind) for kind in ("eos", "eot", "eom")]
        stops += [n for n, (token, kind) in enumerate(tokens) if kind in added and token in endings]
        named = {f"{name}_token": number(kind) for name, kind in _NAMED_TOKENS.items()}
        templates = {
            key.removeprefix(_TEMPLATE)[1:] or "default": text
            for key, text in settings.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }
        return pb.ModelInfo(
            vocab_size=len(tokens),
            stop_tokens=[token for token in dict.fromkeys(stops) if token is not None],
            bos_token=number("bos") if vocabulary.adds_bos(settings) else None,
            chat_templates=templates,
            special_tokens={name: tokens[n][0] for name, n in named.items() if n is not None},
        )

    def _with_original(self, own: pb.ModelInfo, name: str) -> pb.ModelInfo:
        """What that lacks still comes from the file."""
        try:
            info = describe_text(open_tokenizer(name, self.config.vocab_rows))
        except ModelError as error:
            raise ModelError(f"--tokenizer is {name}, but {error}") from None
        theirs = Tokenizer.from_str(info.tokenizer_json)
        added = theirs.get_added_tokens_decoder()
        for number, (token, kind) in enumerate(vocabulary.vocabulary_of(self._header.settings)):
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
        info.special_tokens.update(dict(own.special_tokens) | dict(info.special_tokens))
        return info


def _read_config(header: Header) -> ModelConfig:
    raw = original_config(header)
    family = FAMILIES[raw["model_type"]]
    config = family.read_config(family.DEFAULTS | raw)
    # As in llama.cpp, each bias in the file counts. Its converter has added Gemma's 1 to the norms.
    biased = frozenset([*ATTENTION, *MLP, "qkv_proj", "gate_up_proj"])
    return replace(config, biased=biased, norm_offset=0.0)


@contextmanager
def _explaining(part: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # Any value in the file can have the wrong type.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else repr(error)
        raise ModelError(f"its {part} can't be read ({cause:.200}). Fetch it again.") from None
