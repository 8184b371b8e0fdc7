"""The list of jobs, with the verdict and the run of the one under the cursor."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import reports
from clusterconsole.backends.api.jobs import status, why
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.state import JobBrief
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.logs.metrics import Metrics
from clusterconsole.backends.model.job_report import JobReport
from clusterconsole.backends.model.job_status import JobState
from clusterconsole.console.tui.dialogs.base import AskText
from clusterconsole.console.tui.screens.base import ConsoleScreen
from clusterconsole.console.tui.screens.foreign_job import screen_of_job
from clusterconsole.console.tui.screens.job_actions import RELAUNCH, delete_jobs, prune_jobs, relaunch_job, stop_job
from clusterconsole.console.tui.screens.logfile import LogfileScreen
from clusterconsole.widgets.base import units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.glyphs import WARN, glyph
from clusterconsole.widgets.base.ink import Line, Span, joined
from clusterconsole.widgets.base.panes import Pane
from clusterconsole.widgets.base.table import Cell, Column, Table
from clusterconsole.widgets.job.plot import TrainingPane
from clusterconsole.widgets.job.run import RunBar
from clusterconsole.widgets.job.verdict import cause_note, evidence_lines, summary_line

# A cursor that only passes over a job must not send questions to its nodes.
SETTLE_S = 0.2
RUN_INTERVAL_S = 15.0
# What the screen's frame, the panes' titles, the run's bar and its curves take.
ROWS_FOR_THE_RUN = 21
COMPACT_ID_WIDTH = 10

_WIDE_COLUMNS = (Column("LASTED", 6, right=True), Column("GPUS", 5, right=True), Column("LOAD", 4, right=True))


async def open_logs(screen: ConsoleScreen, names: Sequence[str]) -> None:
    """Show the log of the job that runs on these nodes, or else a file that the user names. Use it inside `attempt`."""
    wanted = set(names)
    here = (job for job in screen.fleet.jobs if not job.state.ended and wanted & set(job.nodes))
    if job := min(here, key=lambda job: job.is_foreign, default=None):
        await screen.app.push_screen(screen_of_job(job.id, names[0] if len(names) == 1 else None))
    else:
        await _open_file(screen, names)


async def _open_file(screen: ConsoleScreen, names: Sequence[str]) -> None:
    lines = [[(f"On {fold(names)}, for a job that was started some other way.", "dim")]]
    pattern = await screen.ask(AskText("Follow a log file", lines, placeholder="a path or a glob, as in ~/runs/*.log"))
    if pattern and pattern.strip():
        await screen.app.push_screen(LogfileScreen(pattern.strip(), names))


class JobsScreen(ConsoleScreen):
    SECTION = NAME = "jobs"
    ABOUT = "The jobs on these nodes, newest first, whoever started them. Those of other launchers are only watched."
    AUTO_FOCUS = "Table"
    CHANGES = frozenset({"stop", "relaunch", "delete", "prune"})
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", id="jobs.open", tooltip="The job's ranks, verdict and logs"),
        Binding("K", "stop", "stop", id="job.stop", tooltip="Stop the job on every node"),
        Binding("R", "relaunch", "relaunch", id="job.relaunch", tooltip="Relaunch, with a spare for a blamed node"),
        Binding("L", "launch_form", "launch anew", id="job.launch_form", tooltip="Open this job in the launch form"),
        Binding("slash", "filter", "filter", id="jobs.filter", tooltip="Filter by name, id, state, node or cause"),
        Binding("l", "file", "follow a file", id="jobs.file", tooltip="Follow a log file on the marked nodes, or all"),
        Binding("delete,backspace", "delete", "delete", id="jobs.delete", tooltip="Delete this ended job's files"),
        Binding("P", "prune", "prune", id="jobs.prune", tooltip="Prune: delete the logs and folders of old jobs"),
        Binding("y", "copy", "Copy the job's id", show=False, id="jobs.copy"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._headline = TextView(wraps=False, classes="headline")
        self._table = Table[str](id="job-list")
        self._reasons = TextView(scrolls=True, id="reasons")
        self._verdict_pane = Pane("Verdict", self._reasons, id="verdict")
        self._run, self._training = RunBar(), TrainingPane()
        self._report: JobReport | None = None
        self._filter = ""
        self._listed: tuple[object, str] | None = None
        self._jobs: dict[str, JobBrief] = {}
        self._node_sets: dict[str, str] = {}
        self._explained: JobBrief | None = None
        self._wanted: str | None = None
        self._shows_causes = False

    @property
    def _current(self) -> JobBrief | None:
        return self._jobs.get(self._table.current or "")

    @property
    def subject(self) -> str:
        return self._current.name if self._current and not self._table.has_focus else ""

    def compose_body(self) -> ComposeResult:
        """Yield the headline, the list, the verdict and the run."""
        yield self._headline
        yield Pane("Jobs", self._table, id="list")
        yield self._verdict_pane
        yield self._run
        yield self._training

    def update_view(self) -> None:
        """Draw the jobs that the filter leaves."""
        jobs = self.fleet.jobs
        if self._listed != (jobs, self._filter):
            self._listed, self._node_sets = (jobs, self._filter), {}
            self._jobs = {job.id: job for job in jobs if _matches(job, self._filter)}
        self._show_headline()
        self._show_table()
        if self._wanted in self._jobs:
            self._table.go_to(self._wanted)
            self._wanted = None
        self.on_table_moved()
        self._show_run()

    def select(self, job_id: str) -> None:
        """Put the cursor on a job, as soon as it is listed. A filter might hide it."""
        self._wanted, self._filter = job_id, ""

    def on_key(self) -> None:
        # The cursor must not jump from under the user's next key.
        self._wanted = None

    def possible_actions(self) -> Mapping[str, object]:
        """Only a running job can be stopped, and only an ended one of ours relaunched or deleted."""
        job = self._current
        ours = job and not job.is_foreign
        ended = ours and job and job.state.ended
        started = job and job.nodes
        on_nodes = {"open": started, "launch_form": ours and started, "relaunch": started and ended}
        # For a foreign job, the key says what can stop it.
        return {**on_nodes, "copy": job, "stop": job and not job.state.ended, "delete": ended}

    def clear(self) -> bool:
        """Drop the filter."""
        filtered, self._filter = bool(self._filter), ""
        self.update_view()
        return filtered

    def on_table_moved(self) -> None:
        job = self._current
        if job != self._explained or not job:
            if not (job and self._explained and job.id == self._explained.id):
                self._report = None
                self._show_run()
            self._explained = job
            self._verdict_pane.display = bool(job)
            self._verdict_pane.annotate(())
            self._reasons.show([[("Asking its nodes…", "dim")]])
            self.refresh_bindings()
            if job:
                self.attempt("explain the job", lambda: self._explain(job), group="explain")
            else:
                self.workers.cancel_group(self, "explain")

    def on_table_chosen(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        if (job := self._current) and job.nodes:
            self.app.push_screen(screen_of_job(job.id))

    def action_stop(self) -> None:
        if job := self._current:
            self.attempt("stop the job", lambda: stop_job(self, job.id))

    def action_relaunch(self) -> None:
        async def relaunch() -> None:
            if job and await relaunch_job(self, job.id):
                await self.console_app.open_job(job.id)

        job = self._current
        self.attempt_once(RELAUNCH, relaunch)

    def action_launch_form(self) -> None:
        if job := self._current:
            self.attempt("open the job in the form", lambda: self.console_app.open_in_launch_form(job.id))

    def action_delete(self) -> None:
        if job := self._current:
            self.console_app.attempt("delete the job", lambda: delete_jobs(self, [job]))

    def action_prune(self) -> None:
        self.console_app.attempt("delete the old jobs", lambda: prune_jobs(self))

    def action_filter(self) -> None:
        async def ask() -> None:
            dialog = AskText("Filter the jobs", value=self._filter, placeholder="a name, id, state, node or cause")
            answer = await self.ask(dialog)
            if answer is not None:
                self._filter = answer.strip()
                self.update_view()

        self.attempt("filter the jobs", ask)

    def action_file(self) -> None:
        marks = self.console_app.marks
        names = [name for name in self.fleet.nodes if not marks or name in marks]
        self.attempt("follow the file", lambda: _open_file(self, names))

    def action_copy(self) -> None:
        if job := self._current:
            self.app.copy_to_clipboard(job.id)
            self.notify(f"Copied {job.id}.")

    def _show_headline(self) -> None:
        jobs = self.fleet.jobs
        counts = Counter(map(_standing, jobs))
        tally = joined(([mark, f" {count} {word}"] for (mark, word), count in counts.items()), "   ")
        note = [("   /" + self._filter, "warn")] if self._filter else []
        self._headline.show([[(counted(len(jobs), "job"), "bold"), "   ", *tally, *note, *self.under_way(RELAUNCH)]])

    def _show_table(self) -> None:
        name_width = min(28, max([4, *(len(job.name) for job in self._jobs.values())]))
        cause_width = min(24, max([0, *(len(job.cause or "") for job in self._jobs.values())]))
        self._shows_causes = cause_width > 0
        id_width = max([8, *map(len, self._jobs)])
        if self.is_compact:
            id_width = min(id_width, COMPACT_ID_WIDTH)
        owner_width = min(12, max([5, *(len(job.owner or "") for job in self._jobs.values())]))
        self._table.columns = [
            *(Column("STATE", 11), Column("NAME", name_width), Column("ID", id_width)),
            *(Column("OWNER", owner_width), Column("AGE", 5, right=True)),
            *([] if self.is_compact else _WIDE_COLUMNS),
            *([Column("CAUSE", max(5, cause_width))] if self._shows_causes else []),
            Column("NODES"),
        ]
        self._table.empty = (
            "No job matches. Escape clears the filter."
            if self.fleet.jobs
            else "No job has run on these nodes. 3 opens the launch form, and l follows the log file of another job."
        )
        self._table.show(list(self._jobs), self._cells)

    def _cells(self, job_id: str) -> Sequence[Cell]:
        job, now = self._jobs[job_id], time.time()
        if job_id not in self._node_sets:
            self._node_sets[job_id] = fold(job.nodes)
        mark, word = _standing(job)
        ran_s = job.ended_at - job.created_at if job.ended_at else None
        lasted = units.duration(ran_s) if job.state.ended else ""
        load = units.percent(self.fleet.utilization_pct(job)) if job.gpu_count else ""
        wide: list[Cell] = [(lasted, "dim"), str(job.gpu_count or ""), load]
        return [
            [mark, (f" {word}", "dim" if job.state in (JobState.SUCCEEDED, JobState.STOPPED) else mark[1])],
            job.name,
            (job.id, "dim"),
            job.owner or "",
            units.age(now - job.created_at),
            *([] if self.is_compact else wide),
            *([(job.cause or "", "fail")] if self._shows_causes else []),
            self._node_sets[job_id],
        ]

    @property
    def _has_room_for_the_run(self) -> bool:
        height = self.app.size.height
        taken = min(len(self._jobs), height // 2) + min(len(self._reasons.lines), height // 4)
        return not self.is_compact and height - taken >= ROWS_FOR_THE_RUN

    def _show_run(self) -> None:
        report = self._report if self._has_room_for_the_run else None
        self._run.show(report, brief=False)
        self._training.show(Metrics(), report)
        if not self._training.display and self._training.has_focus_within:
            self.minimize()
            self.set_focus(self._table)
        self.set_class(self._run.display or self._training.display, "-run")

    async def _keep_run(self, job: JobBrief) -> None:
        while True:
            while not (self.is_in_view and self._has_room_for_the_run):
                await asyncio.sleep(SETTLE_S)
            # The verdict says what is wrong with a node.
            with contextlib.suppress(ClusterConsoleError):
                self._report = await self.backend.call(reports.overview, await self.backend.call(status, job.id))
                self._show_run()
            if job.state.ended:
                return
            await asyncio.sleep(RUN_INTERVAL_S)

    async def _explain(self, job: JobBrief) -> None:
        await asyncio.sleep(SETTLE_S)
        lines: list[Line]
        try:
            verdict = await self.backend.call(why, job.id)
        except ClusterConsoleError as error:
            lines = [[(line, "warn")] for line in str(error).splitlines()]
        else:
            lines = [summary_line(verdict), *evidence_lines(verdict)]
            self._verdict_pane.annotate(cause_note(verdict))
        self._reasons.show(lines)
        if job.nodes and not job.is_foreign:
            await self._keep_run(job)


def _standing(job: JobBrief) -> tuple[Span, str]:
    return (WARN, job.trouble) if job.trouble else (glyph(job.state), job.state)


def _matches(job: JobBrief, text: str) -> bool:
    if not text:
        return True
    known = " ".join(
        (job.name, job.id, job.state, _standing(job)[1], job.cause or "", job.owner or "", *job.nodes)
    ).lower()
    return all(word in known for word in text.lower().split())
