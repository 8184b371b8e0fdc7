"""One node: its verdict, devices, processes, checks and history."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from clusterconsole.backends.api import history, processes
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.text import plain
from clusterconsole.backends.fleet.issues import find_traffic_issues
from clusterconsole.backends.fleet.state import NodeState
from clusterconsole.backends.health.result import CheckResult
from clusterconsole.console.tui.screens.charts import ChartsScreen
from clusterconsole.console.tui.screens.fleet import FleetScreen
from clusterconsole.console.tui.screens.node_actions import NodeActionsScreen
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line, joined, labelled, width_of
from clusterconsole.widgets.base.panes import PANE_EDGES, Deck, Pane
from clusterconsole.widgets.base.table import Table
from clusterconsole.widgets.node.evidence import (
    CheckTable,
    evidence_lines,
    finding,
    next_step,
    tally,
    verdict_lines,
)
from clusterconsole.widgets.node.tables import CLOCK_FROM_WIDTH, GpuTable, PortTable, ProcessTable
from clusterconsole.widgets.node.text import staleness

TIMELINE_INTERVAL_S = 2.0
# From here on, three panes fit beside the checks.
TALL_ROWS = 45

_EVENT_ROLES = {"fail": "fail", "blamed": "fail", "warn": "warn", "unreachable": "unknown"}


class NodeScreen(NodeActionsScreen):
    SECTION = "fleet"
    NAME = "node"
    ABOUT = (
        "The graphs cover the last minute, and enter opens a device's last day. A port's errors count from when the "
        "console connected. Ports stand in the rows of their GPUs, where they pair off along the PCI bus. Those that "
        "carry no training traffic come last, with a dot."
    )
    AUTO_FOCUS = "GpuTable"
    CHANGES = NodeActionsScreen.CHANGES | {"kill"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "escape", "back", id="app.escape", tooltip="Clear, or go back"),
        Binding("enter", "open", "charts", id="nodes.open", tooltip="Chart the GPU or port over time"),
        Binding("right_square_bracket", "step(1)", "next node", id="nodes.next"),
        Binding("left_square_bracket", "step(-1)", "Previous node", show=False, id="nodes.previous"),
        Binding("X", "exclude_gpu", "exclude GPU", id="node.exclude_gpu", tooltip="Exclude only the GPU at the cursor"),
        Binding("K", "kill", "kill", id="node.kill", tooltip="Signal the process at the cursor of Processes"),
        Binding("y", "copy", "copy report", id="nodes.copy", tooltip="Copy a report for a support ticket"),
    ]
    KEY_ORDER = (
        *("app.escape", "nodes.open", "app.next_pane", "nodes.next", "nodes.exclude", "node.exclude_gpu"),
        *("nodes.include", "node.kill", "nodes.recheck", "nodes.shell", "nodes.logs", "nodes.copy"),
    )

    def __init__(self, name: str, order: Sequence[str]) -> None:
        super().__init__()
        self.node_name = name
        self._order = order
        self.gpus, self.ports, self.processes = GpuTable(), PortTable(), ProcessTable()
        self.checks = CheckTable()
        self.evidence = TextView(scrolls=True)
        self.timeline = TextView(scrolls=True)
        self._panes = {
            "gpus": Pane("GPUs", self.gpus, id="gpus"),
            "ports": Pane("Ports", self.ports, id="ports"),
            "checks": Pane("Checks", self.checks, id="checks"),
            "evidence": Pane("Evidence", self.evidence),
            "processes": Pane("Processes", self.processes),
            "timeline": Pane("Timeline", self.timeline, id="timeline"),
        }
        self._pointed_at_the_fault = False
        self._events: Sequence[history.Event] = ()

    @property
    def node(self) -> NodeState:
        unlisted = NodeState(self.node_name, error=f"no longer in {self.fleet.source}")
        return self.fleet.nodes.get(self.node_name, unlisted)

    @property
    def subject(self) -> str:
        return self.node_name

    def compose_body(self) -> ComposeResult:
        """Yield the title, the verdict, the GPUs and the other panes."""
        yield TextView(id="title", classes="headline", wraps=False)
        yield TextView(id="verdict-lines")
        gpus, ports, *others = self._panes.values()
        yield Horizontal(gpus, ports, id="devices")
        yield Deck(*others)

    def on_mount(self) -> None:
        self.attempt("read the history", self._follow_timeline, group="timeline")

    def targets(self) -> Sequence[str]:
        """This node alone, while the hostfile lists it."""
        return [self.node_name] if self.node_name in self.fleet.nodes else []

    def check_in_question(self) -> str | None:
        """The check at the cursor of the list."""
        return self.checks.current

    def update_view(self) -> None:
        """Draw every pane from the newest snapshot."""
        node, width = self.node, self.app.size.width - PANE_EDGES
        live = bool(self.fleet.live(node.name))
        self.look_at((), node.name)
        self.query_one("#title", TextView).show([self._title(width)])
        self.query_one("#verdict-lines", TextView).show(verdict_lines(node) + self._traffic_lines())
        self._show_devices(live)
        self.processes.show_processes(node, live)
        count = len(self.processes.keys)
        self._panes["processes"].annotate([], [(str(count), "dim")] if count else [])
        self._show_checks()
        self._show_events()
        self.set_class(self.app.size.height >= TALL_ROWS, "-tall")

    def on_table_moved(self) -> None:
        self._show_evidence()

    def on_descendant_focus(self) -> None:
        self.call_after_refresh(self.refresh_view)
        self.refresh_bindings()

    def on_table_chosen(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        if self.focused is self.ports and self.ports.current is not None:
            self.app.push_screen(ChartsScreen(self.node_name, self.ports.current))
        elif self.focused is self.gpus and self._gpu is not None:
            self.app.push_screen(ChartsScreen(self.node_name, self._gpu))

    def action_step(self, step: int) -> None:
        self._order = [name for name in self._order if name in self.fleet.nodes] or list(self.fleet.nodes)
        place = self._order.index(self.node_name) + step if self.node_name in self._order else 0
        self.node_name = self._order[place % len(self._order)]
        beneath = self.app.screen_stack[0]
        if isinstance(beneath, FleetScreen):
            beneath.select(self.node_name)
        self._pointed_at_the_fault = False
        self._events = ()
        self.timeline.show([])
        self.attempt("read the history", self._follow_timeline, group="timeline")
        self.refresh_view()

    def action_exclude_gpu(self) -> None:
        gpu = self._gpu
        if gpu is None:
            self.notify("This node has no GPU to exclude.")
        else:
            self.act("exclude", lambda nodes: self.exclude(nodes, gpu))

    def action_include(self) -> None:
        """Include the node again, or on an excluded GPU only that one."""
        gpu = self._gpu if self.focused is self.gpus else None
        gpus = [gpu] if gpu is not None and self.node.gpu_exclusion(gpu) else []
        self.act("include", lambda nodes: self.include(nodes, gpus))

    def possible_actions(self) -> Mapping[str, object]:
        """A process can be signalled, and a device charted, only while the cursor is on it."""
        return {
            "kill": self.focused is self.processes and self.processes.current,
            "open": self.focused in (self.gpus, self.ports),
        }

    def action_kill(self) -> None:
        if current := self.processes.current:
            self.attempt("signal the process", partial(self._kill, self.node_name, current[1]))

    async def _kill(self, name: str, pid: int) -> None:
        (process,) = await self.backend.call(processes.describe, name, [pid])
        job = process.job and f"{process.job}. If that still runs, this makes it fail."
        age = f"{units.duration(process.age_s)} ago"
        lines = labelled([("Owner", process.user), ("Started", age), ("Job", job), ("Command", process.command)])
        questions = (f"Send SIGTERM to {pid} on {name}?", f"{pid} still runs on {name}. Send SIGKILL?")
        for force, question in zip((False, True), questions, strict=True):
            if not await self.confirm(question, lines, "Kill" if force else "Signal"):
                return
            (result,) = await self.backend.call(processes.kill, name, [process], force=force)
            if result.ended:
                self.notify(f"Process {pid} has ended.")
                return
        raise ClusterConsoleError(f"Process {pid} survived SIGKILL. It may be stuck in the driver.")

    def action_copy(self) -> None:
        async def copy() -> None:
            self.app.copy_to_clipboard(plain(await self.report()))
            self.notify("Copied the report. If your terminal ignores that, ctrl+s saves it.")

        self.attempt("copy the report", copy)

    @property
    def _gpu(self) -> int | None:
        facts, place = self.node.facts, self.gpus.current
        return facts.gpus[place].index if facts and place is not None and place < len(facts.gpus) else None

    @property
    def _told(self) -> CheckResult | None:
        """The check whose finding and next step the verdict gives, unless a zoom hides that."""
        check = self.node.worst_check
        return check if check and check.summary == self.node.trouble and not self.maximized else None

    def _title(self, width: int) -> Line:
        node, reading = self.node, self.fleet.live(self.node_name)
        mark, role = glyphs.glyph(node.condition)
        title = [("Fleet › ", "dim"), (node.name, "bold"), (f"   {mark} {node.condition.upper()}   ", f"{role} bold")]
        facts = [job.name + " is " + job.state for job in node.jobs]
        if node.facts:
            models = Counter(gpu.name for gpu in node.facts.gpus if gpu.name)
            facts += [f"{count} × {name}" for name, count in models.items()]
            if node.facts.driver_version:
                facts.append(f"driver {node.facts.driver_version}")
            if node.facts.uptime_s:
                facts.append(f"up {units.duration(node.facts.uptime_s)}")
        if reading:
            now = reading.sample
            facts.append(f"CPU {units.percent(now.cpu_pct)}")
            facts.append(f"RAM {units.size(now.memory_used_bytes)}/{units.size(now.memory_total_bytes)}")
        while facts and width_of(title) + width_of([" · ".join(facts)]) > width:
            facts.pop()
        return [*title, (" · ".join(facts), "dim")]

    def _traffic_lines(self) -> list[Line]:
        """A slow port fails no check, so the verdict does not know of it."""
        issue = next((issue for issue in find_traffic_issues(self.fleet) if self.node_name in issue.nodes), None)
        if not issue:
            return []
        return [finding(issue.condition, issue.summary), *([] if self.node.trouble else next_step(issue.advice))]

    def _show_devices(self, live: bool) -> None:
        """Every GPU and port comes before the other panes, as far as half of the terminal's height allows."""
        node, (width, height) = self.node, self.app.size
        reading, gpus, ports = self.fleet.readings.get(node.name), self._panes["gpus"], self._panes["ports"]
        ports.display = bool(node.facts and node.facts.ib)
        ports_width = max(PortTable.least_width(node) + PANE_EDGES, width // 3) if ports.display else 0
        ports_width = min(ports_width, width // 2)
        ports.styles.width = "1fr" if self.maximized else ports_width
        gpus_width = width - ports_width - (ports.display and not self.is_compact)
        self.gpus.empty = (node.facts.gpu_error or "This node has no GPUs.") if node.facts else "Not read yet."
        self.gpus.show_gpus(node, reading, live, (width if self.maximized else gpus_width) - PANE_EDGES)
        slow = {port.rail for port in self.fleet.slow_ports if node.name in port.nodes}
        self.ports.show_ports(node, reading, live, slow, (width if self.maximized else ports_width) - PANE_EDGES)
        rows = min(max(2, len(self.gpus.keys), len(self.ports.keys)), height // 2 - 1)
        hides_columns = self.gpus.keys and not self.maximized and gpus_width - PANE_EDGES < CLOCK_FROM_WIDTH
        gpus_note = staleness(node, self.fleet) or ([("zoom for more columns", "dim")] if hides_columns else [])
        notes: dict[Table[Any], Line] = {self.gpus: gpus_note, self.ports: [("in Gb/s", "dim")]}
        for pane, (table, note) in zip((gpus, ports), notes.items(), strict=True):
            table.styles.height = "1fr" if self.maximized else rows + 1
            is_cut = len(table.keys) > rows and not self.maximized
            pane.annotate(joined([note, [(f"{rows} of {len(table.keys)} shown", "warn")] if is_cut else []]))

    def _show_checks(self) -> None:
        node = self.node
        self.checks.show_checks(node, self._told)
        if node.checks and not self._pointed_at_the_fault:
            self._pointed_at_the_fault = True
            self.checks.go_to(node.checks[0].id)
            self.gpus.go_to(next((index for check in node.problems for index in check.gpus), 0))
            self.ports.go_to(next((port.name for port in node.rails if not port.active), ""))
        age = f"{units.duration(time.time() - node.health.checked_at)} ago" if node.health else ""
        age_role = "warn" if node.error else "dim"
        note = joined([tally(node.checks), [(age, age_role)] if age else []])
        badge = [glyphs.glyph(node.problems[0].status)] if node.problems else []
        self._panes["checks"].annotate([(age, "dim")] if self.is_compact else note, badge)
        self._show_evidence()

    def _show_evidence(self) -> None:
        check = next((check for check in self.node.checks if check.id == self.checks.current), None)
        is_told = check is self._told
        self.evidence.show(evidence_lines(check, self.node.since.get(check.id), is_told=is_told) if check else [])
        self._panes["evidence"].annotate([(check.id, "dim")] if check else [])

    def _show_events(self) -> None:
        if self._events:
            told = self._told
            self.timeline.show([_event_line(event, told) for event in self._events])

    async def _follow_timeline(self) -> None:
        name = self.node_name
        while True:
            try:
                self._events = await self.backend.call(history.timeline, name)
                if not self._events:
                    self.timeline.show([[("Nothing has happened yet.", "dim")]])
                self._show_events()
            except ClusterConsoleError as error:
                self._events = ()
                self.timeline.show([[(str(error), "warn")]])
            await asyncio.sleep(TIMELINE_INTERVAL_S)


def _event_line(event: history.Event, told: CheckResult | None) -> Line:
    moment, role = (f"{units.moment(event.at)}  ", "label"), _EVENT_ROLES.get(event.kind, "")
    # These kinds' texts do not say what happened.
    prefix = f"{event.kind}: " if event.kind in ("kernel", "excluded") else ""
    if told and event.text == f"{told.id}: {told.summary}":
        return [moment, (f"{told.id}: ", role), ("the fault above began", "dim")]
    return [moment, (prefix + event.text, role)]
