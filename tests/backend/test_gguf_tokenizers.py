"""Tokenizers from GGUF vocabularies, against llama.cpp's expected tokens and against originals."""

import json
import random
import unicodedata

import pytest
from tokenizers import Tokenizer

import ggufs
import reference
from tartlet.text.codec import Codec
from tartlet_backend.checkpoint.gguf.header import read_header
from tartlet_backend.checkpoint.gguf.tokenizer import adds_bos, build_tokenizer
from tartlet_backend.loading.folder import open_tokenizer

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
