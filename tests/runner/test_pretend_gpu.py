"""The one consistent machine that a script sees on CPUs."""

import ast
import json
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import progdiff
from tests.support.commands import progdiff as fresh
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle

WORKER = Path(progdiff.__file__).parent / "worker"
#: Python's, and the ends of names that the worker puts together.
NOT_PADDLES = "_getframe _exit _current_frames _run_exitfuncs _shutdown _replace _configs _degree _grad _main _stream"
NOT_PADDLES += " _embedding _on_calc_stream _fill_cache _path_cache _fields _pow_acc"


@pytest.mark.parametrize("major", [2, 3])
@pytest.mark.parametrize("script", ["gpu_machine.py", "gpu_kernels.py"])
def test_each_call_and_kernel_is_right_or_refused(tmp_path, paddle3, major, script):
    python = paddle3 if major == 3 else sys.executable
    done = command("run", "--python", python, "--device", "cpu", "--", SCRIPTS / script, cwd=tmp_path)
    assert (folder := tmp_path / "runs" / "as-written").exists(), done.stderr
    assert record_of(folder)["status"] == "ran", record_of(folder)["reason"]
    assert [json.loads((folder / "files" / f"problems.{rank}").read_text()) for rank in (0, 1)] == [[], []]


@pytest.mark.parametrize("major", [2, 3])
def test_a_stand_in_has_a_gradient_only_if_the_wheel_has(paddle3, major):
    python = paddle3 / "bin" / "python" if major == 3 else sys.executable
    listing = (
        "import paddle, progdiff.worker.gpu.kernels as k; print(paddle.base.libpaddle.__file__, *k.WITHOUT_GRADIENT)"
    )
    library, *without = subprocess.run(
        [python, "-c", listing], capture_output=True, text=True, check=True
    ).stdout.split()
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        for op in {*without, "flash_attn", "fused_dropout_add", "fused_rotary_position_embedding", "rms_norm"}:
            node = f"{op.title().replace('_', '')}GradNode"
            assert (binary.find(f"{len(node)}{node}".encode()) < 0) == (op in without), op


def test_every_private_name_of_paddles_is_in_the_inventory():
    used, own = set(), set(NOT_PADDLES.split())
    for path in WORKER.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (own if is_own else used).add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                used.add(node.value)
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                own.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                own.add(node.target.id)
    listed = set(re.findall(r"\b_\w+", (WORKER / "paddle_api.py").read_text()))
    assert {name for name in used if re.fullmatch(r"_[A-Za-z]\w+", name)} - own - listed == set()


def test_a_paddle_that_lacks_a_private_name_is_refused(tmp_path, paddle3):
    hook = "import sys\nif 'serve' in sys.orig_argv:\n    import paddle\n    del paddle.nn.layer.norm._BatchNormBase\n"
    (tmp_path / "sitecustomize.py").write_text(hook)
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = fresh("run", "--python", paddle3, "--", SCRIPTS / "layered.py", "dp=2", cwd=tmp_path, env=variables)
    assert done.returncode == 2 and "Paddle 3." in done.stderr and "_BatchNormBase" in done.stderr


@pytest.mark.parametrize("form", ["stages", "schedule", "sharding", "sequence"])
def test_eager_tensors_move_between_meshes_and_are_scattered(tmp_path, paddle3, form):
    command("run", "--python", paddle3, "--device", "cpu", "--", SCRIPTS / "eager_meshes.py", form, cwd=tmp_path)
    record = record_of(tmp_path / "runs" / "as-written")
    assert (record["verdict"], record["warnings"]) == ("ok", []), record["problems"]
    assert record["equivalence"]["equal"] or form == "schedule"  # Paddle's schedules need several ranks
