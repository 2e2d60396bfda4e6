"""Teaches a small model to answer sums briefly and rightly, with GRPO. sums.py makes the rollouts.

pip install 'tartlet[trl]' matplotlib && python examples/train_grpo.py
"""

import argparse
import random
import re
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import tartlet
import tartlet.trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INFERLET = Path(__file__).with_name("sums.py")


def questions() -> Dataset:
    pairs = [(a, b) for a in range(2, 20) for b in range(2, 20)]
    random.Random(0).shuffle(pairs)
    system = {"role": "system", "content": "Be brief."}
    prompts = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": prompts, "total": [a + b for a, b in pairs]})


def is_right(completions: list, total: list[int], finished: list[bool], **_: object) -> list[float]:
    """1 if the answer has ended, and its last number is the sum. `finished` is the inferlet's."""
    last = [re.findall(r"\d+", turns[0]["content"])[-1:] for turns in completions]
    rows = zip(last, total, finished, strict=True)
    return [float(ended and found == [str(expected)]) for found, expected, ended in rows]


def make_trainer(
    client: tartlet.Client, model: str, folder: Path, **settings: object
) -> GRPOTrainer:
    usual = {
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 20,
        "learning_rate": 3e-4,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    return GRPOTrainer(
        model,
        is_right,
        GRPOConfig(str(folder), **usual | settings),
        train_dataset=questions(),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        rollout_func=tartlet.trl.rollout(client, INFERLET),
    )


def plot(rewards: list[float], path: Path) -> None:
    from matplotlib import pyplot

    steps = range(1, len(rewards) + 1)
    recent = [rewards[max(0, step - 5) : step] for step in steps]
    _, axes = pyplot.subplots(figsize=(6, 3), layout="constrained")
    axes.plot(steps, rewards, ".", color="gray", label="each step")
    axes.plot(steps, [sum(each) / len(each) for each in recent], label="the last 5 steps")
    axes.set(xlabel="step", ylabel="share of right answers", ylim=(0, 1.02))
    axes.legend()
    pyplot.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default="sums-adapter", help="for adapter and plot")
    options = parser.parse_args()
    with tartlet.local(options.model, dtype="float32") as client:
        trainer = make_trainer(client, options.model, options.out, max_steps=options.steps)
        trainer.train()
    trainer.save_model()
    history = trainer.state.log_history
    plot([entry["reward"] for entry in history if "reward" in entry], options.out / "reward.png")
