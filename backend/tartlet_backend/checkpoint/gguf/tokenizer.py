"""Builds a tokenizer from a GGUF file's vocabulary."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tartlet_backend.checkpoint.config import ModelError

Settings = dict[str, Any]
SPACE = "▁"
CURE = "Give --tokenizer, with the name or the folder of the original model."
# Models end their turns with several tokens, of which a file often names only one.
ENDINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_MARKS = ENDINGS | {"<|im_start|>", "<start_of_turn>"}


class PreTokenizer(NamedTuple):
    """How a text is cut before it is merged. A file has only the name of this."""

    patterns: tuple[str, ...]  # Each cuts the pieces of the one before.
    whole_words: bool = False  # A piece that is a token stays one, whatever the merges say.
    composes: bool = False  # To Unicode's NFC.
    adds_bos: bool = False  # Unless the file says.


# The patterns are those in the models' own tokenizer.json.
_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _like_gpt4(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _like_gpt4o(digits: str, ending: str = "") -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_NAMED = {
    ("gpt-2", "phi-2", "granite-docling"): PreTokenizer((_GPT2,)),
    ("mpt", "olmo"): PreTokenizer((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
        (_like_gpt4(_DIGITS),), whole_words=True, adds_bos=True
    ),
    ("smaug-bpe",): PreTokenizer((_like_gpt4(_DIGITS),), whole_words=True),
    ("dbrx",): PreTokenizer((_like_gpt4(_DIGITS),)),
    ("lfm2",): PreTokenizer((_like_gpt4(_DIGITS),), adds_bos=True),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_like_gpt4(_DIGIT),), composes=True),
    ("qwen35",): PreTokenizer((_like_gpt4(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    ("tekken", "pixtral"): PreTokenizer((_like_gpt4o(_DIGIT),), whole_words=True, adds_bos=True),
    ("gpt-4o",): PreTokenizer((_like_gpt4o(_DIGITS, f"(?i:{_ENDINGS})?"),), whole_words=True),
    ("deepseek-coder",): PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, _DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _NAMED.items() for name in names}


def vocabulary_of(settings: Settings) -> list[tuple[str, int]]:
    """Each token with its type, without the padding at the end."""
    tokens = settings["tokenizer.ggml.tokens"]
    kinds = settings.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    # Some files have the marks of turns as ordinary tokens, and Gemma 4's those of tools and
    # channels. They are special in the originals, so that no text can forge them.
    named = [settings.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos", "eot")]
    is_gemma4 = settings.get("tokenizer.ggml.model") == "gemma4"
    vocabulary = []
    for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        is_mark = token in _MARKS or (is_gemma4 and kind == TokenType.USER_DEFINED)
        is_mark |= number in named and kind == TokenType.NORMAL and len(token) > 2
        vocabulary.append((token, TokenType.CONTROL if is_mark else kind))
    while vocabulary and vocabulary[-1][0] == f"[PAD{len(vocabulary) - 1}]":
        vocabulary.pop()
    return vocabulary


def build_tokenizer(settings: Settings) -> Tokenizer:
    vocabulary = vocabulary_of(settings)
    numbers = {token: number for number, (token, _) in enumerate(vocabulary)}
    model = settings.get("tokenizer.ggml.model")
    if model == "gpt2":
        tokenizer = _byte_level(settings, numbers)
    elif model in ("llama", "gemma4"):
        tokenizer = _sentencepiece(settings, numbers, vocabulary)
    else:
        raise ModelError(f"its kind of tokenizer is {model!r:.40}, which Tartlet lacks. {CURE}")

    # Phi-3's marks swallow the white space after them, which its files don't say.
    is_phi3 = settings.get("general.architecture") == "phi3" and model == "llama"
    added = []
    for token, kind in vocabulary:
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            special = kind != TokenType.USER_DEFINED
            added.append(AddedToken(token, special=special, normalized=False, rstrip=strips))
    tokenizer.add_tokens(added)
    return tokenizer


def adds_bos(settings: Settings) -> bool:
    if (model := settings.get("tokenizer.ggml.model")) == "gemma4":
        return True  # Some of its files wrongly say no.
    usual = model == "llama"
    if cutting := PRE_TOKENIZERS.get(settings.get("tokenizer.ggml.pre", "")):
        usual = cutting.adds_bos
    return bool(settings.get("tokenizer.ggml.add_bos_token", usual))


def _byte_level(settings: Settings, numbers: dict[str, int]) -> Tokenizer:
    name = settings.get("tokenizer.ggml.pre")
    if name not in PRE_TOKENIZERS:
        what = f"Tartlet doesn't know its pre-tokenizer, {name!r:.60}"
        raise ModelError(f"{what if name else 'it names no pre-tokenizer'}. {CURE}")
    cutting = PRE_TOKENIZERS[name]
    # llama.cpp keeps whole words for both of LFM2's vocabularies. The first one's original doesn't.
    whole_words = cutting.whole_words or (name == "lfm2" and len(numbers) > 65_536)
    tokenizer = Tokenizer(models.BPE(numbers, _merges(settings), ignore_merges=whole_words))
    if settings.get("tokenizer.ggml.normalizer.nfc", cutting.composes):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in cutting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    settings: Settings, numbers: dict[str, int], vocabulary: list[tuple[str, int]]
) -> Tokenizer:
    if settings.get("tokenizer.ggml.remove_extra_whitespaces"):
        raise ModelError(f"its tokenizer removes extra white space. {CURE}")
    has_merges = settings["tokenizer.ggml.model"] == "gemma4"
    merges = _merges(settings) if has_merges else _merges_by_score(settings, numbers, vocabulary)
    unknown = next((token for token, kind in vocabulary if kind == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("tokenizer.ggml.add_space_prefix", not has_merges):
        decoding.append(decoders.Strip(" ", 1))
        if scheme := settings.get("tokenizer.ggml.metaspace.prepend_scheme"):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        else:
            encoding.insert(0, normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges(settings: Settings) -> list[tuple[str, str]]:
    """Each is two tokens with a space between them."""
    merges = settings["tokenizer.ggml.merges"]
    return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in merges]


def _merges_by_score(
    settings: Settings, numbers: dict[str, int], vocabulary: list[tuple[str, int]]
) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    scores = settings.get("tokenizer.ggml.scores") or [0.0] * len(vocabulary)
    merges = []
    for number in sorted(range(len(vocabulary)), key=lambda number: -scores[number]):
        token, kind = vocabulary[number]
        if len(token) > 1024:  # Trying each cut would take its square.
            raise ModelError(f"it has a token of {len(token):,} characters. {CURE}")
        if kind == TokenType.NORMAL:
            pairs = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
            merges += [pair for pair in pairs if pair[0] in numbers and pair[1] in numbers]
    return merges
