"""One hook's graph. It comes from a stranger, so each node is checked as it is added."""

import hashlib
import json
import reprlib
from functools import cached_property, lru_cache

from tartlet_backend.graph.rules import ANY, RULES, Typed, exactly, require_dtype
from tartlet_backend.graph.types import (
    BOOL,
    FLOAT,
    INT,
    Cost,
    ModelSizes,
    Node,
    Record,
    Type,
    exceeded,
    invalid,
)

MAX_GRAPH_NODES = 256
MAX_NODES = 1024  # This and the next two are for one token, in all hooks of a sequence.
MAX_ELEMENTS = 1 << 26
MAX_PRODUCTS = 1 << 30  # Or enough to unembed every layer, if that is more.
MAX_RECENT = 1 << 16
MAX_PAST = 8192
MAX_NAME = 64
MAX_STACKED = 1 << 14  # Rows may differ in arrays of so many elements, and still run together.
LONG = 512  # From this length on, a CPU fuses the work on a vector.
NO_INSIDES = (
    "a scripted model has no layers, and so no hidden states, attention, embeddings or steering. "
    "Use a real model."
)

# For the operations that `rules` lacks: how many inputs and sizes they take.
_COUNTS = {
    name: (exactly(inputs), ANY if sizes is None else exactly(sizes))
    for names, inputs, sizes in [
        ("token index embedding hidden logits logprobs temperature", 0, 0),
        ("draw drawn_token drawn_logprob", 0, 0),
        ("recent layer", 0, 1),
        ("data uniform", 0, None),
        ("unembed embed result record stop", 1, 0),
        ("past", 1, 1),
        ("feed", 2, 0),
    ]
    for name in names.split()
} | {name: rule[:2] for name, rule in RULES.items()}
EFFECTS = {"result", "draw", "record", "stop", "feed"}  # They give no value.
_TAKE_TEXT = {"data", "astype", "record", "past"}
_NEED_INSIDES = {"embedding", "layer", "unembed", "embed", "feed"}
_ONLY_AT_READOUTS = {"logits", "logprobs", "temperature", "uniform", "past", "draw", "stop", "feed"}
# How much slower than a sum these are for each element. The host gathers `recent` and `past`.
_WEIGHTS = (
    dict.fromkeys(["cumulative_sum", "hash", "uniform", "take", "take_along_axis", "top_k"], 4)
    | dict.fromkeys(["pow", "quantile"], 8)
    | dict.fromkeys(["recent", "record"], 16)
    | dict.fromkeys(["floor_divide", "remainder", "past"], 64)
)
_SORT_WEIGHT = 64  # For a quantile that the CPU's kernel doesn't take.
_VECTOR_ELEMENTS = 32  # Beginning a vector costs as much, which shows when they are short.
_NOTHING = Type(BOOL)


class Graph:
    """`layer` is that of a residual hook, and None for a logits hook."""

    def __init__(self, model: ModelSizes, layer: int | None) -> None:
        self.model = model
        self.layer = layer
        self.nodes: list[Node] = []
        self.types: list[Type] = []
        self.operands: list[tuple[str, ...]] = []  # For each node, as in `Typed`.
        self.cost = Cost()
        self.records: dict[str, Record] = {}
        self.pasts: dict[Record, int] = {}  # How far each is read.
        self.recent = 0  # How many tokens it reads.
        self.layers: set[int] = set()  # Those whose output it reads, with -1 for the embedding.
        self.effects: set[str] = set()
        self.effects_before_draw: set[str] = set()
        self._weights: set[int] = set()
        if layer is not None:
            self._check_layer(layer, model.layers - 1)

    @cached_property
    def digest(self) -> bytes:
        """For a finished one."""
        return hashlib.sha256(json.dumps([self.layer, self.nodes]).encode()).digest()

    def add(self, node: Node) -> Type:
        """A node that is refused changes nothing."""
        self._check_form(node)
        types = [self.types[number] for number in node.inputs]
        rule = RULES.get(node.operation)
        result, operands = rule.apply(node, types) if rule else self._type_of(node, types)
        result = Type.checked(*result)
        cost = self.cost.plus(self._cost_of(node, types, Typed(result, operands)))
        check_cost(cost, self.model)

        if self._is_weights(node, result):
            self._weights.add(len(self.nodes))
        self.cost = cost
        self.nodes.append(node)
        self.types.append(result)
        self.operands.append(operands)
        self._note(node, types)
        return result

    def _check_form(self, node: Node) -> None:
        name = node.operation
        if len(self.nodes) >= MAX_GRAPH_NODES:
            raise exceeded(
                f"a hook may have {MAX_GRAPH_NODES} operations and parameters. Each round of a "
                "Python loop adds its own: work on whole arrays."
            )
        if name not in _COUNTS:
            raise invalid(f"there is no operation {reprlib.repr(name)}. wit/hooks.wit lists them.")
        inputs, sizes = _COUNTS[name]
        if len(node.inputs) not in inputs or len(node.sizes) not in sizes:
            counts = f"{len(node.inputs):,} inputs and {len(node.sizes):,} sizes"
            raise invalid(f"{name} can't take {counts}. wit/hooks.wit says what it takes.")
        if node.text and name not in _TAKE_TEXT:
            raise invalid(f"{name} takes no text.")
        if not all(0 <= size < 1 << 32 for size in node.sizes):
            raise invalid(f"the sizes of {name} must be from 0 to {(1 << 32) - 1:,}.")
        for number in node.inputs:
            if not 0 <= number < len(self.nodes) or self.nodes[number].operation in EFFECTS:
                raise invalid(f"the input {number:,} of {name} is no earlier value of this graph.")
        if name in _NEED_INSIDES and not self.model.layers:
            raise invalid(NO_INSIDES)
        if self.layer is None and name == "hidden":
            raise invalid("only a residual hook has `hidden`. A logits hook reads `layer(k)`.")
        if self.layer is not None and name in _ONLY_AT_READOUTS:
            word = "yield" if name == "draw" else name
            raise invalid(f"a residual hook has no `{word}`: that is for a logits hook.")

    def _type_of(self, node: Node, types: list[Type]) -> Typed:
        """For what reads the step or the model, and for effects."""
        vector = Type(FLOAT, (self.model.hidden,))
        logits = Type(FLOAT, (self.model.vocab,))
        match node.operation, types:
            case "data", _:
                return Typed(Type(node.text, node.sizes), ())
            case "token" | "index", _:
                return Typed(Type(INT), ())
            case "temperature" | "uniform", _:
                return Typed(Type(FLOAT, node.sizes), ())
            case "logits" | "logprobs", _:
                return Typed(logits, ())
            case "embedding" | "hidden", _:
                return Typed(vector, ())
            case "layer", _:
                last = self.model.layers - 1 if self.layer is None else self.layer
                self._check_layer(node.sizes[0], last)
                return Typed(vector, ())
            case "recent", _:
                _check_window(node, MAX_RECENT)
                return Typed(Type(INT, node.sizes), ())
            case "past", [fill]:
                _check_window(node, MAX_PAST)
                check_name(node.text, "a record")
                return Typed(Type(fill.dtype, node.sizes + fill.shape), (fill.dtype,))
            case "unembed", [vectors]:
                _require_shape("the last axis for unembed", vectors.shape[-1:], vector)
                return Typed(Type(FLOAT, vectors.shape[:-1] + logits.shape), (FLOAT,))
            case "embed", [ids]:
                require_dtype(node, ids, "the ids", INT)
                return Typed(Type(FLOAT, ids.shape + vector.shape), (INT,))
            case "drawn_token" | "drawn_logprob", _:
                if "draw" not in self.effects:
                    raise invalid(f"{node.operation} must come after a draw.")
                return Typed(Type(INT if node.operation == "drawn_token" else FLOAT), ())
        return Typed(_NOTHING, self._check_effect(node, types, vector, logits))

    def _check_effect(
        self, node: Node, types: list[Type], vector: Type, logits: Type
    ) -> tuple[str, ...]:
        name = node.operation
        if name in ("result", "draw") and not self.effects.isdisjoint((name, "draw")):
            raise invalid("a hook gives one result, and yields once. After that it returns None.")
        if name == "result":
            what = "the new logits" if self.layer is None else "the new vector"
            if types[0].dtype == BOOL:
                raise invalid(f"{what} must be numbers, and this is a mask. Apply it by xp.where.")
            _require_shape(what, types[0].shape, logits if self.layer is None else vector)
            return (FLOAT,)
        if name == "record":
            check_name(node.text, "a record")
            if node.text in self.records:
                raise invalid(f"{node.text!r} is recorded twice. Give each record its own name.")
        if name in ("stop", "feed"):
            require_dtype(node, types[-1], "the condition", BOOL)
            if types[-1].shape:
                shape = types[-1].shape
                raise invalid(f"`when` must be one bool, not of shape {shape}. Use xp.any.")
        if name == "feed":
            _require_shape("the vector to feed", types[0].shape, vector)
            return FLOAT, BOOL
        return tuple(each.dtype for each in types)

    def _check_layer(self, layer: int, last: int) -> None:
        if not self.model.layers:
            raise invalid(NO_INSIDES)
        if not 0 <= layer <= last:
            why = "the last is" if layer >= self.model.layers else "the last that has run here is"
            raise invalid(f"there is no output of layer {layer:,}: {why} {last}.")

    def _cost_of(self, node: Node, types: list[Type], typed: Typed) -> Cost:
        name = node.operation
        result, operands = typed
        if self._is_weights(node, result) or name in ("slice", "permute_dims"):
            return Cost(nodes=1)
        # What it reads whole. Weights are read once for all rows, and count as products.
        read = [] if name == "take" else types
        if name == "matmul":
            read = [self.types[number] for number in node.inputs if number not in self._weights]
        elements = max(map(_elements, [result, *read]))
        if name.startswith("scatter"):
            elements += 16 * types[0].size
        weight = _WEIGHTS.get(name, 1)
        if name == "quantile":
            dtype, shape = types[0]
            weight = (
                weight if dtype == FLOAT and len(shape) < 3 and shape[-1] >= LONG else _SORT_WEIGHT
            )
        pairs = zip(types, operands, strict=True)
        converted = sum(each.size for each, dtype in pairs if each.dtype != dtype)
        inner = types[0].shape[-1] if name in ("matmul", "unembed") else 0
        return Cost(1, elements * weight + converted, result.size * inner)

    def _is_weights(self, node: Node, result: Type) -> bool:
        """Large data, which all rows share, or a view of it that a product takes as it is."""
        if node.operation == "data":
            return result.size > MAX_STACKED
        if not node.inputs or node.inputs[0] not in self._weights:
            return False
        if node.operation == "reshape":
            return self.nodes[node.inputs[0]].operation == "data"
        return node.operation == "permute_dims" and len(result.shape) == 2

    def _note(self, node: Node, types: list[Type]) -> None:
        name = node.operation
        if name in EFFECTS:
            self.effects.add(name)
            if "draw" not in self.effects:
                self.effects_before_draw.add(name)
        if name == "record":
            self.records[node.text] = Record(node.text, types[0])
        elif name == "past":
            record = Record(node.text, types[0])
            self.pasts[record] = max(self.pasts.get(record, 0), *node.sizes)
        elif name in ("recent", "token"):
            self.recent = max(self.recent, 1, *node.sizes)
        elif name in ("layer", "embedding"):
            self.layers.update(node.sizes or [-1])


@lru_cache(maxsize=1024)
def checked_graph(model: ModelSizes, layer: int | None, nodes: tuple[Node, ...]) -> Graph:
    """A finished graph, to which nothing may be added."""
    graph = Graph(model, layer)
    for node in nodes:
        graph.add(node)
    return graph


def check_cost(cost: Cost, model: ModelSizes) -> None:
    products = max(MAX_PRODUCTS, (model.layers + 1) * model.vocab * model.hidden)
    limits = MAX_NODES, MAX_ELEMENTS, products
    for name, amount, limit in zip(Cost._fields, cost, limits, strict=True):
        if amount > limit:
            raise exceeded(
                f"the hooks would take {amount:,} {name} for each token, and the limit is "
                f"{limit:,}. Use fewer or smaller arrays."
            )


def check_name(name: str, what: str) -> None:
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        given = reprlib.repr(name)
        raise invalid(f"the name of {what} has 1 to {MAX_NAME} printable characters, not {given}.")


def _elements(type: Type) -> int:
    vectors = type.size // type.shape[-1] if len(type.shape) > 1 else 0
    return max(type.size, _VECTOR_ELEMENTS * vectors)


def _check_window(node: Node, most: int) -> None:
    if not 0 < node.sizes[0] <= most:
        raise invalid(f"{node.operation} reads from 1 to {most:,} tokens, not {node.sizes[0]:,}.")


def _require_shape(what: str, shape: tuple[int, ...], expected: Type) -> None:
    if shape != expected.shape:
        raise invalid(f"{what} must have the shape {expected.shape}, not {shape}.")
