"""Streams on a daemon that have read their prompts, and decode when they are told to."""

import time
from pathlib import Path

import tartlet
from harness import INFERLETS


class Steady:
    """One inferlet for each prompt, with a fork for each ending. The prefill is not timed."""

    def __init__(
        self,
        client: tartlet.Client,
        prompts: list[list[int]],
        endings: list,
        first: dict | None = None,
        inferlet: Path = INFERLETS / "steady.py",
        **options: object,
    ) -> None:
        """`first` has more options, for the first inferlet alone."""
        ref = client.upload(inferlet)
        more = {0: first or {}}
        self._runs = [
            client.launch(ref, prompt=prompt, endings=own, **options | more.get(n, {}))
            for n, (prompt, own) in enumerate(zip(prompts, endings, strict=True))
        ]
        self._outputs = [iter(run) for run in self._runs]
        for output in self._outputs:
            next(output)
        self.first_prompt, self.first_output = prompts[0] + endings[0][0], []

    def rate(self, count: int) -> float:
        """Tokens per second, from a moment that all are given until the last guest has its own."""
        start = time.time() + 0.1 + 0.005 * len(self._runs)
        for run in self._runs:
            run.send({"at": start, "count": count})
        answers = [next(output) for output in self._outputs]
        self.first_output = answers[0]["outputs"][0]
        tokens = sum(len(tokens) for answer in answers for tokens in answer["outputs"])
        return tokens / (max(answer["ended"] for answer in answers) - start)

    def __enter__(self) -> "Steady":
        return self

    def __exit__(self, *_: object) -> None:
        for run in self._runs:
            run.cancel()
