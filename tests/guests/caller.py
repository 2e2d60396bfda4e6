"""Calls the WIT's functions without the SDK: at random, or each with huge arguments."""

import importlib
import math
import random

from componentize_py_types import Err
from wit_world.imports import agents, forward, hooks, kv, models, runtime, sampling, tokenize

CHILD = "from tartlet_sdk import *\nasync def main():\n emit(1)\n await receive()"
CHAT = '[{"role": "user", "content": "hi"}]'
TOOLS = '[{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]'
JUNK = ["", "a", "b", "{}", "[]", "null", "1", '"\\ud800"', "[[", "../x", "é🦀\0", "<|im_end|>"]
# What the strings of some functions must be for the call to get anywhere. No URL names a host.
APT = {
    "model.open": [None],
    "model.render": [CHAT, "{}"],
    "model.render-tokens": [CHAT, "{}"],
    "model.tool-grammar": [TOOLS, "{}"],
    "model.split-reply-with-tools": ["a", TOOLS],
    "grammar.json": ['{"type": "array"}'],
    "grammar.regex": ["[a-z ]*"],
    "grammar.lark": ["start: /.+/"],
    "launch.named": ["completion"],
    "launch.python": [CHILD],
    "launch.start": ["{}"],
    "request.create": ["GET", "a"],
    "request.set-body": ["YQ=="],
    "array.create": ["bool"],
    "array.write": [""],
    "graph.add": ["index", ""],
    "pass.data": ["logits"],
    "emit": ["1"],
    "child.send": ["1"],
    "publish": ["a", "1"],
    "store-set": ["a", "1"],
    "store-compare-and-set": ["a", "1", "2"],
}


class Function:
    def __init__(self, interface, name, parameters):
        self.name, self.parameters = name.rpartition("]")[2], parameters
        resource, _, member = self.name.rpartition(".")
        home = importlib.import_module(f"wit_world.imports.{interface}")
        home = getattr(home, resource.title().replace("-", "")) if resource else home
        self.call = getattr(home, member.replace("-", "_"))


class Caller:
    def __init__(self, seed):
        self.random, self.handles = random.Random(seed), {}

    def keep(self, value):
        for item in value if isinstance(value, list) else [value]:
            if hasattr(item, "__exit__"):
                self.handles.setdefault(type(item).__name__, []).append(item)
        return value

    def held(self, resource):
        return self.handles.get(resource.rpartition(".")[2].title().replace("-", ""), [])

    def call(self, function, arguments):
        """Returns the kind and the message of a refusal."""
        try:
            self.keep(function.call(*arguments))
        except Err as failure:
            error = self.keep(failure.value)
            kind, message = error.kind(), error.message()
            assert kind != "internal", f"{function.name}: {message}"
            return kind, message

    def furnish(self):
        """Makes a handle of every type."""
        keep = self.keep
        model = keep(models.Model.open(self.random.choice([None, None, *models.names()])))
        keep(tokenize.Decoder.create(keep(tokenize.Tokenizer.open(model))))
        keep(sampling.Sampler.create())
        keep(sampling.Grammar.regex("(?s:.*)"))
        sequence = keep(kv.Sequence.create(model))
        sequence.append(list(range(30, 50)))
        keep(sequence.pages())
        keep(forward.Generation.create(keep(sequence.fork())))
        keep(sequence.compact([1, 2], True))
        step = keep(forward.Pass.create(sequence))
        step.set_distributions(True)
        settle(step.start([5, 6, 7]))
        keep(forward.Query.create(keep(step.distributions())[0]))
        keep(kv.Sequence.create(model))
        keep(hooks.Array.create(model, "bool", [1])).write("AQ==")
        for layer, source in (0, "hidden"), (None, "logits"):
            graph = keep(hooks.Graph.create(model, "a", layer))
            value = graph.add("abs", [graph.add(source, [], [], "").id], [], "").id
            graph.add("record", [value], [], source)
            graph.add("result", [value], [], "")
        keep(sequence.fork()).set_hooks(self.held("graph")[-2:])
        keep(agents.Subscription.open("a")).receive()
        keep(keep(agents.Request.create("GET", "a")).fetch())
        keep(agents.Launch.python(CHILD))
        if not self.held("child"):
            settle(keep(agents.Launch.python(CHILD).start("{}")).ticket())
        keep(runtime.receive())

    def value(self, shape, strings, wild):
        """Raises IndexError if it has no handle of a type."""
        pick, kind = self.random.choice, shape[0]
        if kind == "borrow":
            return pick(self.held(shape[1])[-pick([1, 2, 4, 99]) :])
        if kind == "option":
            return self.value(shape[1], strings, wild) if pick([0, 1, 1]) else None
        if kind == "string":
            apt = strings.pop(0) if strings else pick("ab")
            return pick(JUNK) if wild else apt
        if kind == "list":
            count = pick([0, 1, 2, 4, 64, 1100] if wild else [1, 1, 2, 3, 20])
            if shape[1] == ["u32"] and not wild:
                return sorted(self.random.sample(range(pick([count, 24, 300])), count))
            if shape[1] == ["f32"] and pick([0, 1]):
                return [0.5] * 64
            return [self.value(shape[1], [], wild and count < 5) for _ in range(count)]
        if kind in ("f32", "f64"):
            return pick([0.0, -1.0, 1e-30, 1e9, math.nan, math.inf] if wild else [0.1, 0.5, 1.0])
        if kind == "bool":
            return pick([False, True])
        top = largest(kind)
        return pick([0, 255, top // 2, top] if wild else [0, 1, 2, 3, 15, 16, 17, 22, 40])

    def drop_one(self):
        handles = self.random.choice(list(self.handles.values()))
        if handles:
            handles.pop(self.random.randrange(len(handles))).__exit__(None, None, None)


def largest(kind):
    return (1 << int(kind[1:]) - (kind[0] == "s")) - 1


def settle(ticket):
    while ticket not in runtime.wait(None):
        pass


def at_random(functions, seed, calls):
    """Returns the functions that it has called, and those that have ever succeeded."""
    caller, called, succeeded = Caller(seed), set(), set()
    chance = caller.random.random
    changing = {"start": 8, "read": 6, "append": 3, "fork": 3, "hide": 3, "truncate": 2, "keep": 4}
    weights = [
        0.3 if f.name.startswith("launch") else changing.get(f.name.rpartition(".")[2], 1)
        for f in functions
    ]
    for number in range(calls):
        if number % 400 == 0:
            caller.furnish()
        (function,) = caller.random.choices(functions, weights)
        strings = list(APT.get(function.name, ()))
        try:
            arguments = [caller.value(s, strings, chance() < 0.15) for s in function.parameters]
        except IndexError:
            continue
        if function.name == "wait":
            arguments = [caller.random.choice([0.0, -1.0, math.nan, 0.001])]
        called.add(function.name)
        if not caller.call(function, arguments):
            succeeded.add(function.name)
        if chance() < 0.06:
            caller.drop_one()
        if chance() < 0.05:
            runtime.wait(0.003)
    for name in models.names():
        for share in ("a", "b", "1", "null"):
            kv.unshare(models.Model.open(name), share)
    return sorted(called), sorted(succeeded)


def huge(shape, caller, text):
    """Above every limit of the host, but within those of one call."""
    kind = shape[0]
    if kind == "option":
        return huge(shape[1], caller, text)
    if kind == "list":
        element = "x" * 100 if shape[1] == ["string"] else huge(shape[1], caller, text)
        return [element] * (5000 if shape[1][0] == "borrow" else 50_000)
    if kind == "borrow":
        return caller.held(shape[1])[0]
    sizes = {"string": text, "bool": True, "f32": 3e38, "f64": 1e308}
    return sizes[kind] if kind in sizes else largest(kind)


def each_huge(functions):
    """What became of each argument that has a size, by function and place."""
    caller, outcomes, text = Caller(0), {}, "x" * ((16 << 20) + 4)
    caller.furnish()
    for function in functions:
        for place, shape in enumerate(function.parameters):
            inner = shape[1] if shape[0] == "option" else shape
            if inner[0] not in ("borrow", "bool") and function.name != "wait":
                strings = list(APT.get(function.name, ()))
                arguments = [caller.value(s, strings, False) for s in function.parameters]
                arguments[place] = huge(shape, caller, text)
                outcomes[f"{function.name} {place}"] = caller.call(function, arguments)
    return outcomes


async def main(wit: list, seed: int | None = None, calls: int = 0):
    functions = [Function(*each) for each in wit]
    return each_huge(functions) if seed is None else at_random(functions, seed, calls)
