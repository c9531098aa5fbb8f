"""The guard puts this folder on the PYTHONPATH of each Python that a script starts, which then imports this file."""

import importlib
import json
import os
import runpy
import sys


def _start():  # type: () -> None
    """That Python may be of any age."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    others = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if others:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    settings = json.loads(os.environ.pop("PROGDIFF_INSIDE"))
    if sys.version_info >= (3, 10):  # noqa: UP036
        runpy.run_path(os.path.join(here, "..", "..", "..", "boot.py"))["load_package"]()
        inside = importlib.import_module("progdiff.sandbox.inside")
        inside.install(inside.PythonSettings(*settings))
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the one that this has hidden
    except ImportError:
        sys.modules[__name__] = own


_start()
