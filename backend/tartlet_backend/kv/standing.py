"""What the scheduler remembers of a sequence or a tenant, from one request to the next."""

from dataclasses import dataclass

LONG_AGO = 1 << 30


@dataclass(slots=True)
class Standing:
    seated: bool = False  # It had its place on the device when it last asked for one,
    streak: int = LONG_AGO  # and so many steps have counted toward its turn there.
    waited: int = 0  # Steps since it last had a whole turn. One that is cut short doesn't count.
    skipped: int = 0  # Steps in a row that left it out, for any reason.

    def note_room_for_all(self) -> None:
        self.seated = True
        self.streak = LONG_AGO
        self.waited = 0

    def note(self, seated: bool, counts: bool, turn: int) -> None:
        self.streak = (self.streak if self.seated else 0) + counts
        self.waited = 0 if seated and self.streak >= turn else self.waited + 1
        self.seated = seated
