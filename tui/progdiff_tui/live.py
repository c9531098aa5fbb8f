"""The screen that shows a run as it trains."""

from typing import Any

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Footer

from progdiff.ir.job import Job
from progdiff.ir.run import RunRecord
from progdiff_tui import keys
from progdiff_tui.views.runtime import Runtime

_REDRAW_SECONDS = 0.2
_KEYS = (keys.Key("q,ctrl+c", "q", "app.quit", "Stop the run", "stop the run"),)


class Live(Screen[None]):
    BINDINGS = [*keys.bindings(_KEYS)]

    def __init__(self) -> None:
        super().__init__()
        self.runs: dict[str, RunRecord] = {}
        self.status, self._is_stale = "Starting Paddle…", True

    def compose(self) -> ComposeResult:
        yield Runtime()
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.set_interval(_REDRAW_SECONDS, self._redraw)

    def take(self, variant: str, event: dict[str, Any]) -> None:
        self._is_stale = True
        if event["kind"] == "published":
            self.runs[variant] = event["record"]
        elif event["kind"] == "ready":
            self.runs.setdefault(variant, RunRecord(ranks=[]) | event["setting"])
        elif event["kind"] == "other model":
            self.runs[variant]["ranks"] = [own for own in self.runs[variant]["ranks"] if own["rank"] != event["rank"]]
        elif event["kind"] == "step":
            ranks = self.runs[variant]["ranks"]
            if not any(rank["rank"] == event["rank"] for rank in ranks):
                ranks.append({"rank": event["rank"], "loss": [], "step_seconds": [], "is_update": []})
            own = next(rank for rank in ranks if rank["rank"] == event["rank"])
            own["loss"] += [event["loss"]] if "loss" in event else []
            own["step_seconds"] += [event["seconds"]] if "seconds" in event else []
            own["is_update"].append(event.get("is_update", True))
            self.status = f"{variant}: step {event['step']}"
        elif event["kind"] in ("started", "comparing"):
            self.status = f"{variant}: {'building' if event['kind'] == 'started' else 'comparing with one card'}…"

    def _redraw(self) -> None:
        if self._is_stale:
            self._is_stale = False
            self.query_one(Runtime).show_jobs(
                [Job([], name, run) for name, run in self.runs.items()], status=self.status
            )
