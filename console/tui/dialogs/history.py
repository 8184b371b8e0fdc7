"""The nodes by how often they failed."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import history
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.hosts.names import spellings
from clusterconsole.console.tui.dialogs.base import Dialog
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line
from clusterconsole.widgets.base.table import Cell, Column, Table
from clusterconsole.widgets.node.text import named

SPANS_DAYS = (30, 90, 1, 7)


class HistoryDialog(Dialog[str]):
    """Answers with the node whose timeline the user wants."""

    AUTO_FOCUS = "Table"
    DEFAULT_CSS = "HistoryDialog #about { max-height: 3; margin-bottom: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "open the node", id="history.open"),
        Binding("z", "span", "how far back", id="history.span"),
        Binding("escape,q", "cancel", "close", id="history.close"),
    ]

    def __init__(self) -> None:
        super().__init__("The nodes by how often they failed", classes="-large")
        self._span = 0
        # The history may spell a node differently from the console's list.
        self._listed_as: dict[str, str] = {}
        self._about = TextView(id="about")
        self._table = Table[str]()

    def compose_body(self) -> ComposeResult:
        """Yield the summary and the table."""
        yield self._about
        yield self._table

    def on_mount(self) -> None:
        self._read()

    def on_table_chosen(self) -> None:
        self.action_choose()

    def action_choose(self) -> None:
        self.answer(self._listed_as.get(self._table.current or ""))

    def action_span(self) -> None:
        self._span = (self._span + 1) % len(SPANS_DAYS)
        self._read()

    def _read(self) -> None:
        app, days = self.console_app, SPANS_DAYS[self._span]

        async def read() -> None:
            tallies = await app.backend.call(history.tallies, time.time() - days * 86400, chosen_only=False)
            found = spellings(list(app.fleet.nodes), {tally.name for tally in tallies})
            self._listed_as = {stored: name for name, known in found.items() for stored in known}
            self._show({tally.name: tally for tally in tallies if tally.name in self._listed_as}, days)

        app.attempt("read the history", read, owner=self, group="history")

    def _show(self, tallies: dict[str, history.NodeTally], days: int) -> None:
        about: Line = [(f"What your own checks, launches and exclusions saw in {counted(days, 'day')}.", "dim")]
        repeats = [name for name, tally in tallies.items() if tally.repeat_offender]
        lines = [about]
        if repeats:
            lines.append([(f"Failed repeatedly: {named(repeats)}", "warn")])
        self._about.show(lines)
        counts = (Column(title, len(title), right=True, gap=1) for title in ("FAILURES", "EXCLUSIONS", "OUTAGES"))
        name_width = min(24, max([4, *map(len, tallies)])) + 2
        self._table.columns = [Column("NODE", name_width), *counts, Column("AGO", 5, right=True), Column("LAST")]
        self._table.empty = "No failure or exclusion is recorded."
        self._table.show(list(tallies), lambda name: _cells(tallies[name]))


def _cells(tally: history.NodeTally) -> Sequence[Cell]:
    return [
        [glyphs.WARN if tally.repeat_offender else " ", f" {tally.name}"],
        *((f"{count:,}", "" if count else "dim") for count in (tally.failures, tally.exclusions, tally.outages)),
        units.age(time.time() - tally.last.at),
        f"{tally.last.kind}: {tally.last.text}",
    ]
