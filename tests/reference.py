"""What transformers computes, in float32."""

from functools import cache

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most that a log-probability may differ from the reference's, by rounding alone.
TOLERANCE = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.6}


@cache
def model(name, dtype="float32", eager=False):
    config = transformers.AutoConfig.from_pretrained(name)
    has_tower = config.get_text_config() is not config
    kind = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    # Its default attention would leave out a soft cap.
    eager = eager or getattr(config, "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if eager else {}
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, **options).eval()


@cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def logprobs(name, tokens, positions=None, mask=None, dtype="float32"):
    """[tokens, vocabulary]. `mask[i][j]` says whether token i sees token j."""
    ids = torch.tensor([tokens])
    if mask is None:  # Without a mask, a jump in the positions would be read as a new sequence.
        attention = torch.ones_like(ids)
    else:
        attention = torch.where(torch.as_tensor(mask), 0.0, -torch.inf)[None, None]
    places = None if positions is None else torch.tensor([positions])
    chosen = model(name) if dtype == "float32" else model(name, dtype)  # One copy, for hooks.
    logits = chosen(ids, attention_mask=attention, position_ids=places).logits
    return logits[0].float().log_softmax(-1)


@torch.inference_mode()
def after_hiding(name, tokens, count):
    """The log-probabilities after the last token, which alone doesn't see the first `count`."""
    ids = torch.tensor([tokens])
    cache = model(name)(ids[:, :-1]).cache
    visible = (torch.arange(len(tokens)) >= count).long()[None]
    logits = model(name)(ids[:, -1:], attention_mask=visible, cache=cache).logits
    return logits[0, -1].log_softmax(-1)


@torch.inference_mode()
def greedy(name, tokens, count):
    """Goes on past the end token."""
    size, new, past, found = len(tokenizer(name)), list(tokens), None, []
    for _ in range(count):
        out = model(name)(torch.tensor([new]), cache=past, logits_to_keep=1)
        new, past = [int(out.logits[0, -1, :size].argmax())], out.cache
        found += new
    return found


def chat_tokens(name, messages, **variables):
    variables = {"add_generation_prompt": True, "return_dict": False} | variables
    return tokenizer(name).apply_chat_template(messages, **variables)
