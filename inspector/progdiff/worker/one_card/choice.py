"""Which steps of a job are compared. The ranks choose alike without a word to each other."""

#: Of the updates that move a weight, this many are compared; and this many after the model has changed.
_AT_FIRST, _AFTER_A_CHANGE = 3, 2
#: Under a loss scale that is still too high, this many steps may pass before enough updates have.
_MOST_STEPS = 16
#: The tape may take this many times the model and its optimizer's state, or else these bytes.
_MOST_COPIES, _SMALL = 4, 2**28


class Choice:
    def __init__(self) -> None:
        self._wanted, self._compared, self._alone, self._bytes = _AT_FIRST, 0, 0, 0

    @property
    def wants_more(self) -> bool:
        return self._wanted > 0 and self._compared < _MOST_STEPS

    def see_change(self) -> None:
        """There are new parameters, or others are trained."""
        self._wanted, self._alone = max(self._wanted, _AFTER_A_CHANGE), 0

    def takes(self, rate: float | None) -> bool:
        """A rate of 0 hides the update. A model that each rank trains for itself gets only its first steps."""
        return self.wants_more and (not self._compared or rate != 0) and self._alone < _AT_FIRST

    def has_compared(self, has_moved: bool, is_distributed: bool, taped: int, kept: int) -> None:
        """`taped` and `kept` are the bytes of this step's tape, and of the model with its optimizer's state."""
        self._compared, self._bytes = self._compared + 1, self._bytes + taped
        self._alone += not is_distributed
        self._wanted -= has_moved and is_distributed
        if has_moved and self._bytes + taped > max(_SMALL, _MOST_COPIES * kept):
            self._wanted = self._bytes = 0
