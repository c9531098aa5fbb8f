import gzip
import io
import lzma
import re
import sys

import pytest

import progdiff
from tests.support.paths import BUILT, SAMPLES


def each_line(prefix):
    return lambda text: "".join(
        f"{prefix(at)}{line}" for at, line in enumerate(text.splitlines(keepends=True))
    ).encode()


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
