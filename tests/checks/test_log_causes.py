"""The cause of a launch's end, from logs in the forms that Paddle, NCCL and CUDA write."""

import os

import pytest

import progdiff
from progdiff.readers.load import Loader

START = "I0304 09:00:01.200000  {} tcp_utils.cc:130] Successfully connected to 127.0.0.1:4000\n"
TRAINS = START.format(41) + "step 1 loss 2.0\n"
STOPPED = TRAINS + "FatalError: `Termination signal` is detected by the operating system.\n"


def raised(message):
    return f'Traceback (most recent call last):\n  File "fit.py", line 9, in <module>\n    main()\n{message}\n'


def write(folder, *logs):
    folder.mkdir(exist_ok=True, parents=True)
    for rank, log in enumerate(logs):
        (folder / f"workerlog.{rank}").write_text(log)
    return folder


def errors(folder):
    return [finding.what for finding in progdiff.check(Loader().load(folder, logs_suffice=True)).errors]


CAUSES = {
    "GPU 1 is out of memory: 64 MB were asked for, and 20.5 MB were free": raised(
        "MemoryError: \n\nResourceExhaustedError: \n\nOut of memory error on GPU 1. Cannot allocate "
        "64.000000MB memory on GPU 1, 23.6GB memory has been allocated and available memory is only 20.500000MB."
    ),
    "assertion `id < N` failed": "Error: embedding_kernel.cu:45 Assertion `id < N` failed. Id should be less\n"
    + raised("OSError: (External) CUDA error(719), unspecified launch failure."),
    "shared memory is full": raised(
        "SystemError: (Fatal) DataLoader process (pid 7) exited is killed by signal: Bus error"
    ),
    "a DataLoader worker exited": raised("RuntimeError: DataLoader 1 workers exit unexpectedly, pids: 7"),
    "asked for GPU 1": "E0304 09:00:01.24 41 pybind.cc:2330] Invalid CUDAPlace(1), must inside [0, 1), because GPU\n",
    "NCCL failed with 'invalid usage'": "Failed, NCCL error NCCLTools.h:227 'invalid usage'\n",
    "Segmentation fault in phi::GatherKernel": "C++ Traceback (most recent call last):\n"
    "0   void phi::GatherKernel<float>()\n"
    "FatalError: `Segmentation fault` is detected by the operating system.\n",
    "KeyError: 'top5'": "".join(f"{line} \n" for line in raised("KeyError: 'top5'").splitlines()),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named_and_not_its_echo(tmp_path, cause):
    (error,) = errors(write(tmp_path, STOPPED, TRAINS + CAUSES[cause]))
    assert error.startswith("Rank 1 failed first") and cause in error


def test_a_timeout_names_the_ranks_that_did_not_join(tmp_path):
    late = "W0304 09:31:40.1 4 comm_task_manager.cc:170] Find timeout start but not finish task:group_ranks:0,1,2,"
    late += "global_rank:0,comm_count:212,op:AllReduce,is_started:1\n"
    (error,) = errors(write(tmp_path, TRAINS + late, TRAINS, TRAINS + late))
    assert "AllReduce number 212" in error and "rank 1 joined" in error


def test_a_store_that_answers_in_the_end_is_no_fault(tmp_path):
    retry = "I0304 09:00:00.1  41 tcp_utils.cc:107] Retry to connect to 127.0.0.1:4000 "
    retry += "while the server is not yet listening.\n"
    assert errors(write(tmp_path / "late", retry + START.format(41))) == []
    assert "127.0.0.1:4000 was never reached" in errors(write(tmp_path / "never", retry))[0]


def test_a_stop_from_outside(tmp_path):
    assert "stopped from outside" in errors(write(tmp_path, STOPPED, STOPPED))[0]


def test_only_the_last_launch_is_judged(tmp_path, cli):
    typo, later = raised("NameError: typo"), START.format(52).replace("09:00", "11:00")
    assert "shapes" in errors(write(tmp_path / "twice", typo + raised("ValueError: shapes")))[0]
    fewer = write(tmp_path / "fewer", TRAINS + typo + later, TRAINS + typo)
    status, output, _ = cli("check", fewer)
    assert status == 0 and "only the last is judged" in " ".join(output.split())


def test_an_error_before_a_later_process_is_of_an_earlier_launch(tmp_path):
    later = START.format(52).replace("09:00", "11:00")
    (error,) = errors(
        write(tmp_path, TRAINS + later + raised("ValueError: rows"), TRAINS + raised("KeyError: 0") + later)
    )
    assert error.startswith("Rank 0 failed") and "KeyError" not in error


def test_a_log_that_the_last_launch_left_alone_is_silent(tmp_path):
    write(tmp_path, raised("NameError: typo") + "hello\n", raised("NameError: typo"))
    for name, time in (("default.aaaaaa.log", 100), ("workerlog.1", 101), ("default.bbbbbb.log", 200)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time, time))
    assert errors(tmp_path) == []


def test_the_nodes_are_read_together_and_their_environment_stays_out(tmp_path, cli):
    for node, logs in enumerate([(STOPPED, STOPPED), (STOPPED, TRAINS + raised("ValueError: bad data"))]):
        for local in range(len(logs)):
            variables = {"PADDLE_TRAINER_ID": str(2 * node + local), "PADDLE_TRAINERS_NUM": "4", "TOKEN": "hunter2"}
            (write(tmp_path / f"n{node}", *logs) / f"envlog.{local}").write_text(str(variables))
    status, output, _ = cli("check", tmp_path)
    assert status == 1 and "Rank 3 failed first" in output and "hunter2" not in output
    status, output, _ = cli("check", tmp_path / "n1", tmp_path / "n0")
    assert status == 1 and "Rank 3 failed first" in output and "only 2 of 4" not in output


def test_folders_that_do_not_give_their_ranks_are_counted_as_they_are_named(tmp_path, cli):
    first = write(tmp_path / "z", STOPPED, STOPPED)
    second = write(tmp_path / "a", TRAINS + raised("ValueError: bad data"), STOPPED)
    assert "Rank 2 failed first" in cli("check", first, second)[1]


def test_folders_of_two_jobs_are_not_read_as_nodes(tmp_path, cli):
    for name in "ab":
        (write(tmp_path / name, STOPPED) / "envlog.0").write_text(
            str({"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINERS_NUM": "1"})
        )
    status, _, error = cli("check", tmp_path / "a", tmp_path / "b")
    assert status == 2 and "do not fit together" in error
    status, _, error = cli("check", tmp_path / "a", tmp_path / "missing")
    assert status == 2 and "missing: is no folder" in error
