import json
import shlex
import shutil

import pytest

from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff

pytestmark = pytest.mark.paddle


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
    assert "Smallest failing sets" in resumed.stdout and "Reused 7 of 8" in resumed.stdout
    assert progdiff(*arguments, "--ranks", 4).returncode == 2


def test_only_combinations_without_a_known_problem_are_trained(tmp_path):
    done = progdiff("matrix", "fp16_allreduce", "--steps", 2, "--device", "cpu", "--no-profile", "--out", tmp_path)
    assert done.returncode == 1
    assert [record_of(tmp_path / name)["status"] for name in ("baseline", "fp16_allreduce")] == ["trained", "built"]


def test_a_scripts_own_strategies_are_shrunk(tmp_path):
    script = (SCRIPTS / "train.py", "--on", "sharding", "gradient_merge", "amp")
    done = progdiff("matrix", "--build-only", "--format", "json", "--", *script, cwd=tmp_path)
    rows = json.loads(done.stdout)["combinations"]
    (problem,) = [found for found in rows[-1]["problems"] if found["key"] == "gradient-not-synchronised"]
    assert (len(rows), problem["smallest"]) == (8, "sharding+gradient_merge")
    assert progdiff(*shlex.split(problem["command"])[1:], cwd=tmp_path).returncode == 1


def test_only_results_with_the_same_inputs_are_reused(tmp_path):
    shutil.copy(SCRIPTS / "models.py", tmp_path / "layers.py")
    (tmp_path / "model.py").write_text("from layers import plain\n")
    settings = tmp_path / "settings.toml"

    def again(merged_steps=2):
        settings.write_text(f"[settings]\nk_steps = {merged_steps}\n")
        flags = ("--model", "model.py:plain", "--config", settings, "--build-only", "--format", "json")
        done = progdiff("matrix", "gm", *flags, cwd=tmp_path)
        row = json.loads(done.stdout)["combinations"][1]
        return row["verdict"], row["reused"], done.stderr

    assert again()[:2] == ("ok", False)
    assert again()[:2] == ("ok", True)
    verdict, reused, said = again(merged_steps=1)
    assert (verdict, reused, "settings have changed" in said) == ("dropped", False, True)
    (tmp_path / "layers.py").write_text("def plain():\n    raise ValueError('edited')\n")
    verdict, reused, said = again(merged_steps=1)
    assert (verdict, reused, "layers.py has changed" in said) == ("build failed", False, True)
