"""What a script has removed and renamed, as a tree, so that no change costs more for the others before it."""

from collections.abc import Iterator


class _Entry:
    __slots__ = ("children", "is_noted", "name", "origin", "parent")

    def __init__(self, parent: "_Entry | None", name: str) -> None:
        self.parent, self.name = parent, name
        self.children: dict[str, _Entry] = {}
        self.is_noted = False
        self.origin: str | None = None

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else ""


class Renames:
    """The *origin* of a path is the earlier path whose file shows there. A path that was removed has none."""

    def __init__(self) -> None:
        self._root = _Entry(None, "")
        self._by_origin: dict[str, _Entry] = {}

    def _entry(self, path: str) -> _Entry:
        entry = self._root
        for name in filter(None, path.split("/")):
            if name not in entry.children:
                entry.children[name] = _Entry(entry, name)
            entry = entry.children[name]
        return entry

    def origin_of(self, path: str) -> str | None:
        entry, end = self._root, 0
        origin: str | None = path
        for name in path.split("/")[1:]:
            if name not in entry.children:
                break
            entry, end = entry.children[name], end + 1 + len(name)
            if entry.is_noted:
                origin = entry.origin and entry.origin + path[end:]
        return origin

    def path_of(self, origin: str) -> str:
        """The inverse of `origin_of`. What was removed keeps its path."""
        above = origin if self._by_origin and self.origin_of(origin) != origin else ""
        while above:
            if above in self._by_origin:
                return self._by_origin[above].path + origin[len(above) :]
            above = above.rpartition("/")[0]
        return origin

    def note(self, path: str, origin: str | None) -> None:
        entry = self._entry(path)
        if entry.origin and self._by_origin.get(entry.origin) is entry:
            del self._by_origin[entry.origin]
        entry.is_noted, entry.origin = True, origin
        if origin:
            self._by_origin[origin] = entry

    def move_contents(self, old: str, new: str) -> None:
        source, target = self._entry(old), self._entry(new)
        source.children, target.children = {}, source.children
        for child in target.children.values():
            child.parent = target

    def forget_contents(self, folder: str) -> None:
        self._entry(folder).children = {}

    def in_folder(self, folder: str) -> dict[str, str | None]:
        return {name: entry.origin for name, entry in self._entry(folder).children.items() if entry.is_noted}

    def __iter__(self) -> Iterator[tuple[str, str | None]]:
        """Each noted path, with its origin."""
        waiting = [self._root]
        while waiting:
            entry = waiting.pop()
            waiting += entry.children.values()
            if entry.is_noted:
                yield entry.path, entry.origin
