"""How much one step may hold, and what its parts are taken to cost."""

from dataclasses import dataclass

from tartlet_backend.graph.types import Cost

# For the hooks of all rows of a step. The nodes bound its different graphs, at 5 or more for each.
HOOK_LIMIT = Cost(nodes=2560, elements=1 << 27, products=1 << 33)
# Reading the KV of so many tokens takes a stream as long as one more row of the step would. That
# holds within a factor of two for 135M on a CPU, and by its bandwidth for 8B on an H100.
STREAM_CONTEXT = 768


@dataclass(frozen=True)
class Rates:
    """In seconds, for work whose time can't be measured for each run. By default, a CPU's."""

    element: float = 1e-10  # Two parts of a hook's cost. Its nodes take the host's time.
    product: float = 2e-11
    listed: float = 2e-7  # A token that a sampler lists, or that a readout reports.
    eager_step: float = 5e-3  # What it adds to a step that it can't be replayed.

    def of_hooks(self, cost: Cost) -> float:
        return cost.elements * self.element + cost.products * self.product


@dataclass(frozen=True)
class Budget:
    tokens: int
    readouts: int = 256  # Each costs a row of logits, as wide as the vocabulary.
    # The tokens of input in a step that others wait on for their next token.
    beside_streams: int = 1 << 30
    short: int = 32  # The cost, in tokens, down to which a step is cut for a tenant with few.
    hooks: Cost = HOOK_LIMIT
    rates: Rates = Rates()
    input_context: int = 4096  # As STREAM_CONTEXT, for input, whose rows read the KV together.
    checkpoint_interval: int = 256  # In tokens, for a model with states. Whole pages.
