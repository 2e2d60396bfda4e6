"""Reason by Monte Carlo tree search, as in RAP (Hao et al., 2023).

A node is a fork that holds the start of an answer. Each rollout descends by UCT, samples one more
step, finishes the answer greedily, and has the model judge it. Returns the best answer, and each
rollout with its path in the tree and its reward.
"""

import asyncio
import math
import random
from dataclasses import dataclass, field
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument, Sampler

QUESTION = "Is your answer correct? Answer Yes or No."
CHILDREN = 3
DEPTH = 4
EXPLORATION = 0.5


@dataclass
class Node:
    context: Context
    ended: bool = False
    visits: int = 0
    total: float = 0.0
    children: list["Node"] = field(default_factory=list)

    def choose(self) -> int:
        bounds = [
            child.total / child.visits
            + EXPLORATION * math.sqrt(math.log(self.visits) / child.visits)
            for child in self.children
        ]
        return bounds.index(max(bounds))


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    n: Annotated[int, "how many rollouts to make"] = 12,
    max_tokens: Annotated[int, "the most tokens in one answer"] = 128,
    temperature: Annotated[float, "higher gives more varied steps"] = 0.8,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if min(n, max_tokens) < 1:
        raise InvalidArgument("n and max_tokens must be 1 or more.")
    root = Node(Context().extend(messages, prompt).assistant("", open=True))
    seeds = random.Random(seed)
    limit, stride = len(root.context) + max_tokens, math.ceil(max_tokens / DEPTH)

    async def expand(parent: Node) -> Node:
        context, sampler = parent.context.fork(), Sampler(temperature, seed=seeds.getrandbits(64))
        reply = await context.generate(min(stride, limit - len(context)), sampler=sampler)
        return Node(context, ended=reply.finish_reason == "stop" or len(context) == limit)

    async def simulate(node: Node) -> tuple[Context, str, float]:
        with node.context.fork() as context:
            if not node.ended:
                await context.generate(limit - len(context))
            text = context.messages[-1]["content"]
            with context.fork().user(QUESTION) as asked:
                scores = await asyncio.gather(asked.score("Yes"), asked.score("No"))
        yes, no = (sum(step.logprob for step in steps) for steps in scores)
        reward = (1 + math.tanh((yes - no) / 2)) / 2  # The probability of Yes, against No.
        return context.annotate(score=reward), text, reward

    rollouts: list[dict[str, Any]] = []
    answers: list[Context] = []
    for _ in range(n):
        line, path = [root], []
        while (node := line[-1]) is root or (node.visits and not node.ended):
            if len(node.children) < CHILDREN:
                path.append(len(node.children))
                node.children.append(await expand(node))
            else:
                path.append(node.choose())
            line.append(node.children[path[-1]])
        answer, text, reward = await simulate(node)
        answers.append(answer)
        for node in line:
            node.visits, node.total = node.visits + 1, node.total + reward
        rollouts.append({"path": path, "text": text, "reward": reward})
    best = max(range(n), key=lambda number: rollouts[number]["reward"])
    answers[best].annotate(chosen=True)
    return {"text": rollouts[best]["text"], "rollouts": rollouts}
