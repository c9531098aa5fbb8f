"""A shell script runs as it would up to its job, and no further."""

import os

import pytest

from progdiff.errors import ProgdiffError
from progdiff.runner.command_line import Command
from progdiff.runner.shell_script import prepare

LAUNCH = "python -m paddle.distributed.launch --gpus 0,1,2 train.py"
TRAIN = "import os, paddle\nos.mkdir('output')\npaddle.distributed.init_parallel_env()\n"


@pytest.fixture
def follow(starts):
    (starts.project / "train.py").write_text(TRAIN)
    (starts.project / "prepare.py").write_text("open('data', 'a').write('once'); print(7)")

    def run(lines, **changes):
        (starts.project / "run.sh").write_text(lines)
        prepared = prepare(Command(["bash", "run.sh"], str(starts.project)), starts.task("shell", **changes))
        seen = starts.run("sh", "-c", "ls; cat data", files_from=prepared.files_from).out.split()
        return prepared.command, set(seen) - {"train.py", "prepare.py", "run.sh"}

    return run


@pytest.mark.parametrize("job", [LAUNCH, pytest.param("python train.py", marks=pytest.mark.paddle)])
@pytest.mark.parametrize("form", ["{job} --count $count\nrm data; touch after", "nohup {job} --count $count >&- &"])
def test_the_lines_before_the_job_run_once_and_those_after_it_never(follow, job, form):
    command, seen = follow("set -e\ncount=$(python prepare.py)\ntest -s data\n" + form.format(job=job))
    assert (command.script, seen) == (["train.py", "--count", "7"], {"data", "once"})


def test_in_place_only_the_lines_before_the_job_write_for_real(follow, starts):
    assert follow(f"python prepare.py\n{LAUNCH}\ntouch after", in_place=True)[0].ranks == 3
    assert (starts.project / "data").read_text() == "once" and "after" not in os.listdir(starts.project)


@pytest.mark.paddle
def test_a_job_that_fails_before_it_shows_itself_is_still_the_job(follow, starts):
    (starts.project / "train.py").write_text("import paddle\nraise ValueError('no GPU')")
    assert follow("python train.py\npython prepare.py")[0].script == ["train.py"]


def test_a_denied_download_comes_with_its_remedy(follow, server):
    with pytest.raises(ProgdiffError, match="--network allows it"):
        follow(f"set -e\ncat < /dev/tcp/127.0.0.1/{server.server_port}\n{LAUNCH}")
