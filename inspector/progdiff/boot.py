"""The script that every worker process and every guard starts from.

It may run in another environment's Python. Putting progdiff's parent folder on sys.path could shadow that
environment's Paddle, so the package is loaded by location.
"""

import importlib.util
import json
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def probe() -> None:
    """Say which Paddle is installed, without the seconds that importing it takes."""
    import importlib.metadata  # it is slow, and only this needs it

    found = {}
    for name in ("paddlepaddle-gpu", "paddlepaddle", "paddlepaddle-xpu"):
        for distribution in importlib.metadata.distributions(name=name):
            found = {"version": distribution.version, "cuda": name.endswith("gpu")}
    for distribution in importlib.metadata.distributions(name="numpy"):
        found.setdefault("numpy", distribution.version)  # the first on the path is the one that is imported
    folders = filter(os.path.isdir, sys.path)
    packages = sorted(name for folder in folders for name in os.listdir(folder) if name.endswith("-info"))
    is_importable = importlib.util.find_spec("paddle") is not None
    print(json.dumps({**found, "python": sys.version_info[:2], "importable": is_importable, "packages": packages}))


def load_package() -> None:
    spec = importlib.util.spec_from_file_location(
        "progdiff", os.path.join(_HERE, "__init__.py"), submodule_search_locations=[_HERE]
    )
    assert spec is not None and spec.loader is not None
    sys.modules["progdiff"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if sys.argv[1] == "probe":
        probe()
        return
    load_package()
    entries = {"guard": "sandbox.guard", "guarded": "sandbox.guard", "hollow": "worker.hollow.native"}
    entries["launch"] = "worker.importing"
    if sys.argv[1] == "hollow":
        importlib.import_module("progdiff.worker.importing").import_paddle()
    importlib.import_module(f"progdiff.{entries.get(sys.argv[1], 'worker.main')}").main(sys.argv[1:])


if __name__ == "__main__":
    main()
