"""Every check on every node, with equal nodes folded, and the evidence for the cell at the cursor."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import checks, exclusions
from clusterconsole.backends.api.check_values import ProfileInfo
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.fleet.matrix import MatrixRow, RowFolding
from clusterconsole.backends.fleet.state import NodeState
from clusterconsole.backends.health.result import CheckResult
from clusterconsole.console.tui.dialogs.base import AskText
from clusterconsole.console.tui.dialogs.save import ask_path
from clusterconsole.console.tui.screens.node_list import NodeListScreen
from clusterconsole.widgets.base import units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line, joined, labelled, spread
from clusterconsole.widgets.base.panes import PANE_EDGES, Deck, Pane
from clusterconsole.widgets.fleet.health_matrix import HealthMatrix
from clusterconsole.widgets.fleet.summary import counts_lines
from clusterconsole.widgets.node.evidence import CheckTable, evidence_lines, tally, verdict_lines
from clusterconsole.widgets.node.text import named, node_set, work_warnings

MAX_WORDINGS = 8
# With fewer, the source and the age would push the next step out of view.
FULL_EVIDENCE_ROWS = 9


class HealthScreen(NodeListScreen):
    SECTION = NAME = "health"
    ABOUT = (
        "Nodes with equal results share a row, and keys act on all of them. A column such as "
        "'5 more' shows the worst of several checks; enter spreads it out. "
        "Checks that apply to no node have no column."
    )
    AUTO_FOCUS = "HealthMatrix"
    CHANGES = NodeListScreen.CHANGES | {"exclude_failed"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", id="nodes.open", tooltip="Spread out a shared column, or open the nodes"),
        Binding("b", "fold", "unfold", id="health.fold", tooltip="A row for each node, or fold again"),
        Binding("slash", "filter", "filter", id="fleet.filter", tooltip="Filter the nodes, as on the fleet screen"),
        Binding("p", "profile", "profile", id="health.profile", tooltip="Choose what the nodes are expected to have"),
        Binding("B", "save_profile", "Save a healthy node as a profile", show=False, id="health.save_profile"),
        Binding("ctrl+x", "exclude_failed", "Exclude every node that fails", show=False, id="health.exclude_failed"),
    ]
    KEY_ORDER = (
        *("nodes.open", "nodes.exclude", "nodes.recheck", "nodes.deep", "health.fold", "nodes.export"),
        *("app.next_pane", "fleet.filter", "health.profile"),
    )

    def __init__(self) -> None:
        self.matrix, self.checks = HealthMatrix(), CheckTable()
        super().__init__(self.matrix)
        self.evidence = TextView(scrolls=True)
        self._matrix_pane = Pane("Results", self.matrix, id="results")
        self._evidence_pane = Pane("Evidence", self.evidence)
        self._checks_pane = Pane("All checks", self.checks)
        self._folding = RowFolding()
        self._rows: list[MatrixRow] = []
        # The nodes and the filter's matches that the rows were made from.
        self._rows_nodes: Mapping[str, NodeState] | None = None
        self._rows_matching: frozenset[str] | None = None
        self._folded = True
        self._profile: str | None = None
        self.matrix.is_marked = lambda key: self.marks.cover(self.matrix.rows[key].nodes)

    def compose_body(self) -> ComposeResult:
        """Yield the summary, the matrix, the evidence and the filter."""
        yield TextView(id="summary", classes="headline", wraps=False)
        yield self._matrix_pane
        yield Deck(self._evidence_pane, self._checks_pane)
        yield self.filter

    def on_mount(self) -> None:
        self.attempt("read the profile", self._read_profile)

    def under_cursor(self) -> Sequence[str]:
        """All the nodes that share the cursor's row."""
        return self.matrix.row.nodes if self.matrix.row else ()

    def in_order(self) -> Sequence[str]:
        """The nodes row by row."""
        return [name for row in self.matrix.rows.values() for name in row.nodes]

    def report_targets(self) -> Sequence[str]:
        """The marked nodes, or else all that are listed."""
        return self.targets() if self.marks.names else self.in_order()

    def check_in_question(self) -> str | None:
        """The check at the cursor of the list or of the matrix."""
        return self.checks.current if self.focused is self.checks else self.matrix.check_id

    def update_view(self) -> None:
        """Draw the matrix and the evidence from the newest snapshot."""
        fleet, width = self.fleet, self.app.size.width - PANE_EDGES
        matching = self.listing.matches(fleet)
        if self._rows_nodes is not fleet.nodes or self._rows_matching != matching:
            nodes = (node for node in fleet.nodes.values() if matching is None or node.name in matching)
            self._rows = self._folding.rows(nodes, folded=self._folded)
            self._rows_nodes, self._rows_matching = fleet.nodes, matching
        self.matrix.show_rows(self._rows, fleet, width, compact=self.is_compact)
        if not self.touched and self.matrix.keys:
            self.matrix.go_to(self.matrix.keys[0])
        deep = self.console_app.deep
        counts = joined(counts_lines(fleet), "   ")
        profile = [(f"profile {self._profile}" if self._profile else "judged against peers", "dim")]
        summary: list[Line] = [spread(counts, profile, width)]
        if deep.running:
            summary.append(deep.line())
        self.query_one("#summary", TextView).show(summary)
        self._matrix_pane.annotate([("nodes with equal results share a row" if self._folded else "", "dim")])
        self.look_at(())
        self._show_evidence()

    def clear(self) -> bool:
        """Drop the filter, or else close the columns that were spread out, or else drop the marks."""
        if self.filter.display or not self.matrix.opened:
            return super().clear()
        self.matrix.opened.clear()
        self.refresh_view()
        return True

    def on_table_moved(self) -> None:
        self._show_evidence()

    def on_descendant_focus(self) -> None:
        self._show_evidence()

    def on_table_chosen(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        heading = self.matrix.heading
        if self.focused is self.matrix and heading and len(heading.check_ids) > 1:
            self.matrix.opened.add(heading.group)
            self.refresh_view()
        elif names := self.under_cursor():
            self.app.call_later(self.console_app.open_node, names[0], self.in_order())

    def action_fold(self) -> None:
        self._folded = not self._folded
        self._rows_nodes = None
        self.refresh_view()

    def action_profile(self) -> None:
        async def choose() -> None:
            lines = [["A machine size such as nd96isr_h100_v5, or a file: our YAML or an NHC .conf."]]
            text = await self.ask(AskText("Health profile", lines, placeholder="empty: no profile"))
            if text is not None:
                self._show_profile(await self.backend.call(checks.use_profile, text.strip() or None))

        self.attempt("use the profile", choose)

    def action_save_profile(self) -> None:
        self.act("save the profile", self._save_profile)

    def action_exclude_failed(self) -> None:
        self.console_app.attempt("exclude the failed nodes", self._exclude_failed)

    async def _save_profile(self, nodes: Sequence[NodeState]) -> None:
        healths = [node.health for node in nodes if node.health and not node.error]
        if not (model := checks.profile_model(healths)):
            raise ClusterConsoleError("It takes a healthy node.", "Move the cursor to one, or mark one.")
        about = f"On this machine. Load it with p to judge every node by {model.name}."
        if not (path := await ask_path(self.app, f"Save {model.name} as a profile", about, "profile.yaml")):
            return
        exists = await self.backend.call(checks.profile_exists, str(path))
        if not exists or await self.confirm("Replace the file?", [[str(path)]], "Replace"):
            await self.backend.call(checks.save_profile, str(path), model)
            self.notify(f"Saved {model.name} as the profile {path}")

    async def _exclude_failed(self) -> None:
        names = [node.name for node in self.fleet.nodes.values() if node.health and not node.error]
        if not (reasons := await self.backend.call(exclusions.failed_nodes, names)):
            self.notify("No node that is in use fails a check.")
            return
        lines = [*work_warnings(self.fleet.nodes[name] for name in reasons), *labelled(reasons.items())]
        if await self.confirm(f"Exclude {named(list(reasons))}?", lines, "Exclude", danger=False):
            await self.show_change("Excluded", await self.backend.call(exclusions.exclude_failed, reasons))

    async def _read_profile(self) -> None:
        self._show_profile(await self.backend.call(checks.profile))

    def _show_profile(self, profile: ProfileInfo) -> None:
        self._profile = profile.name
        for note in profile.notes:
            self.notify(note, title="Profile", severity="warning")
        self.refresh_view()

    def _show_evidence(self) -> None:
        if not (row := self.matrix.row) or self._rows_nodes is not self.fleet.nodes:
            self.evidence.show([])
            self.checks.show([], lambda _: ())
            self._evidence_pane.annotate([])
            self._checks_pane.annotate([])
            return
        first, check_id = self.fleet.nodes[row.nodes[0]], self.check_in_question()
        is_beside = not (self.is_compact or self.maximized or self.focused is self.checks)
        told = next((check for check in first.problems if check.id == check_id), None) if is_beside else None
        self.checks.show_checks(first, told, "see the evidence")
        if check_id:
            self.checks.go_to(check_id)
        self.evidence.show(self._evidence(row, check_id) if check_id and row.statuses else verdict_lines(first))
        where = node_set(row.nodes, 30)
        self._evidence_pane.annotate([(f"{check_id} on {where}" if check_id else where, "dim")])
        age = [(f"{units.duration(time.time() - first.health.checked_at)} ago", "dim")] if first.health else []
        self._checks_pane.annotate(joined([[(first.name, "dim")], age, tally(first.checks)]))

    def _evidence(self, row: MatrixRow, check_id: str) -> list[Line]:
        """The evidence of the row's first node, and then what differs on the others."""
        wordings: dict[str, list[tuple[NodeState, CheckResult]]] = defaultdict(list)
        place = list(row.statuses).index(check_id) if check_id in row.statuses else None
        for name in row.nodes:
            node = self.fleet.nodes[name]
            if node.health and place is not None:
                check = node.health.checks[place]
                wordings[check.summary].append((node, check))
        if not wordings:
            return []
        groups = list(wordings.values())
        node, check = groups[0][0]
        lines = evidence_lines(check, node.since.get(check_id), brief=self.evidence.size.height < FULL_EVIDENCE_ROWS)
        if len(groups) > 1:
            lines += [[], [(f"That is {node.name}. By node:", "dim")]]
            for group in groups[:MAX_WORDINGS]:
                names = tuple(node.name for node, _ in group)
                lines.append([(f"{node_set(names)}  ", "label"), group[0][1].summary])
            if len(groups) > MAX_WORDINGS:
                lines.append([(f"and {len(groups) - MAX_WORDINGS:,} more; b unfolds the row", "dim")])
        return lines
