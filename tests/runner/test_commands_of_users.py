"""The commands that people really start their jobs with, and variants made of a script's own arguments."""

import json
import os

import pytest

from tests.support.commands import progdiff, record_of

TRAIN = """
import sys, paddle
def main():
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(paddle.nn.Linear(4, 8 if "--wide" in sys.argv else 2))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for step in range(3):
        if "--crash" in sys.argv and "--wide" in sys.argv:
            raise ValueError("too wide")
        model(paddle.randn([2, 4])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
if __name__ == "__main__":
    main()
"""


@pytest.fixture
def project(tmp_path, paddle3, monkeypatch):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg" / "train.py").write_text(TRAIN)
    (tmp_path / "kept").write_text("the user's")
    (tmp_path / "run.sh").write_text(
        "rm -f kept\nexport PYTHONPATH=.\npython -u -m paddle.distributed.launch --gpus 0,1,2 pkg/train.py $1\n"
    )
    (tmp_path / "fit").write_text(f"#!{paddle3}/bin/python\nfrom pkg.train import main\nmain()\n")
    (tmp_path / "fit").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(paddle3 / "bin"), str(tmp_path), os.environ["PATH"]]))
    return tmp_path


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("python -m paddle.distributed.launch --gpus 0,1,2 --log_dir log pkg/train.py", 3),
        ("env A=1 fleetrun --devices=0,1,2 pkg/train.py", 3),
        ("python -m pkg.train", 2),
        ("fit", 2),
        ("bash run.sh --wide", 3),
    ],
)
def test_a_real_command_is_run(project, paddle3, command, ranks):
    done = progdiff("run", "--python", paddle3, "--device", "cpu", "--", *command.split(), cwd=project)
    assert done.returncode == 0, done.stdout + done.stderr
    record = record_of(project / "runs" / "as-written")
    assert (record["world_size"], record["equivalence"]["equal"]) == (ranks, True)
    assert (project / "kept").exists()


def test_the_matrix_finds_the_switches_that_fail_together(project, paddle3):
    switches = ["--switch", "wide=--wide", "--switch", "crash=--crash"]
    done = progdiff("matrix", *switches, "--python", paddle3, "--format", "json", "--", "pkg/train.py", cwd=project)
    verdicts = {row["variant"]: row["verdict"] == "ok" for row in json.loads(done.stdout)["combinations"]}
    assert verdicts == {"as-written": True, "wide": True, "crash": True, "wide+crash": False}
