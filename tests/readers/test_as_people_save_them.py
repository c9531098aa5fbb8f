import gzip
import io
import json
import lzma
import re
import sys
import textwrap

import pytest

import progdiff
from tests.support.paths import BUILT, SAMPLES


def each_line(prefix):
    return lambda text: "".join(
        f"{prefix(at)}{line}" for at, line in enumerate(text.splitlines(keepends=True))
    ).encode()


def in_notebook(text):
    chunks = [("stdout", text[:333]), ("stderr", "a warning\n"), ("stdout", text[333:])]
    outputs = [{"name": name, "output_type": "stream", "text": part.splitlines(True)} for name, part in chunks]
    return json.dumps({"cells": [{"source": ["print(main)"], "outputs": outputs}], "nbformat": 4}, indent=1).encode()


LOG_LINE = "W0301 12:00:00.123456  5476 gpu_resources.cc:119] Please NOTE: device: 0"
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "colour": lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()).encode(),
    "quoted": each_line(lambda at: "> "),
    "numbered": each_line(lambda at: f"{at + 1:6}\t"),
    "log prefix": each_line(
        lambda at: f"[2024-03-01 10:{at // 60 % 60:02}:{at % 60:02},{at}] [    INFO] train.py:88 - "
    ),
    "other output": lambda text: f"loading {{'lr': 0.1}}\nW0301 no GPU\n{text}\nstep 1 loss=[0.3]\n}}\n".encode(),
    "label": lambda text: f"main program: {text}".encode(),
    "no indentation": lambda text: re.sub(r"(?m)^ +", "", text).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "glued word": lambda text: f"no GPU found{text}".encode(),
    "comment": lambda text: text.replace("{\n", "{ // after the pass\n", 1).encode(),
    "log lines inside": lambda text: re.sub(r"(\n.*\n.*\n.*\n)", rf"\1{LOG_LINE}\n", text, count=9).encode(),
    "terminal of 80 columns": lambda text: re.sub(r"(.{80})(?=.)", r"\1\n", text).encode(),
    "notebook": in_notebook,
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.fixture(scope="module")
def texts(gm_text):
    return {
        "text": gm_text,
        "protobuf-text": lzma.decompress((BUILT / "startup_program.pbtxt.xz").read_bytes()).decode(),
        "pir-text": lzma.decompress((SAMPLES / "pir_main_program.txt.xz").read_bytes()).decode(),
    }


def blocks_of(tmp_path, data):
    (tmp_path / "dump").write_bytes(data)
    (program,) = progdiff.to_json(progdiff.load(tmp_path / "dump"))["programs"]
    return program["format"], program["blocks"]


@pytest.mark.parametrize("form", ["text", "protobuf-text", "pir-text"])
@pytest.mark.parametrize("saving", SAVINGS)
def test_the_result_is_that_of_the_clean_file(tmp_path, texts, form, saving):
    clean = blocks_of(tmp_path, texts[form].encode())
    assert clean[0] == form
    assert blocks_of(tmp_path, SAVINGS[saving](texts[form])) == clean


def test_our_schema_reads_what_paddles_does(tmp_path, texts, built):
    binary = (built["mlp/baseline"] / "startup_program.pb.0").read_bytes()
    assert blocks_of(tmp_path, binary)[1] == blocks_of(tmp_path, texts["protobuf-text"].encode())[1]


@pytest.mark.parametrize("variant", ["gm+amp", "pipeline", "adaptive_localsgd"])
def test_text_and_binary_are_the_same_program(built, variant):
    folder = built[f"mlp/{variant}"]
    for name in ("main", "startup"):
        assert progdiff.diff(folder / f"{name}_program.txt.0", folder / f"{name}_program.pb.0").same


def test_old_spellings(tmp_path):
    text = """{ // block 0
    parameter w : fluid.VarType.LOD_TENSOR.shape(-1L, 2L).astype(VarType.FP32)
    persist var n : paddle.VarType.LOD_TENSOR.shape(1,).astype(VarType.INT64)
    var reader : READER)

    {Out=[u'n']} = op(inputs={}, a = Scalar(FLOAT64(1.5)), b = Var['w'], message = x, a = 1, s = [1L, 2L], z = )
    send_v2(inputs={X=[u'w', "it's"]}, op_role = 1)
}"""
    (block,) = blocks_of(tmp_path, text.encode())[1]
    assert [(var["dtype"], var["shape"]) for var in block["vars"]] == [
        ("float32", [-1, 2]),
        ("int64", [1]),
        (None, None),
    ]
    assert block["ops"][0]["attrs"] == {
        "a": 1.5,
        "b": "Var['w']",
        "message": "x, a = 1",
        "s": [1, 2],
        "z": "",
    }
    assert (block["ops"][1]["inputs"], block["ops"][1]["role"]) == ({"X": ["w", "it's"]}, 1)


def test_standard_input(monkeypatch, gm_text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gm_text.encode())))
    assert progdiff.load("-").programs[0].blocks[1].ops[-1].type == "fill_constant"


def test_several_programs_in_one_file(tmp_path, gm_text, texts):
    log = tmp_path / "train.log"
    log.write_text(f"before recompute\n{gm_text}\nafter the pass\n{texts['pir-text']}\n{gm_text}")
    assert [program.format for program in progdiff.load(log).programs] == ["text", "pir-text", "text"]
    assert progdiff.load(f"{log}#after").programs[0].format == "pir-text"
    assert progdiff.diff(f"{log}#1", f"{log}#3").same
    with pytest.raises(progdiff.ProgdiffError, match="pick one"):
        progdiff.diff(log, log)


@pytest.mark.parametrize("form", ["text", "pir-text"])
def test_wrapped_at_spaces(tmp_path, texts, form):
    options = {"break_long_words": False, "break_on_hyphens": False, "subsequent_indent": " " * 8}
    wrapped = "\n".join(textwrap.fill(line, 100, **options) for line in texts[form].splitlines())
    assert blocks_of(tmp_path, wrapped.encode()) == blocks_of(tmp_path, texts[form].encode())


@pytest.mark.parametrize("form", ["text", "pir-text"])
def test_a_paste_without_its_first_line(tmp_path, texts, form):
    assert blocks_of(tmp_path, texts[form].partition("\n")[2].encode()) == blocks_of(tmp_path, texts[form].encode())


@pytest.mark.parametrize(("form", "kept", "cause"), [("text", "(inputs=", "variables"), ("pir-text", "grad", "%")])
def test_a_fragment_is_named_as_one(tmp_path, texts, form, kept, cause):
    with pytest.raises(progdiff.ProgdiffError, match=f"{cause}.*copy the program from"):
        blocks_of(tmp_path, "\n".join(line for line in texts[form].splitlines() if kept in line).encode())


@pytest.mark.parametrize("between", ["", "\n", "\n// the next one\n"])
@pytest.mark.parametrize("first", ["text", "protobuf-text", "pir-text", "pir-json"])
@pytest.mark.parametrize("second", ["text", "protobuf-text", "pir-text", "pir-json"])
def test_a_second_program_is_never_dropped(tmp_path, first, between, second):
    small = {
        "pir-text": "pir_small_program.txt",
        "pir-json": "pir_main_program.json",
        "protobuf-text": "main_program.pbtxt",
    }
    texts = {form: lzma.decompress((SAMPLES / f"{name}.xz").read_bytes()).decode() for form, name in small.items()}
    texts["text"] = "{ // block 0\n    {Out=['y']} = relu(inputs={X=['x']}, op_role = 0)\n}"
    (tmp_path / "log").write_text(texts[first].rstrip() + between + texts[second])
    assert [program.format for program in progdiff.load(tmp_path / "log").programs] == [first, second]


KERNELS = """IR after lowering = {
    (%0) = "data(phi_kernel)" () {kernel_key:<backend:CPU>,name:"x",op_name:"pd_op.data"} : () -> cpu_tensor<4xf32>
    (%1) = "print(phi_kernel)" (%0) {message:"loss is:
now",op_name:"pd_op.print"} : (cpu_tensor<4xf32>) -> cpu_tensor<4xf32>
}"""


@pytest.mark.parametrize("has_types", [True, False])
def test_the_kernel_dialect_with_a_line_break_in_a_string(tmp_path, has_types):
    (block,) = blocks_of(tmp_path, (KERNELS if has_types else re.sub(r" : \(.*", "", KERNELS)).encode())[1]
    assert [op["type"] for op in block["ops"]] == ["pd_op.data", "pd_op.print"]
    assert (block["ops"][1]["attrs"]["message"], block["vars"][0]["shape"]) == (
        "loss is:\nnow",
        [4] if has_types else None,
    )


def test_a_shape_that_no_tensor_can_have(tmp_path):
    with pytest.raises(progdiff.ProgdiffError, match="line 2: no tensor can have the shape"):
        blocks_of(tmp_path, KERNELS.replace("<4x", f"<{'9' * 200}x").encode())


def test_a_pick_keeps_the_logs_startup_program(tmp_path, built):
    main, startup = ((built["mlp/gm"] / f"{name}_program.txt.0").read_text() for name in ("main", "startup"))
    (tmp_path / "log").write_text(startup + main + main)
    assert [program.name for program in progdiff.load(f"{tmp_path}/log#3").programs] == ["main", "startup"]


def test_a_trace_with_sorted_keys(tmp_path):
    trace = (SAMPLES / "v2" / "eager" / "main_program.trace.0").read_bytes()
    reordered = json.dumps(dict(reversed(json.loads(trace).items())), indent=2)
    assert blocks_of(tmp_path, reordered.encode()) == blocks_of(tmp_path, trace)


def test_a_trace_whose_numbers_became_text_is_refused(tmp_path, cli):
    trace = (SAMPLES / "v3" / "sound" / "main_program.trace.0").read_text()
    (tmp_path / "trace").write_text(json.dumps(json.loads(trace, parse_int=str, parse_float=str)))
    status, _, error = cli("check", tmp_path / "trace")
    assert status == 2 and "malformed trace" in error


def test_a_saved_model_of_paddle_3_and_what_its_text_cannot_show(tmp_path, cli):
    for name, sample in (("model/inference.json", "pir_main_program.json"), ("text", "pir_small_program.txt")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(lzma.decompress((SAMPLES / f"{sample}.xz").read_bytes()))
    status, report, _ = cli(tmp_path / "text", tmp_path / "model")
    assert status == 0 and "only one of the dumps shows layout" in report


@pytest.mark.parametrize("spelled", [float, str])
def test_json_whose_numbers_were_spelled_anew(tmp_path, spelled):
    clean = lzma.decompress((SAMPLES / "pir_main_program.json.xz").read_bytes())
    assert blocks_of(tmp_path, json.dumps(json.loads(clean, parse_int=spelled)).encode()) == blocks_of(tmp_path, clean)
