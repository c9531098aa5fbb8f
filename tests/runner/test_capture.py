import pytest

import progdiff
from tests.support.commands import progdiff as command
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS

pytestmark = pytest.mark.paddle


def capture(tmp_path, script, *flags):
    done = command("capture", "--out", tmp_path / "job", *flags, "--", script, "--epochs", "3", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".py"] == ["job"], done.stderr
    return done, record_of(tmp_path / "job")


def test_a_gpu_script_that_never_ends(tmp_path):
    done, record = capture(tmp_path, SCRIPTS / "resnet_static.py", "--ranks", 4)
    assert done.returncode == 0
    assert set(record["strategies"]["applied"]) == {"amp", "gradient_merge"}
    assert record["strategies"]["detected"]["data_parallel"] == {"ranks": 4}
    job = progdiff.load(tmp_path / "job")
    assert (len(job.programs), progdiff.check(job).findings) == (8, [])


def test_a_script_that_fails_shows_its_error(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nraise ValueError(sys.argv[1:])\n")
    done, record = capture(tmp_path, "train.py")
    assert done.returncode == 1
    assert "train.py:2" in record["reason"] and "['--epochs', '3']" in record["reason"]


def test_an_eager_script_with_data_parallel(tmp_path, paddle3):
    done, record = capture(tmp_path, SCRIPTS / "eager_data_parallel.py", "--python", paddle3)
    assert (done.returncode, record["mode"], list(record["strategies"]["detected"]), record["problems"]) == (
        0,
        "eager",
        ["data_parallel"],
        [],
    )


def test_a_to_static_script(tmp_path, paddle3):
    done, record = capture(tmp_path, SCRIPTS / "to_static.py", "--python", paddle3)
    assert (done.returncode, record["mode"], record["problems"]) == (0, "pir", [])
    assert [op.type for op in progdiff.load(tmp_path / "job").programs[2].live_ops()].count("pd_op.all_reduce") == 4
