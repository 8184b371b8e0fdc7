"""What a line chart shows of its points."""

import math
from types import SimpleNamespace

import pytest

from clusterconsole.backends.telemetry.series import Metric
from clusterconsole.widgets.base import glyphs
from clusterconsole.widgets.base.chart import Chart, Mark, chart_lines
from clusterconsole.widgets.base.ink import spans, text_of, width_of
from clusterconsole.widgets.fleet.device_charts import device_charts


def rows(chart, width=44, height=8, cursor=None):
    return [text_of(line) for line in chart_lines(chart, width, height, cursor)]


def inked_columns(chart, role):
    """The columns of the plot that hold dots of this role."""
    found = set()
    for line in chart_lines(chart, 44, 8)[1:-2]:
        cells = [(character, own) for text, own in spans(line) for character in text]
        found |= {x for x, (character, own) in enumerate(cells) if own == role and "\u2800" < character <= "\u28ff"}
    return found


def test_what_was_not_observed_is_a_gap_and_does_not_pull_the_axis_to_zero():
    chart = Chart("heat", [(x, None if 40 <= x < 60 else 60 + x % 2) for x in range(101)])
    inked = inked_columns(chart, chart.role)
    assert len(set(range(min(inked), max(inked))) - inked) in (7, 8, 9)
    assert rows(chart)[-3].split("┤")[0].strip() == "60"
    assert "not observed" in rows(chart, cursor=50)[0]


def test_one_spike_among_many_points_reaches_the_top():
    chart = Chart("loss", [(x, 9 if x == 777 else 1) for x in range(5000)])
    assert len(rows(chart)[1].partition("┤")[2].split()) == 1


def test_the_cursor_reads_the_line_and_its_peers_and_marks_stand_on_the_axis():
    chart = Chart(
        "heat",
        [(x, 70 + x) for x in range(21)],
        peers=[(x, 60) for x in range(21)],
        marks=[Mark(10, "slowdown"), Mark(15, "", glyphs.FAIL), Mark(15), Mark(99, "outside")],
        x_text=lambda x: f"{x:.0f}s",
    )
    assert rows(chart)[0].split() == ["heat", "90", "peers", "60"]
    title, *_, axis, labels = rows(chart, cursor=5)
    assert title.split() == ["heat", "75", "peers", "60"]
    assert axis.replace("─", "").strip() == "└┴▲✖"
    assert labels.split() == ["0s", "5s", "slowdown", "20s"]
    assert len(inked_columns(chart, "dim")) > 35


@pytest.mark.parametrize("values", [[], [None], [3.0], [-1e308, 1e308], [math.nan, math.inf], [5e-324, 0.0], [-4, -4]])
@pytest.mark.parametrize("includes", [(), (0.0,)])
def test_any_values_fill_any_size_exactly(values, includes):
    chart = Chart("x", list(enumerate(values)), y_includes=includes, marks=[Mark(0, "a long label")])
    for width, height in ((1, 1), (7, 2), (12, 3), (40, 4), (40, 5), (200, 20)):
        assert [width_of(line) for line in chart_lines(chart, width, height, 0)] == [width] * height


@pytest.mark.parametrize("minutes", [1, 2.5, 5, 9, 10, 60])
def test_no_time_stands_twice_on_a_wide_axis(minutes):
    trend = SimpleNamespace(metric=Metric.UTIL, device=None, own=[], peers=[])
    history = SimpleNamespace(since=0, until=minutes * 60, trends=[trend], events=[])
    (chart,) = device_charts(history, None, None)
    labels = rows(chart, width=200)[-1].split()
    assert len(labels) == len(set(labels)) > 5
