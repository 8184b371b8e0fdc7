"""Every key of the screen beneath, as it is mapped now."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.console.tui.dialogs.base import Dialog
from clusterconsole.console.tui.keys import Action
from clusterconsole.widgets.base import glyphs
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line, fit, joined, width_of

_GAP = 3
_GROUPS = {"list": "Moving", "map": "Moving", "app": "Anywhere"}
_LEGEND = (
    (glyphs.OK, "ok"),
    (glyphs.WARN, "warning"),
    (glyphs.FAIL, "failed"),
    (glyphs.UNKNOWN, "down or unknown"),
    (glyphs.EXCLUDED, "excluded"),
    (glyphs.MARK, "marked"),
)


class Help(Dialog[None]):
    DEFAULT_CSS = "Help #help { height: 1fr; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,question_mark", "cancel", "close", id="help.close"),
        Binding("i", "ids", "ids for remapping", id="help.ids"),
    ]

    def __init__(self, name: str, about: str, actions: Sequence[Action]) -> None:
        super().__init__(f"Help: {name}", classes="-large")
        self._about = about
        self._actions = actions
        self._ids = False
        self._text = TextView(scrolls=True, id="help")

    def compose_body(self) -> ComposeResult:
        """Yield the help as one scrolling text."""
        self._show()
        yield self._text

    def on_resize(self) -> None:
        self.call_after_refresh(self._show)

    def action_ids(self) -> None:
        self._ids = not self._ids
        self._show()

    def _show(self) -> None:
        self._text.show(self._lines())

    def _lines(self) -> list[Line]:
        lines: list[Line] = [[paragraph] for paragraph in self._about.splitlines()]
        lines += [[], joined(([mark, f" {name}"] for mark, name in _LEGEND), "  ")]
        if self._ids:
            lines += [[], [("Remap a key in settings.yaml, as in  keys: {app.help: f1}", "dim")]]
        left, right = self._group("This screen"), [*self._group("Moving"), *self._group("Anywhere")]
        left_width = max(map(width_of, left)) + _GAP
        if left_width + max(map(width_of, right)) + _GAP > self._text.size.width:
            return [*lines, *left, *right]
        return [*lines, *([*fit(one, left_width), *other] for one, other in zip_longest(left, right, fillvalue=()))]

    def _group(self, group: str) -> list[Line]:
        lines: list[Line] = [[], [(group.upper(), "dim bold")]]
        for action in self._actions:
            if _GROUPS.get(action.id.partition(".")[0], "This screen") == group:
                name = [(f"  {action.id}", "dim")] if self._ids else []
                lines.append([(f"{action.keys:<13} ", "label accent bold"), action.explanation, *name])
        return lines
