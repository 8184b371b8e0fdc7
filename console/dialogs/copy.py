"""Copy a file or a folder from this machine to the nodes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from textual.widgets import Input

from clusterconsole.backends.errors import InputError
from clusterconsole.console.dialogs.form import Form
from clusterconsole.widgets.ink import Line
from clusterconsole.widgets.node_text import named


class CopyFiles(Form[tuple[str, str]]):
    def __init__(self, names: Sequence[str]) -> None:
        self._source = Input("", "a file or a folder on this machine")
        self._destination = Input("", "a path on the nodes")
        lines: list[Line] = [[("Files of the same name on the nodes are replaced.", "dim")]]
        super().__init__(f"Copy to {named(names)}", lines, {"From": self._source, "To": self._destination}, "Copy")

    def read(self) -> tuple[str, str]:
        source = os.path.expanduser(self._source.value)
        if not os.path.exists(source):
            raise InputError(f"There is no {source} on this machine." if source else "Say what to copy.")
        if not self._destination.value:
            raise InputError("Say where it goes.")
        return source, self._destination.value
