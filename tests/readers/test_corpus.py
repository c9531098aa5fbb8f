import json
import lzma
from collections import Counter

import pytest

import progdiff
from progdiff.ir.program import variables
from tests.support.paths import CORPUS

FOLDERS = [path for path in sorted(CORPUS.glob("built/*/*/*")) if "x10" not in str(path) or path.name == "gm"]


def read_json(path):
    return json.loads(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())


@pytest.mark.parametrize(
    "folder", [path for path in FOLDERS if "pir" not in path.parts], ids=lambda path: "/".join(path.parts[-3:])
)
def test_every_dump_agrees_with_its_truth(folder):
    dumps = sorted(folder.glob("*_program.*"))
    assert dumps
    for dump in dumps:
        (program,) = progdiff.load(dump).programs
        (truth_file,) = folder.glob(f"truth.{program.rank}.json*")
        truth = read_json(truth_file)[program.name]
        assert [[op.type for op in block.ops] for block in program.blocks] == [block["ops"] for block in truth]
        assert [[op.role for op in block.ops] for block in program.blocks] == [block["roles"] for block in truth]
        assert [len(block.vars) for block in program.blocks] == [block["vars"] for block in truth]
        assert [block.parent for block in program.blocks if block.live] == [
            found["parent"] for found, block in zip(truth, program.blocks) if block.live
        ]


@pytest.mark.parametrize("folder", [path for path in FOLDERS if "pir" in path.parts], ids=lambda path: path.name)
def test_pir_dumps_have_their_true_op_counts(folder):
    compared = 0
    for rank, programs in read_json(folder / "truth.json")["ranks"].items():
        for stem, truth in programs.items():
            for dump in folder.glob(f"{stem}.*.{rank}"):
                (program,) = progdiff.load(dump).programs
                assert Counter(op.type for op in program.live_ops()) == truth["op_counts"], dump
                assert len(program.blocks[0].ops) == truth["top_level"]
                compared += 1
    assert compared == len(list(folder.glob("*.[01]")))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("public/rec_join/main_program", "public/rec_join/main_program.pbtxt"),
        *(
            (
                f"built/2.6.2/bert_tiny/gm_recompute/{name}_program.txt.0",
                f"built/2.6.2/bert_tiny/gm_recompute/{name}_program.{other}.0",
            )
            for name in ("main", "startup")
            for other in ("pb", "pbtxt")
        ),
        *(
            (f"built/3.3.1/pir/{name}/main_program.txt.0", f"built/3.3.1/pir/{name}/main_program.json.0")
            for name in ("single", "auto_dp", "auto_dp_gm", "auto_dp_recompute", "auto_pp")
        ),
    ],
)
def test_one_program_in_two_formats_is_the_same(corpus, a, b):
    assert progdiff.diff(corpus / a, corpus / b).same


def test_a_log_of_passes_is_diffed_pass_by_pass(corpus, cli):
    log = corpus / "public/pir/irprinting_5_passes_feff.txt"
    assert [program.label for program in progdiff.load(log).programs][:2] == [
        "original program",
        "after PdOp2CinnOpConverter pass",
    ]
    status, out, _ = cli("diff", log, "--format", "json")
    assert status == 1
    assert [found["programs"][0]["summary"]["added"] for found in json.loads(out)["diffs"]][:2] == [2, 2]


def test_nested_regions_and_inferred_roles(corpus):
    (program,) = progdiff.load(corpus / "built/3.3.1/pir/single_cf/main_program.txt.0").programs
    assert [len(op.sub_blocks) for op in program.blocks[0].ops if op.sub_blocks] == [2, 1, 1, 2]
    assert all(op.role_inferred for op in program.live_ops())
    phases = {op.type: op.phase for op in program.live_ops()}
    assert (phases["pd_op.relu"], phases["pd_op.tanh_grad"], phases["pd_op.adamw_"]) == (
        "forward",
        "backward",
        "optimize",
    )


def test_keyword_arguments_get_their_names_and_types(corpus):
    (program,) = progdiff.load(corpus / "built/3.3.1/pir/auto_dp_gm/main_program.txt.0").programs
    var = variables(program)["linear_3.b_0.dist@GRAD@MERGE"]
    assert (var.dtype, var.shape, var.persistable) == ("float32", (16,), True)


def test_a_folder_of_two_jobs_is_ambiguous(corpus):
    with pytest.raises(progdiff.ProgdiffError, match="ambiguous"):
        progdiff.load(corpus / "public/gpt")
    assert progdiff.load(f"{corpus}/public/gpt#dp").ranks == [1]


def test_the_request_is_read_from_a_workerlog(corpus):
    request = progdiff.load(corpus / "public/ernie_pp2_gpu").request
    assert request.strategies["pipeline"]["accumulate_steps"] == 8
    assert {"amp", "recompute", "sharding"} < request.strategies.keys()
