"""One rank's peak memory, arithmetic and traffic, with all that was assumed on the way."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from progdiff.cost.arithmetic import flops_of
from progdiff.cost.memory import Memory
from progdiff.cost.shapes import batch_inputs, element_counts
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import Program, dtype_bytes
from progdiff.ir.run import CostRecord
from progdiff.ir.schedule import schedules
from progdiff.ir.traffic import is_pipeline_stage, messages_of

ASSUMED_BATCH = 8


@dataclass(frozen=True)
class Setting:
    #: None if the inputs have no dimension to call so.
    batch_size: int | None
    is_assumed: bool
    micro_batches: int = 1
    in_flight: int = 1
    #: For each block, once in how many steps it runs.
    periods: tuple[tuple[int, int], ...] = ()


class Cost:
    def __init__(self, program: Program, setting: Setting) -> None:
        self.setting, self._program, self.flow = setting, program, flow_of(program)
        lineage_of(program)  # it adds values for borrowed parameters
        self._counts = element_counts(self.flow, setting.batch_size or ASSUMED_BATCH)
        self.memory = Memory(program, self._counts, setting.in_flight)
        self._periods = dict(setting.periods)

    @property
    def peak_bytes(self) -> int:
        return self.memory.curve[self.memory.peak_position]

    @cached_property
    def parts(self) -> dict[str, int]:
        return self.memory.parts_of_peak()

    def _runs(self, position: int) -> float:
        """In one step, on average."""
        op = self.flow.ops[position]
        return (self.setting.micro_batches if op.phase in ("forward", "backward") else 1) / self._periods.get(
            op.block, 1
        )

    @cached_property
    def _products(self) -> dict[int, int | None]:
        has_product = (at for at, op in enumerate(self.flow.ops) if (op.spec.forward or op.spec).product)
        return {at: flops_of(self.flow, at, self._counts) for at in has_product}

    @cached_property
    def flops_by_op(self) -> dict[int, int]:
        return {at: round(flops * self._runs(at)) for at, flops in self._products.items() if flops}

    @property
    def flops(self) -> int:
        return sum(self.flops_by_op.values())

    @property
    def uncounted_ops(self) -> list[str]:
        return list(dict.fromkeys(self.flow.ops[at].type for at, flops in self._products.items() if flops is None))

    @cached_property
    def unknown_shapes(self) -> list[str]:
        return list(dict.fromkeys(name for name, count in zip(self.flow.name, self._counts) if count is None))

    @cached_property
    def bytes_per_update(self) -> int | None:
        """What this rank hands to collectives and sends, or receives."""
        flow, total = self.flow, 0.0
        for message in messages_of(self._program):
            size, values = message.bytes, flow.reads[message.position] or flow.writes[message.position]
            if size is None and values and (count := self._counts[values[0]]) is not None:
                size = count * (dtype_bytes(message.dtype) or 0)
            if size is None or (message.op.block and message.op.block not in self._periods):
                return None
            total += size * self._runs(message.position)
        return round(
            total * max((self._periods.get(flow.ops[at].block, 1) for at in flow.of_kind(Kind.UPDATE)), default=1)
        )

    def as_record(self) -> CostRecord:
        return {
            "peak_bytes": self.peak_bytes,
            "flops": self.flops,
            "batch_size": self.setting.batch_size,
            "batch_size_is_assumed": self.setting.is_assumed,
            "parts": self.parts,
            "bytes_per_update": self.bytes_per_update,
            "micro_batches_in_flight": self.setting.in_flight,
            "unknown_shapes": self.unknown_shapes,
            "uncounted_ops": self.uncounted_ops,
        }


def _batch(job: Job, program: Program, micro_batches: int) -> tuple[int | None, bool]:
    flow, run = flow_of(program), job.run or {}
    leading = Counter((flow.var(name).shape or (0,))[0] for name in batch_inputs(flow))
    if not any(size < 0 for size in leading):
        return next((size for size, _ in leading.most_common(1)), None), False
    samples, ranks = run.get("samples_per_step"), run.get("world_size")
    settings = run.get("strategies", {}).get("detected", {})
    if not job.batch_size and samples and ranks and not settings.keys() & {"pipeline", "tensor_parallel"}:
        return max(samples // ranks // micro_batches, 1), False
    return job.batch_size or ASSUMED_BATCH, not job.batch_size


def _stage(program: Program) -> object:
    """Equal for the ranks of one stage."""
    flow = flow_of(program)
    sends = [flow.ops[at] for at in flow.of_kind(Kind.SEND, Kind.RECV)]
    return {
        (op.kind, op.phase, op.attrs.get("op_device"), op.attrs.get("ring_id") if program.traits.is_partitioned else 0)
        for op in sends
    }


def _micro_batches(job: Job, program: Program) -> tuple[int, int]:
    """How many a step has, and how many are under way at once: under 1F1B, one for this stage and each later one."""
    if program.traits.is_recorded or not is_pipeline_stage(program):
        return 1, 1  # a trace holds them all
    flow, stages = flow_of(program), list[object]()
    for main in job.distinct_mains(program.rank):
        stages += [_stage(main)] * (_stage(main) not in stages)
    hands_on = any(flow.ops[at].phase == "forward" for at in flow.of_kind(Kind.SEND))
    in_flight = max(len(stages), 2) if hands_on else 1
    settings = job.request.strategies.get("pipeline", {}) if job.request else {}
    count = given if isinstance(given := settings.get("accumulate_steps"), int) and given > 0 else None
    if count and settings.get("schedule_mode") in ("F-then-B", "FThenB"):
        in_flight = count
    return count or 1, min(in_flight, count or in_flight)


def cost_of(job: Job, program: Program) -> Cost:
    micro_batches, in_flight = _micro_batches(job, program)
    when = schedules(program, job.program("startup", program.rank))
    periods = tuple((block, found.period) for block, found in when.items() if found.period)
    setting = Setting(*_batch(job, program, micro_batches), micro_batches, in_flight, periods)
    if setting not in program.cache:
        program.cache[setting] = Cost(program, setting)
    cost: Cost = program.cache[setting]
    return cost


def largest_cost(job: Job) -> Cost | None:
    """Of the rank with the highest peak, which decides whether the job fits."""
    return max((cost_of(job, main) for main in job.distinct_mains()), key=lambda cost: cost.peak_bytes, default=None)
