"""One job: its state, its whole run, the verdict, its ranks, its curves and its log."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import fleet, jobs, reports
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.diagnosis.stragglers import Pace, pace
from clusterconsole.backends.diagnosis.verdict import Verdict
from clusterconsole.backends.fleet.state import JobBrief
from clusterconsole.backends.health.result import NodeHealth
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.model.job_report import JobReport, LastMinutes
from clusterconsole.backends.model.job_status import JobState, JobStatus
from clusterconsole.console.tui.dialogs.ranks import RanksDialog, StacksDialog
from clusterconsole.console.tui.screens.base import Activity
from clusterconsole.console.tui.screens.job_actions import RELAUNCH, relaunch_job, stop_job
from clusterconsole.console.tui.screens.log import LogScreen
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.chart import Charts
from clusterconsole.widgets.base.chrome import key_name
from clusterconsole.widgets.base.ink import Line
from clusterconsole.widgets.base.panes import Deck, Pane
from clusterconsole.widgets.job.plot import last_minutes_charts, metrics_line
from clusterconsole.widgets.job.ranks import RanksPane
from clusterconsole.widgets.job.run import RunBar
from clusterconsole.widgets.job.verdict import (
    cause_note,
    evidence_lines,
    is_stopping,
    job_headline,
    job_warnings,
    last_minutes_line,
    last_minutes_title,
    summary_line,
)
from clusterconsole.widgets.logs.pane import Showing

LOOK_AGAIN_S = 1.0
REST_FACTOR = 20
# A long recording costs its node more to read, and changes less: it is read about this often in its own length.
RUN_READINGS = 120
MIN_RUN_REST_S, MAX_RUN_REST_S = 2.0, 30.0
EXPLAIN_HANG_EVERY_S = 30.0

STACKS = Activity("collect the stacks", "collecting stacks")


class JobScreen(LogScreen):
    NAME = "job"
    ABOUT = (
        "One job, live. The log follows its end until you move up. The folded view shows a line that many ranks wrote "
        "once, as ×N. Leaving this screen, or the console, never stops the job."
    )
    CHANGES = frozenset({"stop", "relaunch"})
    KEY_ORDER = ("job.relaunch", "job.stop", "job.why", *LogScreen.KEY_ORDER, "job.ranks", "job.stacks")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("K", "stop", "stop", id="job.stop", tooltip="Stop the job on every node"),
        Binding("R", "relaunch", "relaunch", id="job.relaunch", tooltip="Relaunch, with a spare for a blamed node"),
        Binding("L", "launch_form", "launch anew", id="job.launch_form", tooltip="Open this job in the launch form"),
        Binding("W", "why", "why", id="job.why", tooltip="The whole verdict"),
        Binding("number_sign", "ranks", "ranks", id="job.ranks", tooltip="Every rank, with its DDP data"),
        Binding("S", "stacks", "stacks", id="job.stacks", tooltip="Where each rank is in its code"),
        Binding("H", "history", "Read a long log from its very start", show=False, id="job.history"),
        Binding("A", "attempt", "attempt", id="job.attempt", tooltip="An earlier attempt of this job"),
    ]

    def __init__(self, job_id: str, node: str | None = None) -> None:
        """With `node`, the log starts as that node's."""
        super().__init__()
        self.job_id = job_id
        self.job: JobStatus | None = None
        self.verdict: Verdict | None = None
        self._first_node = node
        self._latest_attempt = 0
        # The one that was asked for. `job` is None until its nodes answer.
        self._earlier_attempt: int | None = None
        self._whole = False
        self._listed: JobBrief | None = None
        self._explained: tuple[JobState, float] | None = None
        self._warnings: list[Line] = []
        self._pace: Pace | None = None
        self._last_minutes: LastMinutes | None = None
        self._report: JobReport | None = None
        self._run = RunBar()
        self._before = Charts(id="before")
        self._before.display = False
        self._headline = TextView(wraps=False, classes="headline")
        self._reasons = TextView(scrolls=True, id="reasons")
        self._verdict_pane = Pane("Verdict", self._reasons, self._before, id="verdict")
        self._verdict_pane.display = False
        self._ranks = RanksPane()

    @property
    def log_name(self) -> str:
        return f"{self.job.name}-{self.job_id}" if self.job else self.job_id

    @property
    def subject(self) -> str:
        return self.job.name if self.job else self.job_id

    def compose_body(self) -> ComposeResult:
        """Yield the headline, the run, the verdict, the ranks, the curves and the log."""
        yield self._headline
        yield self._run
        yield self._verdict_pane
        yield Deck(self._ranks, self.training, self.logs)

    def on_mount(self) -> None:
        self._follow(None)
        self.attempt("read the job's warnings", self._keep_warnings)
        self.attempt("read the job's recording", self._keep_run)

    def update_view(self) -> None:
        """Draw all but the log, which keeps its own pace."""
        super().update_view()
        if not (job := self.job):
            note = ("   asking its nodes…", "dim") if self.is_working("follow") else ("   could not be read", "fail")
            self._headline.show([[("Jobs › ", "dim"), (self.job_id, "bold"), note]])
            return
        self._show_headline(job)
        self._ranks.show(job, self.verdict, self.fleet, self._pace)
        self._show_run()
        self._show_verdict()
        if self.is_active:
            self.look_at(self._ranks.table.visible_keys)
        self.set_class(self.size.height >= 40 and len(job.node_jobs) > 4, "-tall")
        self.set_class(len(job.node_jobs) > 6, "-many-nodes")

    def possible_actions(self) -> Mapping[str, object]:
        """An ended job can still be stopped while something of it may be alive."""
        job = self.job
        in_doubt = job and any(node_job.survivors or node_job.error for node_job in job.node_jobs)
        return {
            "stop": job and (not job.state.ended or in_doubt),
            "stacks": job and not job.state.ended,
            "relaunch": job and job.state.ended and job.attempt == self._latest_attempt,
            "why": job and self._verdict_pane.display,
            "ranks": job,
            "attempt": self._latest_attempt,
        }

    def on_table_chosen(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        if self._ranks.has_focus_within:
            self.show_log(Showing.NODE, node=self._ranks.table.current)
        else:
            super().action_open()

    def action_view(self, by: int) -> None:
        """The views of one node and of one rank are of whoever is under the cursor, or else of the culprit."""
        logs, row = self.logs, self.logs.lines.current
        node, rank = None, None
        if self._ranks.has_focus_within:
            self.show_log(Showing.RANK, node=self._ranks.table.current, rank=self._ranks.current_rank)
            return
        if logs.showing in (Showing.FOLDED, Showing.ALL, Showing.ERRORS):
            if row and not logs.lines.following:
                node, rank = row.source.node, row.source.rank
            elif self.verdict:
                node, rank = self.verdict.node, self.verdict.rank
        self.show_log(logs.choices[(logs.choices.index(logs.showing) + by) % len(logs.choices)], node=node, rank=rank)

    def action_stop(self) -> None:
        self.attempt("stop the job", lambda: stop_job(self, self.job_id))

    def action_relaunch(self) -> None:
        async def relaunch() -> None:
            if await relaunch_job(self, self.job_id) and self.is_attached:
                self._follow(None)

        self.attempt_once(RELAUNCH, relaunch)

    def action_launch_form(self) -> None:
        self.attempt("open the job in the form", lambda: self.console_app.open_in_launch_form(self.job_id))

    def action_why(self) -> None:
        self.set_focus(self._reasons)
        self.action_zoom()

    def action_zoom(self) -> None:
        if self.maximized is self._verdict_pane:
            self.set_focus(self.logs.lines)
        super().action_zoom()

    def action_ranks(self) -> None:
        async def show() -> None:
            assert self.job
            job = self.job
            compared = await asyncio.to_thread(pace, job)
            rank = await self.ask(RanksDialog(job, compared, self.verdict))
            if rank is not None:
                self.show_log(Showing.RANK, rank=rank)

        self.attempt("show the ranks", show)

    def action_stacks(self) -> None:
        async def show() -> None:
            while job := self.job:
                groups = await self.backend.call(jobs.stacks, self.job_id)
                if not await self.ask(StacksDialog(job.name, groups)):
                    return

        self.attempt_once(STACKS, show)

    def action_history(self) -> None:
        self._whole = True
        self._follow(self._earlier_attempt)

    def action_attempt(self) -> None:
        shown = self._latest_attempt if self._earlier_attempt is None else self._earlier_attempt
        self._follow(shown - 1 if shown else None)

    def _follow(self, attempt: int | None) -> None:
        """Follow one attempt. None is the latest, and then each later one, whoever starts it."""

        async def follow() -> None:
            while True:
                self.job = self.verdict = self._explained = None
                self.workers.cancel_group(self, "explain")
                batches = self.backend.batches(jobs.follow, self.job_id, attempt=attempt, recent=not self._whole)
                await self.read(batches, self._take_status)
                if attempt is not None:
                    return
                while not await self._goes_on():
                    await asyncio.sleep(LOOK_AGAIN_S)

        self._earlier_attempt = attempt
        self.attempt("follow the job", follow, group="follow")

    async def _keep_warnings(self) -> None:
        read: JobStatus | None = None
        while True:
            began = time.monotonic()
            job = self.job
            if job is not read:
                self._pace = await asyncio.to_thread(pace, job, self._healths_of_slow_nodes()) if job else None
                self._warnings = await asyncio.to_thread(job_warnings, job, self._pace) if job and self._pace else []
                read = job
            await asyncio.sleep(max(LOOK_AGAIN_S, REST_FACTOR * (time.monotonic() - began)))

    def _healths_of_slow_nodes(self) -> dict[str, NodeHealth]:
        """They tell whether a slow rank's GPU is throttled."""
        slow = {rank.node for rank in self._pace.slow_ranks} if self._pace else set()
        nodes = (self.fleet.nodes[name] for name in slow if name in self.fleet.nodes)
        return {node.name: node.health for node in nodes if node.health}

    async def _keep_run(self) -> None:
        """While an earlier attempt is shown, the run stays as it was last read."""
        ended: JobStatus | None = None
        while True:
            job, rest_s = self.job, LOOK_AGAIN_S / 5
            if job and job is not ended and self._earlier_attempt is None and self.is_in_view:
                # The log and the status say what is wrong with a node, and this is asked again.
                with contextlib.suppress(ClusterConsoleError):
                    self._report = await self.backend.call(reports.overview, job)
                    ended = job if job.state.ended else None
                    self.show_training()
                    self.refresh_view()
                rest_s = min(MAX_RUN_REST_S, max(MIN_RUN_REST_S, (time.time() - job.started_at) / RUN_READINGS))
            # An end or a new attempt is shown at once.
            due_at = time.monotonic() + rest_s
            while time.monotonic() < due_at and _stage(self.job) == _stage(job):
                await asyncio.sleep(LOOK_AGAIN_S / 5)

    async def _update_list(self) -> None:
        """Refresh the list of jobs, which left to itself is some seconds behind."""
        if self.job and not any((job.id, job.state) == (self.job_id, self.job.state) for job in self.fleet.jobs):
            await self.backend.call(fleet.refresh_jobs)

    async def _goes_on(self) -> bool:
        """Whether the job has changed since it ended. The list of jobs is the cue, and the nodes have the last word."""
        listed = next((job for job in self.fleet.jobs if job.id == self.job_id), None)
        if not self.job or not listed or listed == self._listed:
            return False
        self._listed = listed
        now = await self.backend.call(jobs.status, self.job_id)
        return (now.attempt, now.state) != (self.job.attempt, self.job.state)

    def _take_status(self, job: JobStatus) -> None:
        before, self.job = self.job, job
        self._latest_attempt = max(self._latest_attempt, job.attempt)
        if not before or before.attempt != job.attempt:
            self.verdict = self._explained = None
            self.logs.nodes = job.nodes
            self.logs.ranks = [rank.rank for node_job in job.node_jobs for rank in node_job.ranks]
            if self._first_node:
                self.logs.choose(Showing.NODE, node=self._first_node)
                self._first_node = None
        if not before or before.state is not job.state:
            self.attempt("list the jobs", self._update_list, group="list")
        if job.state in (JobState.FAILED, JobState.UNKNOWN) or job.is_stalled or job.diverged:
            self._explain(job)
        else:
            self.workers.cancel_group(self, "explain")
            self.verdict = self._explained = None
        if not before or _endings(before) != _endings(job) or job.state.ended:
            self.refresh_view()
            self.refresh_bindings()

    def _explain(self, job: JobStatus) -> None:
        state, at = self._explained or (None, 0.0)
        if state is job.state and (job.state.ended or time.monotonic() - at < EXPLAIN_HANG_EVERY_S):
            return
        self._explained = job.state, time.monotonic()

        async def explain() -> None:
            self.verdict = await self.backend.call(jobs.why, job.id, job.attempt)
            self.refresh_view()
            self.refresh_bindings()
            self._last_minutes = await self.backend.call(reports.last_minutes, self.verdict, job)
            self._before.show(last_minutes_charts(self._last_minutes) if self._last_minutes else ())
            self.refresh_view()

        self.attempt("explain the job", explain, group="explain")

    def show_training(self) -> None:
        """Draw the curves, and on a small screen their newest values in the headline."""
        self.recorded_run = self._report if self._earlier_attempt is None else None
        super().show_training()
        if self.job:
            self._show_run()
        if self.job and self.is_compact:
            self._show_headline(self.job)

    def _show_run(self) -> None:
        step = self.metrics.latest.step if self._earlier_attempt is None else None
        self._run.show(self._report, brief=self.is_compact, logged_step=step)

    def _show_headline(self, job: JobStatus) -> None:
        note = list(self.under_way(RELAUNCH, STACKS))
        if is_stopping(job) and self.check_action("stop", ()):
            note += [(f"   {self._key('job.stop', 'K')}", "accent bold"), (" kills it now", "accent")]
        headline = job_headline(job, time.time(), note, brief=self.is_compact)
        progress = metrics_line(self.metrics.latest) if self.is_compact and not self.verdict else []
        self._headline.show([headline, progress] if progress else [headline])

    def _show_verdict(self) -> None:
        verdict, pane = self.verdict, self._verdict_pane
        lines: list[Line] = []
        last = self._last_minutes
        if not (verdict and last and last.attempt == verdict.attempt + 1):
            last = None
        if verdict:
            brief = self.is_compact and not pane.is_maximized
            lines = [summary_line(verdict), *([] if brief else evidence_lines(verdict))]
            if last and not brief and not pane.is_maximized:
                lines.append(last_minutes_line(last, self.size.width - 6, self._key("job.why", "W")))
            lines += self._offer(verdict)
        elif self.is_working("explain"):
            lines = [[("Reading the logs and checking the nodes…", "dim")]]
        lines += self._warnings
        if last and pane.is_maximized:
            lines += [[], last_minutes_title(last)]
        self._before.display = bool(last and pane.is_maximized)
        pane.set_class(self._before.display, "-charts")
        if not lines and pane.has_focus_within:
            self.minimize()
            self.set_focus(self.logs.lines)
        pane.display = bool(lines)
        pane.title = "Warnings" if self._warnings == lines else "Verdict"
        pane.annotate(cause_note(verdict) if verdict else ())
        self._reasons.show(lines)

    def _offer(self, verdict: Verdict) -> Sequence[Line]:
        if verdict.state is JobState.RUNNING:
            key, what = self._key("job.stacks", "S"), "see each rank's stack"
        elif (verdict.restartable or verdict.blamed_nodes) and self.check_action("relaunch", ()):
            key, blamed = self._key("job.relaunch", "R"), fold(verdict.blamed_nodes)
            what = f"exclude {blamed} and relaunch on a spare" if blamed else "relaunch"
        else:
            return []
        label = f"{key} ".ljust(2 if self.is_compact else 10)
        return [[(f"  {label}", "accent bold"), (what, "accent")]]

    def _key(self, binding_id: str, default: str) -> str:
        return key_name(self.console_app.keymap.get(binding_id, default).partition(",")[0])


def _stage(job: JobStatus | None) -> tuple[int, JobState] | None:
    return (job.attempt, job.state) if job else None


def _endings(job: JobStatus) -> list[object]:
    return [node_job.ending for node_job in job.node_jobs]
