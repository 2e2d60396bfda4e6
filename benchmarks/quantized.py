"""Quantized weights on a CPU: inferlets on a daemon beside llama.cpp, with the same GGUF files."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from transformers import AutoModelForCausalLM

import llamacpp
import on_transformers
import random_model
from cpu import EXPERTS, TEXT, THREADS, Row, Table
from harness import INFERLETS, daemon, parse_options, peak_memory, report
from tartlet_backend.kernels.cpu.instructions import InstructionSet
from tartlet_backend.kernels.cpu.machine_code import Target

DENSE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILES = [(DENSE, "Q4_K_M"), (DENSE, "Q8_0"), (EXPERTS, "Q4_K_M")]
KL_TOKENS = 1024
KL_TOP = 128


def targets(model: str, weights: str) -> tuple[float, float, float]:
    """For 1 stream, 16 streams and prefill."""
    if model == EXPERTS or InstructionSet.best_for(Target.of_this_machine()).kind != "avx2":
        return 1.0, 1.4, 1.2
    return (1.2, 1.9, 1.9) if weights == "Q8_0" else (1.5, 1.5, 1.5)


def exact_model(name: str, file: Path) -> torch.nn.Module:
    """transformers' model in float32, with the file's weights as the gguf package widens them."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def take(name: str) -> torch.Tensor:
        tensor = stored.pop(f"{name}.weight")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    model.model.embed_tokens.weight.copy_(take("token_embd"))
    if "output.weight" in stored:
        model.lm_head.weight.copy_(take("output"))
    for number, layer in enumerate(model.model.layers):
        block = f"blk.{number}"
        attention = layer.self_attn
        for part in "qk":  # The converter has put the rows that rotate together side by side.
            rows = take(f"{block}.attn_{part}").unflatten(0, (-1, attention.head_dim // 2, 2))
            getattr(attention, f"{part}_proj").weight.copy_(rows.transpose(1, 2).flatten(0, 2))
        attention.v_proj.weight.copy_(take(f"{block}.attn_v"))
        attention.o_proj.weight.copy_(take(f"{block}.attn_output"))
        if hasattr(layer, "mlp"):
            for part in "gate", "up", "down":
                getattr(layer.mlp, f"{part}_proj").weight.copy_(take(f"{block}.ffn_{part}"))
        else:
            experts = layer.block_sparse_moe.experts
            parts = [take(f"{block}.ffn_{part}_exps") for part in ("gate", "up")]
            experts.gate_up_proj.copy_(torch.cat(parts, 1))
            experts.down_proj.copy_(take(f"{block}.ffn_down_exps"))
    if left := [name for name, x in stored.items() if x.tensor_type.name != "F32"]:
        raise SystemExit(f"the reference lacks {left[0]}")
    return model


class QuantizedTable(Table):
    def quantized_rows(self, file: Path, floor: int) -> Iterator[Row]:
        """`floor` is a backend's peak memory with a tiny quantized model."""
        one, many, prefill = targets(self.model, self.setups[0].weights)
        yield self.decode(streams=1, steps=32, target=one)
        yield self.decode(streams=16, steps=8, target=many)
        yield self.prefill(target=prefill)
        yield self.backend_memory(file, floor)
        yield self.divergence()

    def divergence(self) -> Row:
        """Over the same likeliest tokens on both sides, with all others as one more outcome."""
        tokens = self.tokenizer.encode(TEXT[:8000])[:KL_TOKENS]
        tops = self.client.run(INFERLETS / "likeliest.py", tokens=tokens, top=KL_TOP)
        which, ours = torch.tensor(tops, dtype=torch.float64).unbind(-1)
        exact = on_transformers.logprobs(self.reference, tokens, len(tokens) - 1)

        def outcomes(logprobs: torch.Tensor) -> torch.Tensor:
            chances = logprobs.double().exp()
            return torch.cat([chances, (1 - chances.sum(1, keepdim=True)).clamp(min=1e-6)], 1)

        def from_exact(logprobs: torch.Tensor) -> float:
            truth = outcomes(exact.gather(1, which.long()))
            return float((truth * (truth / outcomes(logprobs)).log()).sum(1).mean())

        def theirs(setup: llamacpp.Setup) -> float:
            with closing(llamacpp.Streams(self.model, setup, 1, len(tokens), THREADS)) as peer:
                logits = torch.from_numpy(peer.all_logits(tokens[:-1]))
            return from_exact(logits.log_softmax(-1).gather(1, which.long()))

        figures = {"tartlet": from_exact(ours), "llama.cpp": min(map(theirs, self.setups))}
        ratio = {"ratio": figures["tartlet"] / figures["llama.cpp"], "at most": 1.1}
        return {"what": "KL from the file's exact weights"} | figures | ratio

    def backend_memory(self, file: Path, floor: int) -> Row:
        config = self.reference.config
        width = config.num_key_value_heads * self.reference.model.layers[0].self_attn.head_dim
        pages = self.most_pages * 16 * config.num_hidden_layers * 2 * width * 2
        own = peak_memory(self.client.status()["models"][0]["backend_pid"]) - floor - pages
        figures = {"tartlet": own / 1e6, "file": (size := file.stat().st_size) / 1e6}
        return (
            {"what": "MB of the backend's peak"} | figures | {"ratio": own / size, "at most": 1.2}
        )


def tiny_peak() -> int:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    with TemporaryDirectory() as folder:
        random_model.make(
            random_model.QWEN3_06B | sizes | {"vocab_size": 20000}, Path(folder), "cpu"
        )
        with daemon(folder, device="cpu", threads=THREADS, quantize="int4") as client:
            client.run(INFERLETS / "first_token.py", prompt=[1, 2, 3])
            return peak_memory(client.status()["models"][0]["backend_pid"])


if __name__ == "__main__":
    options = parse_options(__doc__, model=None, quick="the first file alone")
    files = FILES[: 1 if options.quick else None]
    if options.model:
        files = [(options.model, weights) for weights in ("Q4_K_M", "Q8_0")]
    tiny_peak()  # A backend that compiles its kernels has a higher peak.
    floor = tiny_peak()
    rows = []
    for model, weights in files:
        file = llamacpp.gguf_file(model, weights)
        setups = [llamacpp.Setup(weights, flash) for flash in (False, True)]
        with daemon(str(file), device="cpu", threads=THREADS, prefix_cache_tokens=0) as client:
            table = QuantizedTable(model, client, options.repeats, setups, exact_model(model, file))
            for found in table.quantized_rows(file, floor):
                rows.append(found | {"model": file.name})
                print("measured:", found, file=sys.stderr)
            del table
    report(rows, options.json)
