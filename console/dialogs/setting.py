"""Ask for a line of text, and stay open until it can be used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

from clusterconsole.backends.errors import ClusterConsoleError
from clusterconsole.console.dialogs.base import Dialog
from clusterconsole.widgets import glyphs
from clusterconsole.widgets.canvas import TextView
from clusterconsole.widgets.ink import Line

T = TypeVar("T")


def refusal_lines(error: ClusterConsoleError) -> list[Line]:
    return [[(f"{glyphs.FAIL[0]} ", "label fail"), (" ".join(str(error).splitlines()), "fail")]]


class AskValid(Dialog[T]):
    """Answers with what `read` makes of the text. If that raises, the error shows and the text is kept."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "ok", priority=True, id="dialog.submit")]

    def __init__(self, heading: str, help: str, value: str, read: Callable[[str], T]) -> None:
        super().__init__(heading)
        self._entry = Input(value, select_on_focus=False)
        self._advice = TextView([[(help, "dim")]], id="advice")
        self._read = read

    def compose_body(self) -> ComposeResult:
        yield self._entry
        yield self._advice

    def action_submit(self) -> None:
        # After the keys that the field has yet to take in.
        self._entry.call_later(self._submit)

    def _submit(self) -> None:
        try:
            self.answer(self._read(self._entry.value.strip()))
        except ClusterConsoleError as error:
            self._advice.show(refusal_lines(error))


class CommandLineDialog(Dialog[None]):
    """Many terminals do not let a program set the clipboard, so the text is shown too."""

    DEFAULT_CSS = "CommandLineDialog #command { max-height: 60vh; }"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter,q", "cancel", "close", id="command_line.close")]

    def __init__(self, text: str, secrets: Sequence[str]) -> None:
        super().__init__("The equal command line was sent to the clipboard")
        self._lines: list[Line] = [[text]]
        if secrets:
            self._lines += [[], [(f"It takes {', '.join(secrets)} from your shell: export the value there.", "warn")]]

    def compose_body(self) -> ComposeResult:
        yield TextView(self._lines, scrolls=True, id="command")
