"""A job that was started some other way: its verdict and its log. It can only be watched."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import foreign, jobs
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.state import JobBrief
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.model.job_summary import is_foreign_id
from clusterconsole.console.tui.dialogs.ranks import StacksDialog
from clusterconsole.console.tui.screens.job import EXPLAIN_HANG_EVERY_S, STACKS, JobScreen
from clusterconsole.console.tui.screens.log import LogScreen
from clusterconsole.widgets.base import units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line
from clusterconsole.widgets.base.panes import Deck, Pane
from clusterconsole.widgets.job.verdict import cause_note, evidence_lines, summary_line


def screen_of_job(job_id: str, node: str | None = None) -> LogScreen:
    """Make the screen that shows a job, whoever started it."""
    return ForeignJobScreen(job_id) if is_foreign_id(job_id) else JobScreen(job_id, node)


class ForeignJobScreen(LogScreen):
    NAME = "foreign_job"
    ABOUT = "A job that was started some other way, or by another user. Watching it never signals or pauses it."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("S", "stacks", "stacks", id="job.stacks", tooltip="Where each rank is in its code"),
    ]

    def __init__(self, job_id: str) -> None:
        super().__init__()
        self.job_id = job_id
        self._job: JobBrief | None = None
        self._is_listed: bool | None = None
        self._headline = TextView(wraps=False, classes="headline")
        self._reasons = TextView([[("Asking its nodes…", "dim")]], scrolls=True, id="reasons")
        self._verdict_pane = Pane("Verdict", self._reasons, id="verdict")
        self._deck = Deck(self.training, self.logs)
        self._no_log = TextView(id="no-log")
        self._no_log.display = False

    @property
    def log_name(self) -> str:
        return self.job_id

    @property
    def subject(self) -> str:
        return self._job.name if self._job else self.job_id

    def compose_body(self) -> ComposeResult:
        """Yield the headline, the verdict, the curves and the log."""
        yield self._headline
        yield self._verdict_pane
        yield self._deck
        yield self._no_log

    def on_mount(self) -> None:
        self.attempt("follow the job", self._follow)

    def update_view(self) -> None:
        """Draw the headline, and judge the job anew when it ends."""
        super().update_view()
        job = next((job for job in self.fleet.jobs if job.id == self.job_id), None)
        is_listed = bool(job and not job.state.ended)
        if is_listed != self._is_listed:
            self._is_listed = is_listed
            self.attempt("explain the job", self._keep_explaining, group="explain")
        if job and not self._job:
            self.logs.nodes = job.nodes
        self._job = job or self._job
        self._headline.show([[("Jobs › ", "dim"), *self._about(), *self.under_way(STACKS)]])

    def possible_actions(self) -> Mapping[str, object]:
        """Without a log, the verdict is all that there is to see."""
        return dict.fromkeys(self.LOG_ACTIONS | {"pane"}, self._deck.display)

    def action_stacks(self) -> None:
        async def show() -> None:
            while await self.ask(StacksDialog(self.job_id, await self.backend.call(jobs.stacks, self.job_id))):
                pass

        self.attempt_once(STACKS, show)

    def _about(self) -> Line:
        if not (job := self._job):
            return [(self.job_id, "bold")]
        facts = [job.owner or units.UNKNOWN, job.id, fold(job.nodes)]
        if self._is_listed:
            facts.append(units.duration(time.time() - job.created_at))
            if job.gpus:
                facts.append(f"{counted(job.gpu_count, 'GPU')} at {units.percent(self.fleet.utilization_pct(job))}")
        return [(job.name, "bold"), ("   " + " · ".join(facts), "dim")]

    async def _follow(self) -> None:
        try:
            await self.read(self.backend.batches(foreign.logs, self.job_id, follow=True, lines=jobs.ALL_LINES))
        except ClusterConsoleError as error:
            self._deck.display = False
            self._no_log.display = True
            self._no_log.show([[(f"No log: {error.message}.", "dim")]])
            self._verdict_pane.focus_inside()
            self.refresh_bindings()

    async def _keep_explaining(self) -> None:
        while True:
            try:
                verdict = await self.backend.call(jobs.why, self.job_id)
            except ClusterConsoleError as error:
                self._reasons.show([[(error.message if self._is_listed else "Its processes are gone.", "warn")]])
                return
            self._verdict_pane.annotate(cause_note(verdict))
            self._reasons.show([summary_line(verdict), *evidence_lines(verdict)])
            if not self._is_listed:
                return
            await asyncio.sleep(EXPLAIN_HANG_EVERY_S)
