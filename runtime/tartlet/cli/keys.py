"""`tartlet keys`."""

import json
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from tartlet.cli.options import add_group, read_settings
from tartlet.client.output import print_table
from tartlet.config import DEFAULT_TENANT
from tartlet.daemon.auth.key_file import KeyFile
from tartlet.naming import API_KEY


def add_commands(commands: Any) -> None:
    help = "Manage the API keys of a data folder. A daemon on it follows at once."
    functions = {"create": create, "list": list_, "revoke": revoke}
    parsers = add_group(commands, "keys", help, functions)
    for parser in parsers.values():
        parser.add_argument("--data-dir", metavar="DIR", help="the daemon's data folder")
        parser.add_argument("--config", metavar="FILE", help="the daemon's config, if it names one")
    parsers["create"].add_argument("tenant", metavar="TENANT", help="a new one, or one with keys")
    parsers["create"].add_argument("--note", metavar="TEXT", default="", help="shown by `list`")
    parsers["create"].add_argument(
        "--operator", action="store_true", help="it also sees each tenant's tokens, waits and KV"
    )
    parsers["list"].add_argument("--json", action="store_true", help="print JSON")
    parsers["revoke"].add_argument("id", metavar="ID", help="from `list`; or the key itself")


def create(options: Namespace) -> None:
    """Make a key for a tenant, and print it. It is never shown again."""
    file = _file(options)
    first = not file.read()
    id, key = file.create(options.tenant, options.note, options.operator)
    print(key, flush=True)
    _tell(f"created key {id} of {options.tenant} in {file.path}. It is not shown again.")
    if first:
        _tell(
            "A daemon on this folder now needs a key. "
            f"What was stored without one belongs to the tenant {DEFAULT_TENANT}."
        )


def list_(options: Namespace) -> None:
    """Show the keys' ids and tenants."""
    keys = (file := _file(options)).read()
    if options.json:
        shown = [{k: v for k, v in asdict(key).items() if k != "sha256"} for key in keys]
        return print(json.dumps(shown))
    header = ["ID", "TENANT", "CREATED", "REVOKED", "NOTE"]
    rows = [[k.id, k.tenant, _date(k.created_at), _date(k.revoked_at), k.note] for k in keys]
    if any(key.operator for key in keys):
        header.insert(-1, "OPERATOR")
        for row, key in zip(rows, keys, strict=True):
            row.insert(-1, "yes" if key.operator else "-")
    print_table(header, rows)
    if not keys:
        _tell(f"{file.path.parent} has no keys.")


def revoke(options: Namespace) -> None:
    """End a key, with its runs and its connections. The tenant's data stays."""
    file = _file(options)
    whole = API_KEY.search(options.id)
    key = file.revoke(whole[1] if whole else options.id)
    _tell(f"revoked key {key.id} of {key.tenant}.")
    if all(other.revoked_at for other in file.read()):
        _tell("No key is left, so a daemon on this folder refuses everyone until you create one.")


def _file(options: Namespace) -> KeyFile:
    return KeyFile(read_settings(options).data_path)


def _date(when: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(when)) if when else "-"


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
