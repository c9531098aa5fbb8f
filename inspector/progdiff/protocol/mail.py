"""The files through which ranks that run a few at a time say what they wait for, so that its sender is started."""

from pathlib import Path

from progdiff.protocol.task import work_folder, write_whole


class Mail:
    def __init__(self, folder: str) -> None:
        self._folder = work_folder(folder) / "mail"
        self._folder.mkdir(exist_ok=True)

    def message(self, name: str) -> Path:
        return self._folder / name

    def begin_wait(self, rank: int, peer: int, name: str) -> None:
        write_whole(self._folder / f"waits.{rank}", f"{peer} {name}")

    def end_wait(self, rank: int) -> None:
        (self._folder / f"waits.{rank}").unlink()

    def note_end(self, rank: int) -> None:
        (self._folder / f"ended.{rank}").touch()

    def has_ended(self, rank: int) -> bool:
        return (self._folder / f"ended.{rank}").exists()

    def awaited_by(self, rank: int) -> int | None:
        """The peer whose message it needs, if that is yet to be sent."""
        try:
            peer, name = (self._folder / f"waits.{rank}").read_text().split()
        except FileNotFoundError:
            return None
        return None if self.message(name).exists() else int(peer)

    def is_in_cycle(self, rank: int) -> bool:
        passed, peer = set[int](), self.awaited_by(rank)
        while peer is not None and peer != rank and peer not in passed:
            passed.add(peer)
            peer = self.awaited_by(peer)
        return peer == rank
