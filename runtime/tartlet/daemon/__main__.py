"""A private daemon, as `tartlet run` and `tartlet.local` start it."""

import os
import signal

from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet_backend.protocol.lifeline import Lifeline


def main() -> None:
    lifeline = Lifeline()
    lifeline.on_cut = lambda: os.kill(os.getpid(), signal.SIGTERM)
    from tartlet.daemon.server import serve

    try:
        serve(Settings(**lifeline.settings), lambda url: lifeline.report(url=url), False)
    except TartletError as error:
        lifeline.report(error=error.to_json())
    os._exit(0)


main()
