import json

import pytest

import progdiff
from tests.support.left_behind import md5_log, precision_log, trainer_log

LOSSES = [3.5, 3.25, 3.125, 3.0, 2.9]
OTHER = [3.5, 3.25, 3.125, 3.00000001, 2.8]
RESULTS = [(op, 10 * step + at) for step in range(3) for at, op in enumerate(("matmul", "add", "conv2d", "mean"))]


@pytest.fixture
def compare(tmp_path):
    def of(a, b):
        for name, text in (("a.log", a), ("b.log", b)):
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return progdiff.diff(tmp_path / "a.log", tmp_path / "b.log")

    return of


FORMS = {
    "step 4": trainer_log,
    "step 3": lambda losses: "".join(f'{{"loss": {own}, "global_step": {at}}}\n' for at, own in enumerate(losses)),
    "epoch 1, step 0": lambda losses: "".join(
        f"Epoch: [{at // 3}] [ {at % 3}/3] learning_rate: 0.1 loss_cls: 1.0 loss: {own} eta: 0:00:00\n"
        for at, own in enumerate(losses)
    ),
    "epoch 1, step 30": lambda losses: "".join(
        f"[Train][Epoch 1/20][Iter: {10 * at}/313]lr(Cosine): 0.1, CELoss: {own}, batch_cost: 0.1s\n"
        for at, own in enumerate(losses)
    ),
    "epoch 2, step 3": lambda losses: "".join(
        f"[TRAIN] epoch: 2, iter: {at}/80, loss: {own}, lr: 0.01, batch_cost: 0.1\n" for at, own in enumerate(losses)
    ),
    "the end of epoch 3": lambda losses: "".join(f"Epoch {at}/10 loss: {own}\n" for at, own in enumerate(losses)),
    "the end of epoch 4": lambda losses: "".join(
        f"[Train][Epoch {at}/9][Iter: 0/6]loss: 1.0\n[Train][Epoch {at}/9][Avg]CELoss: {own}, loss: {own}\n"
        for at, own in enumerate(losses, 1)
    ),
    "epoch 4, step 50": lambda losses: "".join(
        f"Epoch {at}/5\nstep   50/1200 - loss: {own} - 7us/step\nEval begin...\nstep   50/1200 - loss: 1.0 - 2us/step\n"
        for at, own in enumerate(losses, 1)
    ),
    "step 30": lambda losses: "".join(f"step {10 * at} loss {own}\n" for at, own in enumerate(losses)),
}


@pytest.mark.parametrize("step", FORMS)
def test_the_first_step_that_parts(compare, step):
    written = FORMS[step]
    assert compare(written(LOSSES), written(LOSSES)).same
    (difference,) = compare(written(LOSSES), written(OTHER)).differences
    assert difference.name == step and "3.00000001 in B" in difference.detail


def test_an_epochs_average_takes_the_place_of_no_step(compare):
    def log(losses):
        steps = "".join(f"[Train][Epoch 1/20][Iter: {10 * at}/313]loss: {own}\n" for at, own in enumerate(losses))
        return f"{steps}[Train][Epoch 1/20][Avg]loss: 3.2\n"

    diff = compare(log(LOSSES), log(OTHER))
    assert ([own.name for own in diff.differences], diff.compared, diff.notes) == (["epoch 1, step 30"], 6, [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: "```\n" + text.replace("\n", "  \n") + "```",
        lambda text: "".join(f"    {line}\n\n" for line in text.splitlines()).rstrip(),
    ],
)
def test_a_log_as_people_save_it(compare, save):
    changed = [*RESULTS[:5], ("add", 7), *RESULTS[6:]]
    for write, first, second in (
        (trainer_log, LOSSES, OTHER),
        (md5_log, RESULTS, changed),
        (precision_log, RESULTS, changed),
    ):
        assert compare(write(first), save(write(first))).same
        clean, saved = (compare(write(first), form(write(second))).differences for form in (str, save))
        assert [own[:2] for own in clean] == [own[:2] for own in saved] != []


def test_resumed_relaunched_and_cut_off_logs(compare):
    whole = trainer_log(LOSSES, first=11)
    assert compare(whole, trainer_log(LOSSES[2:], first=13)).same
    assert compare(whole, trainer_log([9, 9, 9, 9, 9, 9], first=11) + whole).same
    assert all(compare(whole, whole[:-cut]).same for cut in range(1, 130))
    assert not compare(whole, trainer_log([*LOSSES[:4], "nan"], first=11)).same
    assert compare(whole, trainer_log(LOSSES, first=11, rate=0.5)).settings == [("learning_rate", "0.01", "0.5")]


@pytest.mark.parametrize(
    ("other", "told"),
    [
        (trainer_log(LOSSES, every=2), "logging_steps"),
        (trainer_log(LOSSES, first=50), "in common"),
        (md5_log(RESULTS), "none of the"),
        ("hello", "none of the"),
    ],
)
def test_logs_that_cannot_be_compared(compare, other, told):
    with pytest.raises(progdiff.ProgdiffError, match=told):
        compare(trainer_log(LOSSES), other)


@pytest.mark.parametrize("write", [md5_log, precision_log])
def test_an_inserted_op_does_not_hide_the_rest(compare, write):
    inserted = [*RESULTS[:4], ("matmul", 99), *RESULTS[4:]]
    assert [own.how for own in compare(write(RESULTS), write(inserted)).differences] == ["only in B"]
    first, lone = compare(write(RESULTS), write([*inserted[:9], ("matmul", 98), *inserted[10:]])).differences
    assert (
        first.name.startswith("matmul")
        and first.detail.startswith("line 9 of A and 10 of B")
        and lone.how == "only in B"
    )
    replaced = [*RESULTS[:2], ("relu", 2), *RESULTS[3:]]
    assert [own.how for own in compare(write(RESULTS), write(replaced)).differences] == ["only in A", "only in B"]
    with pytest.raises(progdiff.ProgdiffError, match="cut off"):
        compare(write(RESULTS), write(RESULTS)[:-9])


def test_the_stack_log_gives_the_line(compare, tmp_path):
    frames = '  File "/a/train.py", line 7, in forward\n    y = up(x)\n'
    frames += '  File "/a/site-packages/paddle/nn.py", line 1, in f\n    pass\n'
    (tmp_path / "stack.log.41").write_text(f"matmul1 : \n{frames}add1 : \n{frames.replace('7', '8')}")
    found = compare(md5_log(RESULTS), md5_log(RESULTS[:2]) + md5_log([RESULTS[0], ("add", 5), *RESULTS[2:]]))
    assert "at train.py:8: y = up(x)" in found.differences[0].detail and "several launches" in found.notes[0]


def test_each_format_and_a_log_that_holds_a_program(compare, tmp_path, cli, gm_text):
    compare(trainer_log(LOSSES), trainer_log(OTHER, rate="<b>"))
    paths = tmp_path / "a.log", tmp_path / "b.log"
    assert cli(*paths)[0] == 1 and "A █" in cli(*paths)[1]
    page = cli(*paths, "--format", "html")[1]
    assert page.count("<polyline") == 2 and "&lt;b&gt;" in page
    assert json.loads(cli(*paths, "--format", "json")[1]) == json.loads(
        json.dumps(progdiff.to_json(progdiff.diff(*paths)))
    )
    assert compare(gm_text + trainer_log(LOSSES), gm_text + trainer_log(OTHER)).programs
