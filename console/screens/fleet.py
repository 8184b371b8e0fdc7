"""The fleet."""

from __future__ import annotations

from textual.app import ComposeResult

from clusterconsole.console.screens.base import ConsoleScreen
from clusterconsole.widgets.canvas import TextView
from clusterconsole.widgets.fleet_summary import summary_line
from clusterconsole.widgets.glyphs import glyph
from clusterconsole.widgets.panes import Deck, Pane
from clusterconsole.widgets.table import Column, Table


class FleetScreen(ConsoleScreen):
    SECTION = NAME = "fleet"

    def compose_body(self) -> ComposeResult:
        yield TextView(id="summary", classes="headline")
        yield Deck(Pane("Nodes", Table[str]([Column(width=1), Column("NODE")])))

    def update_view(self) -> None:
        nodes = self.fleet.nodes
        self.query_one("#summary", TextView).show([summary_line(self.fleet, self.size.width - 2)])
        self.query_one(Table).show(list(nodes), lambda name: [glyph(nodes[name].condition), name])
