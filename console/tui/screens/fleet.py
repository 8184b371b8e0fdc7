"""The fleet: what needs attention, a map, and a table. The three share one cursor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.issues import Issue, find_issues, find_job_issues, find_traffic_issues
from clusterconsole.backends.fleet.query import ORDERS
from clusterconsole.backends.fleet.state import Condition, NodeState
from clusterconsole.backends.telemetry.series import Metric
from clusterconsole.console.tui.screens.node_list import NodeListScreen
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line, joined
from clusterconsole.widgets.base.panes import PANE_EDGES, Deck, Pane
from clusterconsole.widgets.base.table import Table
from clusterconsole.widgets.fleet.map_data import METRICS, MapData
from clusterconsole.widgets.fleet.map_pane import MapPane
from clusterconsole.widgets.fleet.summary import summary_line, trouble_lines
from clusterconsole.widgets.fleet.tables import IssueTable, JobTable, NodeTable
from clusterconsole.widgets.fleet.usage import usage_line
from clusterconsole.widgets.node.evidence import next_step

MAP_SHARE = 0.4
ISSUES_SHARE = 0.2
ADVICE_FROM_HEIGHT = 45
ADVICE_LINES = 3

_OF_THE_MAP = {"memory": Metric.MEMORY, "temp": Metric.TEMP, "ib": Metric.SENT}


class FleetScreen(NodeListScreen):
    SECTION = NAME = "fleet"
    ABOUT = (
        "The map, the issues and the table share one cursor. Keys act on the marked nodes, or else on the cursor's.\n"
        "A filter is words that must all match: part of a name, gpu[01-16], temp>80, util<5, mem>90, ib>100 (Gb/s), "
        "gpus<8, status:fail,warn, status:free, status:idle, job:NAME, check:ID, user:NAME, "
        "model:H100, driver:570. ! before a word turns it round."
    )
    AUTO_FOCUS = "NodeTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", id="nodes.open", tooltip="Open the node or the job"),
        Binding("V", "matrix", "all GPUs", id="fleet.matrix", tooltip="Every GPU and rail at once, outliers first"),
        Binding("slash", "filter", "filter", id="fleet.filter", tooltip="Filter the nodes"),
        Binding("m", "metric(1)", "metric", id="fleet.metric", tooltip="Next metric on the map"),
        Binding("M", "metric(-1)", "Previous metric on the map", show=False, id="fleet.previous_metric"),
        Binding("b", "racks", "Group the map by rack, as the names give it", show=False, id="fleet.racks"),
        Binding("o", "sort", "sort", id="fleet.sort", tooltip="Sort the table by the next column"),
        Binding("O", "reverse", "Reverse the table's order", show=False, id="fleet.reverse"),
        Binding("right_square_bracket", "step(1)", "Next node", show=False, id="nodes.next"),
        Binding("left_square_bracket", "step(-1)", "Previous node", show=False, id="nodes.previous"),
    ]
    KEY_ORDER = (
        *("nodes.open", "fleet.matrix", "app.next_pane", "fleet.filter", "marks.toggle", "nodes.exclude"),
        *("fleet.metric", "nodes.run", "nodes.launch", "fleet.sort", "nodes.shell"),
    )

    def __init__(self) -> None:
        self.issues, self.jobs, self.table = IssueTable(), JobTable(), NodeTable()
        super().__init__(self.table)
        self.map_pane = MapPane()
        self._advice = TextView(id="advice")
        self._panes = {
            "issues": Pane("Needs attention", self.issues, self._advice),
            "jobs": Pane("Jobs", self.jobs),
            "nodes": Pane("Nodes", self.table, id="nodes"),
        }
        # The nodes that the issues and the count were worked out from.
        self._examined: Mapping[str, NodeState] = {}
        self._found_issues: list[Issue] = []
        self._free_count = 0
        # The nodes that the issues name now, and those that they named at the last drawing.
        self._has_issues: set[str] = set()
        self._had_issues: set[str] = set()
        self._grid = "", ""
        self.table.is_marked = self.marks.names.__contains__
        self.issues.is_marked = lambda key: self.marks.cover(self.issues.issues[key].nodes)

    def compose_body(self) -> ComposeResult:
        """Yield the summary, the map, the three tables and the filter."""
        yield TextView(id="summary", classes="headline", wraps=False)
        yield self.map_pane
        yield Deck(*self._panes.values())
        yield self.filter

    @property
    def current(self) -> str | None:
        """The node at the cursor. The focused pane decides, since the others hear of a move a moment later."""
        name = self.map_pane.map.current
        issue = self.issues.issue
        if self.focused is self.issues and issue:
            return name if name in issue.nodes else issue.nodes[0]
        return self.table.current if self.focused is self.table else name

    def select(self, name: str) -> None:
        """Move the cursor of every pane to this node."""
        self.table.go_to(name)
        self.issues.go_to_node(name)
        self.map_pane.go_to(name)
        self._advice.show(next_step(self.issues.issue.advice if self.issues.issue else None))
        self.look_at([name, *self.table.visible_keys])

    def under_cursor(self) -> Sequence[str]:
        """The cursor's node, or all those of its issue or its job."""
        if self.focused is self.issues and self.issues.issue:
            return self.issues.issue.nodes
        if self.focused is self.jobs and self.jobs.current:
            return [name for name in self.jobs.jobs[self.jobs.current].nodes if name in self.fleet.nodes]
        return [self.current] if self.current else []

    def in_order(self) -> Sequence[str]:
        """The nodes in the order of the issues, the map or the table, whichever has the focus."""
        if self.focused is self.issues:
            return [name for issue in self.issues.issues.values() for name in issue.nodes]
        if self.focused is self.map_pane.map:
            return [name for name in self.fleet.nodes if self.map_pane.map.map_data.is_shown(name)]
        return self.listing.names

    def listed(self) -> Sequence[str]:
        """All that pass the filter, whichever pane has the focus."""
        return self.listing.names

    def shell_target(self) -> str | None:
        """The cursor's node, whatever is marked."""
        return self.current

    def check_in_question(self) -> str | None:
        """The check of the issue at the cursor."""
        return self.issues.issue.check_id if self.focused is self.issues and self.issues.issue else None

    def update_view(self) -> None:
        """Draw every pane from the newest snapshot."""
        fleet, (width, height) = self.fleet, self.app.size
        if fleet.nodes is not self._examined:
            self._examined = fleet.nodes
            self._found_issues = find_issues(fleet.nodes.values())
            self._free_count = sum(node.is_free for node in fleet.nodes.values())
        held = self.touched and self.focused is self.table
        self.listing.update(fleet, held_at=self.table.current if held else None)
        self._show_issues()
        marks, matching = frozenset(self.marks.names), self.listing.matching
        map_data = MapData(fleet, self.map_pane.metric, marks, matching, self._issues_are_in_view(height))
        self.query_one("#summary", TextView).show([summary_line(fleet, width - 2), *trouble_lines(fleet)])
        map_lines = height - 4 if self.maximized is self.map_pane else int(height * MAP_SHARE)
        self.map_pane.show(map_data, width - PANE_EDGES, map_lines, fills=self.maximized is self.map_pane)
        self.table.show_nodes(self.listing.names, map_data, width - PANE_EDGES, self.listing.order)
        self.jobs.show_jobs(map_data)
        self._size_the_panes(height)
        self._annotate()
        if not self.touched and self.listing.names:
            self._go_to_the_worst()
        self._stay_on_an_excluded_node()
        self._share_cursor()

    def on_descendant_focus(self) -> None:
        self._share_cursor()

    def on_table_moved(self) -> None:
        self._share_cursor()

    def on_node_map_moved(self) -> None:
        self._share_cursor()

    def on_table_chosen(self) -> None:
        self.action_open()

    def on_node_map_chosen(self) -> None:
        self.action_open()

    def on_map_pane_changed(self) -> None:
        self.refresh_view()

    def on_table_header_clicked(self, event: Table.HeaderClicked) -> None:
        if event.table is not self.table:
            return
        if order := self.table.orders[event.key]:
            self._sort(order, reverse=order == self.listing.order and not self.listing.reverse)

    def action_open(self) -> None:
        if self.focused is self.jobs and self.jobs.current:
            self.console_app.attempt("open the job", partial(self.console_app.open_job, self.jobs.current))
        elif self.current:
            order = list(dict.fromkeys(self.in_order()))
            self.app.call_later(self.console_app.open_node, self.current, order)

    def action_matrix(self) -> None:
        from clusterconsole.console.tui.screens.devices import DevicesScreen

        is_on_a_rail = (self.check_in_question() or "").startswith("rail ")
        self.app.push_screen(DevicesScreen(Metric.SENT if is_on_a_rail else _OF_THE_MAP.get(self.map_pane.metric)))

    def action_filter(self) -> None:
        self.query_one(Deck).bring_forward(self._panes["nodes"])
        super().action_filter()

    def action_metric(self, step: int) -> None:
        self.map_pane.metric = METRICS[(METRICS.index(self.map_pane.metric) + step) % len(METRICS)]
        self.refresh_view()

    def action_racks(self) -> None:
        self.map_pane.by_rack = not self.map_pane.by_rack
        self.refresh_view()

    def action_sort(self) -> None:
        self._sort(ORDERS[(ORDERS.index(self.listing.order) + 1) % len(ORDERS)], reverse=False)

    def action_reverse(self) -> None:
        self._sort(self.listing.order, reverse=not self.listing.reverse)

    def action_step(self, step: int) -> None:
        if names := list(dict.fromkeys(self.in_order())):
            place = names.index(self.current) + step if self.current in names else 0
            self.select(names[place % len(names)])

    def _sort(self, order: str, *, reverse: bool) -> None:
        self.listing.sort(order, reverse=reverse)
        self.refresh_view()
        if self.listing.names:
            self.select(self.listing.names[0])
        if not self.maximized:
            self.table.focus()

    def _share_cursor(self) -> None:
        if name := self.current:
            self.select(name)

    def _stay_on_an_excluded_node(self) -> None:
        """Its issue has gone, so the table takes the focus. The next key then still means that node."""
        node = self.fleet.nodes.get(self.map_pane.map.current or "")
        is_on_issues = self.touched and self.focused is self.issues
        if is_on_issues and node and node.exclusions and node.name in self._had_issues - self._has_issues:
            self.minimize()
            self.select(node.name)
            self.set_focus(self.table)

    def _issues_are_in_view(self, height: int) -> bool:
        return not (self.maximized or self.is_compact) and len(self.issues.keys) <= int(height * ISSUES_SHARE)

    def _go_to_the_worst(self) -> None:
        if self.issues.keys:
            self.issues.go_to(self.issues.keys[0])
        self.set_focus(self.issues if self.issues.keys else self.table)
        self.select(self.issues.issue.nodes[0] if self.issues.issue else self.listing.names[0])

    def _size_the_panes(self, height: int) -> None:
        has_room = self.is_compact or self.maximized is not None or height >= ADVICE_FROM_HEIGHT
        self._advice.display = bool(self.issues.keys) and has_room
        rows = min(int(height * ISSUES_SHARE), max(2, len(self.issues.keys), len(self.jobs.keys)))
        if self._advice.display:
            rows += ADVICE_LINES
        grid = f"{1 + rows} 1fr", "3fr 2fr" if self.jobs.keys else "3fr 1fr"
        if grid != self._grid:
            styles, self._grid = self.query_one(Deck).styles, grid
            styles.grid_rows, styles.grid_columns = grid

    def _show_issues(self) -> None:
        waiting = self.fleet.counts[Condition.CONNECTING] or not self.fleet.nodes
        self.issues.empty = "Waiting for the nodes to answer." if waiting else "Nothing needs attention."
        found = [*find_job_issues(self.fleet), *self._found_issues, *find_traffic_issues(self.fleet)]
        self._had_issues, self._has_issues = self._has_issues, {name for issue in found for name in issue.nodes}
        self.issues.show_issues(found, self.fleet)

    def _annotate(self) -> None:
        free, listing = self._free_count, self.listing
        self._panes["issues"].annotate([], self.issues.badge)
        idle: Line = [(f"{counted(free, 'node is', 'nodes are')} free", "dim")]
        is_too_early = not self.fleet.nodes or (not free and self.fleet.counts[Condition.CONNECTING])
        self._panes["jobs"].annotate([] if is_too_early else idle, self.jobs.badge)
        shown: Line = []
        if listing.matching is not None:
            shown = [(f"{len(listing.names):,} of {len(self.fleet.nodes):,}", "accent")]
        order = f"by {listing.order}, reversed" if listing.reverse else f"by {listing.order}"
        self._panes["nodes"].annotate(
            joined([shown, [(order, "dim")], [] if self.is_compact else usage_line(self.fleet.usage)], "   ")
        )
