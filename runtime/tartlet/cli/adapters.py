"""`tartlet adapters`."""

import json
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from tartlet.cli.options import add_data_options, add_group, add_server, any_daemon, connect
from tartlet.client.output import print_table
from tartlet.program import default_name


def add_commands(commands: Any) -> None:
    help = "Manage uploaded LoRA adapters."
    functions = {"upload": upload, "list": list_, "remove": remove}
    parsers = add_group(commands, "adapters", help, functions)
    add_server(parsers["upload"])
    parsers["upload"].add_argument("folder", metavar="FOLDER", type=Path)
    parsers["upload"].add_argument("--name", help="by default the folder's")
    parsers["upload"].add_argument("--model", help="the one that it must fit; by default any")
    add_data_options(parsers["list"])
    parsers["list"].add_argument("--json", action="store_true", help="print JSON")
    add_data_options(parsers["remove"])
    parsers["remove"].add_argument("name", metavar="NAME")


def upload(options: Namespace) -> None:
    """Store a PEFT folder in a running daemon, and print NAME@DIGEST."""
    name = default_name(options.folder.expanduser()) if options.name is None else options.name
    with connect(options) as client:
        print(client.upload_adapter(name, options.folder, model=options.model))


def list_(options: Namespace) -> None:
    """Show the newest version of each adapter."""
    with any_daemon(options) as client:
        adapters = client.adapters()
    if options.json:
        return print(json.dumps(adapters))
    print_table(["ADAPTER", "MIB", "UPLOADED", "MODELS"], map(_row, adapters))


def remove(options: Namespace) -> None:
    """Remove an adapter. Contexts and snapshots that use it keep their version."""
    with any_daemon(options) as client:
        client.remove_adapter(options.name)


def _row(adapter: dict[str, Any]) -> list[str]:
    if "error" in adapter:
        return [adapter["name"], "-", "-", "(unreadable)"]
    uploaded = time.strftime("%Y-%m-%d %H:%M", time.localtime(adapter["uploaded_at"]))
    size = f"{adapter['bytes'] / (1 << 20):.1f}"
    return [adapter["ref"], size, uploaded, ", ".join(adapter["models"])]
