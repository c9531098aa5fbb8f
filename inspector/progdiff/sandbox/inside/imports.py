"""Changes a library once it is imported, if it ever is."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change, self._is_searching = name, change, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # one loader may serve a whole archive
                self._change(module)

        spec.loader.exec_module = execute_and_change
        found: ModuleSpec = spec
        return found


def when_imported(name: str, change: Callable[[Any], None]) -> None:
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))
