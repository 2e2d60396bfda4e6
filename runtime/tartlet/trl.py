"""Inferlets as the rollouts of TRL's GRPOTrainer. It needs the extra `tartlet[trl]`."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

from tartlet.client.synchronous import Client
from tartlet.errors import invalid

__all__ = ["rollout"]
MOST_RUNS = 256  # At once.
_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_FROM_TRAINER = ("messages", "prompt", "n", "seed", "temperature", "max_tokens")
# Settings of GRPOConfig that change what is drawn, each with its values that don't.
_SAMPLING: dict[str, tuple[Any, ...]] = {
    "top_p": (None, 1),
    "top_k": (None, 0, -1),
    "min_p": (None, 0),
    "repetition_penalty": (None, 1),
    "generation_kwargs": (None, {}),
    "chat_template_kwargs": (None, {}),
}


def rollout(
    client: Client, inferlet: str | os.PathLike[str], /, **args: Any
) -> Callable[[list[Any], Any], dict[str, list[Any]]]:
    """A `rollout_func` that runs an inferlet for each prompt, with `args` besides the trainer's.

    It first sends the trainer's adapter, under the name `adapter` if that is given. For a trainer
    without one, it sends all the weights.
    """
    if taken := [name for name in _FROM_TRAINER if name in args]:
        raise invalid(f"the inferlet gets `{taken[0]}` from the trainer. Set it in GRPOConfig.")
    return _Rollouts(client, inferlet, args)


class _Rollouts:
    def __init__(
        self, client: Client, inferlet: str | os.PathLike[str], args: dict[str, Any]
    ) -> None:
        self._client = client
        self._inferlet = inferlet
        self._args = args
        self._step = -1  # The trainer's, at the last call,
        self._calls = 0  # and how many there have been in that step.

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        if trainer.tools or trainer.environment_factories:
            raise invalid("the trainer has tools or environments. Call them in the inferlet.")
        step = trainer.state.global_step
        self._calls = self._calls + 1 if step == self._step else 0
        self._step = step
        config = trainer.args
        shared = {"temperature": trainer.temperature, "max_tokens": trainer.max_completion_length}
        # An inferlet that doesn't take one of these refuses it by its name.
        for name, neutral in _SAMPLING.items():
            if (value := getattr(config, name, None)) not in neutral:
                shared[name] = value
        shared |= self._args | {"adapter": self._send_model(trainer)}
        ref = self._client._ref(self._inferlet)

        def run(number: int, prompt: Any, count: int) -> list[dict[str, Any]]:
            where = config.seed, step, self._calls, trainer.accelerator.process_index, number
            own = {"prompt" if isinstance(prompt, str) else "messages": prompt, "n": count}
            seed = int(_digest(where), 16)
            return _checked(self._client.run(ref, **shared, **own, seed=seed), count)

        groups = [(prompt, len(list(equals))) for prompt, equals in groupby(prompts)]
        with ThreadPoolExecutor(MOST_RUNS) as threads:
            runs = [threads.submit(run, number, *group) for number, group in enumerate(groups)]
            rollouts = [each for future in runs for each in future.result()]
        names = dict.fromkeys(name for each in rollouts for name in each)
        return {name: [each.get(name) for each in rollouts] for name in names}

    def _send_model(self, trainer: Any) -> str | None:
        """Gives the adapter's NAME@DIGEST, if there is one."""
        accelerator = trainer.accelerator
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        if trainer.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3):
            raise invalid("a model that is sharded by FSDP or ZeRO 3 can't be sent. Use DDP.")
        model = accelerator.unwrap_model(trainer.model)
        served = self._client._options.get("model")
        if hasattr(model, "peft_config"):
            own = f"trl-{_digest(os.path.abspath(trainer.args.output_dir))}"
            name = self._args.get("adapter") or own
            return self._client.upload_adapter(name, model, model=served)
        if self._args.get("adapter"):
            raise invalid("`adapter` names the trainer's adapter, but it has none. Leave it out.")
        if accelerator.is_main_process:
            self._client.update_weights(model.state_dict(), served)
        accelerator.wait_for_everyone()
        return None


def _digest(value: object) -> str:
    """Of 48 bits, so that a seed plus a branch's number is exact in any language."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _checked(result: Any, count: int) -> list[dict[str, Any]]:
    is_list = isinstance(result, list) and len(result) == count
    if not is_list or not all(isinstance(x, dict) and x.keys() >= {*_REQUIRED} for x in result):
        raise invalid(f"the inferlet must return a list of n = {count} of `context.rollout()`.")
    return list(result)
