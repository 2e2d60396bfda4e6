"""What hooks see and do, on transformers' model."""

from contextlib import ExitStack, contextmanager

import torch

import reference


@contextmanager
def changing(name, changes):
    """`changes` has, by layer, a function from its output [tokens, hidden] to a new one."""
    with ExitStack() as stack:
        for layer, change in changes.items():
            body = reference.model(name).get_decoder()
            block = (body.h if hasattr(body, "h") else body.layers)[layer]
            stack.enter_context(
                block.register_forward_hook(lambda _, __, out, f=change: f(out[0])[None])
            )
        yield


def outputs(name, tokens):
    """[layers, tokens, hidden], before the final norm."""
    found = []
    count = reference.model(name).config.num_hidden_layers
    with changing(name, dict.fromkeys(range(count), lambda x: found.append(x) or x)):
        reference.logprobs(name, tokens)
    return torch.stack(found)


@torch.inference_mode()
def unembed(name, vectors):
    model = reference.model(name)
    return model.lm_head(model.model.norm(vectors))[..., : len(reference.tokenizer(name))]


@torch.inference_mode()
def logits(name, tokens=None, embeddings=None):
    """After the last token, without the padding."""
    given = {"input_ids": torch.tensor([tokens])} if tokens else {"inputs_embeds": embeddings[None]}
    return reference.model(name)(**given).logits[0, -1, : len(reference.tokenizer(name))]


def greedy(name, tokens, count, choose=lambda logits, tokens: logits):
    """With no KV cache, so that a change sees each token at its index."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(choose(logits(name, tokens), tokens).argmax()))
    return tokens[-count:]
