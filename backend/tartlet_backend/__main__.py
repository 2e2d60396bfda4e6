"""A backend process, as the daemon starts it."""

import contextlib
import gc
import logging
import os
import tempfile

from tartlet_backend.models.folder import ModelError, open_folder
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol.lifeline import Lifeline


def main() -> None:
    lifeline = Lifeline()
    logging.basicConfig(format="backend: %(message)s")
    # By default OpenMP's idle threads spin for milliseconds. Beside other work on the same cores,
    # that starves the thread that they wait for. With much less, they sleep between kernels.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    options = BackendOptions(**lifeline.settings)
    try:
        folder = open_folder(options.model)
        # Importing torch takes seconds, which a mistyped name should not wait for.
        from tartlet_backend.loading import load
        from tartlet_backend.server import listen

        engine, info = load(folder, options)
    except ModelError as error:
        return lifeline.report(error=f"cannot load the model {options.model}: {error}")

    # Only this user can enter the directory. A socket's path may have about 100 bytes.
    usual = tempfile.gettempdir()
    directory = tempfile.mkdtemp(prefix="tartlet-", dir=usual if len(usual) < 64 else "/tmp")
    socket = f"{directory}/backend"

    def leave() -> None:
        with contextlib.suppress(OSError):
            os.unlink(socket)
        with contextlib.suppress(OSError):
            os.rmdir(directory)
        os._exit(0)

    lifeline.on_cut = leave
    server = listen(engine, info, f"unix:{socket}")
    gc.freeze()  # A full collection over torch's objects would stall a step.
    lifeline.report(address=f"unix:{socket}", device=info.device, dtype=info.dtype)
    try:
        engine.run()
    except BaseException:
        logging.exception("the engine stopped")
    server.stop(None)
    leave()


main()
