import lzma
from collections import Counter

import pytest

import progdiff
from progdiff.ir.kinds import Kind
from progdiff.ir.program import variables
from tests.support.editing import copy_program, rename, settle


def entries(jobs, a, b):
    return progdiff.diff(jobs[a], jobs[b]).programs[0].entries


def tally(found):
    return Counter((entry.status, entry.cause, entry.op.type) for entry in found if entry.status != "same")


def edited(jobs, edit, name="mlp/baseline:fuse_all_reduce_ops=false", **options):
    program = jobs[name].programs[0]
    changed = copy_program(program)
    edit(changed, changed.blocks[0].ops)
    settle(changed)
    (found,) = progdiff.diff(program, changed, **options).programs
    return found, [entry for entry in found.entries if entry.status != "same"]


def test_recomputed_copies_point_to_their_originals(jobs):
    added = [entry for entry in entries(jobs, "mlp/gm", "mlp/gm+recompute") if entry.status == "added"]
    assert len(added) == 16
    for entry in added:
        assert entry.cause == "recompute"
        assert entry.op.output_names[0].partition(".subprog")[0] == entry.original.output_names[0]


def test_a_cast_changes_its_consumer(jobs):
    found = tally(entries(jobs, "mlp/gm", "mlp/gm+amp"))
    assert found["changed", "amp", "matmul_v2"] == 9
    assert {(status, cause) for status, cause, _ in found} == {("added", "amp"), ("changed", "amp")}


def test_the_optimizer_moves_into_a_block(jobs):
    found = tally(entries(jobs, "mlp/baseline:fuse_all_reduce_ops=false", "mlp/gm"))
    assert (found["moved", "gradient_merge", "adam"], found["moved", "gradient_merge", "c_allreduce_sum"]) == (18, 18)


def test_all_reduces_fuse_and_split(jobs):
    names = ("mlp/baseline:fuse_all_reduce_ops=false", "mlp/baseline")
    fused = [(len(entry.a), len(entry.b), entry.cause) for entry in entries(jobs, *names) if entry.status == "fused"]
    assert fused == [(8, 1, "fuse_all_reduce_ops"), (8, 1, "fuse_all_reduce_ops"), (2, 1, "fuse_all_reduce_ops")]
    assert sum(len(entry.b) for entry in entries(jobs, *names[::-1]) if entry.status == "split") == 18


@pytest.mark.parametrize("variant", ["sharding", "pipeline", "tensor_parallel", "gm+amp"])
def test_no_change_by_a_strategy_lacks_a_cause(jobs, variant):
    assert [key for key in tally(entries(jobs, "mlp/baseline", f"mlp/{variant}")) if key[1] is None] == []


def test_an_attribute_change_has_no_guessed_cause(jobs):
    def edit(program, ops):
        ops[0].attrs["trans_y"] = True

    _, (entry,) = edited(jobs, edit)
    assert (entry.status, entry.cause, entry.changes[0][:4]) == ("changed", None, ("attribute", "trans_y", False, True))
    assert edited(jobs, edit, ignore_attrs=["trans_*"])[0].same


def test_a_role_change(jobs):
    def edit(program, ops):
        ops[-1].role = 1

    assert [change[:4] for entry in edited(jobs, edit)[1] for change in entry.changes] == [("role", "phase", 2, 1)]


def test_a_rewired_input(jobs):
    def edit(program, ops):
        ops[2].inputs["X"] = ops[0].outputs["Out"]

    _, (entry,) = edited(jobs, edit)
    assert (entry.op.index, entry.changes[0].summary) == (2, "input rewired")


def test_swapped_collectives_are_a_change(jobs):
    def edit(program, ops):
        first, second = [op for op in ops if op.kind is Kind.ALL_REDUCE][:2]
        ops.remove(first)
        ops.insert(ops.index(second) + 1, first)

    assert [(entry.status, entry.op.type) for entry in edited(jobs, edit)[1]] == [("moved", "c_allreduce_sum")]


@pytest.mark.parametrize(("name", "value"), [("dtype", "float64"), ("shape", (3, 3)), ("persistable", False)])
def test_a_variable_change(jobs, name, value):
    found, _ = edited(jobs, lambda program, ops: setattr(variables(program)["learning_rate_0"], name, value))
    assert [(change.name, change.property, change.after) for change in found.var_changes] == [
        ("learning_rate_0", name, value)
    ]
    assert not found.same


@pytest.mark.parametrize(
    "names", [{"classifier.w": "head.w"}, {"block0.up.w": "block1.up.w", "block1.up.w": "block0.up.w"}]
)
def test_renamed_parameters_are_renames(jobs, names):
    found, changes = edited(jobs, lambda program, ops: rename(program, names))
    assert (found.renamed_parameters, changes, found.same) == (names, [], False)


@pytest.mark.parametrize("model", ["mlp", "bert_tiny"])
def test_shifted_names_are_only_renames(corpus, model):
    folder = corpus / "built/2.6.2" / model
    for found in progdiff.diff(folder / "baseline", folder / "baseline_shifted").programs:
        assert found.counts["same"] == len(found.entries)
        assert found.renamed_parameters


def test_bert_large(corpus, tmp_path, cli):
    paths = [tmp_path / "gm.txt", tmp_path / "gm_recompute.txt"]
    for path in paths:
        path.write_bytes(
            lzma.decompress((corpus / "built/2.6.2/bert_large" / path.stem / "main_program.txt.0.xz").read_bytes())
        )
    (found,) = progdiff.diff(*paths).programs
    assert Counter(entry.cause for entry in found.entries if entry.status == "added") == {"recompute": 894}
    assert found.counts["removed"] == 0
    status, out, _ = cli(*paths)
    assert (status, len(out.splitlines()) <= 60) == (1, True)
    assert "blocks 1 and 2 (1,695 ops), left over from recompute" in out


def test_public_gpt_gains_17_ops(corpus):
    (found,) = progdiff.diff(
        corpus / "public/gpt/serial_main_program.txt.0", corpus / "public/gpt/dp_main_program.txt.1"
    ).programs
    assert {status: count for status, count in found.counts.items() if count} == {"same": 188, "added": 17}


def test_pir_recompute(corpus):
    found = progdiff.diff(corpus / "built/3.3.1/pir/auto_dp", corpus / "built/3.3.1/pir/auto_dp_recompute").programs[0]
    assert [entry.cause for entry in found.entries if entry.status in ("added", "removed")] == ["recompute"] * 8
