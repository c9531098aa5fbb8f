"""A user's own static script, unchanged, on real ranks."""

import json

import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import PADDLE_2_4, ROOT, SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle

TRAIN = SCRIPTS / "train.py"


def line_of(comment):
    return next(f"train.py:{at}" for at, text in enumerate(TRAIN.read_text().splitlines(), 1) if comment in text)


def run(tmp_path, traits, *flags, script=TRAIN):
    done = command("run", "--steps", 6, "--device", "cpu", *flags, "--", script, *traits.split(), cwd=tmp_path)
    folder = tmp_path / "runs" / "as-written"
    assert done.returncode in (0, 1), done.stderr
    record = record_of(folder)
    assert done.returncode == bool(record["problems"])
    return record, progdiff.check(folder).findings if any(folder.glob("main_program.*")) else []


def test_variants_of_a_script_with_dropout(tmp_path, cli):
    script = (ROOT / "examples" / "train.py", "--layers", 2)
    flags = ("--steps", 4, "--no-profile", "--out", tmp_path)
    done = command("run", "gm", "gm+recompute", "sharding+gm", *flags, "--", *script)
    merged, both, broken = (record_of(tmp_path / name) for name in ("gm", "gm+recompute", "sharding+gm"))
    for record in (merged, both):
        assert (record["verdict"], record["equivalence"]["equal"], record["replica_drift"]) == ("ok", True, 0)
        assert "the same dropout masks" in record["equivalence"]["given"]
        assert record["ranks"][1]["is_update"] == [False, True] * 2  # the script's own k
    chosen = both["strategies"]["settings"]["recompute"]["checkpoints"]
    assert [name.partition("_")[0] for name in chosen] == ["embedding", "layer", "layer"]
    assert chosen[-1] in done.stdout and "all by recompute" in done.stdout
    assert broken["measured"]["drift"]["step"] == 2
    folder = tmp_path / "sharding+gm"
    for arguments in (
        ["check", folder],
        ["show", folder],
        [folder],
        [tmp_path / "gm", folder],
        [folder, tmp_path / "gm"],
    ):
        assert "The replicas drifted apart" in cli(*arguments)[1]
    findings = json.loads(cli("check", folder, "--format", "json")[1])["findings"]
    evidence = {finding["rule"]: finding["evidence"] for finding in findings}
    assert (evidence["replica-drift"], evidence["gradient-not-synchronised"]) == ("measured", "inferred")


@pytest.mark.parametrize(
    ("traits", "steps"),
    [
        ("init-first compiled dropout batch-norm masked frozen", 6),
        ("unseeded --steps 3", 3),
        ("reader --steps 2", 4),
        ("reader stages dropout --on pipeline", 6),
        ("split dropout --on tensor_parallel", 6),
        ("dropout --on sharding", 6),
        ("control-flow", 6),
    ],
)
def test_a_sound_script_has_no_findings_and_equals_its_reference(tmp_path, traits, steps):
    record, findings = run(tmp_path, traits)
    assert (record["status"], findings, record["equivalence"]["equal"]) == ("trained", [], True)
    assert len(record["ranks"][1]["loss"]) == steps and record["coverage"]["unverified"] == []
    assert record["script"] == [str(TRAIN), *traits.split()]


def test_an_evaluation_program_is_dumped_and_may_use_a_ring_made_in_python(tmp_path):
    record, findings = run(tmp_path, "evaluates new-group")
    name = "line" + line_of("# the evaluation").partition(":")[2]
    assert (record["other_programs"], findings) == ([name], [])
    assert sorted(progdiff.load(tmp_path / "runs" / "as-written").named(name)) == [0, 1]


@pytest.mark.parametrize(
    ("traits", "rule", "severity", "said"),
    [
        ("dead", "parameter-never-moves", "warning", "zero in every step that was watched (linear_0."),
        ("cut", "parameter-never-moves", "warning", "no gradient reaches it (linear_0."),
        (
            "negative masked",
            "not-finite",
            "error",
            f"rank 1, log makes a NaN in log_0.tmp_0 in step 3, at {line_of('# the log')}",
        ),
        ("nan-batch --on gradient_merge", "not-finite", "error", "rank 1, the batch of step 3 has a NaN in x"),
        ("ends-early", "hang", "error", f"in step 3, at {line_of('# the step')}; rank 1 has ended, after step 2"),
        ("evaluates-alone", "hang", "error", f"after step 2, at {line_of('# the evaluation')}; rank 1 waits in c_all"),
        ("forgotten", "strategy-switched-off", "warning", "gradient_merge is never switched on"),
        ("too-late", "strategy-switched-off", "warning", "handed to Fleet: amp, amp_configs.init_loss_scaling"),
        ("exits --steps 6", "run-failed", "error", "the accuracy is too low"),
    ],
)
def test_a_fault_is_measured(tmp_path, traits, rule, severity, said):
    # A hang that waited for this time limit would outlast the test's own.
    _, findings = run(tmp_path, traits, "--no-equivalence", "--no-profile", "--timeout", 10**5)
    assert [(found.rule, found.severity, found.evidence) for found in findings] == [(rule, severity, "measured")]
    assert said in findings[0].message


def test_rates_that_differ_are_named_beside_the_drift(tmp_path):
    _, findings = run(tmp_path, "rate-by-rank", "--no-equivalence", "--no-profile")
    assert sorted(found.rule for found in findings) == ["replica-drift", "replica-drift", "update-mismatch"]
    said = " ".join(found.message for found in findings)
    assert "learning rates from step 1: 0.01, 0.02" in said and "differs from step 1" in said


def test_a_rank_that_is_only_busy_is_found_at_the_time_limit(tmp_path):
    record, _ = run(tmp_path, "sleeps", "--timeout", 8)
    assert f"rank 1 is busy, after step 2, at {line_of('# the sleep')}" in record["reason"]


def test_an_idle_setting_is_named(tmp_path):
    record, findings = run(tmp_path, "idle-setting --steps 6")
    assert (record["verdict"], findings, record["strategies"]["without_effect"]) == ("ok", [], ["fleet.nccl_comm_num"])


def test_a_script_that_never_ends_after_its_last_step_has_hung(tmp_path):
    record, _ = run(tmp_path, "lingers --steps 6", "--timeout", 4, "--no-profile")
    assert record["status"] == "hung" and "is busy, after step 6" in record["reason"]


def test_a_failed_assertion_is_shown_as_itself(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import unittest\nclass Test(unittest.TestCase):\n    def test(self):\n"
        "        self.assertEqual(1, 2)\nunittest.main()"
    )
    record, _ = run(tmp_path, "", script="test_it.py")
    assert record["reason"].endswith("raised in test_it.py:4: AssertionError: 1 != 2")


def test_an_error_inside_an_installed_trainer_names_the_scripts_line_too(tmp_path, cli):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "trainer.py").write_text("import paddle\ndef train():\n    raise ValueError('no')")
    (tmp_path / "own.py").write_text(
        "import sys\nsys.path.append(sys.path[0] + '/site-packages')\nimport trainer\ntrainer.train()"
    )
    record, _ = run(tmp_path, "", script="own.py")
    assert record["reason"].endswith("raised in trainer.py:3 (called from own.py:4): ValueError: no")
    said = cli("check", tmp_path / "runs" / "as-written")[1]
    assert "own.py:4" in said and "  where" not in said


def test_a_profiler_that_cannot_start_costs_only_the_profile(tmp_path):
    # With no CUDA driver, the GPU wheel's profiler really cannot start. This makes progdiff try it.
    (tmp_path / "train.py").write_text(
        f"import paddle\npaddle.is_compiled_with_cuda = lambda: False\n{TRAIN.read_text()}"
    )
    record, _ = run(tmp_path, "", script="train.py")
    if record["ranks"][0]["op_seconds"]:
        pytest.skip("this wheel's profiler starts")
    assert (record["status"], record["verdict"], record["equivalence"]["equal"]) == ("trained", "ok", True)
    assert "profil" in record["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["pipeline", "--", TRAIN], "needs stage cuts"),
        (["tp", "--", TRAIN], "needs split layers"),
        (["gm", "--", "empty.py"], "has no variants"),
        (["--", "old.py"], "old.py:1 uses paddle.fluid, which needs Paddle 2.4"),
        (["--", "absent.py"], "no such script"),
        (["--batch-size", 2, "--", TRAIN], "is for built-in models"),
    ],
)
def test_what_cannot_be_run_is_refused_in_one_line(tmp_path, arguments, said):
    (tmp_path / "empty.py").touch()
    (tmp_path / "old.py").write_text("import paddle.fluid as fluid\n")
    done = command("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert said in done.stderr


def test_a_refusal_leaves_the_forking_process_ready_for_the_next_task(tmp_path):
    (tmp_path / "old.py").write_text("import paddle.fluid\n")
    assert command("run", "--device", "cpu", "--", "old.py", cwd=tmp_path).returncode == 2
    assert command("run", "--build-only", "--", TRAIN, cwd=tmp_path).returncode == 0
    assert len(progdiff.load(tmp_path / "runs" / "as-written").ranks) == 2


@pytest.mark.skipif(not PADDLE_2_4.is_dir(), reason="there is no Paddle 2.4 environment; see docs/support.md")
def test_paddle_2_4_builds(tmp_path):
    record, findings = run(tmp_path, "--on gradient_merge", "--build-only", "--python", PADDLE_2_4)
    assert (record["paddle"], record["strategies"]["applied"], findings) == ("2.4.2", ["gradient_merge"], [])
    assert "--build-only" in command("run", "--python", PADDLE_2_4, "--", TRAIN, cwd=tmp_path).stderr
