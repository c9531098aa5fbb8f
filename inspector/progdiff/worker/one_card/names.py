"""Finds the job's name for each of one card's tensors, where the script numbers each rank's stages or experts anew."""

from collections.abc import Iterator
from typing import NamedTuple

from progdiff.worker.one_card.held import Held
from progdiff.worker.one_card.tape import Page


class Match(NamedTuple):
    #: On the tape, and before that in the job's rows.
    name: str
    ranks: list[int]
    prefix: str = ""


def _around_numbers(name: str) -> Iterator[tuple[str, int]]:
    """Each number in a name, with the name that has a gap in its place."""
    words = name.split(".")
    for at, word in enumerate(words):
        if word.isdecimal():
            yield ".".join([*words[:at], "{}", *words[at + 1 :]]), int(word)


def _weights(page: Page) -> list[str]:
    return [name for name, slot in page.state if not slot]


class Names:
    def __init__(self) -> None:
        self.matches: dict[str, Match] = {}

    def _by_stage(self, new: list[Held], pages: dict[int, Page]) -> None:
        """One card's model is the stages', one after another."""
        stages: dict[int, list[int]] = {}
        for rank, page in pages.items():
            stages.setdefault(page.stage or 0, []).append(rank)
        taken = {(match.name, match.prefix) for match in self.matches.values()}
        free = [
            Match(name, ranks, f"stage{stage}.")
            for stage, ranks in sorted(stages.items())
            for name in _weights(pages[ranks[0]])
            if (name, f"stage{stage}.") not in taken
        ]
        are_unique = len({match.name for match in free}) == len(free)
        for held in new:
            named = [match for match in free if match.name == held.name and are_unique]
            alike = (match for match in free if match.name.rpartition(".")[2] == held.name.rpartition(".")[2])
            if match := next(iter(named), None) or next(alike, None):
                self.matches[held.name] = match
                free.remove(match)

    def _by_expert(self, new: list[Held], pages: dict[int, Page], holders: dict[str, list[int]]) -> None:
        """Where each rank counts its own from 0, one card's higher numbers are those of the next ranks."""
        counts: dict[str, int] = {}
        for name in holders:
            for pattern, number in _around_numbers(name):
                counts[pattern] = max(counts.get(pattern, 0), number + 1)
        missing = (held.name for held in new if held.is_parameter and held.name not in holders)
        patterns = {pattern for name in missing for pattern, _ in _around_numbers(name) if pattern in counts}
        numbered = [(held, *pair) for held in new for pair in _around_numbers(held.name) if pair[0] in patterns]
        alike: dict[str, list[int]] = {}
        for rank, page in pages.items():
            own = (page.state.get((pattern.format(0), "")) for pattern in sorted(patterns))
            alike.setdefault(str([stored and stored.digest for stored in own]), []).append(rank)
        for held, pattern, number in numbered:
            shares = -(-(1 + max(at for _, same, at in numbered if same == pattern)) // counts[pattern])
            groups = list(alike.values()) if len(alike) == shares else [[rank] for rank in pages]
            if len(groups) == shares:
                self.matches[held.name] = Match(
                    pattern.format(number % counts[pattern]), groups[number // counts[pattern]]
                )

    def meet(self, state: list[Held], pages: dict[int, Page]) -> None:
        new = [held for held in state if not held.slot and held.name not in self.matches]
        if any(page.stage is not None for page in pages.values()):
            return self._by_stage(new, pages)
        holders: dict[str, list[int]] = {}
        for rank, page in pages.items():
            for name in _weights(page):
                holders.setdefault(name, []).append(rank)
        self.matches |= {held.name: Match(held.name, holders[held.name]) for held in new if held.name in holders}
        return self._by_expert(new, pages, holders)

    def layers(self) -> dict[str, str]:
        """The job's path for each layer that holds a tensor."""
        matches = self.matches.items()
        return {name.rpartition(".")[0]: match.prefix + match.name.rpartition(".")[0] for name, match in matches}
