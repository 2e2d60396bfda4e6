"""Where a request reads out, and what it wants to know there."""

import secrets

from tartlet_backend.plan.readouts import Attended, Options, Probe, Sampling, Shaping
from tartlet_backend.protocol import backend_pb2 as pb


class ReadoutSpec:
    def __init__(self, forward: pb.Forward) -> None:
        self.indices = forward.readouts[:]
        self.total = forward.generate.max_tokens or len(self.indices)
        sampler = forward.sampler
        self.seed = sampler.seed if "seed" in sampler else secrets.randbits(64)
        self.sampling = None
        if "sampler" in forward:
            options = sampler.temperature, sampler.top_p, sampler.min_p, sampler.top_k
            self.sampling = Sampling.of(*options, self.seed)
        self.top = forward.top
        self.entropy = forward.entropy
        self.targets = forward.targets[:]  # Equally many for each readout.
        self.probes = forward.probes if forward.HasField("probes") else None
        self.wants_details = bool(self.top or self.entropy or self.targets or self.probes)
        self.needs_eager_step = bool(forward.probes.hidden or forward.probes.attention)
        # For each readout, the tokens that the host goes through one by one.
        self.listed = self.top + len(self.targets) // max(1, self.total)
        if "shaping" in sampler:
            shaping = sampler.shaping
            self.listed += len(shaping.bias_tokens) + len(shaping.allowed) + len(shaping.banned)
        self._compacted = forward.compacted

    def noise_index(self, index: int) -> int:
        """The sampler's `index` for the readout at this index of the sequence."""
        return self._compacted + index + 1

    def options(
        self, number: int, shaping: Shaping | None, attended: Attended | None
    ) -> Options | None:
        if not (self.wants_details or shaping):
            return None
        each = len(self.targets) // self.total
        targets = self.targets[number * each : (number + 1) * each]
        probe = None
        if probes := self.probes:
            layers = probes.attention_layers[:]
            probe = Probe(
                probes.logits, probes.hidden[:], attended, layers, bool(probes.distributions)
            )
        return Options(self.top, self.entropy, targets, shaping, probe)
