"""Report the time at which the first pass has been started."""

import time

from tartlet_sdk import Context


async def main(prompt: str) -> float:
    stream = Context().append(prompt).stream(1)
    started = time.time()
    await stream.aclose()
    return started
