"""`tartlet snapshots`."""

import json
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from tartlet.cli.options import add_data_options, add_group, any_daemon
from tartlet.client.output import print_table
from tartlet.errors import invalid
from tartlet_backend.process import atomic


def add_commands(commands: Any) -> None:
    help = "Manage the snapshots that inferlets have saved."
    functions = {"list": list_, "remove": remove, "export": export, "import": import_}
    parsers = add_group(commands, "snapshots", help, functions)
    for parser in parsers.values():
        add_data_options(parser)
    parsers["list"].add_argument("--json", action="store_true", help="print JSON")
    parsers["remove"].add_argument("name", metavar="NAME")
    parsers["export"].add_argument("name", metavar="NAME")
    parsers["export"].add_argument("file", metavar="FILE", type=Path)
    parsers["import"].add_argument("file", metavar="FILE", type=Path)
    parsers["import"].add_argument("--name", help="by default the file's")


def list_(options: Namespace) -> None:
    """Show the snapshots."""
    with any_daemon(options) as client:
        snapshots = client._ask("GET", "snapshots")["snapshots"]
    if options.json:
        return print(json.dumps(snapshots))
    rows = (
        [
            snapshot["name"],
            snapshot.get("tokens", "-"),
            f"{snapshot['bytes'] / (1 << 20):.1f}",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(snapshot["saved_at"])),
            snapshot.get("model", "(unreadable)"),
        ]
        for snapshot in snapshots
    )
    print_table(["NAME", "TOKENS", "MIB", "SAVED", "MODEL"], rows)


def remove(options: Namespace) -> None:
    """Remove a snapshot."""
    with any_daemon(options) as client:
        client._ask("DELETE", "snapshots", options.name)


def export(options: Namespace) -> None:
    """Write a snapshot to a file."""
    with any_daemon(options) as client, client._reaching():
        request = client._request("GET", "snapshots", options.name)
        with closing(client._http.send(request, stream=True)) as response:
            if not response.is_success:
                response.read()
                client._body(response)
            try:
                with atomic.replacing(Path(options.file)) as partial, partial.open("wb") as file:
                    file.writelines(response.iter_bytes())
            except OSError as error:
                raise invalid(f"cannot write {options.file}: {error.strerror}.") from None


def import_(options: Namespace) -> None:
    """Store a file that `export` wrote."""
    try:
        file = options.file.open("rb")
    except OSError as error:
        raise invalid(f"cannot read {options.file}: {error.strerror}.") from None
    with file, any_daemon(options) as client:
        print(
            client._ask("PUT", "snapshots", options.name or options.file.stem, content=file)["name"]
        )
