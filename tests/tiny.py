"""Tiny models with random weights, and tokenizers trained on the spot."""

import copy
import json

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun.",
    "system user assistant tool: hello there, what is the answer to the question? I think so.",
] * 4
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Writes the BOS token, wants a user's message, and drops the reasoning of earlier turns.
THINKING = (
    "{% if not messages | selectattr('role', 'eq', 'user') | list %}"
    "{{ raise_exception('no user message') }}{% endif %}{{ bos_token }}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}] "
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# Each family's way of writing tools, calls and results, and what its templates demand.
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
_SHORT_ID = "{% if ID | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
CALLING = {
    "hermes": _TOOLS + "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "{{ '' if loop.first else '\n' }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if think %}<think>\n{% endif %}{% endif %}",
    "llama": _TOOLS + "<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content }}'
    "{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "mistral": _TOOLS + "{% if m.role == 'tool' %}" + _SHORT_ID.replace("ID", "m.tool_call_id")
    + "({{ m.tool_call_id }}) {{ m.content }}{% elif m.tool_calls %}"
    "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}<|im_end|>"
    "{% for c in m.tool_calls %}" + _SHORT_ID.replace("ID", "c.id") + "({{ c.id }}){% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}",
    "later mistral": _TOOLS + "{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]"
    "{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}",
}  # fmt: skip


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer, {"eos_token": "<|im_end|>", "chat_template": CHATML}


def calling_tokenizer(family="hermes"):
    """As Qwen3's, whose tags are tokens but not special ones, and as Mistral's, whose marks are."""
    tokenizer, settings = byte_level_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    return tokenizer, settings | {"chat_template": CALLING[family]}


def sentencepiece_tokenizer(legacy=False):
    """As Llama 2's: a space before the text, bytes for unknown characters, and a BOS token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>"]
    pieces = special + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=pieces, show_progress=False)
    trained.train_from_iterator(CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "chat_template": THINKING}


def make_model(
    path, family="llama", tokenizer=byte_level_tokenizer, shard="1GB", seed=0, tower=None, **config
):
    """`tower` is a family that has this one as its text model. A setting of None is left out."""
    shape = {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    given = {name: value for name, value in (shape | config).items() if value is not None}
    text = transformers.AutoConfig.for_model(family, **copy.deepcopy(given))
    if tower:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        if tower.startswith("qwen"):
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
        whole = transformers.AutoConfig.for_model(tower, text_config=text, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(whole)
    else:
        model = transformers.AutoModelForCausalLM.from_config(text)
    # Large enough that positions and attention matter, with no norm at 1 and no bias at 0.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
        if (
            name.endswith("A_log") and parameter.ndim == 1
        ):  # Some heads forget at once, and some hardly.
            parameter.data.copy_(torch.linspace(-5, 1, len(parameter)))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.normal_(1.0, 0.2)
    model.save_pretrained(path, max_shard_size=shard)
    codec, settings = tokenizer()
    codec.save(str(path / "tokenizer.json"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def edit_json(file, drop=(), **changes):
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))


def make_adapter(base, path, **options):
    """Saves a random LoRA adapter, and gives the adapted model."""
    import peft  # It imports Triton, which must first have been told whether to interpret.

    torch.manual_seed(len(str(options)))
    defaults = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "target_modules": ["q_proj"]}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | options))
    adapted.save_pretrained(path)
    return adapted.eval().requires_grad_(False)
