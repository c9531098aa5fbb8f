"""What the ranks' first steps show about their data, their randomness and their saved state."""

from progdiff.ir.run import DataSplit, Drift, IncompleteCheckpoint, Measured, PeerMismatch
from progdiff.ir.values import UPDATE, Summary, gaps_between
from progdiff.protocol.events import Event, EventReader
from progdiff.runner.one_card.steps import Step, batch_groups, follows, steps_in

#: The updates of copies may differ by this share where each rank computes its own with kernels of no fixed order.
_UNORDERED_SUMS = 1e-3


def is_only_rounding(drift: Drift, reader: EventReader) -> bool:
    """Whether copies began to differ in a step whose updates were summarised, and those updates agree."""
    steps = steps_in(reader.of_kind("values"))
    if not drift["step"] or drift["step"] > len(steps):
        return False
    for step in steps:
        for name in drift["parameters"]:
            copies: dict[tuple[str, str], list[Summary]] = {}
            for held in step.tensors.get((UPDATE, name), {}).values():
                copies.setdefault((held.part, held.shard), []).append(held.summary)
            gaps = [max(gaps_between(first, other)) for first, *others in copies.values() for other in others]
            if not gaps or max(gaps) > _UNORDERED_SUMS:
                return False
    return True


def _data_split(steps: list[Step], checksums: list[Event]) -> DataSplit:
    groups, first = batch_groups(steps), steps[0]
    split: DataSplit = {"batches": groups}
    if len(steps) < 2 or first.says("is_semi_automatic") or not first.says("checksum"):
        return split
    if not any(step.says("is_distributed") for step in steps):  # each rank trains a model for itself
        return split
    held = {event["rank"]: event["checksums"].keys() for event in checksums}
    for ranks in groups:
        if first.says("replica"):
            are_replicas = len({str(first.reports[rank]["replica"]) for rank in ranks}) > 1
        else:  # ranks that split a layer by hand share their batch on purpose
            are_replicas = len(ranks) > 1 and all(held.get(rank) == held.get(ranks[0]) for rank in ranks)
        if are_replicas:
            split["same_batches"] = split.get("same_batches", []) + ranks
    return split


def _mismatch(steps: list[Step], fact: str, equal_first: bool) -> PeerMismatch | None:
    """Where one checksum of two is equal among tensor-parallel peers, and the other is not."""
    for step in steps:
        for rank, report in step.reports.items():
            for peer in (peer for peer in report.get("peers", ()) if peer > rank and peer in step.reports):
                for own, theirs in zip(report.get(fact, ()), step.reports[peer].get(fact, ())):
                    if own[0] == theirs[0] and (own[1] == theirs[1], own[2] != theirs[2]) == (equal_first, equal_first):
                        return {"step": step.number, "ranks": [rank, peer], "line": own[0]}
    return None


def _incomplete_checkpoint(saves: list[Event], model: set[str]) -> IncompleteCheckpoint | None:
    """Saving a part of the model is the script's right. It is a slip where the ranks share the saving out."""
    for step in sorted({save["step"] for save in saves}):
        own = [save for save in saves if save["step"] == step and (save["saved"] or save["copies"])]
        by_rank: dict[int, set[str]] = {}
        for save in own:
            by_rank.setdefault(save["rank"], set()).update(save["saved"], save["copies"])
        saved = set[str]().union(*by_rank.values())
        everything = model.union(*(save["held"] for save in own))
        missing = sorted({key.partition("#")[0] for key in everything if not {key, key.partition("#")[0]} & saved})
        is_shared_out = len({frozenset(key.partition("#")[0] for key in keys) for keys in by_rank.values()}) > 1
        has_saved_all_its_own = any(set(save["saved"]) == set(save["held"]) for save in own)
        if missing and (is_shared_out or has_saved_all_its_own):
            return {"step": step, "line": own[0]["line"], "missing": missing}
    return None


def measure_peers(reader: EventReader, is_whole: bool) -> Measured:
    """`is_whole` if no rank was cut short, perhaps in the middle of a checkpoint."""
    measured: Measured = {}
    ready, optimizers = reader.of_kind("ready"), reader.of_kind("optimizer")
    steps = steps_in(reader.of_kind("values"))
    if steps and (
        not reader.of_kind("restart") or follows(steps, {key for event in ready for key in event["checksums"]})
    ):
        measured["data"] = _data_split(steps, ready)
    if inputs := _mismatch(steps, "inputs", True):
        measured["peers_inputs"] = inputs
    if masks := _mismatch(steps, "masks", False):
        measured["same_dropout_masks"] = masks
    if stale := list(dict.fromkeys(name for event in optimizers for name in event["stale_masters"])):
        measured["stale_master_weights"] = stale
    reached = {(setting, does) for event in optimizers for setting, does in event["reaches"].items()}
    if idle := sorted(setting for setting, does in reached if (setting, True) not in reached):
        measured["idle_settings"] = idle
    # A script's own stages and shards have keys of their own, which its checkpoints know nothing of.
    model = {key for event in ready for key in event["checksums"] if "#rank" not in key and " of mesh" not in key}
    model = {key for key in model if not key.startswith("stage")}
    if is_whole and (checkpoint := _incomplete_checkpoint(reader.of_kind("saved"), model)):
        measured["incomplete_checkpoint"] = checkpoint
    return measured
