"""Which attributes count in a comparison, and when two values are the same."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from math import isclose
from typing import Any

from progdiff.ir.kinds import Kind
from progdiff.ir.names import without_numbers
from progdiff.ir.program import Op, Program

#: These name variables, blocks or source scopes, or are compared elsewhere (the role, and stop_gradient).
BOOKKEEPING = frozenset(
    {
        "op_role",
        "op_role_var",
        "op_namescope",
        "op_callstack",
        "sub_block",
        "sub_blocks",
        "blocks",
        "skip_eager_deletion_vars",
        "original_output_grad",
        "struct_name",
        "origin_id",
        "stop_gradient",
        "fwd_recompute_id",
        "bwd_recompute_id",
        "kernel_info",
        "forward_callable_id",
        "backward_callable_id",
    }
)
_NAMING = ("name", "parameter_name", "output_name")
#: Ports change with every launch, so only the number of endpoints is compared.
_ENDPOINTS = frozenset({"endpoint", "endpoints", "other_endpoints", "trainers"})
#: PIR's text keeps six significant digits.
_PRINTED_PRECISION = 1e-5


class AttributeView:
    """The attributes that two programs can fairly be compared on."""

    def __init__(self, a: Program, b: Program, ignore: Collection[str] = ()) -> None:
        self.across_formats = a.format != b.format
        self._patterns = tuple(ignore)
        self._hidden: dict[str, set[str]] = {}
        self._ignored: dict[str, bool] = {}
        self._views: dict[tuple[str, int], dict[str, Any]] = {}
        self._numbers: dict[tuple[str, int], int] = {}
        self._distinct: dict[str, int] = {}
        self.not_compared: set[str] = set()
        if self.across_formats:
            # Each format leaves out attributes that another keeps.
            names_a, names_b = _names_by_type(a), _names_by_type(b)
            self._hidden = {kind: names_a[kind] ^ names_b[kind] for kind in names_a.keys() & names_b.keys()}
            self.not_compared = {
                name for names in self._hidden.values() for name in names if not self._is_ignored(name)
            }

    def _is_ignored(self, name: str) -> bool:
        if name not in self._ignored:
            self._ignored[name] = name in BOOKKEEPING or any(fnmatchcase(name, pattern) for pattern in self._patterns)
        return self._ignored[name]

    def number(self, op: Op) -> int:
        """Equal numbers, on either side, mean equal attributes."""
        key = (op.type, id(op.attrs))
        if key not in self._numbers:
            self._numbers[key] = self._distinct.setdefault(repr(sorted(self.of(op).items())), len(self._distinct))
        return self._numbers[key]

    def of(self, op: Op) -> dict[str, Any]:
        key = (op.type, id(op.attrs))
        if key not in self._views:
            hidden = {*self._hidden.get(op.type, ()), *(_NAMING if op.kind in (Kind.DECLARE, Kind.PUBLISH) else ())}
            self._views[key] = {
                name: _comparable(name, value)
                for name, value in op.attrs.items()
                if not (name in BOOKKEEPING or name in hidden or (self._patterns and self._is_ignored(name)))
            }
        return self._views[key]

    def differences(self, a: Op, b: Op) -> list[tuple[str, Any, Any]]:
        """(name, value in a, value in b) for each attribute that differs. A missing one is None."""
        of_a, of_b = self.of(a), self.of(b)
        if of_a == of_b:
            return []
        names = of_a.keys() | of_b.keys()
        if self.across_formats and a.kind is Kind.DECLARE:
            names = of_a.keys() & of_b.keys()
        return [
            (name, of_a.get(name), of_b.get(name))
            for name in sorted(names)
            if not self._same(of_a.get(name), of_b.get(name))
        ]

    def _same(self, a: Any, b: Any) -> bool:
        if a == b or not self.across_formats or a is None or b is None:
            return bool(a == b)
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(self._same, a, b))
        try:
            return isclose(float(a), float(b), rel_tol=_PRINTED_PRECISION)
        except (TypeError, ValueError, OverflowError):
            return str(a) == str(b)  # text cannot tell a string from what it looks like


def _comparable(name: str, value: Any) -> Any:
    if name in _ENDPOINTS:
        return f"endpoints: {len(value) if isinstance(value, list) else str(value).count(',') + 1}"
    if isinstance(value, str) and value.startswith(("Var[", "Vars[")):
        return without_numbers(value)  # Paddle numbers its temporaries anew
    return value


def _names_by_type(program: Program) -> dict[str, set[str]]:
    names: dict[str, set[str]] = {}
    for op in program.live_ops():
        names.setdefault(op.type, set()).update(op.attrs)
    return names


def describe_nested(before: Any, after: Any) -> list[str]:
    """Where two lists or mappings differ, item by item."""
    from deepdiff import DeepDiff

    lines = []
    for levels in DeepDiff(before, after, view="tree", ignore_numeric_type_changes=True).values():
        for level in levels:
            old, new = ("(none)" if type(value).__name__ == "NotPresent" else value for value in (level.t1, level.t2))
            lines.append(f"{level.path().removeprefix('root')}: {old} → {new}")
    return lines
