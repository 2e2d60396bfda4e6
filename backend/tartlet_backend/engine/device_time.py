"""How long the device takes for a step, as far as the host can tell."""

from collections.abc import Callable

from tartlet_backend.plan import Launched
from tartlet_backend.plan.readouts import Readings

READY_SECONDS = 0.0003  # Results that have arrived take less to read.


class DeviceTime:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began = 0.0  # When it has turned to the oldest step in flight.
        self.step_seconds = 0.0

    @property
    def seconds_left(self) -> float:
        return self._began + self.step_seconds - self._clock()

    def note_start(self) -> None:
        """It was idle, and gets a step."""
        self._began = self._clock()

    def wait_for(self, launched: Launched) -> Readings:
        asked = self._clock()
        readings = launched.finish()
        now = self._clock()
        took = now - self._began
        # If it was done, it has taken less. The host may be late because it went by this very
        # estimate, which must therefore fall until the host is early again.
        was_done = now - asked < READY_SECONDS
        self.step_seconds = 0.75 * min(took, self.step_seconds) if was_done else took
        self._began = now
        return readings
