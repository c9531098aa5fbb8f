"""The stand-ins for eager mode, against the truth: one process, Paddle's own reducer, and Paddle's own log."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

import progdiff
from tests.support.commands import record_of, run_over_gloo
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle

FORMS = """
dp=2
dp=4 adam clip
dp=2 accumulate
dp=2 unused
dp=2 by_hand
dp=2 recompute
dp=2 by_hand recompute=reentrant
dp=2 batch_norm
mp=2
mp=4 clip
mp=2 gather
mp=2 split_loss
mp=2 sequence recompute=reentrant
mp=2 recompute
mp=2 dp=2 adam clip
sharding=2 clip
sharding=2 adam tensor_fusion
sharding=4 adam split_param clip
sharding=2 mp=2 clip
dp=2 level=os adam
dp=2 level=os_g adam clip accumulate
dp=2 level=p_g_os adam clip
pp=2
pp=4 clip
pp=2 tied
pp=2 recompute
pp=2 recompute offload
pp=4 virtual
pp=2 mp=2 sequence
pp=2 mp=2 dp=2 adam clip
pp=2 mp=2 sharding=2 adam clip
""".strip().splitlines()
ON_PADDLE_2 = ["dp=2 accumulate", "mp=2 sequence", "sharding=2 clip", "dp=2 level=p_g_os adam clip", "pp=2 tied clip"]
#: These are one op in a trace, as they are one call in the script.
ONE_CALL = {"linear": ["matmul", "add"], "linear_grad": ["matmul_grad", "add_grad"]}


def run(tmp_path, python, script, arguments="", ranks=2, out="runs"):
    flags = ["--python", python, "--device", "cpu", "--ranks", ranks, "--out", out]
    done = command("run", *flags, "--", SCRIPTS / script, *arguments.split(), cwd=tmp_path)
    assert done.returncode in (0, 1), done.stderr
    return tmp_path / out / "as-written"


def train(tmp_path, python, form):
    ranks = math.prod(int(word[-1]) for word in form.split() if word[-1].isdigit())
    folder = run(tmp_path, python, "parallel_forms.py", form, ranks)
    assert record_of(folder)["verdict"] == "ok"
    assert "pp" not in form or record_of(folder)["coverage"]["unverified"] == []
    for rank in range(ranks):
        difference, movement = map(float, (folder / f"files/difference.{rank}").read_text().split())
        assert difference < 1e-5 and movement > 1e-2
    assert [finding.rule for finding in progdiff.check(folder).findings] == ["parameter-never-moves"] * (
        "unused" in form
    )
    assert ("sharding" in record_of(folder)["strategies"]["detected"]) == ("level" in form or "sharding" in form)


@pytest.mark.parametrize("form", FORMS)
def test_a_parallel_form_equals_one_process(tmp_path, paddle3, form):
    train(tmp_path, paddle3, form)


@pytest.mark.parametrize("form", ON_PADDLE_2)
def test_a_parallel_form_equals_one_process_on_paddle_2(tmp_path, form):
    train(tmp_path, sys.executable, form)


def test_paddle_3_counts_a_tied_weight_twice_in_the_norm(tmp_path, paddle3):
    folder = run(tmp_path, paddle3, "parallel_forms.py", "pp=2 tied clip")
    assert [finding.rule for finding in progdiff.check(folder).errors] == ["equivalence", "global-norm"]
    assert float((folder / "files/difference.0").read_text().split()[0]) > 1e-3


def test_sharding_never_reduces_a_buffer_that_holds_an_unused_parameter(tmp_path, paddle3):
    folder = run(tmp_path, paddle3, "parallel_forms.py", "dp=2 level=os_g unused")
    assert [finding.rule for finding in progdiff.check(folder).errors] == ["equivalence", "gradient-not-synchronised"]
    assert record_of(folder)["replica_drift"] == 0
    assert float((folder / "files/difference.0").read_text().split()[0]) > 1e-3


def test_a_crash_after_a_reference_has_trained_is_not_blamed_on_the_reference(tmp_path, paddle3):
    folder = run(tmp_path, paddle3, "parallel_forms.py", "dp=2 level=p_g_os tied")
    assert [finding.rule for finding in progdiff.check(folder).findings] == ["run-failed"]
    assert progdiff.load(folder).programs[0].partial


@pytest.mark.parametrize("trait", ["plain", "accumulate", "unused", "unused_on_one_rank"])
def test_the_python_reducer_equals_paddles_own_over_gloo(tmp_path, paddle3, trait):
    files = run(tmp_path, paddle3, "reducer.py", f"stand-in {trait}") / "files"
    run_over_gloo(paddle3 / "bin" / "python", SCRIPTS / "reducer.py", "gloo", trait, cwd=tmp_path)
    for rank in (0, 1):
        own, paddles = (
            json.loads(path.read_text()) for path in (files / f"stand-in.{rank}", tmp_path / f"gloo.{rank}")
        )
        assert own == pytest.approx(paddles, abs=1e-6) and any(paddles)


@pytest.mark.parametrize("model", ["transformer", "convolutions"])
@pytest.mark.parametrize("major", [2, 3])
def test_two_runs_are_the_same_and_hold_every_op_in_paddles_log(tmp_path, paddle3, major, model):
    python = paddle3 / "bin" / "python" if major == 3 else sys.executable
    first, second = (run(tmp_path, python, "two_steps.py", model, out=out) for out in ("first", "second"))
    assert progdiff.diff(first, second).same
    alone = [python, SCRIPTS / "two_steps.py", model, "alone"]
    log = subprocess.run(alone, env=os.environ | {"GLOG_v": "3"}, capture_output=True, text=True, check=True).stderr
    logged = Counter(
        name.rstrip("_") for name in re.findall(r"Running.AD.API(?:.GRAD)?: (\w+)", log.split("second step")[1])
    )
    names = [op.type.removeprefix("pd_op.").rstrip("_") for op in progdiff.load(first).named("main")[0].live_ops()]
    traced = Counter(part for name in names for part in ONE_CALL.get(name, [name]))
    assert len(logged) > 20 and any(name.endswith("_grad") for name in logged)
    # A number that an operator is given is an attribute in the trace.
    assert set(logged - traced) <= {"full"}
