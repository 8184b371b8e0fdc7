"""A job's whole run: how far it is, and one bar of what it did over all of its attempts."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from textual.geometry import Size

from clusterconsole.backends.model.job_report import Activity, AttemptReport, JobReport
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.canvas import Canvas
from clusterconsole.widgets.base.ink import Line, Span, fit, joined, width_of

GLYPHS = {
    Activity.TRAINING: ("█", "ramp2"),
    Activity.STARTUP: ("─", "dim"),
    Activity.STALLED: ("▒", "warn"),
    Activity.RECOVERY: ("░", "fail"),
    Activity.REDONE: ("▓", "dim"),
    Activity.UNKNOWN: ("·", "dim"),
}
# Lost time shows in a cell once it takes this much of it.
_LEAST_SHARE = 0.25


def clock(report: JobReport, at: float) -> str:
    """Label a moment of the run, as finely as its length calls for."""
    form = "%H:%M:%S" if report.elapsed_s < 600 else "%H:%M" if report.elapsed_s < 86400 else "%a %H:%M"
    return time.strftime(form, time.localtime(at))


def progress_parts(report: JobReport, logged_step: int | None = None) -> list[Line]:
    """Say how far the job is, the most important first. Its log is some seconds ahead of its recording."""
    progress = report.progress
    parts: list[Line] = []
    if progress.total_steps and progress.step is not None:
        step = progress.step
        if report.state.is_live and logged_step and step < logged_step <= progress.total_steps:
            step = logged_step
        share = math.floor(100 * step / progress.total_steps)
        parts.append([(f"{share}%", "bold"), (f" of {progress.total_steps:,} steps", "dim")])
    if progress.left_s is not None:
        parts.append([(units.duration(progress.left_s), "bold"), (" left", "dim")])
    if report.goodput is not None:
        parts.append([("goodput ", "dim"), f"{report.goodput:.1%}"])
    if progress.step_s:
        parts.append([f"{progress.step_s:.3g} s", (" a step", "dim")])
    return parts


def bar_cells(report: JobReport, width: int) -> list[Span]:
    """Give the run as `width` cells, with a cross at each failure."""
    cell_s = max(report.elapsed_s, 1e-3) / width
    spent: list[dict[Activity, float]] = [defaultdict(float) for _ in range(width)]
    for phase in report.phases:
        start, end = ((at - report.started_at) / cell_s for at in (phase.started_at, phase.ended_at))
        for place in range(int(start), min(width, math.ceil(end))):
            spent[place][phase.activity] += min(end, place + 1) - max(start, place)
    cells = [GLYPHS[_shown(shares)] for shares in spent]
    for attempt in _failures(report):
        cells[_place(report, attempt, width)] = glyphs.FAIL
    return cells


def _shown(shares: dict[Activity, float]) -> Activity:
    lost = (activity for activity in shares if activity is not Activity.TRAINING and shares[activity] >= _LEAST_SHARE)
    return max(lost, key=shares.__getitem__, default=max(shares, key=shares.__getitem__, default=Activity.UNKNOWN))


def _failures(report: JobReport) -> list[AttemptReport]:
    return [attempt for attempt in report.attempts if attempt.failed_at]


def _place(report: JobReport, attempt: AttemptReport, width: int) -> int:
    share = ((attempt.failed_at or 0) - report.started_at) / max(report.elapsed_s, 1e-3)
    return max(0, min(width - 1, int(share * width)))


def _earlier_failures(report: JobReport) -> list[AttemptReport]:
    """The verdict tells of the last attempt's."""
    return [attempt for attempt in _failures(report) if attempt is not report.attempts[-1]]


def _causes(report: JobReport, width: int) -> Line:
    """Name each failure from its cross on. Where two would meet, the later is named."""
    line: list[Span] = []
    free = width
    for attempt in reversed(_earlier_failures(report)):
        label = " on ".join(filter(None, (attempt.cause or "failed", attempt.node)))
        left = min(_place(report, attempt, width), width - len(label))
        if 0 <= left <= free - len(label):
            line = [(label, "fail"), (" " * (free - left - len(label)), ""), *line]
            line.insert(0, ("  " if left >= 2 else " " * left, ""))
            free = max(0, left - 2)
    return [" " * free, *line]


class RunBar(Canvas):
    def __init__(self) -> None:
        super().__init__(id="run")
        self._report: JobReport | None = None
        self._is_brief = False
        self._logged_step: int | None = None
        self.display = False

    def show(self, report: JobReport | None, *, brief: bool, logged_step: int | None = None) -> None:
        """Draw a run, in one line if `brief`. It is hidden while there is nothing to tell of it."""
        if report is not self._report or (brief, logged_step) != (self._is_brief, self._logged_step):
            height = self._height
            self._report, self._is_brief, self._logged_step = report, brief, logged_step
            self.display = bool(report and (report.time_s.training is not None or len(report.attempts) > 1))
            if height != self._height:
                self.refresh(layout=True)
            self.redraw()

    @property
    def _height(self) -> int:
        return 1 if self._is_brief or not self._report else 2 + bool(_earlier_failures(self._report))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return self._height

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """Give the progress beside the time that was lost, the bar between its two times, and the failures' causes."""
        report = self._report
        if not report:
            return []
        start = f"{clock(report, report.started_at)} "
        if self._is_brief:
            progress = joined(progress_parts(report, self._logged_step)[:2])
            return [
                [
                    (start, "dim"),
                    *bar_cells(report, max(1, width - len(start) - width_of(progress) - 1)),
                    " ",
                    *progress,
                ]
            ]
        end = f" {clock(report, report.ended_at)}"
        cells = max(1, width - len(start) - len(end))
        lost: list[Line] = [
            [GLYPHS[activity], (f" {activity} ", "dim"), units.duration(seconds)]
            for activity, seconds in report.seconds_by_activity().items()
            if activity is not Activity.TRAINING and seconds >= 1
        ]
        legend, parts = joined(lost, "  "), progress_parts(report, self._logged_step)
        while len(parts) > 1 and width_of(joined(parts)) + width_of(legend) + 2 > width:
            parts.pop()
        progress = joined(parts)
        return [
            [*progress, *fit(legend, width - width_of(progress), right=True)],
            [(start, "dim"), *bar_cells(report, cells), (end, "dim")],
            [" " * len(start), *_causes(report, cells)],
        ]
