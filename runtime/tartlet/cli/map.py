"""`tartlet map`."""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tartlet.cli.flags import read_args, read_flags
from tartlet.cli.options import Parser, add_command, add_run_options, checked, chosen_daemon
from tartlet.client.asynchronous import AsyncClient
from tartlet.config import flag, whole
from tartlet.errors import invalid
from tartlet.mapping.arguments import Arguments
from tartlet.mapping.results import Results
from tartlet.mapping.runs import Runs
from tartlet.mapping.tables import read_table
from tartlet.naming import find_model
from tartlet.program import is_path, read_program

HELP = {"-h", "--help"}
# An inferlet of the first release may have one of these itself, and then it stays the inferlet's.
ADDED_LATER = {
    "--array-memory",
    "--context-length",
    "--generation-defaults",
    "--kernels",
    "--quantize",
    "--response-space",
    "--response-ttl",
    "--tokenizer",
    "--tenant-tokens",
}


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "map", map_)
    parser.usage = "%(prog)s INFERLET --input FILE --output FILE [OPTIONS] [ITS FLAGS]"
    parser.set_defaults(parser=parser)
    parser.add_argument(
        "--input", metavar="FILE", help="JSON Lines or CSV, whose fields are the arguments"
    )
    parser.add_argument(
        "--output", metavar="FILE", help="gets a line of JSON for each row; is resumed if it exists"
    )
    parser.add_argument(
        "--concurrency",
        metavar="N",
        type=checked(whole(1, 1000)),  # Each has a connection, and 1,024 files is a common limit.
        default=32,
        help="how many rows run at once (default: 32)",
    )
    parser.add_argument("--retry", action="store_true", help="run the failed rows again")
    add_run_options(parser)


def map_(options: Namespace) -> int:
    """Run an inferlet once for each row of a file."""
    if not options.words:
        raise invalid("name an inferlet, as in `tartlet map chat --input FILE --output FILE`.")
    name, *words = options.words
    ours = options.parser._option_string_actions.keys() - HELP - ADDED_LATER
    late, flags = _take_options(options.parser, words, options, ours)
    if asking := (HELP | ADDED_LATER) & {word.partition("=")[0] for word in flags}:
        with chosen_daemon(options, load_models=False) as client:
            inferlet = client._ask("GET", "inferlets", client._ref(name))
        if asking & HELP:
            read_flags(f"tartlet map {name}", inferlet, ["--help"])
        _, flags = _take_options(options.parser, flags, options, ADDED_LATER - _flags_of(inferlet))
    source, target = _paths(options)
    table = read_table(source)
    args = read_args(options.args)
    if is_path(name):
        read_program(Path(name))  # A mistyped path shouldn't wait for a daemon.

    with chosen_daemon(options, load_models=True) as client:
        inferlet = client._ask("GET", "inferlets", client._ref(name))
        _refuse_ambiguous(late, inferlet)
        args |= read_flags(f"tartlet map {name}", inferlet, flags)
        arguments = Arguments(table, inferlet["parameters"], args)
        status = client.status()
        served = list(dict.fromkeys(model["name"] for model in status["models"]))
        model = find_model(options.model and options.model[0], served)
        with Results(target, {"args": args, "digest": inferlet["digest"], "model": model}) as done:
            done.resume(table.rows, options.retry)
            for note in arguments.notes():
                print(f"note: {note}", file=sys.stderr)
            from tartlet.mapping.job import Job  # The other commands start faster without it.

            sender = AsyncClient(client.url, client.api_key).options(
                model=model, priority=options.priority, timeout=options.timeout
            )
            job = Job(table, arguments, done, Runs(sender, inferlet["ref"], status))

            async def run() -> None:
                async with sender:
                    await job.run(options.concurrency)

            try:
                asyncio.run(run())
            finally:
                print(job.summary(), file=sys.stderr)
            return int(any(done.failed.values()))


def _take_options(
    parser: Parser, words: list[str], options: Namespace, wanted: set[str]
) -> tuple[set[str], list[str]]:
    """Moves the wanted ones from `words` to `options`. Returns their names, and the rest."""
    actions = parser._option_string_actions
    ours = []
    theirs = []
    names = set()
    rest = iter(words)
    for word in rest:
        name, attached, _ = word.partition("=")
        if name not in wanted:
            theirs.append(word)
            continue
        names.add(name)
        ours.append(word)
        if not attached and actions[name].nargs != 0 and (value := next(rest, None)) is not None:
            ours.append(value)
    parser.parse_args(ours, options)
    return names, theirs


def _flags_of(inferlet: dict[str, Any]) -> set[str]:
    return set(map(flag, inferlet["parameters"].get("properties", {})))


def _refuse_ambiguous(late: set[str], inferlet: dict[str, Any]) -> None:
    if both := (late & _flags_of(inferlet)) - {"--input", "--output"}:
        raise invalid(
            f"both Tartlet and the inferlet take {min(both)}. Put Tartlet's before the inferlet's "
            "name, and give the inferlet's in --args."
        )


def _paths(options: Namespace) -> tuple[Path, Path]:
    if missing := [flag(name) for name in ("input", "output") if not getattr(options, name)]:
        raise invalid(f"`tartlet map` needs {' and '.join(missing)}. See `tartlet map --help`.")
    source = Path(options.input).expanduser()
    target = Path(options.output).expanduser()
    if source.resolve() == target.resolve():
        raise invalid(f"{source} is both --input and --output. Give another --output.")
    return source, target
