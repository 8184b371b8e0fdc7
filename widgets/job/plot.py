"""Loss and throughput as curves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from clusterconsole.backends.logs.metrics import MAX_POINTS, Metrics
from clusterconsole.backends.model.job_report import Curve, JobReport, LastMinutes, Point
from clusterconsole.widgets.base import glyphs
from clusterconsole.widgets.base.chart import Chart, Charts, Mark
from clusterconsole.widgets.base.ink import Line, joined
from clusterconsole.widgets.base.panes import Pane
from clusterconsole.widgets.base.units import amount, moment
from clusterconsole.widgets.job.run import clock
from clusterconsole.widgets.job.trends import with_unit

LEAST_WIDTH = 26


def metrics_line(metrics: Metrics) -> Line:
    """The latest step, loss and throughput, as far as they are known."""
    parts: list[Line] = [[("step ", "dim"), f"{metrics.step:,}"]] if metrics.step is not None else []
    if metrics.losses:
        loss = metrics.losses[-1]
        parts.append([("loss ", "dim"), (amount(loss), "" if math.isfinite(loss) else "fail bold")])
    if metrics.throughputs:
        parts.append([amount(metrics.throughputs[-1]), (f" {metrics.unit}", "dim")])
    return joined(parts)


def training_charts(metrics: Metrics) -> list[Chart]:
    """A chart of the whole run for each curve that has values."""
    curves = (("loss", metrics.losses, "series0", ()), (metrics.unit or "", metrics.throughputs, "series1", (0.0,)))
    return [
        Chart(
            title,
            [(place / max(1, len(values) - 1), value) for place, value in enumerate(values)],
            role=role,
            x_text=_place_in_log,
            y_includes=includes,
        )
        for title, values, role, includes in curves
        if values
    ]


def _place_in_log(share: float) -> str:
    """Only the ends are named: a log's steps may go back, and its lines may have no times."""
    return {0.0: "first", 1.0: "latest"}.get(share, "")


def run_charts(report: JobReport) -> list[Chart]:
    """A chart of each recorded training curve over all attempts, with the failures marked."""
    marks = [Mark(attempt.failed_at, glyph=glyphs.FAIL) for attempt in report.attempts if attempt.failed_at]
    ends = report.started_at, report.ended_at
    curves = (replace(curve, points=_thinned(curve.points)) for curve in report.training_curves())
    return [_chart(curve, ends, marks, functools.partial(clock, report)) for curve in curves]


def _thinned(points: tuple[Point, ...]) -> tuple[Point, ...]:
    """Many attempts have more points than can be drawn in a frame. Gaps, NaNs, spikes, dips and the last point stay."""
    stride = 2 * len(points) // MAX_POINTS + 1
    kept: list[Point] = []
    for start in range(0, len(points) - 1, stride):
        some = points[start : min(start + stride, len(points) - 1)]
        ordered = sorted((point for point in some if point[1] is not None), key=_height)
        extremes = ordered[:1] + ordered[-1:]
        kept += [point for point in some if point[1] is None or point in extremes]
    return (*kept, *points[-1:])


def _height(point: Point) -> float:
    return math.inf if point[1] is None or math.isnan(point[1]) else point[1]


def _up_to_date(chart: Chart, metrics: Metrics) -> Chart:
    """The log is some seconds ahead of the recording, and a chart's title must not disagree with it."""
    values = metrics.losses if chart.title == "loss" else metrics.throughputs if chart.title == metrics.unit else ()
    return replace(chart, points=(*chart.points, (chart.ends[1], values[-1]))) if values else chart


def last_minutes_charts(last: LastMinutes) -> list[Chart]:
    """A chart of each figure before a failure or a stall."""
    return [_chart(curve, (last.started_at, last.ended_at), (), moment) for curve in last.curves]


def _chart(curve: Curve, ends: tuple[float, float], marks: Sequence[Mark], x_text: Callable[[float], str]) -> Chart:
    return Chart(
        curve.unit if curve.name == "throughput" else curve.name,
        curve.points,
        ends,
        curve.peers,
        marks,
        {"loss": "series0", "throughput": "series1"}.get(curve.name, "ramp4"),
        y_text=amount if curve.name == "throughput" else functools.partial(with_unit, unit=curve.unit),
        x_text=x_text,
        y_includes=(0.0, 100.0) if curve.unit == "%" else () if curve.name in ("loss", "temperature") else (0.0,),
        least_span=10.0 if curve.name == "temperature" else 0.0,
    )


class TrainingPane(Pane):
    def __init__(self) -> None:
        self._charts = Charts(least_width=LEAST_WIDTH)
        self._metrics = Metrics()
        self._run: JobReport | None = None
        self._run_charts: list[Chart] = []
        super().__init__("Training", self._charts, id="training")
        self.display = False

    def show(self, metrics: Metrics, run: JobReport | None = None) -> None:
        """Plot what a job recorded, or without that the log's metrics. The pane is hidden while there is neither."""
        if metrics == self._metrics and run is self._run:
            return
        if run is not self._run:
            self._run_charts = run_charts(run) if run else []
        self._metrics, self._run = metrics, run
        charts = self._run_charts or training_charts(metrics)
        if run and self._run_charts and run.state.is_live:
            charts = [_up_to_date(chart, metrics) for chart in charts]
        self._charts.show(charts)
        self.display = bool(charts)
        self.annotate(metrics_line(metrics))
