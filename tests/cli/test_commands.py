import json
import os
import shutil
import subprocess
import sys

import pytest

import progdiff
from tests.support.commands import PROGDIFF
from tests.support.paths import FIXTURES, ROOT, SAMPLES

PAIR = (FIXTURES / "gm.txt", FIXTURES / "gm_recompute.txt")
RUNS = SAMPLES / "v1" / "runs"


def document(cli, *arguments):
    found = json.loads(cli(*arguments, "--format", "json")[1])
    assert found["schema"] == 1
    return found


def test_exit_statuses(cli):
    assert [
        cli(*arguments)[0] for arguments in (PAIR, ("diff", PAIR[0], PAIR[0]), ("show", PAIR[0]), ("check", PAIR[0]))
    ] == [1, 0, 0, 0]


def test_the_fixtures_are_what_run_writes(built):
    for fixture, variant in zip(PAIR, ("gm", "gm+recompute")):
        assert progdiff.diff(fixture, built[f"mlp/{variant}"]).same


def test_the_json_contract(cli):
    (program,) = document(cli, "show", PAIR[1])["programs"]
    assert (program["rank"], program["name"], [block["live"] for block in program["blocks"]]) == (
        0,
        "main",
        [True, False, False, True],
    )
    assert program["blocks"][0]["vars"][0].keys() == {"name", "dtype", "shape", "persistable"}
    assert program["blocks"][0]["ops"][0].keys() == {"type", "role", "inputs", "outputs", "attrs"}

    programs = document(cli, RUNS / "gm", RUNS / "gm+recompute")["programs"]
    assert [(found["rank"], found["name"]) for found in programs] == [
        (0, "main"),
        (0, "startup"),
        (1, "main"),
        (1, "startup"),
    ]
    added = next(entry for entry in programs[0]["ops"] if entry["status"] == "added")
    assert (added["cause"], added["a"], added["b"][0].keys(), added["original"]["type"]) == (
        "recompute",
        [],
        {"block", "index", "type"},
        added["b"][0]["type"],
    )

    finding = document(cli, "check", RUNS / "sharding+gm")["findings"][0]
    assert finding.keys() >= {"rule", "severity", "message", "fix", "ops"}
    assert finding["ops"][0].keys() >= {"rank", "program", "block", "index"}


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        (("--type", "silu*", "--cause", "recompute"), {"silu", "silu_grad"}),
        (("--role", "optimize", "--block", 3), {"adam", "fill_constant"}),
        (("--collectives",), {"c_allreduce_sum", "c_sync_calc_stream", "c_sync_comm_stream"}),
    ],
)
def test_filters(cli, flags, types):
    assert {entry["b"][0]["type"] for entry in document(cli, *PAIR, *flags)["programs"][0]["ops"]} == types


def test_ranks_are_grouped_and_can_be_compared(cli, built):
    assert "main program, ranks 0-1" in cli(built["mlp/gm"], built["mlp/gm+recompute"])[1]
    out = cli(built["mlp/baseline"], built["mlp/pipeline"])[1]
    assert "main program, rank 0" in out and "main program, rank 1" in out
    assert [
        document(cli, built[f"mlp/{name}"], "--ranks", 0, 1)["programs"][0]["summary"]["added"] > 0
        for name in ("gm", "sharding")
    ] == [False, True]


def test_three_variants_make_one_table(cli):
    status, out, _ = cli(RUNS)
    assert status == 1
    assert ["ops", "146", "162", "125"] in [line.split() for line in out.splitlines()]


def test_the_listing_shows_the_line_that_added_an_op(cli, built):
    out = cli(built["mlp/baseline"], built["mlp/gm"], "--ops", "--type", "c_sync_comm_stream", "--rank", 0)[1]
    assert "raw_program_optimizer.py" in out


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"import paddle\n", "no Paddle program"),
        (bytes(range(256)), "no Paddle program"),
    ],
)
def test_bad_files(cli, tmp_path, content, said):
    if content is not None:
        (tmp_path / "x.txt").write_bytes(content)
    for arguments in ((tmp_path / "x.txt", PAIR[0]), ("show", tmp_path / "x.txt"), ("check", tmp_path / "x.txt")):
        status, out, error = cli(*arguments)
        assert (status, out, error.count("\n")) == (2, "", 1)
        assert said in error and "x.txt" in error


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("chek", "x"), "'check'"),
        (("check", PAIR[0], "--ignore", "op-roles"), "'op-role'"),
        (("show", PAIR[0], "--bogus"), "--bogus"),
    ],
)
def test_bad_usage(cli, arguments, said):
    status, _, error = cli(*arguments)
    assert (status, error.count("\n"), said in error) == (2, 1, True)


def test_reading_imports_nothing_heavy():
    script = (
        "import sys; from progdiff.cli.main import run; run(sys.argv[1:]); print(sorted({'paddle', 'textual', "
        "'deepdiff', 'google', 'rich'} & sys.modules.keys()))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, *PAIR], capture_output=True, text=True).stdout.splitlines()[-1]
        == "[]"
    )


@pytest.mark.paddle
def test_a_live_program():
    script = (
        "import numpy.random, paddle, progdiff; paddle.enable_static(); paddle.tanh(paddle.static.data('x', "
        "[2])); main = paddle.static.default_main_program()\n"
    )
    script += (
        "print(progdiff.diff(paddle.static.Program(), main).programs[0].counts['added'], progdiff.check(main).findings)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1 []\n"


def test_version_and_completion(cli):
    assert cli("--version")[1] == f"progdiff {progdiff.__version__}\n"
    assert "_PROGDIFF_COMPLETE" in cli("completion", "bash")[1]
    variables = os.environ | {
        "_PROGDIFF_COMPLETE": "bash_complete",
        "COMP_WORDS": "progdiff run gm+rec",
        "COMP_CWORD": "2",
    }
    assert subprocess.run(PROGDIFF, env=variables, capture_output=True, text=True).stdout == "plain,gm+recompute\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_as_git_difftool(tmp_path):
    def git(*arguments):
        return subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    git("init")
    shutil.copy(PAIR[0], tmp_path / "main.txt")
    git("add", "main.txt")
    git("commit", "-m", "Add a dump")
    shutil.copy(PAIR[1], tmp_path / "main.txt")
    git("config", "difftool.progdiff.cmd", f'{" ".join(PROGDIFF)} "$LOCAL" "$REMOTE"')
    assert "16 ops, all by recompute" in git("difftool", "-y", "-t", "progdiff")


def test_as_a_ci_gate(cli, corpus):
    job = corpus / "built/2.6.2/mlp/localsgd"
    assert [cli("check", job, *flags)[0] for flags in ((), ("--fail-on", "warning"), ("--expect", "localsgd+amp"))] == [
        0,
        1,
        1,
    ]


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, ROOT], check=True
    )
    assert {path.name for path in tmp_path.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "progdiff",
        "progdiff_tui",
    }
    script = "import progdiff, sys; from progdiff.cli.main import run; print(progdiff.__file__); run(sys.argv[1:])"
    out = subprocess.run([sys.executable, "-c", script, *PAIR], cwd=tmp_path, capture_output=True, text=True).stdout
    assert out.startswith(str(tmp_path)) and "16 ops, all by recompute" in out


def test_a_change_is_not_blamed_on_a_strategy_that_b_lacks(cli):
    assert "16 ops, all by recompute" in cli(*PAIR)[1]
    backwards = cli(*reversed(PAIR))[1]
    assert "16 ops, as only A has recompute" in backwards and "by recompute" not in backwards


def test_rank_picks_within_one_job(cli, built):
    job = built["mlp/sharding"]
    assert document(cli, "diff", job, "--rank", 1)["programs"]
    status, _, error = cli("diff", job, "--rank", 7)
    assert (status, "7" in error) == (2, True)
