"""`tartlet check`."""

import asyncio
import json
from argparse import Namespace
from collections.abc import AsyncIterator
from tempfile import TemporaryDirectory
from typing import Any

from tartlet.cli.options import add_command, add_settings, checked, read_settings
from tartlet.client.output import printable
from tartlet.config import SETTINGS
from tartlet.config.values import matching
from tartlet.daemon.supervisor import children

Line = dict[str, Any]
OWN_SETTINGS = {"device", "dtype", "threads", "context_length", "quantize", "tokenizer"}


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "check", check)
    parser.add_argument(
        "--model",
        dest="own_model",  # That of a config or a variable may need a download.
        metavar="M",
        type=checked(matching(".+", "a name or a folder")),
        help="a folder, a GGUF file or a name on the hub (default: random weights)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    add_settings(parser, leave_out=SETTINGS.keys() - OWN_SETTINGS)


def check(options: Namespace) -> int:
    """Hold this machine's fast kernels against plain torch."""
    settings = read_settings(options)
    chosen = {name: getattr(settings, name) for name in OWN_SETTINGS}
    with TemporaryDirectory(prefix="tartlet-") as folder:
        job = {"model": options.own_model, "options": chosen, "folder": folder}
        return asyncio.run(_check(job, options.json))


async def _check(job: dict[str, Any], as_json: bool) -> int:
    def show(line: Line) -> None:
        print(json.dumps(line) if as_json else _describe(line), flush=True)

    outcomes = []
    async for line in _lines(job):
        show(line)
        if line["type"] == "result":
            outcomes.append(line["ok"])
    show({"type": "summary", "ok": all(outcomes), "passed": sum(outcomes), "total": len(outcomes)})
    return int(not all(outcomes))


async def _lines(job: dict[str, Any]) -> AsyncIterator[Line]:
    """In a child, since only a backend imports torch, and a faulty kernel may end its process."""
    child = await children.start("tartlet_backend.check", job)
    try:
        while "line" in (report := await children.report(child, "it")):
            yield report["line"]
    except children.Died:
        report = {"stopped": f"its process {children.fate(await child.wait())}."}
    finally:
        await children.stop(child)
    if "stopped" in report:
        yield {"type": "result", "name": "the rest", "ok": False, "error": report["stopped"]}


def _describe(line: Line) -> str:
    if line["type"] == "setup":
        versions = ", ".join(f"{name} {number}" for name, number in line["versions"].items())
        device = f"{line['device']} ({line['hardware']}) on {line['system']}"
        return f"{versions}\n{device}\n{printable(line['model'])} in {line['dtype']}\n"
    if line["type"] == "summary":
        return f"\n{line['passed']} of {line['total']} checks passed"
    found = (
        line.get("error") or f"differs by {line['difference']:.1e} of {line['tolerance']:g} allowed"
    )
    return f"{'ok' if line['ok'] else 'FAILED':<7}{line['name']:<50} {printable(found)}"
