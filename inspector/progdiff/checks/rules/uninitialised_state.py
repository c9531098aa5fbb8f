"""Persistent state that the first step reads must be set by the startup program."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, Kind

NEVER_INITIALISED = Fault(
    ERROR,
    "Persistent state is read, but the startup program never initialises it",
    "Unless a checkpoint supplies it, the first step crashes on an empty tensor.",
    "Create the variable under the same program_guard as the startup program that you run.",
)
_SETS_NO_VALUE = COMMUNICATION | MARKERS


def check(context: Context) -> Reports:
    for group in context.groups:
        flow = group.flow
        if group.startup is None:
            if flow.persistent and not group.main.traits.is_recorded:
                yield NO_STARTUP
            continue
        startup = flow_of(group.startup)
        for name, value in flow.entry.items():
            if name not in flow.persistent or not flow.var(name).dtype or name.startswith("%"):
                continue
            writers = startup.writers.get(name, ())
            if any(startup.ops[at].kind not in _SETS_NO_VALUE for at in writers) or name in flow.buffer_of:
                continue
            readers = [
                at
                for at in flow.consumers.get(value, ())
                if flow.ops[at].kind not in MARKERS | {Kind.COALESCE, Kind.DECLARE}
            ]
            if readers and not (writers and name not in group.gradients.parameters):
                yield NEVER_INITIALISED.at(group.at(readers[0]) + group.at_startup(*writers[:1]), name)


RULE = Rule("uninitialised-state", check, is_refuted=lambda run, occurrence: run.get("status") == "trained")
