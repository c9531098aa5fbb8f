"""What users stored with a release must open in every later one. Add a sample for each new version; change none."""

import json
import shutil

import pytest

import progdiff
from progdiff.pins import compare, files
from progdiff.pins.pin import pin_of
from progdiff.runner.variant import read_variants
from tests.support.paths import SAMPLES

V1 = SAMPLES / "v1"


def test_job_folder_version_1(cli):
    job = progdiff.load(V1 / "runs" / "sharding+gm")
    assert (job.ranks, list(job.request.strategies)) == ([0, 1], ["sharding", "gradient_merge"])
    assert len(job.run["ranks"][1]["loss"]) == 12
    assert "replica drift" in cli("show", V1 / "runs" / "gm")[1]


def test_trace_version_1():
    job = progdiff.load(V1 / "eager")
    assert progdiff.to_json(job)["strategies"].keys() == {"pipeline"}
    assert not progdiff.check(job).findings


@pytest.mark.parametrize("name", ["settings.toml", "settings.yaml"])
def test_settings_version_1(tmp_path, name):
    merged, old = read_variants([], str(shutil.copy(V1 / name, tmp_path / name.upper())), [])
    assert (merged.name, merged.strategies) == ("merged", ["gradient_merge", "recompute"])
    assert [given[1:3] for given in merged.given] == [("nccl_comm_num", 2), ("gradient_merge_configs.k_steps", 8)]
    assert (old.strategies, old.given[-1][1:3]) == (["amp"], ("amp.init_loss_scaling", 128.0))


@pytest.mark.parametrize(
    ("change", "message"), [({"schema": 2}, "upgrade"), ({"ranks": [{"loss": "low"}]}, r"ranks\[0\].loss")]
)
def test_a_run_record_that_cannot_be_read_is_named(tmp_path, change, message):
    folder = shutil.copytree(V1 / "runs" / "gm", tmp_path / "gm")
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | change))
    with pytest.raises(progdiff.ProgdiffError, match=message):
        progdiff.load(folder)


def test_a_version_1_run_that_drifted_looks_faulty():
    measured = [
        finding.rule for finding in progdiff.check(V1 / "runs" / "sharding+gm").errors if finding.evidence == "measured"
    ]
    assert measured == ["equivalence", "replica-drift"]


def test_trace_version_2():
    job = progdiff.load(SAMPLES / "v2" / "eager")
    result = progdiff.check(job)
    assert (job.ranks, result.findings, result.coverage.verified) == ([0, 1], [], 6)
    assert next(op for op in job.programs[0].live_ops() if op.type == "pd_op.adamw_").attrs["beta1"] == 0.9


def test_trace_version_3_and_its_values():
    job = progdiff.load(SAMPLES / "v3" / "wrong")
    assert next(op for op in job.programs[0].live_ops() if op.type.startswith("pd_op.linear")).layer == "0"
    assert [finding.rule for finding in progdiff.check(job).errors] == ["equivalence"]
    values = progdiff.to_json(progdiff.diff(SAMPLES / "v3" / "sound", job))["values"]
    assert (values["first_difference"]["layer"], values["same_weights"]) == ("1", True)


def test_recordings_version_1_are_judged_again(tmp_path):
    folder = shutil.copytree(SAMPLES / "v4" / "wrong", tmp_path / "wrong")
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"verdict": "ok", "problems": [], "equivalence": None}))
    judged = progdiff.check(folder).job.run
    assert (judged["verdict"], judged["equivalence"]["first_divergence"]["layer"]) == ("diverged", "down")


def test_passes_version_1(cli):
    passes = json.loads(cli("passes", SAMPLES / "v4" / "localsgd", "--format", "json")[1])["passes"]
    assert [own["name"] for own in passes if own["findings"]] == ["RawProgramOptimizer"]


def test_pin_version_1():
    job, pinned = progdiff.load(SAMPLES / "v4" / "wrong"), files.read(SAMPLES / "v4" / "wrong.pin")["as-written"]
    held = compare.compare("as-written", pinned, pin_of(job, 3), job, exact=True)
    assert (held.changes, held.doubt, [own.rule for own in pinned.findings]) == ([], None, ["equivalence"])
