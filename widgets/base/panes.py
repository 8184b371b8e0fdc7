"""A pane is a tinted surface with a title. A deck's panes become tabs when the terminal is small."""

from __future__ import annotations

from collections.abc import Sequence

from textual import events
from textual.containers import Container, Vertical
from textual.widget import Widget

from clusterconsole.widgets.base.canvas import Canvas
from clusterconsole.widgets.base.ink import Line, Span, fit, part_at, width_of

# The columns that a pane's accent bar and its margin take.
PANE_EDGES = 2


class Pane(Vertical):
    """A titled part of a screen, which can be maximised."""

    ALLOW_MAXIMIZE = True

    def __init__(self, title: str, *children: Widget, id: str | None = None) -> None:
        self._title_line = PaneTitle(self)
        super().__init__(self._title_line, *children, id=id)
        self.title = title
        self.subject = ""
        self.note: Line = ()
        self.badge: Line = ()

    def annotate(self, note: Line, badge: Line = ()) -> None:
        """Set the `note` that follows the title, and the short `badge` that follows the name of its tab."""
        self.note, self.badge = note, badge
        self._title_line.redraw()
        if isinstance(self.parent, Deck):
            self.parent.tabs.redraw()

    def name_subject(self, subject: str) -> None:
        """Say in the title whose pane it is, for while it is maximised and hides the screen's own title."""
        if subject != self.subject:
            self.subject = subject
            self._title_line.redraw()

    def focus_inside(self) -> None:
        """Focus the first visible child that takes focus."""
        for child in self.query("*"):
            if child.focusable and child.display:
                child.focus()
                return

    def on_descendant_focus(self) -> None:
        self._title_line.call_later(self._title_line.redraw)

    def on_descendant_blur(self) -> None:
        self._title_line.call_later(self._title_line.redraw)


class PaneTitle(Canvas):
    def __init__(self, pane: Pane) -> None:
        super().__init__()
        self._pane = pane

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """Give the title, bright while the pane has the focus, and its note."""
        role = "accent bold" if self._pane.has_focus_within else "dim bold"
        subject = [(self._pane.subject, "bold"), (" › ", "dim")] if self._pane.subject else []
        return [[*subject, (self._pane.title.upper(), role), "  ", *self._pane.note]]


class Deck(Container):
    """A group of panes, shown as tabs in a small terminal. The screen's stylesheet lays them out in a large one."""

    def __init__(self, *panes: Pane) -> None:
        self.tabs = DeckTabs(self)
        super().__init__(self.tabs, *panes)

    @property
    def panes(self) -> list[Pane]:
        return [child for child in self.children if isinstance(child, Pane) and child.display]

    def bring_forward(self, front: Pane) -> None:
        """Make this pane the one that a small terminal shows."""
        for pane in self.query_children(Pane):
            pane.set_class(pane is front, "-front")
        self.tabs.redraw()

    def on_mount(self) -> None:
        # A screen that is closed while it opens displays nothing.
        if self.panes:
            self.bring_forward(self.panes[0])

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        for pane in self.panes:
            if pane in event.widget.ancestors_with_self:
                self.bring_forward(pane)


class DeckTabs(Canvas):
    def __init__(self, deck: Deck) -> None:
        super().__init__()
        self._deck = deck

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """Give the panes' tabs, and the front pane's note at the right."""
        line = [span for pane in self._deck.panes for span in _tab(pane)]
        note = [span for pane in self._deck.panes if pane.has_class("-front") for span in pane.note]
        return [[*line, *fit(note, width - width_of(line), right=True)]]

    def on_click(self, event: events.Click) -> None:
        if pane := part_at(event.x - self.gutter.left, ((pane, _tab(pane)) for pane in self._deck.panes)):
            self._deck.bring_forward(pane)
            pane.focus_inside()


def _tab(pane: Pane) -> list[Span | str]:
    name = (pane.title, "accent bold underline" if pane.has_class("-front") else "dim")
    if pane.badge:
        return [name, " ", *pane.badge, "   "]
    return [name, "   "]
