import json
import shlex
import shutil

from tests.support.commands import progdiff, record_of


def test_the_matrix_finds_shrinks_and_resumes(tmp_path):
    arguments = ("matrix", "gm", "localsgd", "sharding", "--build-only", "--out", tmp_path / "matrix")
    done = progdiff(*arguments, "--format", "json")
    rows = {row["variant"]: row for row in json.loads(done.stdout)["combinations"]}
    assert done.returncode == 1
    assert [rows[name]["verdict"] for name in ("baseline", "gm", "sharding", "gm+localsgd", "gm+sharding")] == [
        "ok",
        "ok",
        "ok",
        "dropped",
        "faulty",
    ]
    assert "all-reduced on every step" in rows["localsgd"]["warnings"][0]
    problem = rows["gm+localsgd+sharding"]["problems"][0]
    assert (problem["key"], problem["smallest"]) == ("gradient-not-synchronised", "gm+sharding")

    assert progdiff(*shlex.split(problem["command"])[1:], cwd=tmp_path).returncode == 1
    assert record_of(tmp_path / "runs" / "gm+sharding")["verdict"] == "faulty"

    shutil.rmtree(tmp_path / "matrix" / "gm+sharding")
    resumed = progdiff(*arguments)
    assert [line.partition(":")[0] for line in resumed.stderr.splitlines()] == ["gm+sharding"]
    assert "Smallest failing sets" in resumed.stdout
    assert progdiff(*arguments, "--ranks", 4).returncode == 2


def test_only_combinations_without_a_known_problem_are_trained(tmp_path):
    done = progdiff("matrix", "fp16_allreduce", "--steps", 2, "--device", "cpu", "--no-profile", "--out", tmp_path)
    assert done.returncode == 1
    assert [record_of(tmp_path / name)["status"] for name in ("baseline", "fp16_allreduce")] == ["trained", "built"]
