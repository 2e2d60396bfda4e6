"""Turns an inferlet's JSON Schema into flags, and flags into its arguments."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from tartlet import files
from tartlet.cli.options import Parser, checked
from tartlet.client import arrays
from tartlet.config import flag
from tartlet.errors import invalid
from tartlet.schema import Reader, Schema, required, with_files

_METAVARS = {"string": "TEXT", "integer": "N", "number": "X"}


def read_args(given: str | None) -> dict[str, Any]:
    """The value of --args: a JSON object, or @ and a file that holds one."""
    if given is None:
        return {}
    name = "--args"
    if given.startswith("@"):
        name = given[1:]
        given = files.decode(files.read_bytes(Path(os.path.expanduser(name))), name)
    if not isinstance(args := files.parse_json(given, name), dict):
        raise invalid(f'{name} must be a JSON object, such as {{"prompt": "Hello"}}.')
    return args


def parse_flags(
    name: str, inferlet: Schema, flags: list[str], args: dict[str, Any]
) -> dict[str, Any]:
    """Flags win over `args`. With --help, this prints the help and exits."""
    args = args | read_flags(f"tartlet run {name}", inferlet, flags)
    if missing := [flag(key) for key in required(inferlet["parameters"]) if key not in args]:
        raise invalid(f"{name} needs {' and '.join(missing)}. See `tartlet run {name} --help`.")
    schemas = inferlet["parameters"].get("properties", {})
    return {key: with_files(value, schemas.get(key, {}), _load) for key, value in args.items()}


def _load(name: str) -> Any:
    return arrays.read_npy(files.read_bytes(Path(os.path.expanduser(name))), name)


def read_flags(command: str, inferlet: Schema, flags: list[str]) -> dict[str, Any]:
    """The arguments that the flags give, which may be fewer than the inferlet needs."""
    schema = inferlet["parameters"]
    parser = Parser(
        prog=command.replace("%", "%%"),
        usage="%(prog)s [FLAGS]",
        description=inferlet["description"].replace("%(", "% ("),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",
    )
    for key, member in schema.get("properties", {}).items():
        if key:
            _add_flag(parser, key, member, key in required(schema))
    return vars(parser.parse_args(_attach_values(flags, parser)))


def _add_flag(parser: Parser, key: str, schema: Schema, needed: bool) -> None:
    default = schema.get("default")
    note = (
        "(required)" if needed else "" if default is None else f"(default: {json.dumps(default)})"
    )
    help = f"{schema.get('description', '')} {note}".strip().replace("%", "%%")
    reader = Reader(schema)
    settings: dict[str, Any]
    if reader.types == ["boolean"] and not reader.words:
        settings = {"action": "store_true"}
        if default is not False:  # Otherwise there is nothing to turn off, and it stays unlisted.
            help = f"{help} (--no-{flag(key)[2:]} turns it off)".strip()
        parser.add_argument(
            f"--no-{flag(key)[2:]}", dest=key, action="store_false", help=argparse.SUPPRESS
        )
    elif reader.items:
        settings = {"action": "extend", "nargs": "+"} | _value_settings(reader.items)
    else:
        settings = _value_settings(reader)
    parser.add_argument(flag(key), dest=key, help=help, **settings)


def _value_settings(reader: Reader) -> dict[str, Any]:
    metavar = "|".join([*reader.words, *(_METAVARS.get(name, "JSON") for name in reader.types)])
    if reader.takes_array:
        metavar = f"@FILE.npy|{metavar.replace('JSON|JSON', 'JSON')}"
    return {"type": checked(reader), "metavar": "".join(metavar.split()) or "VALUE"}


def _attach_values(flags: list[str], parser: Parser) -> list[str]:
    """Lets a value start with a dash, as in `--prompt -x`, which argparse takes for a flag."""
    known = parser._option_string_actions
    attached = list[str]()
    for word in flags:
        waiting = attached and attached[-1] in known and known[attached[-1]].nargs != 0
        if waiting and word.startswith("-") and word not in known and not word[1:2].isdigit():
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached
