"""All that one start of a script recorded."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from progdiff.recording import compared, records
from progdiff.recording.experiments import Experiment
from progdiff.recording.records import Checksummed, Facts, Key, OtherModel, Ready, Record, Step

KINDS: dict[str, type[Record]] = {
    kind.kind: kind
    for module in (records, compared)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Record) and "kind" in vars(kind)
}
Kind = TypeVar("Kind", bound=Record)


def as_plain(record: Record) -> dict[str, Any]:
    """For JSON. What has its default is left out."""
    return {"kind": record.kind, **plain_fields(record)}


def plain_fields(instance: Any) -> dict[str, Any]:
    defaults = {
        own.name: own.default_factory() if callable(own.default_factory) else own.default for own in fields(instance)
    }
    return {name: value for name, value in vars(instance).items() if value != defaults[name] or name == "rank"}


def from_plain(plain: dict[str, Any]) -> Record:
    import msgspec  # a worker only writes, and has none

    return msgspec.convert(plain, KINDS[plain["kind"]])


@dataclass
class Recording:
    experiment: Experiment = field(default_factory=Experiment)
    #: How it failed, if it did, and why.
    status: str | None = None
    reason: str | None = None
    records: list[Record] = field(default_factory=list)
    _keys: dict[int, list[Key]] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        if isinstance(record, OtherModel):
            self.records = [
                old for old in self.records if old.rank != record.rank or not isinstance(old, (Ready, Step))
            ]
        if isinstance(record, Checksummed):  # all steps share one list, so a parameter costs little in each
            record.keys = self._keys[record.rank] = (
                self._keys.get(record.rank, []) if record.keys is None else record.keys
            )
        self.records.append(record)

    def of(self, kind: type[Kind]) -> list[Kind]:
        """By rank, and each rank's in the order in which it wrote them."""
        return sorted((record for record in self.records if isinstance(record, kind)), key=lambda record: record.rank)

    @property
    def facts(self) -> Facts:
        merged, told = Facts(), self.of(Facts)
        for facts in sorted(told, key=lambda facts: -facts.rank):
            vars(merged).update({name: value for name, value in plain_fields(facts).items() if type(value) is not list})
        for name, gathered in vars(merged).items():
            if type(gathered) is list:
                gathered += {repr(item): item for facts in told for item in getattr(facts, name)}.values()
        return merged
