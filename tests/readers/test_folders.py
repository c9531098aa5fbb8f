import shutil

import pytest

import progdiff

NAMINGS = [
    ("main_program.txt.{}", "startup_program.txt.{}"),
    ("main_program.txt{}", "start_program.txt{}"),
    ("main_sharding_{}", "start_sharding_{}"),
    ("trainer_{}_main_program.desc", "trainer_{}_startup_program.desc"),
    ("program_desc/main_program.txt.{}", "program_desc/startup_program.txt.{}"),
    ("hybrid_main_program_{}.txt", "hybrid_startup_program_{}.txt"),
]


@pytest.mark.parametrize("names", NAMINGS, ids=lambda names: names[0])
def test_usual_names(tmp_path, built, names):
    source = built["mlp/pipeline"]
    (tmp_path / "program_desc").mkdir()
    (tmp_path / "main.py").write_text("print('not a dump')")
    for rank in (0, 1):
        for name, pattern in zip(("main", "startup"), names):
            shutil.copy(source / f"{name}_program.txt.{rank}", tmp_path / pattern.format(rank))
    job = progdiff.load(tmp_path)
    assert [(program.rank, program.name) for program in job.programs] == [
        (0, "main"),
        (0, "startup"),
        (1, "main"),
        (1, "startup"),
    ]
    assert progdiff.diff(job, source).same


def test_two_candidates_are_ambiguous(tmp_path, gm_text):
    for name in ("main_program.txt.0", "main_sharding_0"):
        (tmp_path / name).write_text(gm_text)
    with pytest.raises(progdiff.ProgdiffError, match=r"ambiguous.*main_sharding_0"):
        progdiff.load(tmp_path)


def test_identical_dumps_are_read_once(jobs):
    first, second = jobs["mlp/gm"].named("main").values()
    assert first.blocks is second.blocks
    assert first.cache is second.cache


def test_programs_from_before_fleet_can_be_picked(built):
    folder = built["mlp/gm"]
    (whole,) = progdiff.diff(f"{folder}#serial", folder).programs
    assert {entry.cause for entry in whole.entries if entry.status == "added"} == {"gradient_merge", "data_parallel"}
    for stem in ("original", "test"):
        assert {op.phase for op in progdiff.load(f"{folder}#{stem}").programs[0].live_ops()} == {"forward"}
