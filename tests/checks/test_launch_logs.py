import json
import os
import time

import pytest

import progdiff

TRAINING = "2026-01-05 10:00:01,100 INFO step 1 loss 1.7\n2026-01-05 10:00:02,100 INFO step 2 loss 1.3\n"
LAYOUT = "[INFO] topology.py:440 - HybridParallelInfo: rank_id: 0, mp_degree: 2, pp_degree: 1, dp_degree: 1\n"
FRAMES = """Traceback (most recent call last):
  File "/code/my train.py", line 40, in <module>
    main()
  File "/code/my train.py", line 28, in main
    loss = model(features)
  File "/env/lib/python3.11/site-packages/paddle/nn/functional/common.py", line 2540, in linear
    return _C_ops.linear(x, weight, bias)
"""
BAD_SHAPE = f"{FRAMES}ValueError: (InvalidArgument) 21 is not 20\n  [operator < linear > error]\n"
WITH_NATIVE_TRACE = (
    f"{FRAMES}ValueError: \n\n------\nC++ Traceback (most recent call last):\n------\n"
    + "".join(f"{depth}   phi::Kernel<float>(phi::DenseTensor const&)\n" for depth in range(60))
    + "\n------\nError Message Summary:\n------\nInvalidArgumentError: 21 is not 20\n"
)
LOST_RANK_1 = """terminate called after throwing an instance of 'gloo::TimeoutException'
  what():  [gloo/transport/tcp/pair.cc:584] TIMEOUT self_rank = 0 pair_rank = 1
FatalError: `Process abort signal` is detected by the operating system.
"""
RESET = f"{FRAMES}RuntimeError: Connection reset by peer\n"
STOPPED = "FatalError: `Termination signal` is detected by the operating system.\n"


@pytest.fixture
def findings(cli, tmp_path):
    def check(*logs, encoding="utf-8", newline="\n"):
        for rank, text in enumerate(logs):
            (tmp_path / f"workerlog.{rank}").write_text(text, encoding, newline=newline)
        status, out, _ = cli("check", tmp_path, "--format", "json")
        found = json.loads(out)["findings"]
        assert status == bool(found)
        return found

    return check


@pytest.mark.parametrize("error", [BAD_SHAPE, WITH_NATIVE_TRACE])
@pytest.mark.parametrize("aftermath", [LOST_RANK_1, RESET, STOPPED])
def test_the_real_error_is_told_from_what_followed(findings, error, aftermath):
    (found,) = findings(LAYOUT + TRAINING + aftermath, TRAINING + error)
    assert (found["rule"], found["ranks"]) == ("run-failed", [1])
    assert all(part in found["message"] for part in ("21 is not 20", "op linear", "my train.py:28", "model(features)"))
    assert "rank 0" in found["effect"] and "tensor_parallel" in found["effect"]
    assert found["fix"].endswith("progdiff run --ranks 2 -- '/code/my train.py'")


@pytest.mark.parametrize("saved", [{"newline": "\r\n"}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16"}])
def test_logs_as_people_save_them(findings, saved):
    assert findings(RESET, BAD_SHAPE, **saved) == findings(RESET, BAD_SHAPE)


def test_a_killed_rank_is_the_one_that_the_others_lost(findings):
    (found,) = findings(TRAINING + LOST_RANK_1, TRAINING, TRAINING)
    assert (found["ranks"], "killed" in found["message"]) == ([1], True)


def test_ranks_with_the_same_error_are_one_finding(findings):
    (found,) = findings(BAD_SHAPE, BAD_SHAPE)
    assert (found["ranks"], "first" in found["message"]) == ([0, 1], False)


def test_of_two_errors_the_earlier_is_first(findings):
    later = "2026-01-05 10:00:09,100 INFO saving\n" + BAD_SHAPE.replace("21 is not 20", "no space left")
    found = findings(TRAINING + later, TRAINING + BAD_SHAPE)
    assert {tuple(one["ranks"]): "failed first" in one["message"] for one in found} == {(0,): False, (1,): True}


def test_no_rank_is_blamed_without_evidence(findings):
    (found,) = findings(TRAINING + STOPPED, TRAINING + STOPPED)
    assert "stopped from outside" in found["message"]


@pytest.mark.parametrize("log", [TRAINING, "", BAD_SHAPE + TRAINING, TRAINING + "UserWarning: error rate is high\n"])
def test_a_healthy_launch_has_no_cause_even_after_an_error_that_it_survived(findings, log):
    assert findings(log, TRAINING) == []


def test_degrees_that_do_not_fit_the_ranks(findings):
    log = FRAMES + '  File "/env/site-packages/paddle/distributed/fleet/fleet.py", line 9, in minimize\n    pass\n'
    (found,) = findings(*[log + "AssertionError: global work size [2], sharding_degree [2], pp_degree [2]\n"] * 2)
    assert "sharding, pipeline" in found["effect"] and "--ranks 4" in found["fix"]


def test_a_second_machine_s_logs_have_their_global_ranks(findings, tmp_path):
    (tmp_path / "backup_env.1.json").write_text('{"PADDLE_TRAINER_ID": "9", "PADDLE_TRAINERS_NUM": "16"}')
    assert findings(RESET, BAD_SHAPE)[0]["ranks"] == [9]


def test_other_commands_point_to_check(cli, tmp_path):
    (tmp_path / "workerlog.0").write_text(BAD_SHAPE)
    status, _, error = cli("show", tmp_path)
    assert (status, "progdiff check" in error) == (2, True)


@pytest.mark.parametrize(("age", "severity"), [(0, "error"), (3600, "note")])
def test_an_error_beside_dumps_counts_unless_it_is_older_than_they(tmp_path, gm_text, age, severity):
    (tmp_path / "main_program.txt.0").write_text(gm_text)
    (log := tmp_path / "workerlog.0").write_text(BAD_SHAPE)
    os.utime(log, (time.time() - age,) * 2)
    assert [found.severity for found in progdiff.check(tmp_path).findings] == [severity]
