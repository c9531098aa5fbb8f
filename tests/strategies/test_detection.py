import json

import pytest

import progdiff
from progdiff.strategies.marks import detect, marks_of
from progdiff.strategies.registry import all_strategies
from tests.support import tiny
from tests.support.paths import CORPUS

DATA_PARALLEL = {"data_parallel": {"ranks": 2}}
FUSED = {"fuse_all_reduce_ops": {"buffers": 3}, **DATA_PARALLEL}


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("baseline", FUSED),
        ("baseline:fuse_all_reduce_ops=false", DATA_PARALLEL),
        ("gm+recompute", {"gradient_merge": {"k_steps": 4}, "recompute": {"segments": 4}, **DATA_PARALLEL}),
        ("gm+amp", {"gradient_merge": {"k_steps": 4}, "amp": {"init_loss_scaling": 32768}, **DATA_PARALLEL}),
        ("sharding", {"sharding": {"sharding_degree": 2}}),
        ("pipeline", {"pipeline": {}}),
        ("tensor_parallel", {"tensor_parallel": {"tensor_parallel_degree": 2}}),
        ("localsgd:without_graph_optimization=false", {"localsgd": {"k_steps": 4, "begin_step": 1}}),
        ("adaptive_localsgd", {"adaptive_localsgd": {"init_k_steps": 4, "begin_step": 1}}),
        ("lars", {"lars": {}, **FUSED}),
        ("dgc", {"dgc": {}, **FUSED}),
    ],
)
def test_strategies_and_settings_come_from_the_programs(jobs, variant, expected):
    assert detect(jobs[f"mlp/{variant}"]) == expected


@pytest.mark.parametrize(
    "truth", sorted(CORPUS.glob("built/2.*/*/*/truth.0.json")), ids=lambda path: "/".join(path.parts[-4:-1])
)
def test_marks_agree_with_what_fleet_applied(truth):
    applied = set(json.loads(truth.read_text())["applied"]) - {"RawProgramOptimizer"}
    found = {all_strategies()[name].meta_optimizer for name in detect(progdiff.load(truth.parent))}
    assert found - {None, "RawProgramOptimizer"} == applied


def test_a_collective_that_works_in_place_is_recomputed_with_its_layer():
    main = tiny.program("""
        part = matmul_v2(x, w)
        part = c_allreduce_sum(part) ring_id=1 use_model_parallel=True
        loss = mean(part)
        B again = matmul_v2(x, w)
        again = c_allreduce_sum(again) ring_id=1 use_model_parallel=True
        again@GRAD = mean_grad(again)
        again@GRAD = c_allreduce_sum(again@GRAD) ring_id=1 use_model_parallel=True
    """)
    assert [position for position, claims in sorted(marks_of(main).claims.items()) if "recompute" in claims] == [3, 4]
