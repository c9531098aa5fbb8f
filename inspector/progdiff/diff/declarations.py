"""How the variables of two programs differ: in what is declared of them, and in the names that matter."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from progdiff.diff.fingerprint import Side
from progdiff.diff.pairing import Pairing
from progdiff.diff.result import ProgramDiff, VarChange
from progdiff.ir.inventory import state_kinds
from progdiff.ir.names import Origin, has_origin, without_numbers
from progdiff.ir.program import Var

_Difference = tuple[str, Any, Any]
#: A change in these is one of the op that writes the variable too.
OF_THE_VALUE = ("dtype", "shape", "persistable")


class Declarations:
    def __init__(self, pairing: Pairing, result: ProgramDiff) -> None:
        self._pairing, self._a, self._b, self._result = pairing, pairing.a, pairing.b, result
        self._is_one_format = self._a.program.format == self._b.program.format
        self._told: set[tuple[str, str]] = set()
        self.not_compared: set[str] = set()

    def differences(self, a: Var, b: Var) -> list[_Difference]:
        if a is b or (
            a.traits == b.traits
            and a.shape == b.shape
            and a.dtype == b.dtype
            and (a.persistable, a.parameter, a.fed, a.distributed) == (b.persistable, b.parameter, b.fed, b.distributed)
        ):
            return []
        return [found for found in self._properties(a, b) if found[1] != found[2]]

    def _properties(self, a: Var, b: Var) -> Iterator[_Difference]:
        traits = self._a.program.traits
        if not (a.name and b.name) and traits.declares_variables and traits is self._b.program.traits:
            yield "declared", bool(a.name), bool(b.name)
            return
        if bool(a.dtype) != bool(b.dtype) and not (a.traits and b.traits and self._is_one_format):
            self.not_compared.add("types")
            return
        for name in OF_THE_VALUE + ("parameter", "fed", "distributed") * self._is_one_format:
            yield name, getattr(a, name), getattr(b, name)
        for name in sorted(a.traits.keys() | b.traits.keys()):
            before, after = a.traits.get(name), b.traits.get(name)
            if None not in (before, after) or (self._is_one_format and (before or after)):
                yield name, before, after
            elif before or after:
                self.not_compared.add(name)

    def note(self, name: str, difference: _Difference) -> None:
        if (name, difference[0]) not in self._told:
            self._told.add((name, difference[0]))
            self._result.var_changes.append(VarChange(name, *difference))

    def compare_state(self) -> None:
        """The variables that outlast a step, and those that are fed."""
        a, b, result = self._a, self._b, self._result
        names = self._pairing.names()
        taken = set(names.values())
        unused = {
            name: name for name in a.flow.persistent if name in b.flow.vars and name not in names and name not in taken
        }
        for name_a, name_b in sorted((names | unused).items()):
            for difference in self.differences(a.flow.var(name_a), b.flow.var(name_b)):
                self.note(name_b, difference)
            if name_a == name_b or "%" in (name_a[:1], name_b[:1]):
                continue
            is_renumbered = without_numbers(name_a) == without_numbers(name_b)
            if name_a in a.parameters or name_b in b.parameters:
                result.renamed_parameters[name_a] = name_b
            elif name_a in a.flow.persistent:
                if not is_renumbered or state_kinds(a.program).get(name_a) == "optimizer state":
                    result.renamed_state[name_a] = name_b
            elif not (is_renumbered and has_origin(name_a, Origin.GENERATED)):
                result.renamed_inputs[name_a] = name_b
        self._compare_idle_state()

    def _compare_idle_state(self) -> None:
        """A checkpoint holds a persistent variable even if no op uses it."""

        def idle(own: Side, other: Side) -> list[str]:
            return sorted(own.flow.persistent - own.flow.entry.keys() - other.flow.vars.keys())

        only_a, only_b = idle(self._a, self._b), idle(self._b, self._a)
        for names, others, change in ((only_a, only_b, (True, False)), (only_b, only_a, (False, True))):
            stems = Counter(without_numbers(name) for name in others)
            for name in names:
                stems[stem := without_numbers(name)] -= 1
                if stems[stem] < 0:
                    self.note(name, ("declared", *change))
