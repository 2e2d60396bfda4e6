"""The commands that manage inferlets and runs."""

import json
import time
from argparse import Namespace
from typing import Any

from tartlet.cli.options import add_command, add_data_options, add_server, any_daemon, connect
from tartlet.client.output import EventPrinter, print_table


def add_commands(commands: Any) -> None:
    functions: dict[str, Any] = {"upload": upload, "list": list_, "remove": remove, "ps": ps}
    functions |= {"kill": kill, "logs": logs, "status": status}
    parsers = {name: add_command(commands, name, function) for name, function in functions.items()}
    for name, parser in parsers.items():
        (add_data_options if name == "list" else add_server)(parser)
        if name in ("list", "ps", "logs", "status"):
            parser.add_argument("--json", action="store_true", help="print JSON")
    parsers["upload"].add_argument(
        "path", metavar="PATH", help="a .py file, a folder or a .wasm file"
    )
    parsers["upload"].add_argument("--name", help="by default the file's")
    parsers["remove"].add_argument("name", metavar="NAME[@DIGEST]")
    parsers["ps"].add_argument(
        "-a", "--all", action="store_true", help="also those that have ended"
    )
    parsers["status"].add_argument("--check", action="store_true", help="account for every page")
    parsers["kill"].add_argument("id", metavar="RUN")
    parsers["logs"].add_argument("id", metavar="RUN")
    parsers["logs"].add_argument("-f", "--follow", action="store_true", help="go on until it ends")


def upload(options: Namespace) -> None:
    """Store an inferlet on a daemon."""
    print(connect(options).upload(options.path, options.name))


def list_(options: Namespace) -> None:
    """Show the uploads and the library."""
    with any_daemon(options) as client:
        inferlets = client._ask("GET", "inferlets")["inferlets"]
    if options.json:
        return print(json.dumps(inferlets))
    rows = ([i["name"], i["origin"], i["summary"]] for i in inferlets)
    print_table(["NAME", "FROM", "SUMMARY"], rows)


def remove(options: Namespace) -> None:
    """Remove an upload, or one version of it."""
    connect(options)._ask("DELETE", "inferlets", options.name)


def ps(options: Namespace) -> None:
    """Show the running inferlets."""
    runs = connect(options)._ask("GET", "runs", params={"all": options.all})["runs"]
    if options.json:
        return print(json.dumps(runs))
    rows = (
        [
            r["id"],
            r["inferlet"],
            "detached" if r["detached"] and not r["ended_at"] else r["state"],
            f"{(r['ended_at'] or time.time()) - r['started_at']:.1f}",
        ]
        for r in runs
    )
    print_table(["RUN", "INFERLET", "STATE", "SECONDS"], rows)


def kill(options: Namespace) -> None:
    """End a run."""
    connect(options)._ask("DELETE", "runs", options.id)


def logs(options: Namespace) -> None:
    """Show what a run has emitted and printed."""
    client = connect(options)
    printer = EventPrinter(options.json)
    for event in client._events(client._events_request(options.id, 0, options.follow)):
        printer.show(event)
    printer.end_line()


def status(options: Namespace) -> int:
    """Show a daemon's models and their pages."""
    answer = connect(options)._ask("GET", "status", params={"check": options.check})
    problems = [
        f"{model['name']}: {problem}"
        for model in (answer["models"] if options.check else ())
        for problem in model.get("problems", [f"it is {model['state']}, and can't be checked"])
    ]
    if options.json:
        print(json.dumps(answer))
    else:
        _print_status(answer)
        if options.check:
            print("\n".join(problems) or "check: every page is accounted for")
    return int(bool(problems))


def _print_status(answer: dict[str, Any]) -> None:
    facts = ["name", "state", "device", "dtype", "kernels"]
    pages = ["total", "free", "cached", "in_use", "swapped"]
    rows = (
        [model.get(key, "-") for key in facts]
        + [model.get("pages", {}).get(key, "-") for key in pages]
        for model in answer["models"]
    )
    header = ["MODEL", "STATE", "DEVICE", "DTYPE", "KERNELS"]
    print_table([*header, "PAGES", "FREE", "CACHED", "IN USE", "SWAPPED"], rows)
    if hybrids := [model for model in answer["models"] if "states" in model]:
        print()
        of_states = ([model["name"], *map(model["states"].get, pages)] for model in hybrids)
        print_table(["MODEL", "STATES", "FREE", "CACHED", "IN USE", "SWAPPED"], of_states)
    figures = ["weight", "computed_tokens", "cached_tokens", "waited_seconds"]
    figures += ["pages_in_use", "pages_swapped"]
    of_tenants = [
        [name, model["name"], *(round(x[figure], 3) for figure in figures)]
        for model in answer["models"]
        for name, x in model.get("tenants", {}).items()
    ]
    if of_tenants:
        print()
        header = ["TENANT", "MODEL", "WEIGHT", "TOKENS", "CACHED", "WAITED S", "IN USE", "SWAPPED"]
        print_table(header, of_tenants)
    runs = sum(worker["runs"] for worker in answer["workers"])
    print(f"\nworkers: {len(answer['workers'])}, runs: {runs}")
