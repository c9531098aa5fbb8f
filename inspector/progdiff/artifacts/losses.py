"""The losses in a log of a Trainer, a vision suite or a plain script, and the arguments before them."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

#: An epoch, which is 0 where steps run on, and a step.
Step = tuple[int, int]
#: In place of a step, for a line that sums up an epoch.
END_OF_EPOCH = 10**12
_EPOCH = r"[Ee]poch\W{1,3}(\d{1,9})(?:/\d+)?(?![\d/])"
#: The first of these that a line with a loss has counts for the whole log.
_STEP_FORMS = tuple(
    map(
        re.compile,
        (
            r'()global_step"?[:=] ?(\d{1,12})',
            rf"{_EPOCH}\W{{1,6}}(?:(?:(?i:iter|step|batch)\w*\W{{1,8}})?(\d{{1,12}})|Avg\])",
            r"()(?i:step|iter)\w{0,6}\W{1,3}(\d{1,12})",
            rf"{_EPOCH}()",
        ),
    )
)
_VALUE = r'"?[:= ] ?(?:(?<=md5: )|(?<=md5": )"|(?=[-+]?(?:\.?\d|(?i:nan|inf))))([^\s,"}\]]{1,40})'
#: It leaves out the start of a name such as CELoss, and is ten times as fast for that.
_LOSS = re.compile(rf"oss\w{{0,40}}{_VALUE}")
_NAMED = re.compile(rf"(?<![\w.])(\w{{0,40}}[Ll]oss\w{{0,40}}|learning_rate|lr){_VALUE}")
_NO_TRAINING_LOSS = re.compile(r"eval_loss|test_loss|train_runtime|\[E(?:val|VAL)\]|scale_loss")
_ARGUMENT = re.compile(r"DEBUG\] - (\w[\w ]{0,80}?) *: (.*)")
#: `paddle.Model.fit` gives each epoch a line of its own.
_FIT_EPOCH = re.compile(r"^[ \t]*Epoch (\d{1,9})/\d+[ \t]*$", re.MULTILINE)
_FIT_STEP = re.compile(r"^[ \t\x08]*(step +\d[^\n]{0,200}? - loss: [^\n]{1,999}? - )", re.MULTILINE)
_LINES_TRIED, _LONGEST_LINE = 50, 2000


class Logged(NamedTuple):
    #: As they are written.
    losses: list[str]
    line: str

    @property
    def by_name(self) -> dict[str, str]:
        return dict(_NAMED.findall(self.line))


@dataclass
class LossLog:
    steps: dict[Step, Logged] = field(default_factory=dict)
    has_epochs: bool = False
    arguments: dict[str, str] = field(default_factory=dict)
    #: How often its steps went back, as when the launcher added to it.
    restarts: int = 0

    def name_of(self, step: Step) -> str:
        if step[1] == END_OF_EPOCH:
            return f"the end of epoch {step[0]}"
        return f"epoch {step[0]}, step {step[1]}" if self.has_epochs else f"step {step[1]}"


def _step_form(lines: list[str]) -> re.Pattern[str] | None:
    with_losses = (line for line in lines if _NAMED.search(line) and _LOSS.search(line))
    tried = [line for _, line in zip(range(_LINES_TRIED), with_losses)]
    return next((form for form in _STEP_FORMS if any(map(form.search, tried))), None)


def _whole_lines(text: str) -> list[str]:
    """Those that may have a loss. A last line that was cut off has fewer fields than the one before it."""
    lines = [line[-_LONGEST_LINE:] for line in text.split("\n") if "oss" in line]
    is_open = len(lines) > 1 and text.endswith(lines[-1])
    return lines[:-1] if is_open and len(lines[-1].split()) < len(lines[-2].split()) else lines


def _lines_of_fit(text: str) -> list[str]:
    """Each with its epoch, and without the steps of the evaluation that follows it."""
    _, *parts = _FIT_EPOCH.split(text) if "Epoch " in text else [text]
    return [
        f"Epoch {epoch} {step}"
        for epoch, body in zip(parts[::2], parts[1::2])
        for step in _FIT_STEP.findall(body.partition("Eval begin")[0])
    ]


def read(text: str) -> LossLog | None:
    lines = _lines_of_fit(text) or _whole_lines(text)
    if (form := _step_form(lines)) is None:
        return None
    log = LossLog(has_epochs=form.pattern.startswith(_EPOCH))
    steps, last = log.steps, (-1, -1)
    for line in lines:
        found, losses = form.search(line), _LOSS.findall(line)
        if not (found and losses) or (("_loss" in line or "[E" in line) and _NO_TRAINING_LOSS.search(line)):
            continue
        step = int(found[1] or 0), int(found[2] or END_OF_EPOCH)
        if step < last:
            log.restarts += 1
            while steps and next(reversed(steps)) >= step:
                steps.popitem()
        steps[step], last = Logged(losses, line), step
    log.arguments = {
        name: value.strip() for name, value in _ARGUMENT.findall(text, 0, text.rfind("DEBUG] - ") + _LONGEST_LINE)
    }
    return log if steps else None
