"""`tartlet map`."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tartlet.cli.flags import read_args, read_flags
from tartlet.cli.options import Parser, add_command, add_run_options, checked, chosen_daemon
from tartlet.client.asynchronous import AsyncClient
from tartlet.config import flag, whole
from tartlet.errors import TartletError, invalid
from tartlet.mapping.arguments import Arguments
from tartlet.mapping.results import Results
from tartlet.mapping.runs import Runner, Runs
from tartlet.mapping.sweep import read_sweep
from tartlet.mapping.tables import Table, read_table
from tartlet.naming import find_model
from tartlet.program import is_path, read_program, would_bundle

if TYPE_CHECKING:
    from tartlet.mapping.job import Job

CONCURRENCY = 32
HELP = {"-h", "--help"}
# An inferlet of the first release may have one of these itself, and then it stays the inferlet's.
ADDED_LATER = {
    "--adapter-rank",
    "--adapter-space",
    "--array-memory",
    "--context-length",
    "--generation-defaults",
    "--kernels",
    "--native",
    "--quantize",
    "--response-space",
    "--response-ttl",
    "--states",
    "--sweep",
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
        help=f"how many rows run at once (default: {CONCURRENCY})",
    )
    parser.add_argument("--retry", action="store_true", help="run the failed rows again")
    parser.add_argument(
        "--sweep",
        metavar="NAME=A,B,C",
        action="append",
        help="run each row at each of these values of an argument; several give all combinations",
    )
    parser.add_argument(
        "--native", action="store_true", help="run in this Python, with no sandbox, and with NumPy"
    )
    add_run_options(parser)


def map_(options: Namespace) -> int:
    """Run an inferlet once for each row of a file."""
    if not options.words:
        raise invalid("name an inferlet, as in `tartlet map chat --input FILE --output FILE`.")
    name, *words = options.words
    ours = options.parser._option_string_actions.keys() - HELP - ADDED_LATER
    late, flags = _take_options(options.parser, words, options, ours)
    if not options.native:
        flags = _take_newer_options(name, flags, options, partial(_describe, name, options))
    if options.native:
        return _map_natively(name, flags, late, options)
    if "--adapter" in late:  # If it is meant for the inferlet, a daemon's refusal would mislead.
        without = Namespace(**vars(options) | {"adapter": None})
        _refuse_ambiguous(late, _describe(name, without, set()))
    source, target = _paths(name, options)
    table = read_table(source)
    args = read_args(options.args)
    if is_path(name):
        read_program(Path(name))  # A mistyped path shouldn't wait for a daemon.

    with chosen_daemon(options, load_models=True) as client:
        inferlet = client._ask("GET", "inferlets", client._ref(name))
        _refuse_ambiguous(late, inferlet)
        args |= read_flags(f"tartlet map {name}", inferlet, flags)
        arguments = _arguments(table, inferlet, args, options)
        status = client.status()
        served = list(dict.fromkeys(model["name"] for model in status["models"]))
        model = find_model(options.model and options.model[0], served)
        sender = AsyncClient(client.url, client.api_key).options(
            model=model, priority=options.priority, timeout=options.timeout
        )
        runs = Runs(sender, inferlet["ref"], status)

        async def run(job: "Job") -> None:
            async with sender:
                await job.run(options.concurrency or CONCURRENCY)

        with _job(target, arguments, inferlet["digest"], model, runs, options.retry) as job:
            asyncio.run(run(job))
        return int(job.has_failures)


def _map_natively(name: str, flags: list[str], late: set[str], options: Namespace) -> int:
    from tartlet.cli.native import native_settings, source_path  # As slow as a worker to import.
    from tartlet.mapping.native_runs import NativeRuns, describe
    from tartlet.native_host.run import run_to_end
    from tartlet.native_host.source import source_of

    settings = native_settings(options)
    path = source_path(name)
    packed = read_program(path)
    program = source_of(packed, path, settings)
    with redirect_stdout(sys.stderr):  # Where a guest's prints go in the sandbox too.
        inferlet = run_to_end(describe(program, settings))
    flags = _take_newer_options(name, flags, options, lambda _: inferlet)
    source, target = _paths(name, options)
    _refuse_ambiguous(late, inferlet)
    args = read_args(options.args) | read_flags(f"tartlet map {name}", inferlet, flags)
    arguments = _arguments(read_table(source), inferlet, args, options)

    # Rows that run together would find each other's modules.
    usual = CONCURRENCY if program.is_one_file else 1

    async def run() -> int:
        # The settings are read again, since the newer options may have changed them.
        runs = NativeRuns(program, native_settings(options), options.priority, options.timeout)
        async with runs.serving() as model:
            with _job(target, arguments, packed.digest, model, runs, options.retry) as job:
                await job.run(options.concurrency or usual)
        return int(job.has_failures)

    with redirect_stdout(sys.stderr):
        return run_to_end(run())


def _arguments(
    table: Table, inferlet: dict[str, Any], args: dict[str, Any], options: Namespace
) -> Arguments:
    parameters = inferlet["parameters"]
    return Arguments(table, parameters, args, read_sweep(options.sweep or [], parameters))


@contextmanager
def _job(
    target: Path, arguments: Arguments, digest: str, model: str, runs: Runner, retry: bool
) -> Iterator["Job"]:
    from tartlet.mapping.job import Job  # The other commands start faster without it.

    with Results(target, {"args": arguments.fixed, "digest": digest, "model": model}) as done:
        done.resume(arguments, retry)
        for note in arguments.notes():
            print(f"note: {note}", file=sys.stderr)
        job = Job(arguments, done, runs)
        try:
            yield job
        finally:
            print(job.summary(), file=sys.stderr)


def _describe(name: str, options: Namespace, asking: set[str]) -> dict[str, Any]:
    """In the sandbox, since the flag that asks for a native run may be the inferlet's own."""
    with chosen_daemon(options, load_models=False) as client:
        try:
            return dict(client._ask("GET", "inferlets", client._ref(name)))
        except TartletError as error:
            if "--native" not in asking or error.kind != "failed":
                raise
            advice = "To load it outside the sandbox, put --native before the inferlet's name."
            raise TartletError(error.kind, f"{error.message} {advice}") from None


def _take_newer_options(
    name: str, flags: list[str], options: Namespace, describe: Callable[[set[str]], dict[str, Any]]
) -> list[str]:
    """Those that the inferlet doesn't have itself. With --help, this prints its help and exits."""
    if asking := (HELP | ADDED_LATER) & {word.partition("=")[0] for word in flags}:
        inferlet = describe(asking)
        if asking & HELP:
            read_flags(f"tartlet map {name}", inferlet, ["--help"])
        _, flags = _take_options(options.parser, flags, options, ADDED_LATER - _flags_of(inferlet))
    return flags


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


def _paths(name: str, options: Namespace) -> tuple[Path, Path]:
    if missing := [flag(each) for each in ("input", "output") if not getattr(options, each)]:
        raise invalid(f"`tartlet map` needs {' and '.join(missing)}. See `tartlet map --help`.")
    source = Path(options.input).expanduser()
    target = Path(options.output).expanduser()
    if source.resolve() == target.resolve():
        raise invalid(f"{source} is both --input and --output. Give another --output.")
    if is_path(name) and _would_send(Path(name).expanduser(), target):
        raise invalid(
            f"the inferlet's `files` would include {target}, so it would change with each result, "
            "and could not be resumed. Give an --output that they don't name."
        )
    return source, target


def _would_send(inferlet: Path, target: Path) -> bool:
    """Patterns match only what exists, so the file and its folders are made for the moment."""
    with ExitStack() as stack:
        with suppress(OSError):  # It exists, or opening it for the results will say why it can't.
            for folder in reversed([each for each in target.parents if not each.exists()]):
                folder.mkdir()
                stack.callback(folder.rmdir)
            target.touch(exist_ok=False)
            stack.callback(target.unlink)
        return target.exists() and would_bundle(inferlet, target)
