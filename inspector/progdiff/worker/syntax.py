"""What the script's source says about a line that is running: the branch that it feeds, and the loops around it."""

import ast
import linecache
import operator
from collections.abc import Sized
from contextlib import suppress
from functools import cache
from math import prod
from types import FrameType
from typing import Any, NamedTuple

from progdiff.ir.authors import is_users
from progdiff.worker.source_lines import is_shown

#: A branch that calls only these neither communicates nor updates.
_HARMLESS = frozenset({"print", "info", "warning", "warn", "debug", "error", "append", "format", "item", "add_scalar"})
_ARITHMETIC: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ARITHMETIC[ast.FloorDiv] = operator.floordiv
#: What trainers call their number of steps.
_LIMITS = ("max_steps", "iters", "max_iters", "total_steps", "num_training_steps")


@cache
def _nodes(path: str) -> list[Any]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
    except (SyntaxError, ValueError):
        return []


def _has_line(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _names_in(node: ast.AST) -> set[str]:
    return {ast.unparse(own) for own in ast.walk(node) if isinstance(own, (ast.Name, ast.Attribute))}


def _may_matter(branch: Any) -> bool:
    for node in (node for statement in (*branch.body, *branch.orelse) for node in ast.walk(statement)):
        if isinstance(node, (ast.Continue, ast.Break, ast.Return)):
            return True
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] not in _HARMLESS:
            return True
    return False


class Branch(NamedTuple):
    line: int
    test: ast.expr
    #: The variables that hold the value, or what was made of it.
    holders: frozenset[str]

    def threshold(self, frame: FrameType) -> float | None:
        """The number that the value is compared with, if the source or a variable says it."""
        comparisons = (node for node in ast.walk(self.test) if isinstance(node, ast.Compare))
        for side in (side for node in comparisons for side in (node.left, *node.comparators)):
            with suppress(Exception):  # it may be the value's own side, or a call
                number = _value(side, frame.f_globals | frame.f_locals)
                if isinstance(number, (int, float)) and self.holders.isdisjoint(_names_in(side)):
                    return number
        return None


@cache
def branch_fed_by(path: str, line: int) -> Branch | None:
    """The first branch that depends on a value read here, and that may do more than log."""
    nodes, names = _nodes(path), set[str]()
    scopes = [node for node in nodes if isinstance(node, ast.FunctionDef) and _has_line(node, line)]
    inside = list(ast.walk(max(scopes, key=lambda node: node.lineno))) if scopes else nodes
    statements = (node for node in inside if isinstance(node, (ast.Assign, ast.If, ast.While)))
    for node in sorted(statements, key=lambda node: node.lineno):
        value = node.value if isinstance(node, ast.Assign) else node.test
        if not (_has_line(value, line) or (node.lineno > line and not names.isdisjoint(_names_in(value)))):
            continue
        if isinstance(node, ast.Assign):
            names.update(map(ast.unparse, node.targets))
        elif _may_matter(node):
            return Branch(node.lineno, node.test, frozenset(names))
    return None


def _value(node: ast.AST, names: dict[str, Any]) -> Any:
    """It runs nothing of the script's but `len`. A loop over something else counts as unknown."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        return vars(_value(node.value, names))[node.attr]
    if isinstance(node, ast.BinOp):
        return _ARITHMETIC[type(node.op)](int(_value(node.left, names)), int(_value(node.right, names)))
    if isinstance(node, ast.Call) and (called := ast.unparse(node.func)) in (
        "range",
        "len",
        "enumerate",
        "zip",
        "tqdm",
    ):
        given = [_value(argument, names) for argument in node.args[: 3 if called == "range" else 1]]
        return range(*given) if called == "range" else len(given[0]) if called == "len" else given[0]
    raise KeyError(node)


def planned_steps(frame: FrameType | None, turns_per_step: int) -> int | None:
    """How many the script means to make, from a trainer's limit or from the loops around the line that is running."""
    turns: list[int | None] = []
    while frame:
        if is_shown(path := frame.f_code.co_filename):
            names = frame.f_globals | frame.f_locals
            if limit := next((names[name] for name in _LIMITS if type(frame.f_locals.get(name)) is int), 0) or 0:
                return limit if limit > 0 else None
            for node in _nodes(path) if is_users(path) else ():
                if isinstance(node, (ast.For, ast.While)) and node.lineno < frame.f_lineno <= (node.end_lineno or 0):
                    turns.append(_length(node, names))
        frame = frame.f_back
    return prod(filter(None, turns)) // turns_per_step if turns and all(turns) else None


def _length(loop: ast.For | ast.While, names: dict[str, Any]) -> int | None:
    try:
        items = _value(loop.iter, names) if isinstance(loop, ast.For) else None
        return len(items) if isinstance(items, Sized) else None
    except Exception:  # a loader's own `len` may raise anything
        return None
