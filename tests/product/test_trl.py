"""Rollouts, and TRL's real trainer on a tiny model."""

import runpy

import pytest
import torch

import reference
import tartlet
import tartlet.trl
from inside import refused
from stack import ROOT, SIDES
from tartlet import TartletError
from tartlet_sdk import Context, Sampler


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield runpy.run_path(str(ROOT / "examples/train_grpo.py"))


@pytest.fixture(scope="module")
def private(own_settings, llama, tmp_path_factory):
    with tartlet.local(llama, dtype="float32", data_dir=tmp_path_factory.mktemp("data")) as client:
        yield client


def trainer_of(example, client, llama, folder, **settings):
    small = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    small |= {"max_steps": 2, "learning_rate": 0.05, "temperature": 0.7, "disable_tqdm": True}
    trainer = example["make_trainer"](client, str(llama), folder, **small | settings)
    # A random model is never right, and equal rewards would teach it nothing.
    trainer.reward_funcs = [
        lambda completion_ids, finished, **_: [ids[0] for ids in completion_ids]
    ]
    return trainer


def logprobs_of(model, prompt, completion, temperature):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1, :310]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion].tolist()


@pytest.mark.parametrize("has_adapter", [True, False])
def test_the_example_trains_with_the_trainers_log_probabilities(
    has_adapter, example, private, llama, tmp_path, monkeypatch
):
    if not has_adapter:
        monkeypatch.setitem(example["make_trainer"].__globals__, "LoraConfig", lambda **_: None)
    trainer = trainer_of(example, private, llama, tmp_path)
    real, moved = trainer.rollout_func, []

    def checked(prompts, trainer):
        found = real(prompts, trainer)
        assert len({tuple(ids) for ids in found["completion_ids"]}) == 8
        names = "prompt_ids", "completion_ids", "logprobs"
        for messages, prompt, ids, logprobs in zip(prompts, *map(found.get, names), strict=True):
            assert prompt == reference.chat_tokens(llama, messages)
            assert logprobs == pytest.approx(logprobs_of(trainer.model, prompt, ids, 0.7), abs=1e-3)
        at_first = logprobs_of(reference.model(llama), prompt, ids, 0.7)
        moved.append(logprobs != pytest.approx(at_first, abs=0.01))
        return found

    trainer.rollout_func = checked
    trainer.train()
    assert moved == [False, True]
    example["plot"]([0.1, 0.5], tmp_path / "reward.png")
    assert (tmp_path / "reward.png").stat().st_size


def test_what_would_be_ignored_or_misread_is_refused(example, private, llama, tmp_path):
    trainer = trainer_of(example, private, llama, tmp_path, top_p=0.5)
    prompts = [[{"role": "user", "content": "Hi"}]] * 2
    with pytest.raises(TartletError, match="top_p"):
        trainer.rollout_func(prompts, trainer)
    (tmp_path / "short.py").write_text("async def main(**given): return [{}]")
    with pytest.raises(TartletError, match=r"list of n = 2 of `context.rollout\(\)`"):
        tartlet.trl.rollout(private, tmp_path / "short.py")(prompts, trainer)
    with pytest.raises(TartletError, match="gets `temperature` from the trainer"):
        tartlet.trl.rollout(private, "chat", temperature=1)


@pytest.mark.parametrize("side", SIDES)
def test_a_rollout_marks_what_the_model_wrote_through_forks_tools_and_truncation(guest, llama):
    async def main():
        root = Context().append([5, 6, 7])
        sampler = Sampler(0.5, seed=1)
        await root.generate(4, sampler=sampler, ignore_eos=True)
        branch = root.fork().truncate(6).append([8, 9])
        async for _ in branch.stream(50, sampler=sampler, ignore_eos=True):
            if len(branch) == 10:
                midway = branch.fork().append([1])
            if len(branch) == 11:
                break
        return root.rollout(reward=1), midway.rollout(), branch.append([2]).rollout()

    root, midway, branch = guest(main)
    assert root["env_mask"] == [1] * 4 and root["reward"] == 1
    assert midway["env_mask"] == [1, 1, 1, 0, 0, 1, 1, 0]
    assert branch["env_mask"] == [1, 1, 1, 0, 0, 1, 1, 1, 0]
    for rollout in root, midway, branch:
        assert rollout["prompt_ids"] == [5, 6, 7]
        own = logprobs_of(reference.model(llama), [5, 6, 7], rollout["completion_ids"], 0.5)
        masked = [value * mask for value, mask in zip(own, rollout["env_mask"], strict=True)]
        assert rollout["logprobs"] == pytest.approx(masked, abs=1e-3)


def test_a_context_that_a_trainer_could_not_repeat_gives_no_rollout(guest, thinker):
    async def main():
        context = Context().user("Hi")
        with refused("invalid-argument", "no token from `generate`"):
            context.rollout()
        await context.generate(
            3, ignore_eos=True, sampler=Sampler(allowed=context.encode("dog", False)[-1:])
        )
        with refused("invalid-argument", "has its own logprobs"):
            context.rollout(logprobs=1)
        for changed in context.fork().hide(0, 1), await context.fork().compact([0, 1]):
            with refused("invalid-argument", "`hide`"):
                changed.rollout()
        with_tool = context.fork().tool("4")
        await with_tool.generate(2, ignore_eos=True)
        mask = with_tool.rollout()["env_mask"]
        assert mask == [1] * 3 + [0] * (len(mask) - 5) + [1] * 2
        context.append("</think>ok").user("More")  # The template drops the reasoning.
        await context.generate(2, ignore_eos=True)
        with refused("invalid-argument", "rewritten"):
            context.rollout()

    guest.on(thinker)(main)
