import contextlib
import gzip
import lzma
import random
import re
import resource
import subprocess
import sys

import pytest

import progdiff
from progdiff.report import as_html, as_markdown, as_text
from progdiff.report.check_report import check_document
from progdiff.report.diff_report import diff_document, with_findings
from progdiff.report.program_report import show_document
from tests.support.paths import CORPUS, SAMPLES

MUTATIONS = 40


def load(tmp_path, data, **options):
    (tmp_path / "dump").write_bytes(data)
    return progdiff.load(tmp_path / "dump", **options)


def test_truncated_text_names_the_line_and_can_be_read_in_part(tmp_path, gm_text):
    lines = gm_text.splitlines(keepends=True)
    cut = next(at for at, line in enumerate(lines) if "inputs=" in line) + 5
    data = "".join([*lines[:cut], lines[cut][:70]]).encode()
    with pytest.raises(progdiff.ProgdiffError, match=rf"dump: line {cut + 1}: .*truncated"):
        load(tmp_path, data)
    job = load(tmp_path, data, partial=True)
    assert (len(job.programs[0].blocks[0].ops), progdiff.to_json(job)["partial"]) == (5, True)
    assert not progdiff.check(job).findings


def test_a_cut_between_blocks_is_noticed(tmp_path, gm_text):
    with pytest.raises(progdiff.ProgdiffError, match="block 1, which is missing"):
        load(tmp_path, gm_text[: gm_text.index("{ // block_idx:1")].encode())


@pytest.mark.parametrize(
    "damage",
    [lambda line: line[:40] + "\n", lambda line: line[25:], lambda line: line.rstrip("\n"), lambda line: "@#$%\n"],
)
def test_a_corrupt_op_is_never_skipped(tmp_path, gm_text, damage):
    lines = gm_text.splitlines(keepends=True)
    at = next(at for at, line in enumerate(lines) if "matmul_v2_grad(" in line)
    lines[at] = damage(lines[at])
    with pytest.raises(progdiff.ProgdiffError, match=rf"line ({at + 1}|{at + 2})"):
        load(tmp_path, "".join(lines).encode())


def test_truncated_binary_names_the_offset(tmp_path, built):
    data = (built["mlp/baseline"] / "main_program.pb.0").read_bytes()
    with pytest.raises(progdiff.ProgdiffError, match=r"offset \d+: .*truncated"):
        load(tmp_path, data[: len(data) // 2])
    assert 0 < len(load(tmp_path, data[: len(data) // 2], partial=True).programs[0].blocks[0].ops) < 92


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
def test_packed_files_have_limits_and_can_be_cut(tmp_path, monkeypatch, gm_text, pack):
    with pytest.raises(progdiff.ProgdiffError, match="stream is truncated"):
        load(tmp_path, pack(gm_text.encode())[:-200])
    monkeypatch.setenv("PROGDIFF_MAX_BYTES", "10000")
    with pytest.raises(progdiff.ProgdiffError, match="unpacks to more than the limit"):
        load(tmp_path, pack(b" " * 20000))


@pytest.mark.parametrize(
    "text",
    [
        "blocks {\nidx: 0\n" + "ops {\n" * 5000,
        '{\n(%0) = "pd_op.data" () {a:' + "[" * 5000 + "]" * 5000 + "} : () -> tensor<1xf32>\n}",
        '{"base_code": ' + "[" * 100_000,
        "".join(f"{{ // block {at}\nwhile(inputs={{}}, sub_block = block[{at + 1}])\n}}\n" for at in range(100)),
    ],
    ids=["protobuf text", "pir", "json", "blocks"],
)
def test_deep_nesting_is_refused(tmp_path, text):
    with pytest.raises(progdiff.ProgdiffError, match="nested"):
        load(tmp_path, text.encode())


def test_nothing_in_a_dump_is_run(tmp_path):
    witness = tmp_path / "ran"
    job = load(tmp_path, f"{{ // block 0\nop(inputs={{}}, a = [open('{witness}', 'w')])\n}}".encode())
    assert "open(" in str(job.programs[0].blocks[0].ops[0].attrs["a"])
    assert not witness.exists()


def mutate(data, rng):
    at, lines = rng.randrange(len(data)), data.splitlines(keepends=True)
    row, other = rng.randrange(len(lines)), rng.randrange(len(lines))
    token = rng.choice(list(re.finditer(rb"[\w.@]+", data[at:][:4000])) or [re.match(b"", b"")])
    odd = rng.choice([b"", b"-1", b"0", b"nan", b"inf", b"9" * 40, b"[]", b"x", b"True", b"1e999", b"block[0]"])
    return rng.choice(
        [
            data[:at],
            data[:at] + rng.randbytes(rng.randrange(1, 5)) + data[at + rng.randrange(4) :],
            data[:at] + rng.choice([b"{", b"}", b"[", b"]", b"'", b'"', b"(", b")", b"\\", b"\n"]) + data[at:],
            b"".join(lines[:row] + lines[row + 1 :]),
            b"".join([*lines[:row], lines[other], *lines[row:]]),
            *[data[: at + token.start()] + odd + data[at + token.end() :]] * 4,
        ]
    )


def exercise(tmp_path, clean, data):
    """Everything that a command does with a dump. Only ProgdiffError may come out."""
    with contextlib.suppress(progdiff.ProgdiffError):
        job = load(tmp_path, data, partial=True)
        progdiff.to_json(job)
        as_text.render(show_document(job, with_ops=True), 100, colour=False)
        diff, result = progdiff.diff(clean, job), progdiff.check(job)
        progdiff.to_json(diff)
        as_markdown.render(check_document(result))
        as_html.render(with_findings(diff_document(diff, with_ops=True), result), [], diff)
        return True
    return False


@pytest.mark.parametrize("name", ["gm", "sharding", "startup", "binary", "pir", "trace", "protobuf text", "pir json"])
@pytest.mark.slow
def test_fuzzing_gives_a_result_or_a_clear_error(tmp_path, built, name):
    path = {
        "gm": built["mlp/gm+amp"] / "main_program.txt.0",
        "sharding": built["mlp/sharding"] / "main_program.txt.0",
        "startup": built["mlp/pipeline"] / "startup_program.txt.0",
        "binary": built["mlp/pipeline"] / "main_program.pb.0",
        "pir": SAMPLES / "pir_main_program.txt.xz",
        "trace": SAMPLES / "v1" / "eager" / "main_program.trace.0",
        "protobuf text": CORPUS / "public/rec_join/main_program.pbtxt",
        "pir json": CORPUS / "public/pir/ifelse_model.json",
    }[name]
    if not path.exists():
        pytest.skip("the corpus of real dumps is absent")
    data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    clean, rng = progdiff.load(path), random.Random(name)
    assert sum(exercise(tmp_path, clean, mutate(data, rng)) for _ in range(MUTATIONS)) > 5


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("deep.yaml", "a: " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("deep.toml", "a = " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("dotted.toml", "settings" + ".a" * 2000 + " = 1", "nested deeper"),
        ("loop.yaml", "settings: &a {b: *a}", "refers to itself"),
        (
            "vast.yaml",
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "values",
        ),
        ("date.yaml", "settings: {a: 2020-13-45}", "cannot be read"),
    ],
    ids=lambda value: value[:12],
)
def test_an_endless_settings_file_is_refused(cli, tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    status, _, error = cli("run", "--config", tmp_path / name)
    assert status == 2 and name in error and said in error


@pytest.mark.slow
@pytest.mark.parametrize("line", [b"\n", b"x : y\n"])
def test_a_gzip_that_is_too_large_for_the_memory_is_refused(tmp_path, line):
    (tmp_path / "big.gz").write_bytes(gzip.compress(line * (2**22 // len(line))) * 50)
    done = subprocess.run(
        [sys.executable, "-m", "progdiff", "check", tmp_path / "big.gz"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1500 * 2**20,) * 2),
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "big.gz" in done.stderr
