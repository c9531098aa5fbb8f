import ast
import json
import re
import subprocess
import sys

import pytest

from progdiff.ir.catalogue import Transfer, spec_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from tests.support.paths import ROOT, SCRIPTS

SOURCE = [*(ROOT / "inspector").rglob("*.py"), *(ROOT / "tui").rglob("*.py")]
MAY_KNOW_NAMES = ("readers", "catalogue.py", "local_ops.py", "names.py")


def _tested_strings(path):
    """The strings that the code compares something with, or looks for in something."""
    for node in ast.walk(ast.parse(path.read_text())):
        is_search = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith")
        if isinstance(node, ast.Compare) or is_search:
            strings = [found.value for found in ast.walk(node) if isinstance(found, ast.Constant)]
            yield ast.unparse(node), [text for text in strings if isinstance(text, str)]


def test_only_the_catalogue_and_the_readers_test_names():
    def is_paddles(code, text):
        is_op = ("_" in text or ".type" in code) and spec_of(text).transfer is not Transfer.UNKNOWN
        return is_op or any(suffix in text for suffix in ("@GRAD", ".subprog", "@BroadCast", ".cast_", "@SNAPSHOT"))

    assert [
        (path.name, code)
        for path in SOURCE
        if set(path.parts).isdisjoint(MAY_KNOW_NAMES)
        for code, strings in _tested_strings(path)
        if any(is_paddles(code, text) for text in strings)
    ] == []


@pytest.fixture(params=["2.6", "3"])
def registry(request):
    python = sys.executable if request.param == "2.6" else request.getfixturevalue("paddle3") / "bin" / "python"
    done = subprocess.run([python, SCRIPTS / "list_ops.py"], capture_output=True, text=True, timeout=120, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.paddle
def test_every_op_that_matters_is_in_the_table(registry):
    def having(*names):
        found = [op for op, parts in registry.items() if any(name in parts for name in names)]
        assert len(found) > 10
        return {op: spec_of(op) for op in found if spec_of(op).forward is None}

    around_a_ring = {
        Kind.COMM_ID,
        Kind.COMM_INIT,
        Kind.SYNC_COMM,
        Kind.SYNC_COMPUTE,
        Kind.SPLIT_INPUT,
        Kind.SPLIT_LAYER,
    }
    silent = [
        op
        for op, spec in having("ring_id", "ring_ids").items()
        if (spec.kind_with_ring or spec.kind) not in COMMUNICATION | around_a_ring and not spec.reduces_gradients
    ]
    certain = [
        op
        for op, spec in having("seed", "fix_seed", "fixed_seed_offset", "seed_tensor", "random_seed").items()
        if not spec.is_random and spec.kind is not Kind.SEED
    ]
    idle = [op for op, spec in having("ParamOut", "ParamsOut", "learning_rate").items() if spec.kind is not Kind.UPDATE]
    # These two only ready another op's work: one lays out DistributedFusedLamb's buffers, and one computes a rate.
    assert (silent, certain, set(idle) - {"distributed_fused_lamb_init", "pow2_decay_with_linear_warmup"}) == (
        [],
        [],
        set(),
    )


def test_only_ir_and_the_readers_test_the_dialect():
    others = [path for path in SOURCE if {"ir", "readers"}.isdisjoint(path.parts)]
    assert [path.name for path in others if re.search(r"dialect\b", path.read_text())] == []
