"""Line charts with axes, in Braille dots: one as lines of text, and several under one cursor."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.canvas import Canvas
from clusterconsole.widgets.base.ink import Line, Span, fit, merged

# An x and a y. A y of None was not observed, and breaks the line. One that is not finite is drawn as a cross.
Point = tuple[float, float | None]

# A cell is two dots wide and four high. These are its bits, by column and then by row from the top.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_BRAILLE = 0x2800
# The title, the time axis and its labels.
_FRAME_ROWS = 3
_LEAST_ROWS = _FRAME_ROWS + 3
_LEAST_WIDTH = 36
_GAP = 3
_HEADROOM = 1.15


class Mark(NamedTuple):
    """Something that happened, on the x axis."""

    x: float
    label: str = ""
    glyph: Span = glyphs.WARN


def time_of_day(at: float) -> str:
    """Label a time axis to the minute."""
    return time.strftime("%H:%M", time.localtime(at))


@dataclass(frozen=True)
class Chart:
    title: str
    # In the order of x.
    points: Sequence[Point]
    # The ends of the x axis. By default, the first and the last point.
    x_range: tuple[float, float] | None = None
    # What to compare with, as a dotted line.
    peers: Sequence[Point] = ()
    marks: Sequence[Mark] = ()
    role: str = "ramp4"
    y_text: Callable[[float], str] = units.amount
    x_text: Callable[[float], str] = time_of_day
    # Values that the y axis includes whatever the points are, such as 0 and 100 for a percentage.
    y_includes: tuple[float, ...] = ()
    # The least height of the y axis, so that noise does not look like an event.
    least_span: float = 0.0

    @property
    def ends(self) -> tuple[float, float]:
        return self.x_range or ((self.points[0][0], self.points[-1][0]) if self.points else (0.0, 1.0))


def value_at(points: Sequence[Point], x: float | None) -> float | None:
    """The value of the last point at or before `x`, or the newest for None."""
    place = len(points) if x is None else bisect.bisect_right(points, x, key=lambda point: point[0])
    return points[place - 1][1] if place else None


def chart_lines(chart: Chart, width: int, height: int, cursor: float | None = None, margin: int = 0) -> list[Line]:
    """Draw a chart as `height` lines of `width` cells. The title gives the value at the x of `cursor`, or the newest.

    `margin` is the least width of the y labels, for charts whose x axes must line up.
    """
    has_x_labels = height > _FRAME_ROWS + 1
    rows = max(1, height - _FRAME_ROWS + (not has_x_labels))
    y_range = _y_range(chart)
    labels = _y_labels(chart, y_range, rows)
    margin = max([margin, *map(len, labels.values())])
    plot = _Plot(chart.ends, y_range or (0.0, 1.0), max(1, width - margin - 1), rows)
    lines = [_title(chart, cursor)]
    for y, cells in enumerate(plot.cells(chart, cursor)):
        lines.append([(labels.get(y, "").rjust(margin), "dim"), ("┤" if y in labels else "│", "faint"), *cells])
    lines.append([" " * margin, ("└", "faint"), *plot.axis(chart, cursor)])
    lines.append([" " * (margin + 1), *plot.x_labels(chart, cursor)])
    return [fit(merged(line), width) for line in lines[:height]]


def _title(chart: Chart, cursor: float | None) -> Line:
    value, peers = value_at(chart.points, cursor), value_at(chart.peers, cursor)
    line: list[Span | str] = [(chart.title, "dim bold"), "  "]
    if value is None:
        line.append(("not observed", "dim"))
    else:
        line.append((chart.y_text(value), "bold" if math.isfinite(value) else "fail bold"))
    if peers is not None:
        line.append((f"   peers {chart.y_text(peers)}", "dim"))
    return line


def _y_range(chart: Chart) -> tuple[float, float] | None:
    values = [y for _, y in (*chart.points, *chart.peers) if y is not None and math.isfinite(y)]
    if not values:
        return None
    low, high = min(values), max(values)
    if chart.y_includes:
        low = min(low, *chart.y_includes)
        # A steady value then shows as a level, and not as the chart's upper edge.
        high = max(chart.y_includes) if high <= max(chart.y_includes) else min(high * _HEADROOM, 1e308)
        high = max(high, *values)
    lacking = chart.least_span - (high - low)
    if lacking > 0:
        below = 0 if chart.y_includes else lacking / 2
        low, high = low - below, high + lacking - below
    return low, high


def _y_labels(chart: Chart, y_range: tuple[float, float] | None, rows: int) -> dict[int, str]:
    if not y_range:
        return {}
    low, high = y_range
    if low == high:
        return {(rows - 1) // 2: chart.y_text(low)}
    labels = {rows - 1: chart.y_text(low), 0: chart.y_text(high)}
    if rows >= 5:
        row = rows // 2
        share = 1 - (row * 4 + 1.5) / (rows * 4 - 1)
        middle = chart.y_text(low * (1 - share) + high * share)
        if middle not in labels.values():
            labels[row] = middle
    return labels


class _Plot:
    """The area inside the axes."""

    def __init__(self, x_range: tuple[float, float], y_range: tuple[float, float], columns: int, rows: int) -> None:
        self._x_range, self._y_range = x_range, y_range
        self._columns, self._rows = columns, rows

    def cells(self, chart: Chart, cursor: float | None) -> list[list[Span]]:
        """Give each row's cells. The line covers the peers' line, which covers the cursor."""
        grid: list[list[Span]] = [[(" ", "")] * self._columns for _ in range(self._rows)]
        if cursor is not None:
            for row in grid:
                row[self._column(cursor)] = ("│", "accent")
        for points, role, dotted in ((chart.peers, "dim", True), (chart.points, chart.role, False)):
            bits: dict[tuple[int, int], int] = {}
            for x, (top, bottom) in self._strokes(points).items():
                if dotted and x % 2:
                    continue
                for y in range(top, bottom + 1, 2 if dotted else 1):
                    bits[y // 4, x // 2] = bits.get((y // 4, x // 2), 0) | _DOTS[x % 2][y % 4]
            for (y, x), dots in bits.items():
                grid[y][x] = (chr(_BRAILLE + dots), role)
        for at, value in chart.points:
            if value is not None and not math.isfinite(value) and self._holds(at):
                grid[0][self._column(at)] = glyphs.FAIL
        return grid

    def axis(self, chart: Chart, cursor: float | None) -> list[Span]:
        """Give the x axis, with the marks on it."""
        cells = [("─", "faint")] * self._columns
        if cursor is not None:
            cells[self._column(cursor)] = ("┴", "accent")
        # A failure is drawn last, so that nothing in the same cell hides it.
        for mark in sorted(chart.marks, key=lambda mark: mark.glyph == glyphs.FAIL):
            if self._holds(mark.x):
                cells[self._column(mark.x)] = mark.glyph
        return cells

    def x_labels(self, chart: Chart, cursor: float | None) -> list[Span]:
        """Give the labels that fit beside each other: the cursor's first, then the ends', the marks' and the rest."""
        start, end = self._x_range
        wanted = [(mark.x, mark.label, mark.glyph[1]) for mark in reversed(chart.marks) if self._holds(mark.x)]
        text, steps = chart.x_text, max(1, self._columns // 20)
        between = [start + (end - start) * step / steps for step in range(1, steps)]
        first = [] if cursor is None else [(cursor, text(cursor), "accent")]
        wanted = [*first, *((x, text(x), "dim") for x in (start, end)), *wanted]
        wanted += [(x, text(x), "dim") for x in between]
        placed: list[tuple[int, str, str]] = []
        for x, label, role in wanted:
            left = max(0, min(self._column(x) - len(label) // 2, self._columns - len(label)))
            is_clear = all(left > at + len(other) or at > left + len(label) for at, other, _ in placed)
            if label and is_clear and len(label) <= self._columns:
                placed.append((left, label, role))
        line: list[Span] = []
        used = 0
        for left, label, role in sorted(placed):
            line += [(" " * (left - used), ""), (label, role)]
            used = left + len(label)
        return line

    def _strokes(self, points: Sequence[Point]) -> dict[int, tuple[int, int]]:
        """For each column of dots that the line crosses, its top and bottom dot. So no spike is lost."""
        strokes: dict[int, tuple[int, int]] = {}

        def cover(x: int, one: int, other: int) -> None:
            top, bottom = strokes.get(x, (one, one))
            strokes[x] = min(top, one, other), max(bottom, one, other)

        last: tuple[int, int] | None = None
        for at, value in points:
            if value is None or not math.isfinite(value) or not self._holds(at):
                last = None
                continue
            x, y = self._dot_x(at), self._dot_y(value)
            last_x, last_y = last or (x, y)
            reached = last_y
            for between in range(last_x + 1, x):
                level = round(last_y + (y - last_y) * (between - last_x) / (x - last_x))
                cover(between, reached, level)
                reached = level
            cover(x, reached, y)
            last = x, y
        return strokes

    def _holds(self, x: float) -> bool:
        return self._x_range[0] <= x <= self._x_range[1]

    def _column(self, x: float) -> int:
        return self._dot_x(x) // 2

    def _dot_x(self, x: float) -> int:
        start, end = self._x_range
        share = (x - start) / (end - start) if end > start else 1.0
        return round(max(0.0, min(1.0, share)) * (self._columns * 2 - 1))

    def _dot_y(self, y: float) -> int:
        # Halved, so that the difference of two huge values does not overflow.
        low, high = self._y_range[0] / 2, self._y_range[1] / 2
        share = (y / 2 - low) / (high - low) if high > low else 0.5
        return int((1 - share) * (self._rows * 4 - 1))


class Charts(Canvas, can_focus=True):
    """Charts of one x axis, in a grid, with one cursor through all. Those that find no room are named."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", "earlier", id="chart.earlier"),
        Binding("right", "step(1)", "later", id="chart.later"),
        Binding("down,j", "scroll_charts(1)", "more charts", show=False, id="chart.down"),
        Binding("up,k", "scroll_charts(-1)", "earlier charts", show=False, id="chart.up"),
    ]

    class Moved(Message):
        """The user moved the cursor."""

    def __init__(self, *, least_width: int = _LEAST_WIDTH, id: str | None = None) -> None:
        """`least_width` is what one chart needs for its title."""
        super().__init__(id=id)
        self._least_width = least_width
        self.charts: Sequence[Chart] = ()
        # An x, or None to follow the newest values.
        self.cursor: float | None = None
        self._first_row = 0
        # Of each chart's cell in the grid, and of the labels at its left.
        self._each_width = 1
        self._margin = 0

    def show(self, charts: Sequence[Chart]) -> None:
        """Replace the charts. The cursor stays on its x while they still hold it."""
        self.charts = charts
        if self.cursor is not None and not (charts and charts[0].ends[0] <= self.cursor <= charts[0].ends[1]):
            self.cursor = None
        self.redraw()

    @property
    def cursor_step(self) -> float:
        """How much of the x axis one cell covers."""
        start, end = self.charts[0].ends if self.charts else (0.0, 0.0)
        return (end - start) / max(1, self._each_width - self._margin - 2)

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """Give as many rows of charts as fit, each as large as it can be."""
        charts = self.charts
        if not charts:
            return []
        columns = _grid_columns(len(charts), width, height, self._least_width)
        all_rows = math.ceil(len(charts) / columns)
        is_cut = all_rows > 1 and all_rows * _LEAST_ROWS > height
        rows = max(1, (height - 1) // _LEAST_ROWS) if is_cut else all_rows
        self._first_row = max(0, min(self._first_row, all_rows - rows))
        self._each_width = each = (width - _GAP * (columns - 1)) // columns
        self._margin = max(
            len(text) for chart in charts for text in ("", *_y_labels(chart, _y_range(chart), 5).values())
        )
        room = (height - is_cut) // rows
        spacing = int(rows > 1 and room > _LEAST_ROWS + 1)
        first, last = self._first_row * columns, (self._first_row + rows) * columns
        lines: list[Line] = []
        for start in range(first, last, columns):
            drawn = [
                chart_lines(chart, each, room - spacing, self.cursor, self._margin)
                for chart in charts[start : start + columns]
            ]
            for parts in zip(*drawn, strict=False):
                lines.append([span for part in parts for span in (*part, " " * _GAP)][:-1])
            lines += [[]] * spacing
        if is_cut:
            hidden = (("↑", charts[:first]), ("↓", charts[last:]))
            names = [f"{arrow} {', '.join(chart.title for chart in part)}" for arrow, part in hidden if part]
            lines.append([("   ".join(names), "dim")])
        return lines

    def action_step(self, cells: int) -> None:
        if self.charts:
            self._move_to((self.charts[0].ends[1] if self.cursor is None else self.cursor) + cells * self.cursor_step)

    def action_scroll_charts(self, rows: int) -> None:
        self._first_row += rows
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and self.charts:
            cells = offset.x % (self._each_width + _GAP) - self._margin - 1
            self._move_to(self.charts[0].ends[0] + cells * self.cursor_step)

    def _move_to(self, x: float) -> None:
        start, end = self.charts[0].ends
        self.cursor = None if x >= end else max(start, x)
        self.redraw()
        self.post_message(self.Moved())


def _grid_columns(count: int, width: int, height: int, least_width: int) -> int:
    """The fewest columns that leave each chart a good height, since a wider chart shows more of the x axis."""
    most = max(1, min(count, (width + _GAP) // (least_width + _GAP)))
    fitting = (columns for columns in range(1, most) if math.ceil(count / columns) * (_LEAST_ROWS + 3) <= height)
    return next(fitting, most)
