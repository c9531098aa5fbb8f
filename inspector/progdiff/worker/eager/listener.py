"""What a probe of an eager script may be told of."""

from typing import Any

from progdiff.worker.ops.group_calls import Exchange


class Listener:
    def begins_cycle(self) -> None:
        """The one before is over, with any evaluation that followed it."""

    def begins_update(self, optimizer: Any) -> None: ...

    def ends_update(self) -> None: ...

    def exchanges(self, exchange: Exchange) -> None: ...

    def evaluates(self, batch: Any) -> None:
        """The trained model is about to be called on this, without gradients."""

    def has_output(self, output: Any) -> None:
        """Of a call that no other call of a model surrounds."""

    def reads(self, tensor: Any, value: Any, frame: Any) -> Any:
        """The script itself takes the one value of a tensor. This returns what it gets."""
        return value

    def stands_still(self) -> None:
        """It is called from another thread."""

    def ends(self) -> None: ...
