from types import SimpleNamespace

from progdiff.worker import patches


def test_the_ledger_says_who_patched_and_undoes_in_reverse():
    class Parent:
        def answer(self):
            return 1

    child, module, kept = type("Child", (Parent,), {}), SimpleNamespace(there=0), len(patches.LEDGER)
    patches.wrap(child, "answer", lambda answer, own: answer(own) + 1)
    patches.wrap(child, "answer", lambda answer, own: answer(own) * 10)
    for name in ("there", "lacking"):
        patches.supply(module, name, 5)
    assert (child().answer(), vars(module)) == (20, {"there": 0, "lacking": 5})
    assert patches.LEDGER[-1].made_by.endswith("test_the_ledger_says_who_patched_and_undoes_in_reverse")
    patches.undo(kept)
    assert ("answer" in vars(child), vars(module)) == (False, {"there": 0})
