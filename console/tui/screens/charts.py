"""One GPU or port over time, beside its peers, with what happened to its node."""

from __future__ import annotations

import asyncio
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import devices
from clusterconsole.backends.api.history import Event
from clusterconsole.backends.fleet.devices import device_names, holders
from clusterconsole.backends.fleet.trends import Device, DeviceHistory
from clusterconsole.backends.telemetry.series import Metric
from clusterconsole.console.tui.screens.base import ConsoleScreen
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.chart import Charts
from clusterconsole.widgets.base.ink import Line, Span, fit, part_at, width_of
from clusterconsole.widgets.base.panes import PANE_EDGES, Pane
from clusterconsole.widgets.fleet.device_charts import device_charts, event_glyph
from clusterconsole.widgets.node.text import device_title

SPANS_S = {"1m": 60, "10m": 600, "1h": 3600, "6h": 6 * 3600, "24h": 24 * 3600}
FIRST_SPAN = "10m"
# A chart is drawn anew about as often as it moves by a dot.
REDRAWS_A_SPAN = 150
LONGEST_PAUSE_S = 30


class ChartsScreen(ConsoleScreen):
    SECTION = "fleet"
    NAME = "charts"
    ABOUT = (
        "The sparse line is the median of the device's present peers: those of its job, or else of its node. Marks on "
        "the time axis are the node's events. Where neither a console nor `monitor` was watching, there is a gap."
    )
    AUTO_FOCUS = "Charts"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "escape", "back", id="app.escape", tooltip="Clear, or go back"),
        Binding("z", "span(1)", "longer", id="charts.longer", tooltip="Look further back"),
        Binding("Z", "span(-1)", "shorter", id="charts.shorter", tooltip="Look less far back"),
        Binding("m", "device(1)", "next device", id="charts.next_device", tooltip="The node's next GPU or port"),
        Binding("M", "device(-1)", "The node's previous GPU or port", show=False, id="charts.previous_device"),
        Binding("enter", "open", "node", id="nodes.open", tooltip="Open the node"),
    ]
    KEY_ORDER = ("app.escape", "charts.longer", "charts.shorter", "chart.earlier", "chart.later")

    def __init__(self, name: str, device: Device, first: Metric | None = None) -> None:
        super().__init__()
        self.node_name, self.device = name, device
        self.span = FIRST_SPAN
        self.charts = Charts()
        self._first = first
        self._history: DeviceHistory | None = None
        self._title = TextView(id="title", classes="headline", wraps=False)
        self._event = TextView(id="event", wraps=False)

    @property
    def subject(self) -> str:
        return f"{self.node_name} {device_title(self.device)}"

    def compose_body(self) -> ComposeResult:
        """Yield the title, the charts, and the event at the cursor."""
        yield self._title
        yield Pane("Over time", self.charts, self._event)

    def on_mount(self) -> None:
        self._read_anew()

    def update_view(self) -> None:
        """Draw the title and the event. The charts change only when they are read."""
        self.look_at((), self.node_name)
        width, tabs = self.app.size.width - PANE_EDGES, [span for _, tab in self._tabs() for span in tab]
        self._title.show([[*fit(self._heading(), width - width_of(tabs)), *tabs]])
        pane = self.query_one(Pane)
        pane.annotate([("the sparse line is the peers' median", "dim")])
        self._event.show([self._event_line()])

    def clear(self) -> bool:
        """Let the cursor follow the newest values again."""
        had_cursor, self.charts.cursor = self.charts.cursor is not None, None
        self.charts.redraw()
        return had_cursor

    def on_charts_moved(self) -> None:
        self.refresh_view()

    def on_click(self, event: events.Click) -> None:
        if event.screen_y == self._title.content_region.y:
            x = event.screen_x - self._title.content_region.right + sum(width_of(tab) for _, tab in self._tabs())
            if span := part_at(x, self._tabs()):
                self.span = span
                self._read_anew()

    def action_span(self, step: int) -> None:
        spans = list(SPANS_S)
        self.span = spans[(spans.index(self.span) + step) % len(spans)]
        self._read_anew()

    def action_device(self, step: int) -> None:
        node = self.fleet.nodes.get(self.node_name)
        if node and (names := device_names(node, self._kind)):
            self.device = names[(names.index(self.device) + step) % len(names) if self.device in names else 0]
            self.charts.show([])
            self._read_anew()

    def action_open(self) -> None:
        if self.node_name in self.fleet.nodes:
            self.app.call_later(self.console_app.open_node, self.node_name)

    @property
    def _kind(self) -> Metric:
        return Metric.UTIL if isinstance(self.device, int) else Metric.SENT

    def _read_anew(self) -> None:
        self.attempt("read the charts", self._follow, group="charts")
        self.refresh_view()

    async def _follow(self) -> None:
        while True:
            span_s, is_first = SPANS_S[self.span], not self._history
            history = self._history = await self.backend.call(devices.history, self.node_name, self.device, span_s)
            # A console that has only just started would open on an empty chart.
            if is_first and self.span == FIRST_SPAN and history.known_s <= SPANS_S["1m"]:
                self.span = "1m"
                continue
            self.charts.show(device_charts(history, self.device, self._first))
            self.refresh_view()
            await asyncio.sleep(max(1, min(LONGEST_PAUSE_S, span_s / REDRAWS_A_SPAN)))

    def _tabs(self) -> list[tuple[str, Line]]:
        return [(span, [" ", (span, "accent bold underline" if span == self.span else "dim")]) for span in SPANS_S]

    def _heading(self) -> Line:
        line: list[Span | str] = [(f"Fleet › {self.node_name} › ", "dim"), (device_title(self.device), "bold")]
        node = self.fleet.nodes.get(self.node_name)
        names = device_names(node, self._kind) if node else []
        if node and node.facts and self.device in names:
            place = names.index(self.device)
            holder = holders(node, self._kind)[place]
            model = node.facts.gpus[place].name if isinstance(self.device, int) else f"rail {place}"
            facts = [model, str(holder or "")]
            line.append(("   " + " · ".join(filter(None, facts)), "dim"))
        return line

    def _event_line(self) -> Line:
        """The event nearest to the cursor, or the newest."""
        if not (history := self._history):
            return []
        if history.trouble:
            return [glyphs.WARN, (f" Only the last minute is shown: {history.trouble}", "warn")]
        at = history.until if self.charts.cursor is None else self.charts.cursor
        event: Event | None = min(history.events, key=lambda event: abs(event.at - at), default=None)
        if not event:
            return [(f"No events on {self.node_name} in this time.", "dim")]
        place = f"  ({history.events.index(event) + 1} of {len(history.events)})" if len(history.events) > 1 else ""
        return [event_glyph(event.kind), (f" {units.moment(event.at)}{place}  ", "dim"), event.text]
