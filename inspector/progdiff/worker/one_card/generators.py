"""The states that the script's random generators have come to. Where one card's are the same, so were its draws."""

import gc
import pickle
import random
import sys
import zlib
from typing import Any

import numpy as np

from progdiff.worker import patches
from progdiff.worker.source_lines import is_shown


def _digest(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))


def global_states() -> set[int]:
    return {_digest(random.getstate()), _digest(np.random.get_state())}


class Generators:
    def __init__(self) -> None:
        self._at_start, self._seeded = global_states(), set[int]()
        patches.wrap(np.random, "default_rng", self._make)

    def _make(self, make: Any, *arguments: Any, **options: Any) -> Any:
        """One that serves a single draw is gone by the end of the step."""
        generator = make(*arguments, **options)
        if is_shown(sys._getframe(2).f_code.co_filename):
            self._seeded.add(_digest(generator.bit_generator.state))
        return generator

    def states(self) -> list[int]:
        states, self._seeded = (global_states() - self._at_start) | self._seeded, set()
        for own in gc.get_objects():
            if type(own) is np.random.Generator:
                states.add(_digest(own.bit_generator.state))
            elif type(own) is np.random.RandomState:
                states.add(_digest(own.get_state(legacy=False)))
        return sorted(states - self._at_start)
