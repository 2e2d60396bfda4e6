"""The `sampling` interface."""

import math

from tartlet.errors import invalid
from tartlet.host.run import Resource, Run
from tartlet_backend.protocol import backend_pb2 as pb


class Sampler(Resource):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._options = pb.Sampler(temperature=1.0, top_p=1.0)

    @staticmethod
    def create(run: Run) -> "Sampler":
        return Sampler(run)

    def set_temperature(self, temperature: float) -> None:
        if not 0 <= temperature < math.inf:
            raise invalid(f"temperature is {temperature}, but must be finite and 0 or more.")
        self._options.temperature = temperature

    def set_top_k(self, k: int) -> None:
        self._options.top_k = k

    def set_top_p(self, p: float) -> None:
        if not 0 < p <= 1:
            raise invalid(f"top_p is {p}, but must be above 0 and at most 1.")
        self._options.top_p = p

    def set_min_p(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise invalid(f"min_p is {p}, but must be from 0 to 1.")
        self._options.min_p = p

    def set_seed(self, seed: int) -> None:
        self._options.seed = seed

    def snapshot(self) -> pb.Sampler:
        options = pb.Sampler()
        options.CopyFrom(self._options)
        return options
