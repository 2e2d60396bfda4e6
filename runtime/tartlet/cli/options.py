"""Options that several commands share."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from tartlet.client.synchronous import Client
from tartlet.config import (
    LISTENING,
    REPEATABLE,
    SETTINGS,
    Settings,
    flag,
    load_settings,
    seconds,
    whole,
)
from tartlet.errors import TartletError, invalid, suggestion
from tartlet.private import private_daemon

DEFAULT_SERVER = f"http://{Settings.host}:{Settings.port}"


class Parser(argparse.ArgumentParser):
    """Reports wrong usage in one line."""

    def __init__(self, **settings: Any) -> None:
        # Abbreviations would break whenever a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise invalid(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        options, unknown = super().parse_known_args(args, namespace)
        if unknown:
            hint = suggestion(unknown[0].partition("=")[0], self._option_string_actions)
            hint = hint or f" See `{self.prog} --help`."
            raise invalid(f"`{self.prog}` doesn't take {unknown[0]!r}.{hint}")
        return options, []


def add_command(commands: Any, name: str, function: Callable[..., Any]) -> Parser:
    parser: Parser = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
    parser.set_defaults(command=function)
    return parser


def add_group(commands: Any, name: str, help: str, functions: dict[str, Any]) -> dict[str, Parser]:
    """A command that has commands of its own. Gives the parser of each."""
    group = commands.add_parser(name, help=help, description=help)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    return {each: add_command(actions, each, function) for each, function in functions.items()}


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Adapts one of the config's parsers for argparse."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None

    return convert


def add_settings(parser: Parser, leave_out: Iterable[str] = ()) -> None:
    group = parser.add_argument_group("settings (each is also a TARTLET_* variable)")
    group.add_argument("--config", metavar="FILE", help="a TOML file of these settings")
    for name, setting in SETTINGS.items():
        if name in leave_out:
            continue
        if setting.default is False:
            help = setting.metadata["help"]
            group.add_argument(flag(name), help=help, action="store_true", default=None)
        else:
            default = setting.default[0] if name == "model" else setting.default  # type: ignore[index]
            shown = "" if default in (None, "auto", ()) else f" (default: {default})"
            group.add_argument(
                flag(name),
                metavar=setting.metadata["metavar"],
                help=(setting.metadata["help"] + shown).replace("%", "%%"),
                action="append" if name in REPEATABLE else "store",
            )


def read_settings(options: argparse.Namespace) -> Settings:
    given = {name: getattr(options, name, None) for name in SETTINGS}
    return load_settings(given, getattr(options, "config", None))


def add_server(parser: Parser, help: str = f"the daemon (default: {DEFAULT_SERVER})") -> None:
    parser.add_argument(
        "--server", metavar="URL", default=os.environ.get("TARTLET_SERVER"), help=help
    )
    parser.add_argument("--api-key", metavar="KEY", help="for that daemon; better, TARTLET_API_KEY")


def connect(options: argparse.Namespace) -> Client:
    return Client(options.server or DEFAULT_SERVER, options.api_key)


def add_run_options(parser: Parser) -> None:
    """For the commands that run an inferlet."""
    add_server(parser, "run on this daemon, rather than on a private one")
    parser.add_argument("--args", metavar="JSON|@FILE", help="arguments as a JSON object")
    parser.add_argument(
        "--priority",
        metavar="0..255",
        type=checked(whole(0, 255)),
        help="higher first (default: 128)",
    )
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=checked(seconds), help="end a run after this long"
    )
    add_settings(parser, leave_out=LISTENING)
    parser.add_argument(
        "words",
        metavar="INFERLET",
        nargs=argparse.REMAINDER,
        help="a .py file, a folder or a .wasm file; else an upload; else one of the library",
    )


@contextmanager
def chosen_daemon(options: argparse.Namespace, load_models: bool) -> Iterator[Client]:
    """That of --server, or else a private one."""
    if options.server:
        for name in ("config", *SETTINGS):
            if name != "model" and getattr(options, name, None) is not None:
                raise invalid(
                    f"{flag(name)} sets up a daemon: give it to `tartlet serve`, or drop --server."
                )
        with connect(options) as client:
            yield client.options(model=options.model and options.model[0])
    else:
        if options.api_key:
            raise invalid("--api-key needs --server, since a private daemon has its own key.")
        settings = read_settings(options)
        if not load_models:
            settings = replace(settings, model=(), backend=())
        with private_daemon(settings) as client:
            yield client


def add_data_options(parser: Parser) -> None:
    """For the commands that also work without a running daemon."""
    add_server(
        parser, f"the daemon (default: {DEFAULT_SERVER}, or if none is there, a private one)"
    )
    parser.add_argument("--data-dir", metavar="DIR", help="use this folder, and no running daemon")


@contextmanager
def any_daemon(options: argparse.Namespace) -> Iterator[Client]:
    if not options.data_dir:
        with connect(options) as client:
            # A private daemon would show another tenant's things than the key's.
            if options.server or client.api_key or _answers(client):
                yield client
                return
    if options.api_key:
        raise invalid("--api-key is for a running daemon. Drop it, or --data-dir.")
    with private_daemon(replace(read_settings(options), model=(), backend=())) as client:
        yield client


def _answers(client: Client) -> bool:
    try:
        client.status()
    except TartletError as error:
        return error.kind != "unreachable"
    return True
