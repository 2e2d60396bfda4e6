"""Prints all that a release promises, for tests/data/surface.txt."""

import argparse
import dataclasses
import dis
import functools
import inspect
import itertools
import re
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tartlet
import tartlet.testing
import tartlet.trl
import tartlet_sdk
from tartlet import files
from tartlet.cli import make_parser
from tartlet.config.settings import QUOTAS, SETTINGS, Settings
from tartlet.daemon.api.app import create_app
from tartlet.daemon.auth.keyring import Keyring
from tartlet.daemon.core import Daemon
from tartlet.native_host import wit
from tartlet.testing._hooks import Trial, try_on
from tartlet_backend.graph import graph
from tartlet_sdk import _arguments
from tartlet_sdk._at import At
from tartlet_sdk._fixed import Fixed

PACKAGE = Path(tartlet.__file__).parent


def of_wit():
    def spell(shape):
        if not isinstance(shape, tuple):
            return str(shape).removeprefix("tartlet:inferlet/")
        return f"{shape[0]}<{', '.join(map(spell, shape[1:]))}>" if shape[1:] else shape[0]

    for name, interface in wit.interfaces().items():
        text = re.sub(r"//.*|%", "", (files.WIT / f"{name}.wit").read_text())
        for function, parameters in re.findall(
            r"([\w-]+):\s*(?:static )?func\((.*?)\)", text, re.S
        ):
            labels = re.findall(r"([\w-]+):", parameters)
            yield f"wit {name} names {function}({', '.join(labels)})"
        for function, (parameters, result) in interface.functions.items():
            yield f"wit {name} {function}({', '.join(map(spell, parameters))}) -> {spell(result)}"
    for line in re.findall(
        r"^ *((?:package|import|export) .*);", (files.WIT / "world.wit").read_text(), re.M
    ):
        yield f"wit {line}"
    yield from (f"wit package tartlet:inferlet@{version}" for version in files.WIT_VERSIONS)
    yield from (f"wit hooks operation {name}" for name in graph._COUNTS if name != "data")


def of_function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = ", ".join(p.name for p in plain if p.default is p.empty)
    yield f"{name}({needed}){' async' * inspect.iscoroutinefunction(function)}"
    for place, p in enumerate(parameters):
        where = f" at {place}" if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
        default = f" = {p.default!r}" if isinstance(p.default, int | float | str) else ""
        yield f"{name} takes {'**' * (p.kind is p.VAR_KEYWORD)}{p.name}{where}{default}"


def of_class(name, cls, made_by_users):
    if issubclass(cls, Exception):
        yield f"{name} is an error{f' of kind {cls.kind}' if hasattr(cls, 'kind') else ''}"
        return
    if made_by_users:
        yield from of_function(name, cls)
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    for base in (base for base in cls.__mro__ if base.__module__.startswith("tartlet")):
        assigned = (getattr(each, "__code__", None) for each in vars(base).values())
        stored = [i for code in filter(None, assigned) for i in _stored_on_self(code)]
        for member in {*vars(base), *getattr(base, "__annotations__", ()), *stored}:
            value = getattr(cls, member, None)
            if re.fullmatch("__(len|a?iter|a?enter)__", member):
                yield f"{name}.{member}"
            elif not member.startswith("_") and not isinstance(vars(base).get(member), Fixed):
                path = f"{name}.{member}"
                yield from of_function(path, value) if callable(value) else [path]


def _stored_on_self(code):
    pairs = itertools.pairwise(dis.get_instructions(code))
    return [b.argval for a, b in pairs if b.opname == "STORE_ATTR" and "self" in str(a.argval)]


def of_python():
    made = {"Client", "AsyncClient", "ScriptedModel"}
    made |= {"Context", "Sequence", "Pass", "Sampler", "Inferlet", "Array"}
    for module in (tartlet, tartlet.testing, tartlet.trl, tartlet_sdk):
        for name in module.__all__:
            path, value = f"python {module.__name__}.{name}", getattr(module, name)
            if inspect.isroutine(value):
                yield from of_function(path, value)
            elif inspect.ismodule(value):
                for member in value.__all__:
                    found, inner = getattr(value, member), f"{path}.{member}"
                    yield from of_function(inner, found) if callable(found) else [inner]
            else:
                yield from of_class(
                    path, value if inspect.isclass(value) else type(value), name in made
                )
    yield from of_class("python at", At, made_by_users=False)
    yield from of_function("python tartlet_sdk.Hook.try_on", functools.partial(try_on, None))
    yield from of_class("python trial", Trial, made_by_users=False)


def of_javascript():
    folder = PACKAGE / "languages/js_sdk"
    for names, module in re.findall(r'\{(.*)\} from "./(\w+)"', (folder / "index.ts").read_text()):
        source = (folder / f"{module}.ts").read_text()
        for name in re.findall(r"(\w+)(?:,| $)", names):
            yield f"js {name}"
            body = re.search(rf"export (?:class|interface) {name}\b.*?^\}}", source, re.S | re.M)
            members = r"^  (?:(?:static|readonly|async|get) )*([a-z]\w*)\??[(:<]"
            public = re.sub(r"@internal.*?\*/\n[^\n]*", "", body[0] if body else "", flags=re.S)
            yield from (f"js {name}.{member}" for member in re.findall(members, public, re.M))


def of_command(parser):
    yield f"cli {parser.prog}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from of_command(command)
        elif action.dest != "help":
            for word in action.option_strings or [action.metavar]:
                yield f"cli {parser.prog} {word}"


def of_routes():
    with TemporaryDirectory() as folder:
        spec = create_app(Daemon(Settings(data_dir=folder)), Keyring(None)).openapi()
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            yield (route := f"http {method.upper()} {path}")
            yield from (f"{route} {p['in']} {p['name']}" for p in operation.get("parameters", ()))
            content = operation.get("requestBody", {}).get("content", {})
            if ref := content.get("application/json", {}).get("schema", {}).get("$ref"):
                body = spec["components"]["schemas"][ref.rpartition("/")[2]]
                yield f"{route} needs ({', '.join(body.get('required', ()))})"
                yield from (f"{route} field {name}" for name in body["properties"])


def of_library():
    for path in files.LIBRARY.glob("*.py"):
        if not path.stem.startswith("openai-"):  # Those are the routes' own.
            schema = _arguments.describe(runpy.run_path(str(path))["main"])["parameters"]
            yield f"library {path.stem}({', '.join(schema['required'])})"
            yield from (f"library {path.stem} takes {name}" for name in schema["properties"])


def listing():
    config = [f"config {name}" for name in SETTINGS] + [
        f"config tenants.*.{q}" for q in (*QUOTAS, "weight")
    ]
    parts = (
        of_wit(),
        of_python(),
        of_javascript(),
        of_command(make_parser()),
        of_routes(),
        of_library(),
    )
    return {*config, *(line for part in parts for line in part)}


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in sorted(listing()))
