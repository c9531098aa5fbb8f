"""A variant as the user writes it: `gm:k_steps=8+recompute`, or an entry in a settings file."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.protocol.task import GENERAL
from progdiff.readers.literals import parse_value
from progdiff.readers.settings_file import read_document
from progdiff.strategies.registry import all_strategies, strategy_named

SETTINGS_VERSION = 1
#: The variant that keeps a script's own strategy.
AS_WRITTEN = "as-written"
#: Fleet 1.x's names.
_OLD_SWITCHES = {"forward_recompute": "recompute", "use_amp": "amp", "use_local_sgd": "localsgd", "use_dgc": "dgc"}
_OLD_SETTINGS = {"recompute_checkpoints": "recompute.checkpoints", "amp_loss_scaling": "amp.init_loss_scaling"}
_SECTIONS = {"version", "settings", "variants", "switches"}
Switches = dict[str, list[str]]
_SEPARATE_SETTINGS = re.compile(r",(?=[\w.]+=)")


@dataclass
class Variant:
    """`given` holds (the strategy it was written on, key, value, whether all variants share it)."""

    name: str
    strategies: list[str] = field(default_factory=list)
    given: list[tuple[str, str, Any, bool]] = field(default_factory=list)
    keeps_written: bool = False
    #: The script's own arguments that it adds, by the name of their switch.
    switches: dict[str, list[str]] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        return [word for words in self.switches.values() for word in words]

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


def parse_variant(text: str, switches: Switches) -> Variant:
    variant, parts = Variant(text), re.split(r"\+(?!\d)", text)
    variant.switches = {part: switches[part] for part in parts if part in switches}
    variant.keeps_written = set(parts) <= switches.keys()
    for part in (part for part in parts if part not in switches):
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


def _read_settings(path: str | None) -> dict[str, Any]:
    document = _table(read_document(path), path, "the file") if path else {}
    for key in document.keys() - _SECTIONS:
        raise ProgdiffError(f"{path}: {unknown_name('section', key, _SECTIONS)}")
    if document.get("version", SETTINGS_VERSION) != SETTINGS_VERSION:
        raise ProgdiffError(f"{path}: version {document['version']!r} is not one that this progdiff reads; upgrade it")
    return document


def read_switches(config: str | None, given: Sequence[str]) -> Switches:
    """Those of the settings file, and then of the command line."""
    texts = _table(_read_settings(config).get("switches"), config or "", "switches")
    for text in given:
        name, equals, texts[text.partition("=")[0]] = text.partition("=")
        if not equals:
            raise ProgdiffError(f"the switch '{name}' is not of the form NAME='ARGUMENTS'")
    switches = {}
    for name, words in texts.items():
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name) or name in ("baseline", AS_WRITTEN):
            raise ProgdiffError(f"'{name}' cannot be a switch's name; use letters, digits, - and _, as in tp2")
        try:
            switches[name] = (
                [str(word) for word in words if word is not None]
                if isinstance(words, list)
                else shlex.split("" if words is None else str(words))
            )
        except ValueError as error:
            raise ProgdiffError(f"the switch '{name}' cannot be split into arguments: {str(error).lower()}") from None
    return switches


def read_variants(
    texts: list[str], config: str | None, shared: list[str], default: str | None = None, switch: Sequence[str] = ()
) -> list[Variant]:
    """The variants named on the command line. With none: the settings file's, or the default and each switch."""
    document, path, switches = _read_settings(config), config or "", read_switches(config, switch)
    defined = _table(document.get("variants"), path, "variants")
    common = [*_table(document.get("settings"), path, "settings").items(), *map(parse_setting, shared)]
    variants = []
    for text in texts or list(defined) or ([default, *switches] if default else []):
        entry = _table(defined.get(text), path, f"the variant '{text}'")
        listed = entry.pop("strategies", None)
        has_switches = any(
            value is True and (key in _OLD_SWITCHES or key in all_strategies()) for key, value in entry.items()
        )
        spelled = "+".join(map(str, listed)) if isinstance(listed, list) else listed
        variant = parse_variant(str(spelled or ("baseline" if has_switches or listed == [] else text)), switches)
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
