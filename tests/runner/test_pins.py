"""Holding a job to a pin, an earlier job and a revision."""

import json
import os
import subprocess

import pytest

import progdiff
from tests.support.commands import PROGDIFF
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle
SCRIPT = """
import os, sys, numpy as np, paddle
from paddle import nn
paddle.distributed.init_parallel_env()
{seeding}
gain = paddle.to_tensor(np.float32(os.environ.get("GAIN", sys.argv[1])))
model = paddle.DataParallel(nn.Sequential(nn.Linear(4, 6), nn.{bend}(), nn.Linear(6, 6), nn.Linear(6, 1)))
model._layers[2].register_forward_pre_hook(lambda layer, given: given[0] * gain)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step, batch in enumerate(np.load("data.npy")[paddle.distributed.get_rank()]):
    (model(paddle.to_tensor(batch)).square().mean() * {weight}).backward()
    {then}
    optimizer.step()
    optimizer.clear_grad()
"""


def write(folder, seeding="paddle.seed(4)", bend="Tanh", weight=1, then="pass"):
    import numpy as np

    np.save(folder / "data.npy", np.random.default_rng(0).standard_normal((2, 6, 3, 4), "float32"))
    (folder / "train.py").write_text(SCRIPT.format(seeding=seeding, bend=bend, weight=weight, then=then))


@pytest.fixture
def run(tmp_path, paddle3):
    def invoke(*flags, script=("train.py", 1)):
        done = command("run", "--python", paddle3, *flags, "--", *script, cwd=tmp_path)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    write(tmp_path)
    return invoke


def test_a_pin_holds_exactly_and_names_the_layer_that_moves(tmp_path, run):
    assert run("--pin", "job.pin", script=(tmp_path / "train.py", 1, "--api_key", "Zx81kkq0Pv3"))[0] == 0
    text = (tmp_path / "job.pin").read_text()
    assert "Zx81kkq0Pv3" not in text and str(tmp_path) not in text
    (tmp_path / "job.pin").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert run("--against", "job.pin", "--exact")[0] == 0
    assert run("--against", "job.pin", script=("train.py", 1.00002))[0] == 0
    status, said = run("--against", "job.pin", "--exact", script=("train.py", 1.00002))
    assert status == 1 and "the output of layer 2 differs by 0.002% in the forward phase of step 1 train.py:11" in said
    status, said = run("--against", "runs/as-written", script=("GAIN=1.001", "train.py", 1))
    assert status == 1 and "layer 2 differs" in said and "$GAIN: (none) → 1.001" in said
    assert not progdiff.diff(tmp_path / "runs/as-written", tmp_path / "runs/against/as-written").same


def test_a_pin_is_stable_and_sees_ops_and_later_steps(tmp_path, run):
    run("--pin", "first.pin")
    write(tmp_path, seeding="\n\npaddle.seed(4)")
    run("--pin", "second.pin", "--overwrite")
    assert (tmp_path / "first.pin").read_text() == (tmp_path / "second.pin").read_text()
    write(tmp_path, bend="Sigmoid")
    assert "gains sigmoid float32[3,6] and loses tanh" in run("--against", "first.pin")[1]
    write(tmp_path, bend="ELU")
    run("--pin", "second.pin", "--overwrite")
    write(tmp_path, bend="ELU", seeding="paddle.seed(4); import functools; nn.ELU = functools.partial(nn.ELU, 0.5)")
    assert "changes elu's alpha from 1.0 to 0.5 train.py:11" in run("--against", "second.pin")[1]
    write(tmp_path, then="optimizer.set_lr(0.1 if step < 4 else 0.2)")
    assert "the loss differs" in run("--against", "first.pin")[1].partition("step 6")[0]


def test_a_pin_of_a_model_with_dropout(tmp_path, run):
    write(tmp_path, bend="Dropout")
    run("--pin", "job.pin")
    assert run("--against", "job.pin", "--no-equivalence")[0] == 0
    status, said = run("--against", "job.pin", script=("train.py", 1.001))
    assert status == 1 and "layer 2 differs" in said
    status, said = run("--against", "job.pin", "--no-equivalence", script=("train.py", 1.001))
    assert status == 2 and "only one side was compared" in said
    write(tmp_path, bend="Dropout", then="optimizer.set_lr(0.1 if step < 4 else 0.2)")
    status, said = run("--against", "job.pin")
    assert status == 1 and "the loss differs" in said


def test_a_known_finding_passes_and_a_larger_one_does_not(tmp_path, run):
    write(
        tmp_path,
        then="with paddle.no_grad(): model._layers[3].bias.grad.scale_(0.9 + paddle.distributed.get_world_size() / 10)",
    )
    assert run("--pin", "job.pin")[0] == 1 and run("--against", "job.pin")[0] == 0
    pin = json.loads((tmp_path / "job.pin").read_text())
    findings = pin["variants"]["as-written"]["findings"]
    for edited, told in (([own | {"size": own["size"] / 2} for own in findings], "has grown"), ([], "a new finding")):
        pin["variants"]["as-written"]["findings"] = edited
        (tmp_path / "job.pin").write_text(json.dumps(pin))
        status, said = run("--against", "job.pin")
        assert status == 1 and told in said


def test_what_cannot_be_told_exits_2(tmp_path, run):
    run("--pin", "job.pin")
    pin = json.loads((tmp_path / "job.pin").read_text())
    pin["variants"]["as-written"]["setting"]["machine"]["device"] = "another processor"
    (tmp_path / "job.pin").write_text(json.dumps(pin))
    status, said = run("--against", "job.pin", "--exact", script=("train.py", 1.00002))
    assert status == 2 and "another processor" in said
    write(tmp_path, seeding="")
    status, said = run("--against", "job.pin")
    assert status == 2 and "fixed seeds" in said
    for flags, told in (
        (["--pin", "train.py"], "is no pin"),
        (["--against", "train.py"], "not valid JSON"),
        (["--against", "v9"], "no such pin"),
    ):
        status, said = run(*flags)
        assert status == 2 and told in said


def test_a_revision_leaves_the_checkout_alone_and_bisect_finds_the_commit(tmp_path, paddle3, run):
    def git(*arguments):
        names = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        return subprocess.run(
            ["git", *arguments], cwd=tmp_path, env=os.environ | names, capture_output=True, text=True, check=True
        ).stdout

    git("init")
    for number, weight in enumerate((1, 1, 1.01, 1.01)):
        write(tmp_path, seeding=f"paddle.seed(4)  # {number}", weight=weight)
        git("add", "train.py")
        git("commit", "--message", f"change {number}")
    assert run("--against", "HEAD~1", "--exact")[0] == 0
    status, said = run("--against", "HEAD~2", script=(tmp_path / "train.py", 1))
    assert status == 1 and "the loss differs by 1%" in said
    assert git("status", "--short").split() == ["??", "data.npy", "??", "runs/"]
    first = git("rev-parse", "HEAD~3").strip()
    flags = ("--python", paddle3, "--no-equivalence", "--against", first)
    git("bisect", "start", "HEAD", first)
    said = git("bisect", "run", *PROGDIFF, "run", *flags, "--", "train.py", "1")
    assert "change 2" in said.rpartition("is the first bad commit")[2]


def test_from_python(tmp_path, paddle3, monkeypatch, capsys):
    write(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert progdiff.run(["train.py", "1"], python=paddle3, pin=tmp_path / "job.pin").ok and not capsys.readouterr().err
    result = progdiff.run(["train.py", "1.1"], python=paddle3, against="job.pin", out="kept")
    assert not result.ok and "layer 2 differs" in repr(result) and "Also changed" in capsys.readouterr().err
    assert progdiff.to_json(result)["against"][0]["changes"][0]["layer"] == "2"
    with pytest.raises(progdiff.ProgdiffError, match="did you mean 'steps'"):
        progdiff.run(["train.py"], step=3)
