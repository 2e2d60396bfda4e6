"""llama.cpp as a peer: compiled on this machine, and driven through its C API.

The source, the converter and the bindings come from the source package of llama-cpp-python. The
loop is that of llama-batched-bench, with a greedy choice of each token and no server around it.
"""

import ctypes
import os
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import snapshot_download

from llamacpp_source import HOME, run, source

PACKAGES = HOME / "packages"
BATCH = 2048


class Setup(NamedTuple):
    weights: str  # f16, bf16, or a mix of quantized types such as Q4_K_M.
    flash_attention: bool
    micro_batch: int = 512

    def __str__(self) -> str:
        flash = "on" if self.flash_attention else "off"
        return f"{self.weights}, flash attention {flash}, micro-batch {self.micro_batch}"


class Saved(NamedTuple):
    state: ctypes.Array
    length: int


SETUPS = [Setup(weights, flash) for weights in ("f16", "bf16") for flash in (False, True)]


@cache
def _api():
    library = HOME / "build/bin"
    if not (HOME / "built").exists():
        print("compiling llama.cpp (once; it needs g++ and some minutes)", file=sys.stderr)
        pip = sys.executable, "-m", "pip"
        run(*pip, "install", "--upgrade", "-t", PACKAGES, "cmake", "diskcache", "sentencepiece")
        cmake, build = PACKAGES / "cmake/data/bin/cmake", HOME / "build"
        off = [f"-DLLAMA_BUILD_{x}=OFF" for x in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "APP")]
        run(
            cmake,
            "-S",
            source(),
            "-B",
            build,
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            *off,
        )
        run(cmake, "--build", build, "--target", "llama", "-j", os.cpu_count())
        (HOME / "built").touch()
    os.environ["LLAMA_CPP_LIB_PATH"] = str(library)
    sys.path += [str(HOME), str(PACKAGES)]
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


def gguf_file(name: str, weights: str) -> Path:
    """As llama.cpp's converter and its quantizer make it."""
    api = _api()
    path = HOME / f"{Path(name).name}-{weights}.gguf"
    if path.exists():
        return path
    partial = path.with_suffix(".part")
    if weights in ("f16", "bf16"):
        files = ["*.json", "*.safetensors"]
        folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files)
        options = ["--outtype", weights, "--outfile", partial]
        if "qwen3_5" in Path(folder, "config.json").read_text():
            options.append("--no-mtp")  # Random weights have no layers that draft tokens.
        env = os.environ | {"PYTHONPATH": str(PACKAGES)}
        run(sys.executable, source() / "convert_hf_to_gguf.py", folder, *options, env=env)
    else:
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{weights}")
        wide = gguf_file(name, "bf16")
        if api.llama_model_quantize(bytes(wide), bytes(partial), ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not quantize {wide}")
    return partial.rename(path)


@cache
def _model(name: str, weights: str):
    api = _api()
    path = gguf_file(name, weights)
    return api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())


class Streams:
    """Sequences that are decoded together, each with KV of its own."""

    def __init__(self, model: str, setup: Setup, count: int, length: int, threads: int) -> None:
        self._api = api = _api()
        handle, options = _model(model, setup.weights), api.llama_context_default_params()
        options.n_ctx, options.n_seq_max = count * (length + 255 & -256), count
        options.n_batch, options.n_ubatch = BATCH, setup.micro_batch
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(setup.flash_attention)
        self._context = api.llama_init_from_model(handle, options)
        self._batch = api.llama_batch_init(BATCH, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(handle))
        self._lengths = [0] * count

    def extend(self, inputs: list[list[int]]) -> list[int]:
        """Adds tokens to the first sequences, and gives the likeliest next token of each."""
        api = self._api
        batch = self._batch
        chosen = []
        rows = [
            (number, self._lengths[number] + place, token, place == len(tokens) - 1)
            for number, tokens in enumerate(inputs)
            for place, token in enumerate(tokens)
        ]
        for first in range(0, len(rows), BATCH):
            part = rows[first : first + BATCH]
            batch.n_tokens = len(part)
            for row, (number, position, token, last) in enumerate(part):
                batch.token[row] = token
                batch.pos[row] = position
                batch.logits[row] = last
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
            if status := api.llama_decode(self._context, batch):
                raise SystemExit(f"llama_decode failed with {status}")
            for row in (row for row, (*_, last) in enumerate(part) if last):
                logits = api.llama_get_logits_ith(self._context, row)
                chosen.append(int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax()))
        for number, tokens in enumerate(inputs):
            self._lengths[number] += len(tokens)
        return chosen

    def all_logits(self, tokens: list[int]) -> np.ndarray:
        """After each token of a first sequence that was empty."""
        batch = self._batch
        batch.n_tokens = self._lengths[0] = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row] = token
            batch.pos[row] = row
            batch.logits[row] = True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if status := self._api.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode failed with {status}")
        logits = self._api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(tokens), self._vocabulary)).copy()

    def decode(self, first: list[int], steps: int) -> tuple[float, list[list[int]]]:
        """The seconds for some steps, and each sequence's new tokens."""
        tokens, started = [first], time.perf_counter()
        for _ in range(steps):
            tokens.append(self.extend([[token] for token in tokens[-1]]))
        return time.perf_counter() - started, [list(x) for x in zip(*tokens[1:], strict=True)]

    def save(self, number: int) -> Saved:
        """To go back to. llama.cpp can't truncate a sequence that has recurrent layers."""
        api = self._api
        state = (ctypes.c_uint8 * api.llama_state_seq_get_size(self._context, number))()
        api.llama_state_seq_get_data(self._context, state, len(state), number)
        return Saved(state, self._lengths[number])

    def restore(self, number: int, saved: Saved) -> None:
        state, self._lengths[number] = saved
        if not self._api.llama_state_seq_set_data(self._context, state, len(state), number):
            raise SystemExit("llama.cpp could not restore a sequence")

    def clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        self._lengths = [0] * len(self._lengths)

    def copy_first(self) -> None:
        """Gives each sequence a copy of the first one's KV, in memory of its own."""
        first = self.save(0)
        for number in range(1, len(self._lengths)):
            self.restore(number, first)

    def close(self) -> None:
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)
