"""How long the device takes for a step, as far as the host can tell."""

from collections.abc import Callable

from tartlet_backend.plan import Launched
from tartlet_backend.plan.readouts import Readings

READY_SECONDS = 0.0003  # Results that have arrived take less to read.


class DeviceTime:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began = 0.0  # When it has turned to the oldest step in flight.
        self.finished_at = 0.0  # When the host has last read results.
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
        was_done = now - asked < READY_SECONDS  # Then it may have taken less.
        self.step_seconds = min(took, self.step_seconds) if was_done else took
        self._began = self.finished_at = now
        return readings
