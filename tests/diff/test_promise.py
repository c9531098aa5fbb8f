"""Any edit of a dump is refused or reported, unless docs/diffing.md lists it under "What is no difference"."""

import lzma
import os
import re
import runpy
from importlib.util import find_spec
from random import Random

import pytest

import progdiff
from progdiff.ir.job import Job
from progdiff.readers.dump import read_programs
from tests.support.paths import SAMPLES

EDITS = int(os.environ.get("PROGDIFF_EDITS", 90))
TOKEN = re.compile(r"[%\w@.]+")
BOOKKEEPING = "op_role_var|op_namescope|op_callstack|struct_name|skip_eager_deletion_vars|origin_id|\\w+_recompute_id"
ADDRESSES = "endpoints?|other_endpoints|trainers"
UNREAD = f"{BOOKKEEPING}|{ADDRESSES}"
#: What stands before an edit that cannot matter, in each format.
CANNOT_MATTER = {
    "text": rf"\n\{{ //[^\n]*$|^[^\n]*$|, ({UNREAD}) = (\[[^]]*|[^,]*)$",
    "protobuf text": rf'name: "({UNREAD})"[^}}]*$|\n  \w*$|\n  \w*idx: -?$',
    "PIR text": rf'({BOOKKEEPING}):("[^"]*)?$|\}} : \((?:(?!->)[^\n])*$',
    "PIR JSON": r'^\{"base_code":[^}]*$'
    r'|"(region|block)_\d+"$|"#":"(\d\.a_)?$|a_place","D":\[1,$|\{"%":$|"O?A":\[[01,]*$',
    "trace": r'"callstack": \[[^\n]*$|"version": $',
}
#: What stands at such an edit: the name of an attribute or of an empty slot, a default, or a value's number.
IDLE_TOKEN = (
    rf'({BOOKKEEPING}|callstack|global_view)\b|[\w@]+"?[=:]\[\]|[\w@]+"\n    \}}|lod_level: 0|%\d+(, %\d+)*\) = '
)


def read(data):
    (program,) = read_programs(data, "dump")
    return program


def is_reported(original, data):
    try:
        return not progdiff.diff(original, Job(read_programs(data, "edited"), "edited")).same
    except progdiff.ProgdiffError:
        return True


def changed(token, others, rng):
    if token in (flipped := {"True": "False", "False": "True", "true": "false", "false": "true"}):
        return flipped[token]
    if re.fullmatch(r"\d+(\.\d+)?", token):
        return str(int(token) + 1) if token.isdigit() else str(float(token) + 0.5)
    alike = [other for other in others if other != token and ("@" in other, other[0]) == ("@" in token, token[0])]
    return rng.choice(alike) if alike and rng.random() < 0.7 else token + "x"


def is_idle_name(text, place, program):
    """Whether the edit is in the declaration of a temporary that no op uses."""
    start = max(
        text.rfind(mark, 0, place + 12)
        for mark in ("\n    var ", "\n  vars {", "\n    persist", "\n    {", "\n  ops {")
    )
    declared = re.match(
        r'\n    var (\S+) : [^\n]*|\n  vars \{\n    name: "([^"]*)"(?:(?!persistable: true).)*?\n  \}',
        text[start:],
        re.S,
    )
    used = {name for op in program.live_ops() for name in (*op.input_names, *op.output_names)}
    return bool(declared) and place < start + declared.end() and (declared[1] or declared[2]) not in used


@pytest.fixture(scope="module")
def dumps(built):
    def unpacked(path):
        return lzma.decompress(path.read_bytes()).decode()

    variants = ("gm+amp", "sharding", "pipeline", "adaptive_localsgd")
    texts = [built[f"mlp/{variant}"] / f"{name}_program.txt.0" for variant in variants for name in ("main", "startup")]
    return {
        "text": [path.read_text() for path in texts],
        "protobuf text": [unpacked(SAMPLES / "main_program.pbtxt.xz").partition("\nversion {")[0] + "\n"],
        "PIR text": [unpacked(SAMPLES / f"pir_{name}_program.txt.xz") for name in ("small", "small", "main")],
        "PIR JSON": [unpacked(SAMPLES / "pir_main_program.json.xz")],
        "trace": [(SAMPLES / "v2" / "eager" / "main_program.trace.0").read_text()],
    }


def missed_edits(form, texts, saved=str.encode):
    rng, missed, tried = Random(form), [], 0
    for text in texts:
        original, tokens = read(saved(text)), list(TOKEN.finditer(text))
        others = sorted({token[0] for token in tokens})
        for token in rng.sample(tokens, min(len(tokens), EDITS // len(texts))):
            before, after = text[max(0, token.start() - 4000) : token.start()], text[token.start() :]
            if re.search(CANNOT_MATTER[form], before, re.S) or re.match(IDLE_TOKEN, after):
                continue
            new, tried = changed(token[0], others, rng), tried + 1
            data = saved(text[: token.start()] + new + text[token.end() :])
            if data and not is_reported(original, data) and not is_idle_name(text, token.start(), original):
                missed.append(f"{before[-70:]}«{token[0]} → {new}»{after[len(token[0]) :][:30]}")
    assert tried > EDITS / 4
    return missed


@pytest.mark.parametrize("form", CANNOT_MATTER)
def test_an_edited_token_is_reported(dumps, form):
    assert missed_edits(form, dumps[form]) == []


@pytest.mark.paddle
def test_an_edited_token_is_reported_in_binary(dumps):
    from google.protobuf import text_format

    schema = runpy.run_path(find_spec("paddle").submodule_search_locations[0] + "/base/proto/framework_pb2.py")

    def in_binary(text):
        try:
            return text_format.Parse(text, schema["ProgramDesc"]()).SerializePartialToString()
        except text_format.ParseError:
            return None

    assert missed_edits("protobuf text", dumps["protobuf text"], in_binary) == []


def are_tied(first, second):
    """Judged by names alone, with no help from the diff's own tables."""

    def talks(op):
        return re.match(r"c_(?!identity)|send|recv|all_reduce", op.type.removeprefix("pd_op."))

    def draws(op):
        return re.search("random|dropout", op.type) and not op.attrs.get("seed") and not op.attrs.get("fix_seed")

    def feeds(writer, reader):
        return not set(writer.output_names).isdisjoint(reader.input_names) and writer.type != "nop" != reader.type

    has_sync = any("c_sync" in op.type for op in (first, second))
    return (
        has_sync
        or feeds(first, second)
        or feeds(second, first)
        or any(does(first) and does(second) for does in (talks, draws))
    )


@pytest.mark.parametrize("form", ["text", "PIR text", "trace"])
def test_a_moved_or_dropped_line_is_reported(dumps, form):
    rng, missed = Random(form), []
    for text in dumps[form]:
        original, lines = read(text.encode()), text.split("\n")
        places = [at for at, line in enumerate(lines) if re.search(r'\(inputs=\{|\) = "|^\{"type', line)]
        ops = [op for block in original.blocks for op in block.ops]
        for _ in range(EDITS // len(dumps[form])):
            first, is_dropped = rng.randrange(len(ops) - 1), rng.random() < 0.2
            last = min(first + rng.choice((1, 1, 2, 8)), len(ops) - 1)
            moved, passed = ops[first], ops[first + 1 : last + 1]
            edited = lines.copy()
            line = edited.pop(places[first])
            if not is_dropped:
                edited.insert(places[last], line)
            matters = is_dropped or any(are_tied(moved, op) or op.block != moved.block for op in passed)
            is_live = all(original.blocks[op.block].live for op in (moved, *passed))
            if matters and is_live and edited != lines and not is_reported(original, "\n".join(edited).encode()):
                missed.append((line[:150], [op.type for op in passed]))
    assert missed == []
