"""How many bytes a rank communicated."""

from progdiff.ir.job import Job
from progdiff.ir.run import Settings
from progdiff.ir.schedule import schedules
from progdiff.ir.traffic import is_pipeline_stage, messages_of
from progdiff.recording.records import Step


def bytes_communicated(job: Job | None, settings: Settings, rank: int, steps: list[Step]) -> int | None:
    """The sizes in the dump, times how often each op ran; and what eager steps exchanged beyond the traced one."""
    main = job.program("main", rank) if job else None
    if job is None or main is None or not steps:
        return None
    when, total = schedules(main, job.program("startup", rank)), 0
    averagings = sum(bool(step.averaged) for step in steps)
    # A trace holds every micro-batch; a program holds one.
    parts = settings.get("pipeline", {}).get("accumulate_steps", 1) if is_pipeline_stage(main) else 1
    merged = settings.get("gradient_merge", {}).get("k_steps", 1) if main.traits.is_partitioned else 1
    parts = 1 if main.traits.is_recorded else parts * merged
    unknown_blocks = [
        block
        for block in dict.fromkeys(message.op.block for message in messages_of(main))
        if block and when[block].steps is None
    ]
    for message in messages_of(main):
        schedule = when[message.op.block]
        if not message.op.block:
            times = len(steps) * (parts if message.op.phase in ("forward", "backward") else 1)
        elif steps[0].averaged is not None and len(unknown_blocks) == 1 and message.op.block in unknown_blocks:
            certain = sum(
                step <= len(steps)
                for found in when.values()
                for step in found.steps or ()
                if found.description.startswith("on the first")
            )
            times = averagings - certain
        elif schedule.steps is None:
            return None
        else:
            later = (
                range(schedule.steps[-1] + schedule.period, len(steps) + 1, schedule.period) if schedule.period else ()
            )
            times = sum(step <= len(steps) for step in schedule.steps) + len(later)
        if message.bytes is None:
            return None
        total += message.bytes * times
    exchanged = [step.bytes_exchanged for step in steps if step.bytes_exchanged is not None]
    traced = [size for size, step in zip(exchanged, steps) if step.recorded][:2]
    return total + sum(size - traced[-1] for size in exchanged if traced)
