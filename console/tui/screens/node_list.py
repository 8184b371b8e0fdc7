"""A screen that lists nodes, with a filter that narrows them as it is typed, and marks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from clusterconsole.backends.fleet.listing import Listing
from clusterconsole.backends.fleet.state import NodeState
from clusterconsole.console.tui.latency import TypingPause
from clusterconsole.console.tui.marks import Marks
from clusterconsole.console.tui.screens.node_actions import NodeActionsScreen
from clusterconsole.widgets.base.table import Table
from clusterconsole.widgets.fleet.node_filter import NodeFilter


class NodeListScreen(NodeActionsScreen):
    """Holds the filter and the marks. A subclass composes `filter`, and shows `listing` in the table that it gives."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "mark", "mark", id="marks.toggle", tooltip="Mark or unmark"),
        Binding("v", "mark_range", "Mark from the last mark to the cursor", show=False, id="marks.range"),
        Binding("a", "mark_all", "Mark every node that passes the filter", show=False, id="marks.all"),
        Binding("U", "unmark", "Clear the marks", show=False, id="marks.clear"),
    ]

    def __init__(self, table: Table[str]) -> None:
        super().__init__()
        self.marks = Marks(self.console_app.marks)
        self.filter = NodeFilter()
        self.listing = Listing()
        # Until the user has touched the screen, the cursor stays on what is worst.
        self.touched = False
        self._filtered_table = table
        self._typing = TypingPause(self, self.refresh_view)

    def under_cursor(self) -> Sequence[str]:
        """The nodes of the row that the cursor is on."""
        raise NotImplementedError

    def in_order(self) -> Sequence[str]:
        """The nodes as the focused pane lists them."""
        raise NotImplementedError

    def listed(self) -> Sequence[str]:
        """The nodes that pass the filter."""
        return self.in_order()

    def targets(self) -> Sequence[str]:
        """The marked nodes, or else the cursor's."""
        return [name for name in self.fleet.nodes if name in self.marks.names] or self.under_cursor()

    def launch_targets(self) -> Sequence[str]:
        """The marked nodes only, since the cursor is most often on a broken one."""
        return self.targets() if self.marks.names else ()

    def clear(self) -> bool:
        """Drop the filter, or else the marks."""
        if not self.filter.display:
            had_marks = bool(self.marks.names)
            self.action_unmark()
            return had_marks
        self.filter.close()
        self.listing.filter("")
        self._filtered_table.focus()
        self.refresh_view()
        return True

    def act(self, what: str, work: Callable[[Sequence[NodeState]], Awaitable[object]]) -> None:
        """After an action, even one from the palette, the cursor stays on its target."""
        self.touched = True
        super().act(what, work)

    def on_key(self) -> None:
        self.touched = True

    def on_mouse_down(self) -> None:
        self.touched = True

    def on_table_moved(self) -> None:
        self.touched = True

    def on_input_changed(self) -> None:
        self.filter.apply(self.listing)
        self._typing.redraw_soon(len(self.fleet.nodes))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not event.value.strip():
            self.clear()
        elif not self.filter.complaint:
            self._typing.redraw_now()
            self._filtered_table.focus()

    def action_filter(self) -> None:
        self.filter.open()

    def action_mark(self) -> None:
        self.marks.toggle(self.under_cursor())
        if isinstance(self.focused, Table):
            self.focused.action_move(1)
        self.refresh_view()

    def action_mark_range(self) -> None:
        self.marks.extend_to(self.under_cursor(), self.in_order())
        self.refresh_view()

    def action_mark_all(self) -> None:
        self.marks.names.update(self.listed())
        self.refresh_view()

    def action_unmark(self) -> None:
        self.marks.clear()
        self.refresh_view()
