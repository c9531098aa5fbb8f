import random
from dataclasses import replace

import pytest

import progdiff
from progdiff.checks.run import all_rules
from tests.support.faults import FAULTS, NotApplicable, plant_and_check
from tests.support.jobs import sound_in_corpus
from tests.support.paths import ROOT

JOBS_PER_FAULT = 3


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_at_the_right_op(jobs, fault):
    rng, planted = random.Random(fault), 0
    for name in rng.sample(sorted(jobs), len(jobs)) * 3:
        try:
            is_caught, findings = plant_and_check(jobs[name], fault, rng)
        except NotApplicable:
            continue
        assert is_caught, (name, [finding.message for finding in findings])
        if (planted := planted + 1) == JOBS_PER_FAULT:
            break
    assert planted


def test_sound_jobs_have_no_findings(jobs):
    assert {
        name: found
        for name, job in jobs.items()
        if (found := [finding.message for finding in progdiff.check(job).findings])
    } == {}


def test_part_of_a_sound_job_has_no_findings_and_says_what_it_lacks(jobs):
    for job in jobs.values():
        for programs in (job.programs[:1], job.programs[:2], job.programs[2:], job.programs[::2]):
            result = progdiff.check(replace(job, programs=programs, run=None, request=None))
            assert [finding.message for finding in result.findings] == []
            assert any("startup" in reason or "rank" in reason for reason in result.skipped)


@pytest.mark.parametrize("name", [name for name in sound_in_corpus() if "x10" not in name])
def test_no_error_on_the_sound_corpus(name):
    assert [finding.message for finding in progdiff.check(sound_in_corpus()[name]).errors] == []


@pytest.mark.parametrize("variant", ["sharding_gm", "fp16allreduce"])
def test_paddles_silent_failures_are_errors(corpus, variant):
    finding = progdiff.check(corpus / "built/2.6.2/mlp" / variant).errors[0]
    assert (finding.rule, finding.ranks, len(finding.variables)) == ("gradient-not-synchronised", [0, 1], 18)


def test_localsgd_keeps_its_all_reduce_only_on_2_6(corpus):
    found = [
        [
            (finding.rule, finding.severity)
            for finding in progdiff.check(corpus / "built" / release / "mlp/localsgd").findings
        ]
        for release in ("2.6.2", "2.4.2")
    ]
    assert found == [[("localsgd", "warning")], []]


def test_a_shard_that_casts_a_weight_it_does_not_have(corpus):
    (finding,) = progdiff.check(corpus / "built/2.6.2/mlp/sharding_amp_recompute").errors
    assert (finding.rule, finding.ranks, finding.variables) == ("read-before-write", [1], ["linear_1.w_0"])


def test_expect_select_and_ignore(jobs):
    assert progdiff.check(jobs["mlp/gm"], expect="gm").findings == []
    (finding,) = progdiff.check(jobs["mlp/gm"], expect="gm+recompute").findings
    assert finding.message.startswith("recompute was requested")
    assert progdiff.check(jobs["mlp/gm"], expect="gm+recompute", ignore=[finding.rule]).findings == []
    assert progdiff.check(jobs["mlp/gm"], expect="gm+recompute", select=["op-role"]).findings == []


def test_every_rule_is_in_the_docs():
    text = (ROOT / "docs" / "rules.md").read_text()
    assert [name for name in all_rules() if f"`{name}`" not in text] == []
