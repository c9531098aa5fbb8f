"""What every strategy file provides."""

from collections.abc import Iterable, Mapping
from typing import Any

from progdiff.ir.names import (
    Origin,
)
from progdiff.ir.program import Op, Program

#: The position of an op that a strategy inserted, and what the op is for.
Claim = tuple[int, str]


class Strategy:
    name: str
    #: When several strategies claim one op, the lowest order is its cause.
    order: int = 50
    aliases: tuple[str, ...] = ()
    #: The class that applies it in static Fleet.
    meta_optimizer: str | None = None
    #: Whether a variant may name it.
    requestable: bool = True
    #: The only optimizer that Fleet applies it to, if it is choosy.
    optimizer: str | None = None
    #: Whether training should still equal the plain model in one process.
    preserves_training: bool = True
    #: Whether it computes or sends in half precision.
    is_half_precision: bool = False
    #: How the persistent variables that it adds are named.
    state: Origin | None = None
    #: If it creates rings: the lowest of those applied owns a ring that no op uses.
    ring_order: int | None = None
    #: The modes that the built-in models have it in, each with the settings that progdiff reads itself.
    modes: Mapping[str, tuple[str, ...]] = {"static": ()}

    def defaults(self, ranks: int) -> dict[str, Any]:
        """The settings that `run` gives it, where Fleet's own would switch it off."""
        return {}

    def claims(self, program: Program) -> Iterable[Claim]:
        """The ops that it put in a main program. It was applied if it claims any."""
        raise NotImplementedError

    def also_claims(self, program: Program) -> Iterable[Claim]:
        """Ops that are its own if it was applied, but are no evidence that it was."""
        return ()

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        """The settings that the programs reveal."""
        return {}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        """Whether it would make this change to `op`, which is the op as it stands with the strategy on."""
        return False

    def explains_absence(self, op: Op) -> bool:
        """Whether it would take this op out of a main program."""
        return False

    def is_expected(self, settings: dict[str, Any]) -> bool:
        """Whether asking for it with these settings should leave a mark."""
        return True
