"""Turns an inferlet's JSON Schema into flags, and flags into its arguments."""

import argparse
import json
from pathlib import Path
from typing import Any

from tartlet import files
from tartlet.cli.options import Parser, checked
from tartlet.config import flag
from tartlet.errors import TartletError, invalid

Schema = dict[str, Any]
_METAVARS = {"string": "TEXT", "integer": "N", "number": "X"}
_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


def read_args(given: str | None) -> dict[str, Any]:
    """The value of --args: a JSON object, or @ and a file that holds one."""
    if given is None:
        return {}
    name = "--args"
    if given.startswith("@"):
        name = given[1:]
        given = files.decode(files.read_bytes(Path(name).expanduser()), name)
    if not isinstance(args := files.parse_json(given, name), dict):
        raise invalid(f'{name} must be a JSON object, such as {{"prompt": "Hello"}}.')
    return args


def parse_flags(
    name: str, inferlet: Schema, flags: list[str], args: dict[str, Any]
) -> dict[str, Any]:
    """Flags win over `args`. With --help, this prints the help and exits."""
    schema = inferlet["parameters"]
    required = schema.get("required") if isinstance(schema.get("required"), list) else []
    parser = Parser(
        prog=f"tartlet run {name}".replace("%", "%%"),
        usage="%(prog)s [FLAGS]",
        description=inferlet["description"].replace("%(", "% ("),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",
    )
    for key, member in schema.get("properties", {}).items():
        if key:
            _add_flag(parser, key, member, key in required)
    args = args | vars(parser.parse_args(_attach_values(flags, parser)))
    if missing := [flag(str(key)) for key in required if str(key) not in args]:
        parser.error(f"{name} needs {' and '.join(missing)}")
    return args


def _add_flag(parser: Parser, key: str, schema: Schema, required: bool) -> None:
    default = schema.get("default")
    note = (
        "(required)" if required else "" if default is None else f"(default: {json.dumps(default)})"
    )
    help = f"{schema.get('description', '')} {note}".strip().replace("%", "%%")
    options = [option for option in _options(schema) if option.get("type") != "null"]
    only = options[0] if len(options) == 1 else {}
    items = only.get("items") if only.get("type") == "array" else None
    settings: dict[str, Any]
    if only.get("type") == "boolean":
        settings = {"action": "store_true"}
        if default is not False:  # Otherwise there is nothing to turn off, and it stays unlisted.
            help = f"{help} (--no-{flag(key)[2:]} turns it off)".strip()
        parser.add_argument(
            f"--no-{flag(key)[2:]}", dest=key, action="store_false", help=argparse.SUPPRESS
        )
    elif isinstance(items, dict) and str(items.get("type")) in _METAVARS:
        settings = {"action": "extend", "nargs": "+"} | _value_settings([items])
    else:
        settings = _value_settings(options)
    parser.add_argument(flag(key), dest=key, help=help, **settings)


def _options(schema: Schema) -> list[Schema]:
    """The alternatives of a schema, each with one type or none."""
    if isinstance(schema.get("anyOf"), list):
        return [o for part in schema["anyOf"] if isinstance(part, dict) for o in _options(part)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": str(name)} for name in schema["type"]]
    return [schema]


def _value_settings(options: list[Schema]) -> dict[str, Any]:
    choices = [
        c for option in options if isinstance(option.get("enum"), list) for c in option["enum"]
    ]
    types = [str(option.get("type", "string")) for option in options if "enum" not in option]
    words = {
        choice if isinstance(choice, str) else json.dumps(choice): choice for choice in choices
    }

    def convert(text: str) -> Any:
        if text in words:
            return words[text]
        for parse in (lambda: files.parse_json(text, ""), lambda: int(text), lambda: float(text)):
            try:
                value = parse()
            except (TartletError, ValueError):
                continue
            finite = not isinstance(value, float) or value - value == 0
            if finite and any(type(value) in _TYPES.get(name, ()) for name in types):
                return value
        if "string" in types:
            return text
        kinds = {"integer": "a whole number", "number": "a number"}
        raise ValueError(
            " or ".join([*words, *(kinds.get(name, f"a JSON {name}") for name in types)])
        )

    metavar = "|".join([*words, *(_METAVARS.get(name, "JSON") for name in types)])
    return {"type": checked(convert), "metavar": "".join(metavar.split()) or "VALUE"}


def _attach_values(flags: list[str], parser: Parser) -> list[str]:
    """Lets a value start with a dash, as in `--prompt -x`, which argparse takes for a flag."""
    known, attached = parser._option_string_actions, list[str]()
    for word in flags:
        waiting = attached and attached[-1] in known and known[attached[-1]].nargs != 0
        if waiting and word.startswith("-") and word not in known and not word[1:2].isdigit():
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached
