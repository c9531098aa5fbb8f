import shutil

from progdiff.diff.fold import Filter
from progdiff_tui import preview
from progdiff_tui.workspace import Inputs, Workspace
from tests.support.paths import SAMPLES
from tests.support.pilot import drive, text_of, until


def test_a_large_job_opens_at_its_first_rank_with_its_recorded_findings_and_then_whole(tmp_path, monkeypatch):
    folder = shutil.copytree(SAMPLES / "v3" / "wrong", tmp_path / "job")
    shutil.copy(folder / "main_program.trace.1", folder / "main_program.trace.2")
    inputs = Inputs([str(folder)])
    assert preview.preview_of(inputs) is None
    monkeypatch.setattr(preview, "LARGE_BYTES", 1)
    first = Workspace(inputs, Filter(), lambda doing: None, preview.preview_of(inputs))
    assert (first.ranks, [finding.rule for finding in first.comparison.checks[0].findings]) == ([0], ["equivalence"])

    async def script(pilot, browser):
        await until(pilot, lambda: "3 ranks" in text_of(pilot.app))
        assert len(pilot.app.screen_stack) == 2

    drive([folder], script)
