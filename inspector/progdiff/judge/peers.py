"""What the ranks' compared steps show about their data, their randomness and their saved state."""

from math import isclose

from progdiff.ir.run import DataSplit, Drift, IncompleteCheckpoint, Measured, PeerMismatch
from progdiff.ir.values import UPDATE, Summary, gap_between
from progdiff.judge.steps import Step, batch_groups
from progdiff.recording.compared import INPUT, TARGET, Tensor
from progdiff.recording.recording import Recording
from progdiff.recording.records import Key, OptimizerSeen, Ready, Saved

#: The updates of copies may differ by this share where each rank computes its own with kernels of no fixed order.
_UNORDERED_SUMS = 1e-3
#: Fewer labels may well be the same on two ranks by chance.
_FEWEST_LABELS = 16


def is_only_rounding(drift: Drift, steps: list[Step]) -> bool:
    """Whether copies began to differ in a step whose updates were summarised, and those updates agree."""
    if not any(step.number == drift["step"] for step in steps):
        return False
    for step in steps:
        for name in drift["parameters"]:
            copies: dict[tuple[str, int | None], list[Summary]] = {}
            for _, row in step.rows.get(Tensor(UPDATE, name), ()):
                copies.setdefault((row.part, row.start), []).append(row.summary)
            gaps = [gap_between(other, first) for first, *others in copies.values() for other in others]
            if not gaps or max(gaps) > _UNORDERED_SUMS:
                return False
    return True


def _with_same_labels(steps: list[Step], leaders: list[int]) -> list[int]:
    """Ranks may augment the same samples in ways of their own. Their labels are then the same, and change together."""
    labels: dict[str, dict[int, list[tuple[float, float | None]]]] = {}
    sizes: dict[str, int] = {}
    for report in (step.reports[rank] for step in steps for rank in leaders):
        for data in report.data:
            # A step's number or an image size is the same for all its samples, and on all ranks.
            is_constant = isclose(data.total**2, data.elements * data.squares) and data.elements > 1
            if data.role in (INPUT, TARGET) and data.width == 1 and not is_constant:
                labels.setdefault(data.name, {}).setdefault(report.rank, []).append((data.scrambled, data.squares))
                sizes[data.name] = sizes.get(data.name, 0) + data.elements
    agreeing = [name for name, by_rank in labels.items() if len({str(by_rank.get(rank)) for rank in leaders}) == 1]
    # A loader may also number its samples, alike on every rank. Their ids and classes then tell them apart.
    for name in agreeing if 2 * len(agreeing) >= len(labels) else ():
        own = labels[name][leaders[0]]
        if len(set(own)) == len(own) > 1 and sizes[name] >= _FEWEST_LABELS * len(leaders):
            return leaders
    return []


def _data_split(steps: list[Step], ready: list[Ready]) -> DataSplit:
    groups, first = batch_groups(steps), steps[0].first
    split: DataSplit = {"batches": list(map(list, groups))}
    if len(steps) < 2 or first.is_semi_automatic or not first.entry_checksum or not first.is_distributed:
        return split
    held = {record.rank: set(record.keys or ()) for record in ready}
    for ranks in groups:
        if first.replica:
            are_replicas = len({str(steps[0].reports[rank].replica) for rank in ranks}) > 1
        else:  # ranks that split a layer by hand share their batch on purpose
            are_replicas = len(ranks) > 1 and all(held.get(rank) == held.get(ranks[0]) for rank in ranks)
        if are_replicas:
            split["same_batches"] = split.get("same_batches", []) + list(ranks)
    if len(groups) > 1 and (ranks_alike := _with_same_labels(steps, [ranks[0] for ranks in groups])):
        split["same_labels"] = ranks_alike
    return split


def _mismatch(steps: list[Step], fact: str, equal_first: bool) -> PeerMismatch | None:
    """Where one checksum of two is equal among tensor-parallel peers, and the other is not."""
    for step in steps:
        for rank, report in step.reports.items():
            for peer in (peer for peer in report.peers if peer > rank and peer in step.reports):
                for own, theirs in zip(getattr(report, fact), getattr(step.reports[peer], fact)):
                    if own[0] == theirs[0] and (own[1] == theirs[1], own[2] != theirs[2]) == (equal_first, equal_first):
                        return {"step": step.number, "ranks": [rank, peer], "line": own[0]}
    return None


def _incomplete_checkpoint(saves: list[Saved], model: set[Key]) -> IncompleteCheckpoint | None:
    """Saving a part of the model is the script's right. It is a slip where the ranks share the saving out."""
    for step in sorted({save.step for save in saves}):
        own = [save for save in saves if save.step == step and (save.saved or save.copies)]
        by_rank: dict[int, set[Key]] = {}
        for save in own:
            by_rank.setdefault(save.rank, set()).update(save.saved, map(Key, save.copies))
        saved = set[Key]().union(*by_rank.values())
        everything = model.union(*(save.held for save in own))
        missing = sorted({key.name for key in everything if not {key, Key(key.name)} & saved})
        is_shared_out = len({frozenset(key.name for key in keys) for keys in by_rank.values()}) > 1
        if missing and (is_shared_out or any(set(save.saved) == set(save.held) for save in own)):
            return {"step": step, "line": own[0].line, "missing": missing}
    return None


def measure(recording: Recording, steps: list[Step]) -> Measured:
    measured: Measured = {}
    ready, optimizers = recording.of(Ready), recording.of(OptimizerSeen)
    if steps:
        measured["data"] = _data_split(steps, ready)
    if inputs := _mismatch(steps, "peer_inputs", True):
        measured["peers_inputs"] = inputs
    if masks := _mismatch(steps, "peer_masks", False):
        measured["same_dropout_masks"] = masks
    if other_masks := _mismatch(steps, "peer_masks", True):
        measured["other_dropout_masks"] = other_masks
    if stale := list(dict.fromkeys(name for optimizer in optimizers for name in optimizer.stale_masters)):
        measured["stale_master_weights"] = stale
    reached = {(setting, does) for optimizer in optimizers for setting, does in optimizer.reaches.items()}
    if idle := sorted(setting for setting, does in reached if (setting, True) not in reached):
        measured["idle_settings"] = idle
    # A script's own stages and shards have keys of their own, which its checkpoints know nothing of.
    keys = (key for record in ready for key in record.keys or ())
    model = {
        key for key in keys if not (key.part.startswith("rank") or "mesh" in key.part or key.name.startswith("stage"))
    }
    # A rank that was cut short may have been in the middle of a checkpoint.
    if recording.status is None and (checkpoint := _incomplete_checkpoint(recording.of(Saved), model)):
        measured["incomplete_checkpoint"] = checkpoint
    return measured
