"""Spells out what the backend adds to a hook, so that it is fused with the hook's own work."""

import math
from typing import NamedTuple

from tartlet_backend.graph.graph import Graph
from tartlet_backend.graph.rules import RULES
from tartlet_backend.graph.types import BOOL, FLOAT, Node, Type

LOWEST_LOGPROB = -1e4  # Stands for an impossible token. Its square still sums in float32.
LARGEST_HIDDEN = 1e15  # The next norm would overflow soon above this.


class Phrase(NamedTuple):
    """Added nodes that are the same in every graph, so that a device may have a kernel for them."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: range


class Lowered:
    """A graph's nodes, with these changes:

    - `stream` stands for `logits` and `hidden`, and comes first.
    - `logprobs` is computed from `model_logits` and `normaliser`.
    - `result` and `feed` take a sound value, and then whether the hook's own was sound.
    - A `constant` has its number as its text.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.types: list[Type] = []
        self.operands: list[tuple[str, ...]] = []
        self.phrases: list[Phrase] = []
        model = graph.model
        self.vocab = model.vocab
        stream_type = Type(FLOAT, (model.vocab if graph.layer is None else model.hidden,))
        stream = self._add(Node("stream"), stream_type)
        numbers: list[int] = []
        for node, type, operands in zip(graph.nodes, graph.types, graph.operands, strict=True):
            inputs = tuple(numbers[each] for each in node.inputs)
            match node.operation:
                case "logits" | "hidden":
                    number = stream
                case "logprobs":
                    number = self._logprobs(type)
                case "result":
                    settle = self._settle_logits if graph.layer is None else self._settle_vector
                    number = self._add(
                        Node("result", settle(inputs[0], stream)), type, (FLOAT, BOOL)
                    )
                case "feed":
                    inputs = *self._settle_vector(inputs[0], self._constant(0)), inputs[1]
                    number = self._add(Node("feed", inputs), type, (FLOAT, BOOL, BOOL))
                case _:
                    number = self._add(node._replace(inputs=inputs), type, operands)
            numbers.append(number)

    def _logprobs(self, type: Type) -> int:
        given = self._add(Node("model_logits"), type), self._add(Node("normaliser"), Type(FLOAT))
        shifted = self._apply("subtract", *given)
        last = self._apply("maximum", shifted, self._constant(LOWEST_LOGPROB))
        self.phrases.append(Phrase("logprobs", given, (last,), range(shifted, last + 1)))
        return last

    def _settle_logits(self, new: int, old: int) -> tuple[int, int]:
        """What was -inf stays so. NaN and +inf are not sound."""
        is_masked = self._apply("equal", old, self._constant(-math.inf))
        logits = self._apply("where", is_masked, old, new)
        is_sound = self._apply("less", self._apply("max", logits), self._constant(math.inf))
        nodes = range(is_masked, is_sound + 1)
        self.phrases.append(Phrase("settle", (new, old), (logits, is_sound), nodes))
        return logits, is_sound

    def _settle_vector(self, new: int, old: int) -> tuple[int, int]:
        """One that is not sound is left out, since a NaN could reach earlier tokens."""
        largest = self._apply("max", self._apply("abs", self._apply("astype", new, text=FLOAT)))
        is_sound = self._apply("less", largest, self._constant(LARGEST_HIDDEN))
        return self._apply("where", is_sound, new, old), is_sound

    def _constant(self, number: float) -> int:
        return self._add(Node("constant", text=str(number)), Type(FLOAT))

    def _apply(self, operation: str, *inputs: int, text: str = "") -> int:
        node = Node(operation, inputs, (), text)
        return self._add(node, *RULES[operation].apply(node, [self.types[n] for n in inputs]))

    def _add(self, node: Node, type: Type, operands: tuple[str, ...] = ()) -> int:
        self.nodes.append(node)
        self.types.append(type)
        self.operands.append(operands)
        return len(self.nodes) - 1
