"""The sound jobs that faults are planted in."""

import lzma
import re
import shutil
from pathlib import Path

from tests.support.commands import build
from tests.support.paths import BUILT, CORPUS

MLP = [
    "baseline",
    "baseline:fuse_all_reduce_ops=false",
    "gm",
    "gm+recompute",
    "gm+amp",
    "sharding",
    "pipeline",
    "tensor_parallel",
]
MLP_WITH_MOMENTUM = ["localsgd:without_graph_optimization=false", "adaptive_localsgd", "lars", "dgc"]
GPT = ["baseline", "gm+recompute", "sharding+amp", "sharding+pipeline"]
#: What the corpus says is broken as Paddle built it, and one more: see docs/rules.md, "Faults in Paddle itself".
FAULTY_IN_CORPUS = ("sharding_gm", "fp16allreduce", "sharding_amp_recompute")


def build_sound_jobs(out):
    """Folders by "model/variant"."""
    groups = [("mlp", MLP, ()), ("mlp", MLP_WITH_MOMENTUM, ()), ("gpt-tiny", GPT, ("--dropout", "0.1"))]
    return {
        f"{model}/{name}": folder
        for model, variants, flags in groups
        for name, folder in build(out / model, model, variants, *flags).items()
    }


def committed_jobs():
    return {str(path.relative_to(BUILT)).replace(",", ":"): path for path in sorted(BUILT.glob("*/*"))}


def commit_sound_jobs():
    """`make fixtures` keeps the text dumps and run.json. Binary dumps and logs name the machine's folders."""
    shutil.rmtree(BUILT, ignore_errors=True)
    for folder in build_sound_jobs(BUILT.relative_to(Path.cwd())).values():
        for path in list(folder.iterdir()):
            if re.match(r"(main|startup)_program\.txt", path.name):
                Path(f"{path}.xz").write_bytes(lzma.compress(path.read_bytes()))
            if path.name != "run.json":
                path.unlink()
        folder.rename(str(folder).replace(":", ","))  # Windows cannot check out a colon


def sound_in_corpus():
    folders = [*sorted(CORPUS.glob("built/*/*/*")), CORPUS / "public" / "ernie_pp2_gpu"]
    return {
        str(path.relative_to(CORPUS)): path for path in folders if path.exists() and path.name not in FAULTY_IN_CORPUS
    }
