"""Finding every program in one file, by content alone."""

import json
import re
from collections.abc import Iterator

from progdiff.errors import NoProgram, ProgdiffError
from progdiff.ir.program import Program
from progdiff.readers import binary, pastes, pir_json, pir_text, prototext, readable, source, trace
from progdiff.readers.limits import MAX_NESTING, DamagedDump

_JSON_START = re.compile(r'\{\s*"(?:(base_code|program|format)|version|vars|ops|partial|global_view)"\s*:')
_BANNER = re.compile(r"IRPrinting on \S+ (.*)")
_LABEL_LINES = 3
#: Every form of a program has one of these, so a large file without any is not split into lines.
_SIGNS = ("{", "var ", "param ", ") =", "^")


def read_programs(
    data: bytes, path: str, partial: bool = False, parser: readable.ReadableParser | None = None
) -> list[Program]:
    """The programs in a file's bytes. With `partial`, a damaged one is kept as far as it goes, and marked."""
    try:
        return _read_programs(data, path, partial, parser)
    except MemoryError:
        pass  # leaving the handler frees what was read
    raise ProgdiffError(f"{path}: there is too little memory to read it; keep only the program's part of the file")


def _read_programs(data: bytes, path: str, partial: bool, parser: readable.ReadableParser | None) -> list[Program]:
    programs: list[Program] = []
    data, damage = source.unpack(data, path)
    if damage and not partial:
        raise ProgdiffError(f"{path}: {damage}")
    if (not data or data.isspace()) and not damage:
        raise ProgdiffError(f"{path}: the file is empty")
    try:
        for program in _find_programs(data, parser or readable.ReadableParser()):
            _link_blocks(program)
            programs.append(program)
    except DamagedDump as error:
        salvaged = error.salvaged if error.salvaged and error.salvaged.blocks else None
        if not partial or not (salvaged or programs):
            hint = " (--partial reads what is there)" if salvaged and salvaged.blocks[0].ops else ""
            raise ProgdiffError(f"{path}: {error}{hint}") from None
        damage = str(error)
        if salvaged:
            _link_blocks(salvaged, forgiving=True)
            programs.append(salvaged)
    if not programs:
        expected = "str(program), protobuf text, a binary ProgramDesc, PIR or an eager trace"
        raise NoProgram(
            f"{path}: {damage or f'no Paddle program found; expected {expected}'}",
            "-" if path == "standard input" else path,
            data,
        )
    programs[-1].partial = damage or programs[-1].partial
    for program in programs:
        program.source = path
    return programs


def _find_programs(data: bytes, parser: readable.ReadableParser) -> Iterator[Program]:
    if binary.MAGIC.match(data):
        yield binary.parse(data)
        return
    text = source.decode(data)
    if not any(sign in text for sign in _SIGNS):
        return
    if pastes.is_notebook(text):
        text = source.decode(pastes.notebook_outputs(text).encode(errors="replace"))
    at = lines_before = 0
    for program, start, end in _json_programs(text):
        yield from _printed_programs([""] * lines_before + text[at:start].split("\n"), parser, has_others=True)
        yield program
        at, lines_before = end, lines_before + text.count("\n", at, end)
    lines = [""] * lines_before + text[at:].split("\n")
    del text
    yield from _printed_programs(lines, parser, has_others=at > 0)


def _printed_programs(lines: list[str], parser: readable.ReadableParser, has_others: bool) -> Iterator[Program]:
    pastes.unwrap(lines)
    at = end = 0
    quoted: int | None = None
    while at < len(lines):
        line, header = lines[at], None
        if "{" not in line and " : " not in line and ") =" not in line and "^" not in line:
            at += 1
            continue
        if header := readable.HEADER.search(line):
            program, after = parser.parse(lines, at)
        elif (header := prototext.HEADER.search(line)) and prototext.starts_program(lines, at):
            program, after = prototext.parse(lines, at)
        elif pir_text.starts_program(lines, at):
            program, after = pir_text.parse(lines, at + 1)
        elif _is_body(line) and any(map(_is_body, lines[at + 1 : at + 3])):
            program, after = _without_braces(lines, at, parser)
            line = ""
        else:
            # An error message may quote one op.
            quoted, at = at if quoted is None and _is_body(line) else quoted, at + 1
            continue
        program.label = _label([*lines[max(end, at - _LABEL_LINES) : at], line[: header.start()] if header else line])
        yield program
        at = end = after
    if quoted is not None and not (end or has_others):
        yield _without_braces(lines, quoted, parser)[0]


def _is_body(line: str) -> bool:
    return bool(readable.BODY.search(line) or pir_text.BODY.search(line))


def _without_braces(lines: list[str], at: int, parser: readable.ReadableParser) -> tuple[Program, int]:
    if readable.BODY.search(lines[at]):
        return parser.parse_without_header(lines, at)
    return pir_text.parse(lines, at, is_bare=True)


def _json_programs(text: str) -> Iterator[tuple[Program, int, int]]:
    """Each with where it starts and ends."""
    at = 0 if '"base_code"' in text or trace.FORMAT in text else len(text)
    while start := _JSON_START.search(text, at):
        try:
            document, at = json.JSONDecoder().raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if start[1] or not text[: start.start()].strip():
                place = f"line {error.lineno}, column {error.colno}"
                raise DamagedDump(place, f"the JSON is truncated or corrupt ({error.msg})") from None
            document, at = None, start.end()
        except (RecursionError, ValueError):
            raise DamagedDump("", "the JSON is nested too deeply, or holds too long a number") from None
        if pir_json.is_pir(document):
            yield pir_json.parse(document), start.start(), at
        elif trace.is_trace(document):
            yield trace.parse(document), start.start(), at


def _label(lines: list[str]) -> str:
    """What the log says just before a program."""
    for line in reversed(lines):
        if banner := _BANNER.search(line):
            return banner[1].strip()
    worded = [line.strip(" \t=-:#*>{/") for line in lines if re.search(r"[A-Za-z]{3}", line)]
    named = [line for line in worded if re.search(r"main|start", line, re.IGNORECASE)]
    return (named or worded or [""])[-1][-80:]


def _link_blocks(program: Program, forgiving: bool = False) -> None:
    """Mark the live blocks, and refuse references that no whole program has."""
    depth = {0: 0}
    pending = [0]
    while pending:
        block = program.blocks[pending.pop()]
        for op in block.ops:
            for inner in op.sub_blocks:
                cause = None
                if not 0 <= inner < len(program.blocks):
                    cause = f"refers to block {inner}, which is missing: the dump looks truncated"
                elif depth[block.index] >= MAX_NESTING:
                    cause = f"is nested deeper than the limit of {MAX_NESTING}"
                if cause and not forgiving:
                    raise DamagedDump(f"block {block.index}, op {op.index}", f"{op.type} {cause}", program)
                if cause:
                    op.sub_blocks = ()
                elif inner not in depth:
                    depth[inner] = depth[block.index] + 1
                    pending.append(inner)
                    if program.blocks[inner].parent < 0:  # old headers do not name the parent
                        program.blocks[inner].parent = block.index
    for block in program.blocks:
        block.live = block.index in depth
