"""A job of many large programs opens at its first rank, with the findings that were recorded when it was made."""

from pathlib import Path

from progdiff.checks.findings import ERROR, WARNING, CheckResult, Coverage, Finding
from progdiff.readers import folder, records
from progdiff.readers.load import Loader
from progdiff_tui.workspace import Inputs

#: Reading and checking more takes several seconds.
LARGE_BYTES = 6 * 2**20


def preview_of(inputs: Inputs) -> CheckResult | None:
    path = Path(inputs.paths[0])
    if len(inputs.paths) > 1 or inputs.rank is not None or inputs.ranks or not (path / "run.json").is_file():
        return None
    dumps = folder.find_dumps(path) if folder.has_dumps(path) else {}
    mains = [files[0].path for (name, _), files in sorted(dumps.items()) if name == "main"]
    if len(mains) <= 2 or sum(main.stat().st_size for main in mains) < LARGE_BYTES:
        return None
    run, job = records.read_run(path / "run.json"), Loader(inputs.partial, batch_size=inputs.batch_size).load(mains[0])
    if "coverage" not in run:
        return None
    job.name = f"{path}, rank {job.ranks[0]} of {len(mains)} while the others are read"
    findings = [Finding(problem["key"], ERROR, problem["message"], "", "") for problem in run.get("problems", ())]
    findings += [Finding("warning", WARNING, warning, "", "") for warning in run.get("warnings", ())]
    unverified = {entry["name"]: entry["reason"] for entry in run["coverage"]["unverified"]}
    return CheckResult(job, findings, {}, Coverage(run["coverage"]["parameters"], unverified))
