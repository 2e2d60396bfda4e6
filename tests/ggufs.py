"""GGUF files: tiny models through llama.cpp's own converter, and changed copies of them."""

import subprocess
import sys
from itertools import chain

import gguf
import numpy as np

from stack import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from llamacpp_source import source

# In a process of its own, since it brings its own gguf package. It knows no home-made tokenizer.
CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import gguf
from conversion import TextModel, get_model_class

TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for file_type, folder in zip(sys.argv[2::2], map(Path, sys.argv[3::2])):
    config = (folder / "config.json").read_text()
    name = json.loads(config)["architectures"][0]
    kind = get_model_class(name.replace("UnifiedForCausalLM", "UnifiedForConditionalGeneration"))
    kind.set_vocab = TextModel._set_vocab_gpt2
    kind.no_mtp = "mtp_num_hidden_layers" not in config
    kind(folder, gguf.LlamaFileType[file_type], folder.with_suffix(".gguf"), eager=True).write()
"""


def convert(folders, kind="MOSTLY_Q8_0"):
    """Each file lies beside its folder. `kind` may be a list, with one for each."""
    kinds = [kind] * len(folders) if isinstance(kind, str) else kind
    command = [sys.executable, "-c", CONVERT, source(), *chain(*zip(kinds, folders, strict=True))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    return [folder.with_suffix(".gguf") for folder in folders]


def rewrite(file, target, settings=None, tensors=None, **options):
    """A value of None leaves it out. A new tensor is an array, or its bytes and their type."""
    reader = gguf.GGUFReader(file)
    own = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    settings = settings or {}
    architecture = own.pop("general.architecture").contents()
    writer = gguf.GGUFWriter(target, settings.get("general.architecture", architecture), **options)
    for name, field in own.items():
        if name not in settings:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in settings.items():
        if value is not None and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
