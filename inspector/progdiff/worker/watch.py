"""The probes that all modes share: counting steps, checksums, and what follows the last step."""

import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import isfinite
from typing import Any, NoReturn

import numpy as np
import paddle

from progdiff.protocol.task import LAST_SPARE_STEP, MOST_STEPS, UPDATES_WANTED, backend_of
from progdiff.recording.records import Ending, Key, OtherModel, Ready, Step
from progdiff.worker import exchange
from progdiff.worker.compat import core
from progdiff.worker.failures import own_work
from progdiff.worker.one_card.summaries import pieces_of_array
from progdiff.worker.rank import Rank
from progdiff.worker.scopes import widened
from progdiff.worker.syntax import planned_steps

Arrays = dict[str, Any]
#: For each parameter, what reads its values as they are now, flat and a piece at a time.
Values = dict[Key, Callable[[], Iterable[Any]]]


class Mode:
    """One way of writing a script: static, PIR or eager."""

    name: str
    #: Whether it calls `conclude` itself, once the script has done all that follows the last step.
    concludes_late = False
    #: Whether, on CPUs and from the second step on, tensors are freed by a thread that falls behind. A GPU's are not.
    frees_late = False

    def __init__(self, watch: "Watch") -> None:
        self.watch, self.rank, self.task = watch, watch.rank, watch.rank.task

    def install(self) -> None:
        """Put the overrides, probes and stand-ins in place."""
        raise NotImplementedError

    def parameters(self) -> Values:
        raise NotImplementedError

    def parts_drawn_at_random(self, values: Values) -> list[Key]:
        """Those parts of split parameters that ought to start from values of their own."""
        return []

    def steps_done(self) -> int:
        return self.watch.steps

    def see_save(self, content: Any) -> None:
        """The script has saved this."""

    def why_unmoved(self, key: Key) -> tuple[int, str] | None:
        """For a parameter that has not changed: over how many updates, and why. None if that proves nothing."""
        return None

    def examine(self, not_finite_step: int | None) -> None:
        """Run any extra steps. All ranks do so together, after equally many of the script's."""

    def at_script_end(self) -> None:
        """Dump what was built, if no step ran."""

    def at_script_error(self) -> None:
        """Keep what there is."""


def as_float(value: Any) -> float:
    return float(widened(value).astype("float64").mean())


def samples_in(batch: Any) -> int | None:
    """The length of the first tensor in some arguments."""
    while isinstance(batch, (list, tuple)) and batch:
        batch = batch[0]
    return batch.shape[0] if isinstance(batch, paddle.Tensor) and batch.shape else None


def current_rate(optimizer: Any) -> dict[str, float]:
    """As a metric, if it follows a schedule."""
    schedule = getattr(optimizer, "_learning_rate", None)
    return {"learning_rate": float(schedule())} if isinstance(schedule, paddle.optimizer.lr.LRScheduler) else {}


def part_of(whole: Any, shape: list[int], part: int) -> Any:
    """Part `part` of a parameter that is split into pieces of this shape."""
    pieces = (
        slice(None) if size == full else slice(part * size, (part + 1) * size) for size, full in zip(shape, whole.shape)
    )
    return whole[tuple(pieces)]


def checksums_of(parameters: Arrays) -> dict[str, int]:
    return {name: zlib.crc32(np.ascontiguousarray(values)) for name, values in parameters.items()}


def checksum_of_feed(feed: Arrays) -> int:
    return sum(checksums_of(feed).values())


def checksums_in_pieces(parameters: Values) -> dict[Key, int]:
    checksums = dict.fromkeys(parameters, 0)
    for name, read in parameters.items():
        for piece in read():
            checksums[name] = zlib.crc32(piece, checksums[name])
    return checksums


def _checksums_and_not_finite(parameters: Values) -> tuple[dict[Key, int], list[str]]:
    """Both from one reading, since every step pays for it."""
    checksums, not_finite = dict.fromkeys(parameters, 0), []
    for name, read in parameters.items():
        for piece in read():
            checksums[name] = zlib.crc32(piece, checksums[name])
            if not np.isfinite(piece).all():
                not_finite.append(name.name)
    return checksums, not_finite


def in_pieces(arrays: dict[Key, Any]) -> Values:
    return {name: partial(pieces_of_array, np.ascontiguousarray(values)) for name, values in arrays.items()}


class Watch:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.task = rank, rank.task
        self.mode: Mode | None = None
        self.steps = self.updates = 0
        #: How many steps to watch.
        self.wanted_steps = self.task.steps
        self.has_optimizer = False
        self.collectives = 0
        self.is_concluded = self.has_script_ended = False
        #: Set while one mode's step runs another mode's code, as PIR's runs the executor.
        self.is_inside_step = False
        self._initial: dict[Key, int] = {}
        self._moved: set[Key] = set()
        self._keys: list[Key] = []
        self._first_peak: int | None = None
        self._spare_from = self._last_seconds = 0.0
        #: How often the script's loops turn in one step.
        self.turns_per_step = 1
        #: The first steps with a value that is not finite: one that stayed, and one that AMP kept from the weights.
        self._not_finite: dict[bool, int] = {}
        #: The parameters as they were when the replicas were last meant to be equal.
        self._settled: Values = {}
        #: Their checksums then, and as their update had left them.
        self._settled_checksums: dict[Key, list[int]] = {}

    def now(self) -> float:
        if self.task.device == "gpu":
            paddle.device.cuda.synchronize(self.place)
        return time.perf_counter()

    @property
    def place(self) -> Any:
        on_gpu = self.task.device == "gpu"
        return paddle.CUDAPlace(paddle.distributed.ParallelEnv().device_id) if on_gpu else paddle.CPUPlace()

    def built(self, mode: str) -> None:
        """This rank's programs are dumped. A task that asks for no more ends here."""
        self.rank.tell(mode=mode)
        self.rank.report_built()
        if self.task.action == "build":
            self.rank.finish("has built its programs")

    def begin_step(self, mode: Mode) -> None:
        if self.is_concluded:
            self.stop()
        if self.mode is None:
            self._report_ready(mode)
        self.rank.progress, self.rank.has_stepped = f"in step {self.steps + 1}", True

    @own_work
    def _report_ready(self, mode: Mode) -> None:
        values, device = mode.parameters(), self.task.device
        self.mode, self._initial = mode, checksums_in_pieces(values)
        setting: dict[str, str | int] = {"device": device, "backend": backend_of(device), "world_size": self.task.ranks}
        setting |= {"paddle": paddle.__version__, "mode": mode.name}
        self._keys = list(self._initial)
        drawn = mode.parts_drawn_at_random(values)
        self.rank.record(Ready(setting, drawn, keys=self._keys, checksums=list(self._initial.values())))

    def restart(self) -> None:
        """The steps so far were another model's."""
        self.mode, self.steps, self.updates, self._moved, self._not_finite = None, 0, 0, set(), {}
        self.rank.record(OtherModel())

    def stop(self) -> NoReturn:
        if self.task.directory and self.task.action == "train":
            self.rank.tell(planned_steps=planned_steps(sys._getframe(), self.turns_per_step))
        self.rank.finish(f"has gone on to step {self.steps + 1}")

    def end_step(self, step: Step) -> None:
        assert self.mode is not None
        self._report_step(step)
        if not self.mode.concludes_late:
            self.conclude_if_due()

    @own_work
    def _report_step(self, step: Step) -> None:
        assert self.mode is not None
        self.steps, self._last_seconds = self.steps + 1, step.seconds or 0
        self.updates += step.is_update and not step.skipped and step.averaged is not False
        self.rank.progress = f"after step {self.steps}"
        if self.mode.frees_late and self.task.device == "cpu":
            self._first_peak = self.peak_memory()
        parameters = self.mode.parameters()
        checksums, spoilt = _checksums_and_not_finite(parameters)
        self._moved.update(name for name, found in checksums.items() if self._initial.setdefault(name, found) != found)
        step.not_finite = next(iter(spoilt), None) if step.loss is None or isfinite(step.loss) else "loss"
        step.was_spared = step.skipped is not None and not spoilt
        if step.not_finite:
            self._not_finite.setdefault(step.was_spared, self.steps)
        step.as_updated = [(key, checksum) for key, checksum in step.as_updated if checksum != checksums.get(key)]
        if step.averaged is not False:
            self._settled, edited = parameters, dict(step.as_updated)
            self._settled_checksums = {key: [found, edited.get(key, found)] for key, found in checksums.items()}
        step.step, step.checksums = self.steps, list(checksums.values())
        if list(checksums) != self._keys:
            step.keys = self._keys = list(checksums)
        self.rank.record(step)

    @contextmanager
    def examining(self, doing: str) -> Iterator[None]:
        self.rank.report("examining", doing=doing)
        progress, self.rank.progress = self.rank.progress, f"while {doing}"
        yield
        self.rank.progress = progress

    def peak_memory(self) -> int | None:
        if self.rank.emulated:
            return None
        if self.task.device == "gpu":
            return int(paddle.device.cuda.max_memory_allocated(self.place))
        return self._first_peak or int(core.host_memory_stat_peak_value("Allocated", 0))

    def _meet(self, doing: str, wants_more: bool | None) -> list[dict[str, Any]]:
        """A rank whose script has ended has no wish."""
        not_finite = [self._not_finite.get(spared) for spared in (False, True)]
        own = {"steps": self.steps, "not_finite": not_finite, "wants_more": wants_more}
        return exchange.meet_all(self.rank, doing, own)

    @staticmethod
    def _go_on(everyone: list[dict[str, Any]]) -> bool:
        return {other["wants_more"] for other in everyone} - {None} == {True}

    def _has_time_to_spare(self) -> bool:
        now = time.monotonic()
        self._spare_from = self._spare_from or now
        fits = now - self._spare_from + self._last_seconds < self.task.spare_seconds
        return fits and self.steps < LAST_SPARE_STEP and False not in self._not_finite

    def conclude_if_due(self) -> None:
        """The ranks decide together, since they may disagree about which updates were skipped."""
        if self.steps >= self.wanted_steps and not self.is_concluded:
            lacks_updates = self.task.waits_for_updates and self.updates < UPDATES_WANTED and self.steps < MOST_STEPS
            everyone = self._meet(
                "waits for the others at the end of the run", lacks_updates or self._has_time_to_spare()
            )
            if self._go_on(everyone):
                self.wanted_steps = self.steps + 1
            else:
                self._conclude(everyone)

    @own_work
    def _report_measures(self, mode: Mode, is_even: bool) -> None:
        unmoved = {name: mode.why_unmoved(name) for name in self._initial if name not in self._moved}
        settled = {name: checksums[0] for name, checksums in self._settled_checksums.items()}
        is_unchanged = checksums_in_pieces(self._settled) == settled
        spreads = {}
        if is_even:
            spreads = exchange.replica_spreads(self.rank, self._settled, self._settled_checksums, is_unchanged)
        self.rank.record(Ending(self.peak_memory(), spreads, {key.name: why for key, why in unmoved.items() if why}))
        self._settled, self._settled_checksums = {}, {}

    def _conclude(self, everyone: list[dict[str, Any]]) -> None:
        self.is_concluded = True
        is_even = all(other["steps"] == self.steps for other in everyone)
        if not is_even:
            counts = ", ".join(str(other["steps"]) for other in everyone)
            self.rank.tell(notes=[f"the ranks ran different numbers of steps: {counts}"])
            self.rank.tell(not_comparable="the ranks ran different numbers of steps")
        if self.mode is not None and self.steps:
            self._report_measures(self.mode, is_even)
            if is_even:
                firsts = zip(*(other["not_finite"] for other in everyone))
                self.mode.examine(next((min(filter(None, steps)) for steps in firsts if any(steps)), None))
        self.rank.report("examined")

    def at_script_end(self) -> None:
        self.rank.tell(has_optimizer=self.has_optimizer, collectives=[(self.rank.number, self.collectives)])
        if not self.is_concluded and self.task.action == "train":
            while self._go_on(everyone := self._meet("has ended", None)):
                pass
            self._conclude(everyone)
