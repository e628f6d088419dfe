"""Finding the batch line that kills its gateway, from a record kept with the batch in SQL.

After one death, the lines that may have been running are suspects, and run again one at a time.
The one that is running at the next death has seen two, and fails. The others are answered.
"""

from msgspec import Struct
from msgspec.structs import replace

MAX_FATAL_LINES = 5  # then the batch fails, as each further one would cost another gateway


class Crashes(Struct, frozen=True):
    """Which lines of a batch were running when its gateways died."""

    started_through: int = 0  # the present holder has started no line past this number
    suspects_through: int = 0
    alone: int = 0  # the suspect that is running now
    fatal: tuple[int, ...] = ()
    # The holder that was last taken for dead, and `suspects_through` before that.
    lapsed: tuple[str, int] | None = None

    def after_claim(self, lapsed_holder: str | None) -> "Crashes":
        """Return the record for a new holder. `lapsed_holder` is one that never gave it back."""
        if lapsed_holder is None:
            return replace(self, started_through=0, alone=0)
        return Crashes(
            suspects_through=max(self.suspects_through, self.started_through),
            fatal=(*self.fatal, self.alone) if self.alone else self.fatal,
            lapsed=(lapsed_holder, self.suspects_through),
        )

    def without_death_of(self, holder: str) -> "Crashes":
        """Return the record for a holder that had only stalled, or lost the database."""
        if self.lapsed is None or self.lapsed[0] != holder:
            return self
        return replace(self, suspects_through=self.lapsed[1], alone=0, lapsed=None)
