"""What the tests of uploaded adapters and new weights share."""

import os
import signal

import pytest
import torch
import transformers

from stack import wait_until
from tartlet_sdk import Context

TOKENS = list(range(30, 75))


async def scores(tokens: list[int], adapter: str | None = None):
    context = Context(adapter=adapter).append(tokens[:-5])
    steps = await context.score(tokens[-5:])
    versions = {context.model.weights_version, *(step.weights_version for step in steps)}
    return [step.logprob for step in steps], context.adapter, sorted(versions)


@torch.no_grad()
def expected(model, tokens=TOKENS):
    """What `scores` should give first."""
    logprobs = model(torch.tensor([tokens])).logits[0, -6:-1].log_softmax(-1)
    return pytest.approx(logprobs[range(5), tokens[-5:]].tolist(), abs=1e-3)


def trained(path, seed=1):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def kill_backend(client):
    def pid():
        return client.status()["models"][0]["backend_pid"]

    os.kill(old := pid(), signal.SIGKILL)
    wait_until(lambda: pid() != old)
