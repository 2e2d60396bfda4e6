"""The process of `tartlet check`. It reports a line for each result, and a last one."""

import os
from pathlib import Path

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.sources import open_model
from tartlet_backend.plan import DeviceLost
from tartlet_backend.process import startup
from tartlet_backend.process.parent_pipe import ParentPipe
from tartlet_backend.protocol import BackendOptions


def main() -> None:
    parent = ParentPipe()
    name = parent.settings["model"]
    folder = Path(parent.settings["folder"])
    options = BackendOptions(name or "random weights", **parent.settings["options"])
    startup.prepare(parent, str(folder))
    try:
        with startup.importing():
            files = open_model(name) if name else None
            # Importing torch takes seconds, which a mistyped name should not wait for.
            from tartlet_backend.check.comparison import compare

        for line in compare(files, options, folder):
            parent.report(line=line)
        parent.report()
    except DeviceLost as lost:
        parent.report(stopped=f"the GPU fails every call since: {lost}")
    except (ModelError, OSError) as error:
        parent.report(error=f"cannot check {options.model}: {error}")


main()
os._exit(0)  # At a usual exit, the libraries that transformers imports print warnings.
