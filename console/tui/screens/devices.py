"""Every GPU or rail of the fleet at once, for one metric, with the outliers first."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import devices
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.devices import device_names, readings
from clusterconsole.backends.fleet.issues import find_traffic_issues
from clusterconsole.backends.fleet.outliers import WINDOW_S, Ranking
from clusterconsole.backends.fleet.state import NodeState
from clusterconsole.backends.fleet.trends import Device
from clusterconsole.backends.telemetry.series import GPU_METRICS, LAST_MINUTE_S, PORT_METRICS, Metric
from clusterconsole.console.tui.screens.charts import ChartsScreen
from clusterconsole.console.tui.screens.node_list import NodeListScreen
from clusterconsole.widgets.base import glyphs
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.chart import Charts
from clusterconsole.widgets.base.ink import Line, Span, joined, part_at, spread, width_of
from clusterconsole.widgets.base.panes import PANE_EDGES, Deck, Pane
from clusterconsole.widgets.fleet import metrics
from clusterconsole.widgets.fleet.device_charts import device_charts
from clusterconsole.widgets.fleet.device_matrix import DeviceMatrix
from clusterconsole.widgets.fleet.usage import UserTable, usage_line
from clusterconsole.widgets.node.text import device_title, node_set

# The cells are live. Their order and marks follow at this pace, within these bounds.
NODES_RANKED_PER_S = 128
SHORTEST_RANKING_GAP_S, LONGEST_RANKING_GAP_S = 1, 16
MOST_SLOW_RAILS = 2
CHART_ROWS = 9
CHARTED_S = 600
CHARTS_INTERVAL_S = 2.0
# A cursor that is only passing through reads nothing.
CHARTS_AFTER_S = 0.15


class DevicesScreen(NodeListScreen):
    SECTION = "fleet"
    NAME = "matrix"
    ABOUT = (
        "An arrow marks a value that has been far above or below its peers' median for 10 s. Peers are the devices of "
        "the same job, or else those of the same node. A rail is the port at the same place on each node. A GPU is "
        "idle if somebody holds it and its load has stayed under 5% for 30 s. Filters are those of the Fleet screen."
    )
    AUTO_FOCUS = "DeviceMatrix"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "escape", "back", id="app.escape", tooltip="Clear, or go back"),
        Binding("enter", "open", "open", id="nodes.open", tooltip="Open the device's charts, or filter by the user"),
        Binding("m", "metric(1)", "metric", id="fleet.metric", tooltip="Next metric"),
        Binding("M", "metric(-1)", "Previous metric", show=False, id="fleet.previous_metric"),
        Binding("slash", "filter", "filter", id="fleet.filter", tooltip="Filter the nodes"),
    ]
    KEY_ORDER = ("app.escape", "nodes.open", "fleet.metric", "fleet.filter", "app.next_pane", "marks.toggle")

    def __init__(self, metric: Metric | None = None) -> None:
        self.matrix, self.users = DeviceMatrix(), UserTable()
        super().__init__(self.matrix)
        self.metric = metric or Metric.UTIL
        self._ranking = Ranking(self.metric)
        self._headline = TextView(id="summary", classes="headline", wraps=False)
        self._detail = TextView(id="detail", wraps=False)
        self.charts = Charts()
        self.charts.can_focus = self.charts.display = False
        # The node, the device and the metric that the charts are of.
        self._charted: tuple[str, Device, Metric] | None = None
        self._matrix_pane = Pane("Devices", self.matrix, self._detail, self.charts, id="devices")
        self._users_pane = Pane("Users", self.users)
        self.matrix.is_marked = self.marks.names.__contains__

    def compose_body(self) -> ComposeResult:
        """Yield the metrics and the totals, the matrix, the users and the filter."""
        yield self._headline
        yield Deck(self._matrix_pane, self._users_pane)
        yield self.filter

    def on_mount(self) -> None:
        self.attempt("compare the devices", self._follow_ranking, group="ranking")

    def under_cursor(self) -> Sequence[str]:
        """The node of the cursor's row."""
        return [self.matrix.current] if self.matrix.current else []

    def in_order(self) -> Sequence[str]:
        """The nodes row by row."""
        return self.matrix.keys

    def update_view(self) -> None:
        """Draw the newest values, in the order of the newest ranking."""
        fleet, ranking = self.fleet, self._ranking
        matching = self.listing.matches(fleet)
        listed = fleet.nodes if matching is None else matching
        self.matrix.empty = "No node matches the filter. Press esc to clear it." if ranking.names else "Comparing."
        self.matrix.show_devices([name for name in ranking.names if name in listed], fleet, ranking)
        if not self.touched and self.matrix.keys:
            self._go_to_the_worst()
        self.users.show_users(fleet.usage)
        self._headline.show(self._headlines(self.app.size.width - PANE_EDGES))
        self._matrix_pane.title = "Rails" if ranking.metric.is_of_ports else "GPUs"
        self._matrix_pane.annotate(self._note(None if matching is None else len(matching)))
        self._show_detail()

    def on_table_moved(self) -> None:
        self._show_detail()

    def on_table_chosen(self) -> None:
        self.action_open()

    def on_click(self, event: events.Click) -> None:
        if event.screen_y == self._headline.content_region.y:
            x = event.screen_x - self._headline.content_region.x
            if metric := part_at(x, self._tabs()):
                self._choose(metric)

    def action_metric(self, step: int) -> None:
        order = list(Metric)
        self._choose(order[(order.index(self.metric) + step) % len(order)])

    def action_open(self) -> None:
        if self.focused is self.users and self.users.current:
            self.filter.open(f"user:{self.users.current}")
        elif self.focused is self.matrix and (name := self.matrix.current):
            names = device_names(self.fleet.nodes[name], self._ranking.metric)
            if self.matrix.place < len(names):
                self.app.push_screen(ChartsScreen(name, names[self.matrix.place], self._ranking.metric))
            else:
                self.app.call_later(self.console_app.open_node, name, self.in_order())

    def _choose(self, metric: Metric) -> None:
        self.metric, self.touched = metric, False
        self.attempt("compare the devices", self._follow_ranking, group="ranking")
        self.refresh_view()

    async def _follow_ranking(self) -> None:
        while True:
            if self.is_in_view:
                before, self._ranking = self._ranking, await self.backend.call(devices.ranking, self.metric)
                # Otherwise the next snapshot draws it, within a second.
                if before.metric is not self.metric or not before.names:
                    self.refresh_view()
            gap_s = len(self.fleet.nodes) / NODES_RANKED_PER_S
            await asyncio.sleep(min(LONGEST_RANKING_GAP_S, max(SHORTEST_RANKING_GAP_S, gap_s)))

    def _go_to_the_worst(self) -> None:
        name, before = self.matrix.keys[0], self.matrix.place
        if outliers := self._ranking.outliers.get(name):
            self.matrix.place = max(outliers, key=outliers.__getitem__)
        self.matrix.go_to(name)
        if self.matrix.place != before:
            self.matrix.redraw()

    def _tabs(self) -> list[tuple[Metric | None, Line]]:
        tabs: list[tuple[Metric | None, Line]] = []
        for label, group in (("GPUS ", GPU_METRICS), ("  RAILS ", PORT_METRICS)):
            tabs.append((None, [(label, "dim bold")]))
            tabs += [(one, [" ", (one, "accent bold underline" if one is self.metric else "")]) for one in group]
        return tabs

    def _headlines(self, width: int) -> list[Line]:
        tabs, usage = [span for _, tab in self._tabs() for span in tab], usage_line(self.fleet.usage)
        lines: list[Line] = [spread(tabs, usage, width)] if width_of([*tabs, *usage]) + 3 <= width else [tabs, usage]
        slow = find_traffic_issues(self.fleet) if self.metric.is_of_ports else []
        for issue in slow[:MOST_SLOW_RAILS]:
            lines.append([glyphs.WARN, (f" {node_set(issue.nodes)}  ", "warn bold"), issue.summary])
        if len(slow) > MOST_SLOW_RAILS:
            lines.append([(f"  and {len(slow) - MOST_SLOW_RAILS:,} more, on the Fleet screen", "dim")])
        return lines

    def _note(self, matches: int | None) -> Line:
        title, unit, *_ = metrics.FORMATS[self._ranking.metric]
        count = sum(map(len, self._ranking.outliers.values()))
        parts: list[Line] = [
            [(f"{title} in {unit}" if unit else f"{title} since connecting", "dim")],
            [(counted(count, "outlier"), "warn")] if count else [("no outliers", "dim")],
            [] if matches is None else [(f"{matches:,} of {len(self.fleet.nodes):,} nodes", "accent")],
        ]
        return joined(parts)

    def _show_detail(self) -> None:
        node = self.fleet.nodes.get(self.matrix.current or "")
        self._detail.show([self._describe(node) if node else []])
        self.look_at(self.matrix.visible_keys)
        self._show_charts(node)

    def _show_charts(self, node: NodeState | None) -> None:
        """The room that a small fleet leaves goes to the device at the cursor."""
        # Less the pane's title, the matrix's header and the line of detail.
        rows = self._matrix_pane.size.height - 3 - len(self.fleet.nodes)
        names = device_names(node, self._ranking.metric) if node and rows > CHART_ROWS else []
        place = self.matrix.place
        wanted = (node.name, names[place], self._ranking.metric) if node and place < len(names) else None
        self.charts.display = rows > CHART_ROWS
        self.charts.styles.height = max(0, rows - 1)
        if wanted != self._charted:
            self._charted = wanted
            self.charts.show([])
            self.attempt("read the charts", self._follow_charts, group="charts")

    async def _follow_charts(self) -> None:
        while self._charted:
            await asyncio.sleep(CHARTS_AFTER_S)
            name, device, metric = self._charted
            if self.is_in_view:
                history = await self.backend.call(devices.history, name, device, CHARTED_S)
                known = history._replace(since=history.until - max(LAST_MINUTE_S, history.known_s))
                self.charts.show(device_charts(known, device, metric)[: max(1, self.charts.size.height // CHART_ROWS)])
            await asyncio.sleep(CHARTS_INTERVAL_S)

    def _describe(self, node: NodeState) -> Line:
        metric, place, telemetry = self._ranking.metric, self.matrix.place, self.fleet.live(node.name)
        names = device_names(node, metric)
        if not telemetry or place >= len(names):
            return []
        value, peers = readings(node, telemetry, metric)[place], self._ranking.peers_of(node, place)
        text = metrics.with_unit(metric)
        line: list[Span | str] = [(f"  {node.name} {device_title(names[place])}  ", "bold"), text(value)]
        if value is not None and peers is not None and metric is not Metric.ERRORS:
            is_outlier = place in self._ranking.outliers.get(node.name, {})
            line.append((f", and its peers {text(peers)} over {WINDOW_S} s", "warn" if is_outlier else "dim"))
        if metric.is_of_ports:
            problem: Line = [] if node.rails[place].active else [("the port is down", "fail")]
        else:
            checks = [check for check in node.problems if names[place] in check.gpus]
            problem = [(checks[0].summary, glyphs.emphasis(checks[0].status))] if checks else []
        return joined([line, problem])
