"""Job folders with their recordings, as real ranks left them. `make fixtures` records them again."""

import gzip
import json
import tarfile
import tempfile
from pathlib import Path

from tests.support.paths import PADDLE_3, ROOT, SCRIPTS

ARCHIVE = ROOT / "tests" / "built" / "recorded.tar.xz"
_KINDS = ("labels", "schedule", "owners", "stages", "experts")
HABITS = ("modes", "balance", "recompute", "half", "average", "memory", "evaluation", "branch", "unfreeze", "resume")
COMMANDS = (
    *(f"kept_state.py {habit}{wrong}" for habit in HABITS for wrong in ("", " wrong")),
    "layered.py mp=2 dropout",
    *(f"by_one_card.py {kind}{wrong}" for kind in _KINDS for wrong in ("", " wrong")),
    "by_one_card.py records",
    "layered.py mp=2 fused",
    "layered.py mp=2 fused plant=0.down,forward,factor,0",
    "layered.py dp=2 adam bf16 bend=relu zero_start",
    "layered.py dp=2 adam bf16 size=0.02 plant=1.up,backward,factor,all",
    "layered.py dp=2 plant=1.down,forward,slice,1",
    "layered.py mp=2 plant=2.up,backward,permuted,0",
    "layered.py pp=2 plant=3.up,rate,factor,1",
    "layered.py dp=2 size=0.05 plant=0,labels,factor,1",
    "layered.py dp=2 averages plant=2,buffer,factor,all",
    "layered.py dp=2 own_mean",
    "layered.py dp=2 same_batches",
    "layered.py mp=2 by_global_rank",
    "layered.py mp=2 sequence dropout same_masks",
    "layered.py dp=2 leftover",
    "layered.py dp=2 no_decay",
    "layered.py pp=2 saves_own_part",
    "layered.py dp=2 dropout resumes",
    *(f"layered.py dp=2 resumes={lost}" for lost in ("", "weights", "optimizer", "schedule", "data")),
)


def _without_paths(folder):
    """Call stacks and commands name this checkout."""
    if "layered.py" in (record := json.loads((folder / "run.json").read_text()))["model"]:
        (folder / "run.json").write_text(json.dumps(record | {"values": []}))  # the recordings have them too
    for path in (*folder.glob("*.trace.*"), folder / "run.json"):
        path.write_text(path.read_text().replace(f"{ROOT}/", ""))
    return [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("workerlog")]


def _anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def record_all():
    from tests.support.warm import progdiff

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for command in COMMANDS:
            with tempfile.TemporaryDirectory() as folder:
                script, *arguments = command.split()
                flags = ("--python", PADDLE_3, "--device", "cpu", "--steps", 24 if "unfreeze" in command else 12)
                progdiff("run", *flags, "--", SCRIPTS / script, *arguments, cwd=folder)
                for path in _without_paths(Path(folder, "runs", "as-written")):
                    if path.suffix == ".gz":  # the archive finds what recordings share only if they are plain
                        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), 0, mtime=0))
                    archive.add(path, f"{command}/{path.name}", filter=_anonymous)


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder
