"""What all screens share: the chrome, the keys that work anywhere, and work that may fail."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar, cast

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import Screen
from textual.widget import Widget
from textual.worker import Worker

from clusterconsole.backends.api.thread import BackendThread
from clusterconsole.backends.fleet.state import FleetState
from clusterconsole.console.tui.base_app import BaseApp
from clusterconsole.console.tui.dialogs.base import Confirm, Dialog
from clusterconsole.console.tui.dialogs.help import Help
from clusterconsole.console.tui.keys import actions_of
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.chrome import BottomBar, KeyBar, TopBar
from clusterconsole.widgets.base.ink import Line
from clusterconsole.widgets.base.panes import Pane
from clusterconsole.widgets.fleet.summary import counts_lines, status_line

T = TypeVar("T")

COMPACT_BELOW = (110, 30)
TINY_BELOW = (60, 16)


class Activity(NamedTuple):
    """Work that waits for the nodes, of which one at a time may run."""

    # As in "Could not launch the job".
    what: str
    # As in "launching…".
    doing: str


class ConsoleScreen(Screen[None]):
    """A screen between the top line and the keys. A subclass gives `compose_body`, and draws in `update_view`."""

    # Which of the top line's tabs it belongs to, and its own name for hints and help.
    SECTION: ClassVar[str]
    NAME: ClassVar[str]
    ABOUT: ClassVar[str] = ""
    # The actions that --read-only removes.
    CHANGES: ClassVar[frozenset[str]] = frozenset()
    # The ids of the keys that lead the bottom line.
    KEY_ORDER: ClassVar[tuple[str, ...]] = ()

    ALLOW_IN_MAXIMIZED_VIEW = "TopBar, BottomBar, .-textual-system"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "app.section('fleet')", "Go to the fleet", show=False, id="app.fleet"),
        Binding("2", "app.section('health')", "Go to the health checks", show=False, id="app.health"),
        Binding("3", "app.section('launch')", "Go to the launch form", show=False, id="app.launch"),
        Binding("4", "app.section('jobs')", "Go to the jobs", show=False, id="app.jobs"),
        Binding("tab", "pane(1)", "Next pane", show=False, id="app.next_pane"),
        Binding("shift+tab", "pane(-1)", "Previous pane", show=False, id="app.previous_pane"),
        Binding("plus", "zoom", "zoom", id="app.zoom", tooltip="Zoom the pane in or out"),
        Binding("colon,ctrl+p", "app.command_palette", "find", id="app.palette", tooltip="Find a command or a node"),
        Binding("T", "app.next_theme", "Next theme", show=False, id="app.theme"),
        Binding("escape", "escape", "Clear, or go back", show=False, id="app.escape"),
        Binding("q", "back", "Go back, or quit. Jobs go on", show=False, id="app.back"),
        Binding("question_mark", "help", "help", id="app.help"),
    ]

    @property
    def console_app(self) -> BaseApp:
        return cast(BaseApp, self.app)

    @property
    def backend(self) -> BackendThread:
        return self.console_app.backend

    @property
    def fleet(self) -> FleetState:
        return self.console_app.fleet

    @property
    def is_in_view(self) -> bool:
        """Whether nothing covers it but dialogs. Textual's `is_current` is true under one whole screen too."""
        screens = [screen for screen in self.app.screen_stack if isinstance(screen, ConsoleScreen)]
        return bool(screens) and screens[-1] is self

    @property
    def is_compact(self) -> bool:
        return self.app.size.width < COMPACT_BELOW[0] or self.app.size.height < COMPACT_BELOW[1]

    def compose(self) -> ComposeResult:
        self._set_size_classes()
        yield TopBar(self.SECTION)
        with Vertical(id="body"):
            yield from self.compose_body()
        yield TextView(id="too-small")
        yield BottomBar(TextView(id="hint"), KeyBar(self.KEY_ORDER))

    def compose_body(self) -> ComposeResult:
        """Yield the widgets between the top line and the keys."""
        raise NotImplementedError

    def update_view(self) -> None:
        """Draw the body afresh: when the screen comes to the front or is resized, and with each new `fleet`."""

    def clear(self) -> bool:
        """Undo a filter, a search or the like for escape. False if there was nothing to undo."""
        return False

    def possible_actions(self) -> Mapping[str, object]:
        """Say which actions make sense now, by a true or a false value. One that is left out always does."""
        return {}

    def look_at(self, in_view: Iterable[str], opened: str | None = None) -> None:
        """Say which nodes it shows, so that they are sampled most often while it is in view."""
        if self.is_in_view:
            self.console_app.look_at(in_view, opened)

    def attempt(self, what: str, work: Callable[[], Awaitable[object]], *, group: str | None = None) -> Worker[None]:
        """Run `work` until it ends or the screen closes. An error shows as "Could not <what>".

        Earlier work of the same `group` is cancelled.
        """
        return self.console_app.attempt(what, work, owner=self, group=group)

    def attempt_once(self, activity: Activity, work: Callable[[], Awaitable[object]]) -> None:
        """Start `work` unless the activity is under way already. Leaving the screen does not cut it short."""
        if not self.is_working(activity.what):
            self.console_app.attempt(activity.what, work, group=activity.what)
            self.refresh_view()

    def under_way(self, *activities: Activity) -> Line:
        """Name those of the activities that are running, for a headline."""
        if not self.is_active:
            return []
        return [(f"   {activity.doing}…", "accent") for activity in activities if self.is_working(activity.what)]

    def is_working(self, group: str) -> bool:
        """Whether work of this group, the screen's or the app's own, has yet to finish."""
        running = (worker for worker in self.workers if not worker.is_finished)
        return any(worker.group == group and worker.node in (self, self.app) for worker in running)

    async def ask(self, dialog: Dialog[T]) -> T | None:
        """Show the dialog and wait for its answer. Use it inside `attempt`."""
        return await self.app.push_screen_wait(dialog)

    async def confirm(self, heading: str, lines: Sequence[Line], verb: str, *, danger: bool = True) -> bool:
        """Ask a question of yes or no, with `verb` on the button for yes."""
        return bool(await self.ask(Confirm(heading, lines, verb, danger=danger)))

    def refresh_view(self) -> None:
        """Draw the whole screen afresh, the top line and the hint included."""
        # A screen that is closing has lost its children.
        if not (self.is_mounted and self.is_running and self.app.is_running and self.query_children(TopBar)):
            return
        app = self.console_app
        notes = [app.deep.brief(), [(f"{len(app.marks):,} marked", "accent")] if app.marks else []]
        self.query_one(TopBar).show(*notes, status_line(self.fleet, time.time(), read_only=app.read_only))
        self._show_hint()
        if self.has_class("-tiny"):
            advice = [(f"Enlarge the terminal to {TINY_BELOW[0]}x{TINY_BELOW[1]}.", "dim")]
            self.query_one("#too-small", TextView).show([*counts_lines(self.fleet), [], advice])
        else:
            self.update_view()
            self._name_the_zoomed_pane()

    @property
    def subject(self) -> str:
        """What the screen is about, which a zoomed pane's title then says."""
        return ""

    def _name_the_zoomed_pane(self) -> None:
        if isinstance(self.maximized, Pane):
            self.maximized.name_subject(self.subject)

    def minimize(self) -> None:
        if isinstance(self.maximized, Pane):
            self.maximized.name_subject("")
        super().minimize()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Tell Textual whether an action's key works now."""
        if self.console_app.read_only and action in self.CHANGES:
            return False
        # None hides the key from the bar, but not from the help.
        return True if self.possible_actions().get(action, True) else None

    def on_screen_resume(self) -> None:
        self._set_size_classes()
        self.refresh_view()
        self.call_after_refresh(self.refresh_view)

    def on_resize(self) -> None:
        self.on_screen_resume()

    def on_top_bar_picked(self, event: TopBar.Picked) -> None:
        self.console_app.action_section(event.section)

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif pane := self.focused and _pane_of(self.focused):
            self.maximize(pane, container=False)
        self.call_after_refresh(self.refresh_view)

    def action_pane(self, step: int) -> None:
        """A zoom goes along. Textual orders the focus by places on the screen, which the other panes then lack."""
        if not isinstance(zoomed := self.maximized, Pane):
            move = self.focus_next if step > 0 else self.focus_previous
            move()
            return
        entrances = {_pane_of(widget): widget for widget in reversed(self.focus_chain)}
        panes = [pane for pane in self.query(Pane) if pane in entrances or pane is zoomed]
        following = panes[(panes.index(zoomed) + step) % len(panes)]
        if following is not zoomed:
            self.minimize()
            self.set_focus(entrances[following])
            self.action_zoom()

    def action_escape(self) -> None:
        if self.maximized:
            self.action_zoom()
        elif not self.clear() and len(self.app.screen_stack) > 1:
            self.app.pop_screen()

    def action_back(self) -> None:
        if len(self.app.screen_stack) > 1:
            self.app.pop_screen()
        elif self.SECTION != "fleet":
            self.console_app.action_section("fleet")
        else:
            self.app.exit()

    def action_help(self) -> None:
        self.app.push_screen(Help(self.NAME.capitalize(), self.ABOUT, actions_of(self, self.console_app.keymap)))

    def _show_hint(self) -> None:
        app = self.console_app
        hint = app.hint(self.NAME, self.fleet) if app.hint else None
        view = self.query_one("#hint", TextView)
        view.set_class(bool(hint), "-shown")
        # Every second part stood between backticks, and is a key.
        parts = (hint or "").split("`")
        view.show([[(part, "accent bold" if place % 2 else "") for place, part in enumerate(parts)]])

    def _set_size_classes(self) -> None:
        width, height = self.app.size
        self.set_class(self.is_compact, "-compact")
        self.set_class(width < TINY_BELOW[0] or height < TINY_BELOW[1], "-tiny")


def _pane_of(widget: Widget) -> Pane | None:
    return next((holder for holder in widget.ancestors_with_self if isinstance(holder, Pane)), None)
