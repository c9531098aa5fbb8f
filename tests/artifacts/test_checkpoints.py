import json
import os
import pickle
import random
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

import progdiff
from tests.support.left_behind import md5_log, precision_log, save, trainer_log, weights


class Described:
    """As the classes of Paddle's metadata pickle."""

    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setattr(Described, "__module__", "pytest")
    monkeypatch.setattr(pytest, "Described", Described, raising=False)


def found(a, b):
    return [own[:2] for own in progdiff.diff(a, b).differences]


def save_distributed(folder, state, file_name="{}_0.distcp", edit=lambda shards: shards):
    """Two ranks: the weights are cut by columns, and the bias into flat stretches."""
    files, index = [{}, {}], {}
    for key, whole in state.items():
        for rank, part in enumerate(edit(np.split(whole, 2, -1))):
            place = {"global_offset": (0, 3 * rank)}
            if whole.ndim == 1:
                place = {
                    "global_offset": (0,),
                    "is_flattened": True,
                    "local_shape": (6,),
                    "flattened_range": (3 * rank, 3 * rank + 3),
                }
            files[rank][key], index[Described(tensor_key=key, **place)] = part.copy(), file_name.format(rank)
    for rank, content in enumerate(files):
        save(folder / f"{rank}_0.distcp", content)
    listed = {key: [Described(global_shape=whole.shape)] for key, whole in state.items()}
    return save(folder / "0.metadata", Described(state_dict_metadata=listed, storage_metadata=index)).parent


def save_by_rank(folder, state):
    for rank in (0, 1):
        save(
            folder / f"model_state.tp0{rank}.pdparams",
            state | {"up.weight": np.split(state["up.weight"], 2, 1)[rank].copy()},
        )
    return folder


def save_safely(folder, state):
    folder.mkdir(exist_ok=True)
    for key, values in state.items():
        save_file({key: np.ascontiguousarray(values)}, folder / f"{key}.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {key: f"{key}.safetensors" for key in state}})
    )
    return folder


LAYOUTS = [
    save_distributed,
    save_by_rank,
    save_safely,
    *(lambda folder, state, protocol=protocol: save(folder / "m.pdparams", state, protocol) for protocol in (2, 4, 5)),
]


@pytest.mark.parametrize("rows", [4, 40_000])
@pytest.mark.parametrize("write", LAYOUTS)
def test_any_layout_compares_with_a_plain_file(tmp_path, write, rows):
    state = weights(rows)
    plain = save(tmp_path / "a.pdparams", state)
    assert found(plain, write(tmp_path / "same", state)) == []
    nudged = state["up.weight"].copy()
    nudged[-1, 4] = np.nextafter(nudged[-1, 4], np.float32(9))
    changed = {"up.weight": nudged, "up.bias": state["up.bias"][::-1].copy(), "head.weight": state["head.weight"].T}
    expected = [("up.weight", "differs"), ("up.bias", "is reordered"), ("head.weight", "is transposed")]
    assert found(plain, write(tmp_path / "other", changed)) == expected


def test_missing_tensors_values_dtypes_and_copies(tmp_path):
    state = weights()
    a = save(tmp_path / "a.pdckpt", {"model": state, "step": 4, "rate": np.float64(0.5)})
    other = {"up.weight": state["up.weight"].T.copy(), "up.bias": state["up.bias"].astype("float64"), "new": np.ones(1)}
    assert found(a, save(tmp_path / "b.pdckpt", {"model": other, "step": 5, "rate": 0.5})) == [
        ("model/up.weight", "is transposed"),
        ("model/up.bias", "differs"),
        ("model/head.weight", "only in A"),
        ("model/new", "only in B"),
        ("step", "differs"),
    ]
    save(
        save_by_rank(tmp_path / "c", state) / "model_state.tp01.pdparams",
        state | {"up.weight": state["up.weight"][:, 3:].copy(), "up.bias": state["up.bias"] * 2},
    )
    assert found(save(tmp_path / "a.pdparams", state), tmp_path / "c") == [("up.bias", "has copies that disagree in B")]


def test_an_optimizers_state_goes_by_its_parameters_keys(tmp_path):
    for side, made, moment in (("a", "linear_0.w_0", 1), ("b", "linear_7.w_0", 2)):
        save(
            tmp_path / side / "model.pdparams",
            {"up.weight": np.ones(2), "StructuredToParameterName@@": {"up.weight": made}},
        )
        save(
            tmp_path / side / "model.pdopt", {f"{made}_moment1_0": np.ones(2), f"{made}_moment2_0": np.ones(2) * moment}
        )
    for name in ("", "model.pdopt"):
        assert found(tmp_path / "a" / name, tmp_path / "b" / name) == [("up.weight/moment2_0", "differs")]


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_hostile_files_are_refused_and_nothing_runs(tmp_path):
    plain, mark, bomb = save(tmp_path / "a.pdparams", weights()), str(tmp_path / "mark"), [{}]
    for _ in range(50):
        bomb = [bomb, bomb]
    for content, told in (
        (Calls(os.mkdir, (mark,)), "would call"),
        (Calls(subprocess.call, (["mkdir", mark],)), "would call"),
        (Calls(eval, (f"open({mark!r}, 'w')",)), "would call eval"),
        (np.array([None]), "dtype"),
        (bomb, "nested without end"),
    ):
        with pytest.raises(progdiff.ProgdiffError, match=told):
            progdiff.diff(plain, save(tmp_path / "b.pdparams", {"w": content}))
    deep_key = b"\x80\x04})" + pickle.TUPLE1 * 300_000 + b"K\x01s."
    for data, is_refused in ((b"\x80\x04\x8e" + b"\xff" * 7 + b"\x7f.", True), (deep_key, False)):
        (tmp_path / "b.pdparams").write_bytes(data)
        assert (outcome(plain, tmp_path / "b.pdparams") == "refused") == is_refused
    for folder, told in (
        (save_distributed(tmp_path / "out", weights(), "../a.pdparams"), "not in its folder"),
        (save_distributed(tmp_path / "half", weights(), edit=lambda shards: shards[:1]), "do not cover"),
    ):
        with pytest.raises(progdiff.ProgdiffError, match=told):
            progdiff.diff(plain, folder)
    assert not os.path.exists(mark)


def outcome(a, b):
    try:
        return progdiff.diff(a, b).same
    except progdiff.ProgdiffError:
        return "refused"


def test_damage_gives_an_answer_or_a_clear_error(tmp_path):
    chooser, results = random.Random(1), [("matmul", 1), ("add", 2), ("full_", 3)]
    for name, text in (
        ("loss", trainer_log([3, 2, 1])),
        ("md5", md5_log(results)),
        ("precision", precision_log(results)),
    ):
        for side in "ab":
            (tmp_path / f"{side}{name}").mkdir()
            (tmp_path / f"{side}{name}" / "train.log").write_text(text)
    for at, write in enumerate(LAYOUTS):
        write(tmp_path / f"a{at}", weights()), write(tmp_path / f"b{at}", weights())
    for path in sorted(tmp_path.glob("b*/*")):
        whole, sound = path.read_bytes(), tmp_path / f"a{path.parent.name[1:]}"
        for _ in range(int(os.environ.get("PROGDIFF_FUZZ", "60"))):
            at = chooser.randrange(len(whole))
            path.write_bytes(whole[:at])
            assert outcome(sound, path.parent) == "refused" or path.suffix == ".log"
            path.write_bytes(
                whole[:at]
                + chooser.choice([chooser.randbytes(1), b"", whole[chooser.randrange(len(whole)) :][:6]])
                + whole[at + 1 :]
            )
            outcome(sound, path.parent)
        path.write_bytes(whole)


@pytest.mark.paddle
def test_what_real_paddle_saves(tmp_path, paddle3):
    script = """
import paddle
layer = paddle.nn.Linear(3, 4)
paddle.save(layer.state_dict(), "plain.pdparams")
paddle.save(layer.state_dict(), "old.pdparams", protocol=2)
paddle.distributed.save_state_dict(layer.state_dict(), "distributed")
paddle.save({"model": layer.state_dict()}, "tensors.pdckpt")
layer.bias.set_value(layer.bias + 1)
paddle.save({"model": {key: own.get_tensor() for key, own in layer.state_dict().items()}}, "dense.pdckpt")
"""
    subprocess.run([paddle3 / "bin" / "python", "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert (
        found(tmp_path / "plain.pdparams", tmp_path / "old.pdparams")
        == found(tmp_path / "old.pdparams", tmp_path / "distributed")
        == []
    )
    assert found(tmp_path / "tensors.pdckpt", tmp_path / "dense.pdckpt") == [("model/bias", "differs")]


def test_a_folder_of_several_checkpoints_is_paired_by_their_names(tmp_path):
    doubled = {name: 2 * values for name, values in weights().items()}
    save(tmp_path / "a" / "best.pdparams", doubled)
    for side in "ab":
        save(tmp_path / side / "epoch_1.pdparams", weights())
        save(tmp_path / side / "epoch_2.pdparams", doubled)
    assert found(tmp_path / "a", tmp_path / "b") == [(f"best.pdparams/{name}", "only in A") for name in doubled]
