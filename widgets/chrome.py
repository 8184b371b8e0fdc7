"""The line above every screen, and the line of keys below."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from textual import events
from textual.containers import Vertical
from textual.keys import key_to_character
from textual.message import Message

from clusterconsole.widgets.canvas import Canvas
from clusterconsole.widgets.ink import Line, Span, fit, width_of

SECTIONS = ("fleet", "health", "launch", "jobs")

_KEY_NAMES = {
    "escape": "esc",
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "pgup",
    "pagedown": "pgdn",
    "plus": "+",
}


def key_name(key: str) -> str:
    """A key as it is printed on the keyboard."""
    character = key_to_character(key)
    return _KEY_NAMES.get(key) or (character if character and character.isprintable() and character != " " else key)


class TopBar(Canvas):
    @dataclass
    class Picked(Message):
        section: str

    def __init__(self, section: str) -> None:
        super().__init__()
        self._section = section
        self._status: Line = ()

    def show(self, status: Line) -> None:
        self._status = status
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        tabs = [span for section in SECTIONS for span in self._tab(section)]
        return [[*tabs, *fit([*self._status, " "], width - width_of(tabs), right=True)]]

    def on_click(self, event: events.Click) -> None:
        x = event.x
        for section in SECTIONS:
            if (x := x - width_of(self._tab(section))) < 0:
                self.post_message(self.Picked(section))
                return

    def _tab(self, section: str) -> list[Span]:
        number, name = SECTIONS.index(section) + 1, section.capitalize()
        if section == self._section:
            return [(f" {number} {name} ", "accent bold reverse")]
        return [(f" {number} ", "dim"), (f"{name} ", "")]


class KeyBar(Canvas):
    """The keys that work now. Those that do not fit are dropped from the end, but help always stays."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: list[tuple[str, Line]] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.redraw())

    def draw(self, width: int, height: int) -> Sequence[Line]:
        entries: dict[str, tuple[str, Line]] = {}
        for key, (_, binding, enabled, _) in self.screen.active_bindings.items():
            if binding.show and enabled:
                label = [" ", (key_name(key), "accent bold"), (f" {binding.description} ", "dim")]
                entries.setdefault(binding.action, (key, label))
        last = [entries.pop("help")] if "help" in entries else []
        self._shown = list(entries.values())
        while self._shown and sum(width_of(label) for _, label in self._shown + last) > width:
            self._shown.pop()
        self._shown += last
        return [[span for _, label in self._shown for span in label]]

    def on_click(self, event: events.Click) -> None:
        x = event.x
        for key, label in self._shown:
            if (x := x - width_of(label)) < 0:
                self.app.simulate_key(key)
                return


class BottomBar(Vertical):
    """Holds the hint and the keys."""
