"""The sound jobs that faults are planted in."""

import lzma
import re
import runpy
import shutil
from importlib.util import find_spec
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


def unpack_committed_jobs(out):
    for path in BUILT.glob("*/*/*"):
        target = out / str(path.relative_to(BUILT)).replace(",", ":").removesuffix(".xz")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())
    return {str(folder.relative_to(out)): folder for folder in sorted(out.glob("*/*"))}


def paddles_message(data):
    """A binary dump as Paddle's own schema reads it."""
    schema = runpy.run_path(find_spec("paddle").submodule_search_locations[0] + "/base/proto/framework_pb2.py")
    return schema["ProgramDesc"].FromString(data)


def _without_folders(data):
    message = paddles_message(data)
    for attr in (attr for block in message.blocks for op in block.ops for attr in op.attrs):
        if attr.name == "op_callstack":
            attr.strings[:] = [re.sub(r'"/[^"]*/(paddle|progdiff|decorator)/', r'"\1/', line) for line in attr.strings]
    return message


def commit_sound_jobs():
    """`make fixtures` keeps the text dumps, run.json, and the other forms of the small model's first rank."""
    shutil.rmtree(BUILT, ignore_errors=True)
    for name, folder in build_sound_jobs(BUILT.relative_to(Path.cwd())).items():
        for path in list(folder.glob("*.[0-9]")):
            data = path.read_bytes()
            path.unlink()
            if re.match(r"(main|startup)_program\.txt|(original|serial|test)_main", path.name):
                Path(f"{path}.xz").write_bytes(lzma.compress(data))
            elif name.startswith("mlp") and path.name.endswith("_program.pb.0"):
                Path(f"{path}.xz").write_bytes(lzma.compress(_without_folders(data).SerializeToString()))
        folder.rename(str(folder).replace(":", ","))  # Windows cannot check out a colon
    message = paddles_message(lzma.decompress((BUILT / "mlp/baseline/startup_program.pb.0.xz").read_bytes()))
    (BUILT / "startup_program.pbtxt.xz").write_bytes(lzma.compress(str(message).encode()))


def sound_in_corpus():
    folders = [*sorted(CORPUS.glob("built/*/*/*")), CORPUS / "public" / "ernie_pp2_gpu"]
    return {
        str(path.relative_to(CORPUS)): path for path in folders if path.exists() and path.name not in FAULTY_IN_CORPUS
    }
