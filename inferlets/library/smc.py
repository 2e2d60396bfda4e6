"""Sample answers that match a regex by sequential Monte Carlo (Loula et al., 2025).

Masking alone distorts the model: it walks into starts whose endings are all unlikely. Here each
particle is weighted by the probability that its masks let through, and light ones give way to forks
of heavy ones. Returns the answers with their estimated probability given the constraint, and the
estimated log-probability of meeting it. Answers that max_tokens cuts count as failures.
"""

import asyncio
import math
import random
from collections import defaultdict
from typing import Annotated, Any, NamedTuple

from tartlet_sdk import Context, Grammar, InvalidArgument, Sampler


class Particle(NamedTuple):
    context: Context
    ended: bool = False
    weight: float = 0.0  # A logarithm.


async def main(
    pattern: Annotated[str, "the regex that the whole answer matches"],
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    n: Annotated[int, "how many particles"] = 16,
    max_tokens: Annotated[int, "the most tokens in one answer"] = 64,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if min(n, max_tokens) < 1:
        raise InvalidArgument("n and max_tokens must be 1 or more.")
    root = Context().extend(messages, prompt).constrain(Grammar.regex(pattern))
    chance = random.Random(seed)

    async def extend(particle: Particle) -> Particle:
        if particle.ended:
            return particle
        reply = await particle.context.generate(1, sampler=Sampler(seed=chance.getrandbits(64)))
        allowed = sum(step.logprob - step.sampled_logprob for step in reply.steps)
        return Particle(particle.context, reply.finish_reason == "stop", particle.weight + allowed)

    def normalised(particles: list[Particle]) -> tuple[list[float], float]:
        """Their shares, and the logarithm of their total weight over n."""
        most = max(particle.weight for particle in particles)
        total = sum(weights := [math.exp(particle.weight - most) for particle in particles])
        return [weight / total for weight in weights], most + math.log(total / n)

    particles = [Particle(root.fork()) for _ in range(n)]
    for _ in range(max_tokens):
        shares, mean = normalised(particles)
        if 1 / sum(share**2 for share in shares) < n / 2:  # The effective number of particles.
            drawn = chance.choices(particles, shares, k=n)
            particles = [Particle(each.context.fork(), each.ended, mean) for each in drawn]
        particles = await asyncio.gather(*map(extend, particles))
        if all(particle.ended for particle in particles):
            break

    if not (ended := [particle for particle in particles if particle.ended]):
        return {"answers": {}, "logprob": None}
    (shares, logprob), answers = normalised(ended), defaultdict[str, float](float)
    for particle, share in zip(ended, shares, strict=True):
        answers[particle.context.messages[-1]["content"]] += share
    ranked = sorted(answers.items(), key=lambda pair: -pair[1])
    for particle in ended:
        text = particle.context.messages[-1]["content"]
        particle.context.annotate(score=answers[text], chosen=text == ranked[0][0])
    return {"text": ranked[0][0], "answers": dict(ranked), "logprob": logprob}
