"""Faults to plant in sound jobs. Each edits a copy, and returns the ops at which a finding is right."""

from dataclasses import replace

from progdiff.checks.run import check, introduced
from tests.support.editing import copy_job, settle
from tests.support.faults import communication, gradients, strategies, structure
from tests.support.faults.sites import FAULTS, NotApplicable, Planter

__all__ = ["FAULTS", "NotApplicable", "communication", "gradients", "plant_and_check", "strategies", "structure"]


def plant_and_check(job, name, rng, sound=None):
    """Whether the fault's own rule newly reports it at a right op; and all that the fault brought about."""
    plant, rules = FAULTS[name]
    faulty = copy_job(replace(job, run=None))
    right = set(plant(Planter(faulty, rng)))
    for program in faulty.programs:
        settle(program)
    findings = introduced(sound or check(job), check(faulty))
    return any(
        finding.rule in rules and finding.severity != "note" and right & {place.op for place in finding.places}
        for finding in findings
    ), findings
