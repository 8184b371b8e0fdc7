"""The variables that one node's ranks get, and where each value comes from."""

from __future__ import annotations

from collections.abc import Sequence

from clusterconsole.backends.launch.environment import LAUNCHER, NODE, Variable
from clusterconsole.backends.launch.spec import EnvAction
from clusterconsole.widgets import glyphs
from clusterconsole.widgets.canvas import TextView
from clusterconsole.widgets.ink import Line
from clusterconsole.widgets.panes import Pane
from clusterconsole.widgets.table import Cell, Column, Table
from clusterconsole.widgets.variable_names import near_miss

MAX_DETAIL_CHARACTERS = 400


class VariablesPane(Pane):
    def __init__(self) -> None:
        # A row's key is the name, and whether the row is an edit that was dropped.
        self.table = Table[tuple[str, bool]](empty="No node has answered.", id="variables")
        self._detail = TextView(classes="detail")
        super().__init__("Environment", self.table, self._detail, id="environment")
        self._variables: dict[tuple[str, bool], Variable] = {}
        self._meant: dict[str, str] = {}

    @property
    def current(self) -> Variable | None:
        return self._variables[key] if (key := self.table.current) else None

    def show(self, node: str | None, variables: Sequence[Variable]) -> None:
        self._variables = {(variable.name, bool(variable.dropped)): variable for variable in variables}
        asked_for = (each.name for each in variables if each.origin not in (NODE, LAUNCHER) and each.value is not None)
        self._meant = {name: meant for name in asked_for if (meant := near_miss(name))}
        self.annotate([(f"on {node}", "dim")] if node else [], [glyphs.WARN] if self._meant else [])
        self.on_resize()

    def on_resize(self) -> None:
        longest = max([4, *(len(name) + 2 * (name in self._meant) for name, _ in self._variables)])
        width, variables = self.size.width, self._variables.values()
        self.table.columns = [
            Column("NAME", min(longest, max(12, width * 2 // 5))),
            Column("VALUE"),
            Column("FROM", max(14, min(width // 4, max(map(len, map(_origin, variables)), default=0)))),
        ]
        self.table.show(list(self._variables), self._cells)
        self.on_table_moved()

    def on_table_moved(self) -> None:
        self._detail.show([self._details(self.current)] if self.current else [])

    def _cells(self, key: tuple[str, bool]) -> Sequence[Cell]:
        variable = self._variables[key]
        role = "dim" if variable.origin in (NODE, LAUNCHER) or variable.dropped else ""
        name = (f"{glyphs.WARN[0]} {variable.name}", "warn") if variable.name in self._meant else (variable.name, role)
        absent = f"dropped: {variable.dropped}" if variable.dropped else "unset"
        value = (absent, "dim") if variable.value is None else (variable.value, role)
        return [name, value, (_origin(variable), "dim")]

    def _details(self, variable: Variable) -> Line:
        if meant := self._meant.get(variable.name):
            return [(f"{glyphs.WARN[0]} ", "label warn"), (f"Did you mean {meant}?", "warn")]
        if variable.dropped:
            return [(f"From {variable.origin}; dropped: {variable.dropped}", "dim")]
        earlier = "".join(f"; over {old.value} from {old.origin}" for old in variable.overrode)
        value = "Unset by" if variable.value is None else f"{variable.value} from"
        return [(f"{value} {variable.origin}{earlier}"[:MAX_DETAIL_CHARACTERS], "dim")]


def _origin(variable: Variable) -> str:
    if variable.action in (EnvAction.PREPEND, EnvAction.APPEND):
        return f"{variable.origin}, {variable.action}"
    return variable.origin + (f" (was {variable.overrode[0].value})" if variable.overrode else "")
