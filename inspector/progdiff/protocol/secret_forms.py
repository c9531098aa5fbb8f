"""How a password or a token is told from a harmless value: by its name, by its shape, or by both."""

import re
from collections.abc import Iterator

#: Whatever has one of these in its name is a secret, also inside a longer word, as in PGPASSWORD.
_SURELY = re.compile(r"secret(?!ar)|passw(or)?d|passphrase|credential|sshpass|authorization")
_SURE_LAST_WORDS = {"pass", "pw", "pwd", "auth", "cookie", "pat", "ak", "sk", "dsn", "webhook", "jwt", "bearer", "sas"}
#: These are also the words for a vocabulary's tokens and a dictionary's keys.
_AMBIGUOUS = re.compile(r"(\w*?)(token|key|sig|signature)")
_OF_ACCOUNTS = {"", "api", "access", "auth", "private", "account", "app", "client", "session", "refresh", "license"}
_OF_ACCOUNTS |= {"signing", "encryption", "hf", "hub", "wandb", "github", "gh", "gitlab", "bot", "ssh", "bearer", "sas"}
_OF_DATA = {"eos", "bos", "pad", "unk", "mask", "sep", "cls", "start", "end", "stop", "special", "per", "max"}
#: A name that ends so says where a secret is, or something about it.
_ABOUT = {"file", "path", "dir", "name", "type", "sock", "length", "size", "mode", "env", "helper", "store", "ids"}
_ABOUT |= {"error", "exception", "warning"}
_NO_SECRET = re.compile(r"true|false|yes|no|on|off|none|null|\d{0,3}|\*+|\$\{?\w+\}?", re.IGNORECASE)
_WORD = r"(?:[A-Z]?[a-z]{1,14}\d{0,2}|[A-Z]{1,5}\d{0,2}|\d{1,6})"
_PLAIN_WORDS = re.compile(rf"[<\[{{(|/_]*{_WORD}(?:[-_.,:/@ ]+{_WORD})*[>\]}})|,_]*|[^A-Za-z0-9]+")
_SHAPES = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|://([\w-]{20,})@"
    r"|\b(?:[Bb]earer|Basic|[Tt]oken) ((?=[\w.+/=-]*[\d=_])[\w.+/=-]{8,})"
    r"|/(?:services/T\w+/B\w+|webhooks/\d+|bot/v2/hook)/([\w-]{16,})|/bot(\d{6,}:[\w-]{20,})"
    r"|\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[opsur]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|LTAI\w{12,}|bce-v3/[\w/-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
    r"|PRIVATE KEY-----((?:\\n|[\s\w+/=]){16,})"
    r"|\blogin \S+\s+password (\S+)"
)
#: `name=value` and `name: value`, with or without quotes. It looks ahead, so that one inside another is found too.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=([\w.-]{2,80})\\?["']?[ \t]*[=:][ \t]*(?:"([^"\n]{1,999})"|'([^'\n]{1,999})'|"""
    r"""\\?["']?(?:Bearer |Basic |[Tt]oken )?([^\s&,;"'\\]{1,999})))"""
)
#: Loggers colour their lines, and the codes stand right beside a name or a value.
COLOUR = re.compile(r"\x1b\[[\d;]*m")
#: Text without any of these holds none of the above. Looking for them is many times faster.
_HINTS = re.compile(
    r"://|key|tok|pass|secret|pw|auth|cred|bearer|basic|cookie|sig|dsn|hook|jwt|hf_|sk-|gh._|pat|xox|ia|ai|bce|eyj"
)


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def looks_random(value: str) -> bool:
    """As a generated token does, and no word, number or path."""
    longest = max(re.findall(r"[A-Za-z0-9]+", value), key=len, default="")
    switches = len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", longest))
    return len(longest) >= 20 and switches >= 4 and re.fullmatch(r"[\w+=-][\w+/=.-]*", value) is not None


def is_secret(name: str, value: str) -> bool:
    words = _words_of(name)
    if not words or name in ("PWD", "OLDPWD") or words[-1] in _ABOUT or _NO_SECRET.fullmatch(value):
        return False
    if value.startswith(("/", "~/", "./")) and re.search(r"\.\w{2,5}$", value):  # it is the file that holds one
        return False
    if _SURELY.search("".join(words)):
        return True
    is_plain = _PLAIN_WORDS.fullmatch(value) is not None
    if words[-1] in _SURE_LAST_WORDS:
        return words[-1] != "pass" or not is_plain or len(value) > 8  # a compiler has passes too
    for at, word in enumerate(words):
        if found := _AMBIGUOUS.fullmatch(word):
            owner = found[1] or "".join(words[at - 1 : at])
            if words[at + 1 :] in ([], ["id"]) and owner in _OF_ACCOUNTS and (owner or word == "token"):
                return not value.isdecimal() or len(value) > 6
            if owner not in _OF_DATA and not is_plain and len(value) >= 8 and not re.fullmatch(r"[-+\d.e]+", value):
                return True
    return False


def secrets_in_text(text: str) -> Iterator[tuple[str, str]]:
    """Each with its name, if it has one."""
    if not _HINTS.search(text.lower()):
        return
    text = COLOUR.sub("", text)
    for name, *values in _ASSIGNMENT.findall(text):
        if is_secret(name, value := "".join(values)):
            yield value, name
    for groups in _SHAPES.findall(text):
        yield "".join(groups), ""
