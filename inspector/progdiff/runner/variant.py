"""A variant as the user writes it: `gm:k_steps=8+recompute`, or an entry in a settings file."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.protocol.task import GENERAL
from progdiff.readers import source
from progdiff.readers.literals import parse_value
from progdiff.strategies.registry import all_strategies, strategy_named

SETTINGS_VERSION = 1
#: The variant that keeps a script's own strategy.
AS_WRITTEN = "as-written"
#: Fleet 1.x's names.
_OLD_SWITCHES = {"forward_recompute": "recompute", "use_amp": "amp", "use_local_sgd": "localsgd", "use_dgc": "dgc"}
_OLD_SETTINGS = {"recompute_checkpoints": "recompute.checkpoints", "amp_loss_scaling": "amp.init_loss_scaling"}
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**18, 100_000, 16
_NESTED = (dict, list, tuple, set)
_SEPARATE_SETTINGS = re.compile(r",(?=[\w.]+=)")


@dataclass
class Variant:
    """`given` holds (the strategy it was written on, key, value, whether all variants share it)."""

    name: str
    strategies: list[str] = field(default_factory=list)
    given: list[tuple[str, str, Any, bool]] = field(default_factory=list)
    keeps_written: bool = False

    def switch_on(self, name: str) -> str:
        strategy = strategy_named(_OLD_SWITCHES.get(name, name)).name
        if strategy not in self.strategies:
            self.strategies.append(strategy)
        return strategy

    def set(self, written_on: str, key: str, value: Any, is_shared: bool = False) -> None:
        key = _OLD_SETTINGS.get(key, key)
        head, dot, rest = key.partition(".")
        switches = {
            alias: found.name for found in all_strategies().values() for alias in (found.name, *found.aliases)
        } | _OLD_SWITCHES
        if isinstance(value, dict):
            for inner, item in value.items():
                self.set(written_on, f"{key}.{inner}", item, is_shared)
        elif key in switches and value is True:
            self.switch_on(key)
        elif key in switches and value is False and switches[key] != "fuse_all_reduce_ops":
            self.strategies = [name for name in self.strategies if name != switches[key]]
        else:
            self.given.append((written_on, switches.get(head, head) + dot + rest, value, is_shared))


def parse_setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise ProgdiffError(f"the setting '{text}' is not of the form name=value")
    return key.strip(), parse_value(value.strip())


def parse_variant(text: str) -> Variant:
    variant = Variant(text)
    for part in re.split(r"\+(?!\d)", text):
        name, _, settings = part.partition(":")
        if not name:
            raise ProgdiffError(
                f"the variant '{text}' has an empty part; join strategy names with +, as in gm+recompute"
            )
        variant.keeps_written |= name == AS_WRITTEN
        owner = GENERAL if name in ("baseline", AS_WRITTEN) else variant.switch_on(name)
        for setting in filter(None, _SEPARATE_SETTINGS.split(settings)):
            variant.set(owner, *parse_setting(setting))
    return variant


def _read_document(path: str) -> Any:
    data = source.read_bytes(path)
    if len(data) > _MOST_BYTES:
        raise ProgdiffError(f"{path}: a settings file may hold at most {_MOST_BYTES:,} bytes")
    try:
        document = _parse(source.decode(data), path)
    except RecursionError:
        raise ProgdiffError(f"{path}: is nested deeper than the limit of {_DEEPEST}") from None
    except ValueError as error:  # a date that does not exist, or a number of thousands of digits
        raise ProgdiffError(f"{path}: holds a value that cannot be read: {error}") from None
    # YAML's aliases can make a short file endless, or vast.
    level, count = [document], 0
    for _ in range(_DEEPEST):
        nested = [found.values() if isinstance(found, dict) else found for found in level if isinstance(found, _NESTED)]
        count += sum(map(len, nested))
        if count > _MOST_VALUES:
            raise ProgdiffError(f"{path}: holds more than {_MOST_VALUES:,} values, once its aliases are spelled out")
        level = [item for items in nested for item in items]
    if level:
        raise ProgdiffError(f"{path}: is nested deeper than the limit of {_DEEPEST}, or an alias refers to itself")
    return document


def _parse(text: str, path: str) -> Any:
    if Path(path).suffix.lower() == ".toml":
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ProgdiffError(f"{path}: not valid TOML: {error}") from None
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ProgdiffError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None


def _table(value: Any, path: str, what: str) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise ProgdiffError(f"{path}: {what} must be a table of names and values")
    return {str(key): _plain(item, path) for key, item in (value or {}).items()}


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, dict):
        return _table(value, path, "")
    if isinstance(value, list):
        return [_plain(item, path) for item in value]
    if isinstance(value, str):
        return parse_value(value) if re.fullmatch(r"\d+e[-+]?\d+", value) else value  # YAML takes 1e4 for text
    return value if isinstance(value, (int, float, type(None))) else str(value)


def read_variants(texts: list[str], config: str | None, shared: list[str], default: str | None = None) -> list[Variant]:
    """The variants named on the command line; with none, all those in the settings file, or else the default."""
    document = _table(_read_document(config), config, "the file") if config else {}
    path = config or ""
    for key in document.keys() - {"version", "settings", "variants"}:
        raise ProgdiffError(f"{path}: {unknown_name('section', key, ['version', 'settings', 'variants'])}")
    if document.get("version", SETTINGS_VERSION) != SETTINGS_VERSION:
        raise ProgdiffError(f"{path}: version {document['version']!r} is not one that this progdiff reads; upgrade it")
    defined = _table(document.get("variants"), path, "variants")
    common = [*_table(document.get("settings"), path, "settings").items(), *map(parse_setting, shared)]
    variants = []
    for text in texts or list(defined) or filter(None, [default]):
        entry = _table(defined.get(text), path, f"the variant '{text}'")
        listed = entry.pop("strategies", None)
        has_switches = any(
            value is True and (key in _OLD_SWITCHES or key in all_strategies()) for key, value in entry.items()
        )
        spelled = "+".join(map(str, listed)) if isinstance(listed, list) else listed
        variant = parse_variant(str(spelled or ("baseline" if has_switches or listed == [] else text)))
        variant.name, own = text, variant.given
        variant.given = []
        for key, value in common:
            variant.set(GENERAL, key, value, is_shared=True)
        variant.given += own
        for key, value in entry.items():
            variant.set(GENERAL, key, value)
        variants.append(variant)
    if not variants:
        raise ProgdiffError("name at least one variant, as in `progdiff run gm gm+recompute`, or a script after --")
    return variants
