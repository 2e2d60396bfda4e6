"""A backend process, as the daemon or `tartlet backend` starts it."""

import gc
import logging
import os
from pathlib import Path

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.sources import open_model
from tartlet_backend.plan import DeviceLost
from tartlet_backend.process import startup
from tartlet_backend.process.parent_pipe import ParentPipe
from tartlet_backend.protocol import BackendOptions, Listening, TartletError


def main() -> None:
    parent = ParentPipe()
    options = BackendOptions(**parent.settings["options"])
    where = Listening(**parent.settings["listening"])
    startup.prepare(parent, where.folder)
    try:
        with startup.importing():
            model = open_model(options.model)
            # Importing torch takes seconds, which a mistyped name should not wait for.
            from tartlet_backend.loading.checkpoint import Checkpoint
            from tartlet_backend.loading.loader import load
            from tartlet_backend.server import Service, listen
            from tartlet_backend.snapshots.spool import Spool

        spool = Spool(Path(where.folder), shares_disk=where.address.startswith("unix:"))
        engine, info, _, updates = load(Checkpoint.of(model, options), options, spool)
        del model  # A GGUF file's vocabulary takes tens of megabytes.
    except DeviceLost:
        return parent.report(needs_torch_kernels=True)
    except TartletError as error:
        return parent.report(error=error.message)
    except (ModelError, OSError) as error:
        return parent.report(error=f"cannot load the model {options.model}: {error}")
    try:
        _server, port = listen(Service(engine, info, spool, updates), where)
    except RuntimeError:
        return parent.report(error=f"cannot listen on {where.address}. Check --host and --port.")
    engine.grammars.post = engine.inbox.put
    gc.freeze()  # A full collection over torch's objects would stall a step.
    parent.report(port=port)
    try:
        engine.run()
    except DeviceLost as lost:
        fields = {"model": options.model, "message": str(lost)}
        logging.error("device lost", extra={"fields": fields}, exc_info=True)
    except BaseException:
        logging.exception("the engine stopped")
    os._exit(1)


main()
