import asyncio

from progdiff_tui.app import ProgdiffApp
from progdiff_tui.files_screen import FilesScreen
from progdiff_tui.workspace import Inputs
from tests.support.left_behind import trainer_log
from tests.support.pilot import text_of, until


def test_two_logs_open_with_their_curves(tmp_path):
    for name, losses in (("a", [3, 2, 1]), ("b", [3, 2, 1.5])):
        (tmp_path / name).write_text(trainer_log(losses))

    async def main():
        app = ProgdiffApp(Inputs([str(tmp_path / "a"), str(tmp_path / "b")]))
        async with app.run_test(size=(100, 30)) as pilot:
            await until(pilot, lambda: isinstance(app.screen, FilesScreen) and "+ B" in text_of(app))
            assert "step 3 differs: loss is 1 in A and 1.5 in B" in text_of(app)

    asyncio.run(main())
