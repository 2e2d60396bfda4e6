"""Tokenizers from GGUF vocabularies, against llama.cpp's expected tokens and against originals."""

import json
import random
import unicodedata
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

import ggufs
import reference
from tartlet.text.codec import Codec
from tartlet_backend.checkpoint.gguf.header import read_header
from tartlet_backend.checkpoint.gguf.tokenizer import PRE_TOKENIZERS, adds_bos, build_tokenizer
from tartlet_backend.loading.folder import open_tokenizer
from tartlet_backend.loading.gguf_text import describe_gguf_text

PIECES = [
    *("Hello", " world's", " DON'T", "naïve café", "e\u0301", " Привет, мир", "Γειά", "שלום"),
    *("مرحبا بالعالم", "नमस्ते दुनिया", "สวัสดี", "你好，世界。", "こんにちは", "안녕하세요"),  # noqa: RUF001
    *("👩‍👩‍👧", "🇫🇷", "🙂", "½²", "3.14159", " 1234567", "def f(x):\n\treturn x**2", "};//"),
    *(" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\0", "<|im_end|>", "<|endoftext|>"),
]


@pytest.mark.parametrize(
    "name",
    [
        *("gpt-2", "llama-bpe", "qwen2", "qwen35", "starcoder", "refact", "mpt", "deepseek-coder"),
        *("llama-spm", "phi-3", "gemma-4"),
    ],
)
def test_the_tokens_are_those_that_llama_cpp_expects(name):
    file = ggufs.source() / f"models/ggml-vocab-{name}.gguf"
    settings = read_header(file).settings
    tokenizer = build_tokenizer(settings)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(expected) > 40
    for text, line in zip(texts[: len(expected)], expected, strict=True):
        # Unlike Qwen's own tokenizer, llama.cpp doesn't compose accents.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text).ids == list(map(int, line.split())), text
    assert adds_bos(settings) == (
        name in ("llama-bpe", "llama-spm", "phi-3", "gemma-4", "deepseek-coder")
    )
    if name in ("llama-spm", "starcoder"):
        codec = Codec(tokenizer.to_str(), tokenizer.get_vocab_size())
        assert all(codec.decode(codec.encode(text, special=False)) == text for text in texts)


@pytest.mark.parametrize(
    ("name", "cutting"), [(reference.SMOL, "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_the_tokens_are_those_of_the_original(name, cutting):
    file = open_tokenizer(name, 0).path / "tokenizer.json"
    original = Tokenizer.from_file(str(file))
    tokens = list(map(original.id_to_token, range(original.get_vocab_size())))
    added = original.get_added_tokens_decoder()
    merges = json.loads(original.to_str())["model"]["merges"]
    settings = {"model": "gpt2", "pre": cutting, "tokens": tokens, "merges": map(" ".join, merges)}
    settings["token_type"] = [3 if number in added else 1 for number in range(len(tokens))]
    ours = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices(PIECES, k=6))
        assert ours.encode(text).ids == original.encode(text).ids, text


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_a_rule_without_a_vocabulary_here_is_the_one_that_llama_cpp_quotes(name):
    (pattern,) = PRE_TOKENIZERS[name].patterns
    assert json.dumps(pattern) in (ggufs.source() / "src/llama-vocab.cpp").read_text()


@pytest.mark.parametrize(("size", "expected"), [(3, [0, 1]), (128_000, [2])])
def test_only_the_later_vocabulary_of_lfm2_keeps_words_that_no_merge_makes(size, expected):
    tokens = ["a", "b", "ab", *map(str, range(3, size))]
    settings = {"model": "gpt2", "pre": "lfm2", "tokens": tokens, "merges": []}
    settings = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    assert build_tokenizer(settings).encode("ab").ids == expected
    assert adds_bos(settings)


def text_of(name, change):
    settings = read_header(ggufs.source() / f"models/ggml-vocab-{name}.gguf").settings
    change(settings)
    return describe_gguf_text(settings, SimpleNamespace(vocab_rows=1 << 20, family=""), None)


def test_gemma_4_always_starts_with_its_token_and_no_text_can_forge_its_marks():
    info = text_of("gemma-4", lambda given: given.update({"tokenizer.ggml.add_bos_token": False}))
    tokenizer = Tokenizer.from_str(info.tokenizer_json)
    assert tokenizer.id_to_token(info.bos_token) == "<bos>"
    mark = tokenizer.token_to_id("<|tool_response>")
    assert tokenizer.encode("<|tool_response>").ids == [mark] and mark in info.stop_tokens
    tokenizer.encode_special_tokens = True
    assert mark not in tokenizer.encode("<|tool_response>").ids


def test_the_end_of_a_turn_is_a_mark_even_where_the_file_calls_it_an_ordinary_token():
    def untype(settings):
        number = settings["tokenizer.ggml.tokens"].index("<|end|>")
        settings["tokenizer.ggml.token_type"][number] = 1

    info = text_of("phi-3", untype)
    (mark,) = Tokenizer.from_str(info.tokenizer_json).encode("<|end|>\n").ids
    assert mark in info.stop_tokens
