"""A revision's files in a folder of their own. The checkout, its index and its branches stay as they are."""

import os
import subprocess
from pathlib import Path

from progdiff.errors import ProgdiffError


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    # A hook, and `git bisect run` in some releases, point these at the checkout.
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_INDEX_FILE", "GIT_DIR")}
    variables |= {"GIT_INDEX_FILE": str(index)} if index else {}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=variables, capture_output=True, check=False)
    except FileNotFoundError:
        raise ProgdiffError("git is not installed") from None
    if done.returncode:
        raise ProgdiffError(f"git says: {os.fsdecode(done.stderr).strip().partition(chr(10))[0]}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def take_out(revision: str, scratch: Path) -> tuple[Path, Path]:
    """The top of the checkout, and that of the revision's files. What git does not track, such as data, is linked."""
    try:
        top = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel"))
        commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except ProgdiffError as error:
        raise ProgdiffError(f"--against {revision}: no such pin, job folder or revision ({error})") from None
    tree = scratch / top.name
    tree.mkdir()
    _git(top, "read-tree", commit, index=scratch / "index")
    _git(top, "checkout-index", "--all", f"--prefix={tree}/", index=scratch / "index")
    staged = (entry.partition("\t") for entry in _git(top, "ls-files", "-z", "--stage").split("\0"))
    submodules = [name for described, _, name in staged if described.startswith("160000")]
    for name in filter(None, (*_git(top, "ls-files", "-z", "--others", "--directory").split("\0"), *submodules)):
        link = tree / name
        if link.is_dir() and name in submodules:
            link.rmdir()
        if not os.path.lexists(link) and link.name != "__pycache__":
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(top / name)
    return top, tree
