"""The quantization_config of config.json.

What it says about activations and the KV cache is how other engines save time and memory. Those
stay in the precision of --dtype, or on a CPU are rounded in blocks as for any quantized weights.
"""

from typing import Any, Literal, NamedTuple

from tartlet_backend.checkpoint.config import ModelError

SUPPORTED = "FP8 (also as compressed-tensors), AWQ, GPTQ in 4 or 8 bits, and MXFP4"


class Quantization(NamedTuple):
    """Which tensors are quantized, and how many weights share a scale, shows in the tensors."""

    method: Literal["fp8", "awq", "gptq", "gptq_v2", "mxfp4"]
    blocks: tuple[tuple[int, int], ...] = ()  # For FP8: rows and inputs that may share a scale.


def read_quantization(raw: dict[str, Any]) -> Quantization | None:
    try:
        of_text_model = raw.get("text_config") or {}
        given = raw.get("quantization_config") or of_text_model.get("quantization_config")
        return _read(given) if given else None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"its quantization_config can't be read: {error!r}.") from None


def _read(given: dict[str, Any]) -> Quantization:
    method = given.get("quant_method", "an unknown method")

    def require(key: str, *known: object, within: dict[str, Any] = given) -> Any:
        """A setting that is missing is taken to be the first."""
        value = within.get(key)
        value = known[0] if value is None else value.lower() if isinstance(value, str) else value
        if value not in known:
            raise _unsupported(f"{method} with {key} {value!r}"[:200])
        return value

    if method in ("fp8", "fbgemm_fp8"):
        require("fmt", "e4m3")
        return _fp8([given.get("weight_block_size")])
    if method == "compressed-tensors":
        require("format", "float-quantized", "naive-quantized")
        require("transform_config", {})
        require("format", "dense", within=given.get("sparsity_config") or {})
        schemes = [group["weights"] for group in given["config_groups"].values()]
        for scheme in schemes:
            require("type", "float", within=scheme)
            require("num_bits", 8, within=scheme)
            require("symmetric", True, within=scheme)
            require("strategy", "tensor", "channel", "block", within=scheme)
        return _fp8([scheme.get("block_structure") for scheme in schemes])
    if method == "awq":
        require("bits", 4)
        require("zero_point", True)
        require("version", "gemm")
        require("format", "gemm")
        if given.get("backend") in ("llm-awq", "llm_awq"):
            require("backend", "autoawq")
        return Quantization("awq")
    if method == "gptq":
        require("bits", 4, 8)
        require("rotation", "")
        require("adapter", {})
        key = "checkpoint_format" if given.get("checkpoint_format") else "format"
        return Quantization(require(key, "gptq", "gptq_v2"))
    if method == "mxfp4":
        return Quantization("mxfp4")
    raise _unsupported(method)


def _fp8(blocks: list[Any]) -> Quantization:
    sizes = tuple((int(rows), int(inputs)) for rows, inputs in filter(None, blocks))
    if any(min(size) < 1 for size in sizes):
        raise _unsupported(f"FP8 in blocks of {sizes}")
    return Quantization("fp8", sizes)


def _unsupported(what: str) -> ModelError:
    return ModelError(
        f"it is quantized ({what}), and Tartlet reads {SUPPORTED}. Use a GGUF file, or the "
        "original checkpoint with --quantize."
    )
