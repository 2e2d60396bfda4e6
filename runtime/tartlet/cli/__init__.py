"""The `tartlet` command."""

import os
import sys
from importlib.metadata import version
from typing import NoReturn

from tartlet.cli import (
    adapters,
    backend,
    bench,
    build,
    check,
    keys,
    manage,
    new,
    run,
    serve,
    snapshots,
)
from tartlet.cli import map as map_
from tartlet.cli.options import Parser
from tartlet.client.output import print_error
from tartlet.errors import TartletError

WRONG_USAGE = ("invalid-argument", "not-found", "bad-arguments")


def make_parser() -> Parser:
    parser = Parser(prog="tartlet", description="Runs small programs beside a language model.")
    parser.add_argument("--version", action="version", version=version("tartlet"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    of_data = adapters, snapshots, keys
    for module in (run, map_, serve, backend, new, build, manage, bench, check, *of_data):
        module.add_commands(commands)
    return parser


def main() -> NoReturn:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        options = make_parser().parse_args(sys.argv[1:] or ["--help"])
        status = options.command(options) or 0
        sys.stdout.flush()
    except TartletError as error:
        print_error(error)
        status = 2 if error.kind in WRONG_USAGE else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        status = 141
    sys.exit(status)
