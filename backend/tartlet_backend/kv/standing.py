"""What the scheduler remembers of a sequence or a tenant, from one request to the next."""

from dataclasses import dataclass

LONG_AGO = 1 << 30


@dataclass(slots=True)
class Standing:
    """While not all fit on the device, it goes round three states.

    | state | `seated` | `streak` | it ranks by |
    | waiting | no | that of its last turn | `waited` |
    | having its turn | yes | less than a turn | `waited`, before all in the other states |
    | staying on | yes | a turn or more | as if it had waited for one turn |
    """

    seated: bool = False  # It had its place on the device when it last asked for one,
    streak: int = LONG_AGO  # and so many steps have counted toward its turn there.
    waited: int = 0  # Steps since its last turn ended. One that is cut short goes on later.
    skipped: int = 0  # Steps in a row that left it out, for any reason.

    def note_room_for_all(self, is_owed: bool, turn: int) -> None:
        """If it is owed a turn, that begins or goes on. Such steps don't count toward it."""
        if is_owed:
            return self.note(True, False, turn)
        self.seated = True
        self.streak = LONG_AGO
        self.waited = 0

    def note(self, seated: bool, counts: bool, turn: int) -> None:
        if not self.seated and self.streak >= turn:
            self.streak = 0
        self.streak += seated and counts
        self.waited = 0 if seated and self.streak >= turn else self.waited + 1
        self.seated = seated

    def give_up_seat(self) -> None:
        self.seated = False
        self.streak = LONG_AGO
        self.waited = 0
