"""A log file followed across nodes, for a job that was started some other way."""

from __future__ import annotations

from collections.abc import Sequence

from textual.app import ComposeResult

from clusterconsole.backends.api import jobs
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.console.tui.screens.log import LogScreen
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.panes import Deck


class LogfileScreen(LogScreen):
    NAME = "logfile"
    ABOUT = "A file followed on each node. Files that appear later are picked up too."

    def __init__(self, pattern: str, names: Sequence[str]) -> None:
        super().__init__()
        self._pattern = pattern
        self.logs.nodes = names

    @property
    def log_name(self) -> str:
        return f"{self._pattern.rpartition('/')[2].removesuffix('.log')}-merged"

    @property
    def subject(self) -> str:
        return self._pattern

    def compose_body(self) -> ComposeResult:
        """Yield the headline, the curves and the log."""
        headline = [("Jobs › ", "dim"), (self._pattern, "bold"), ("   on ", "dim"), (fold(self.logs.nodes), "")]
        yield TextView([headline], wraps=False, classes="headline")
        yield Deck(self.training, self.logs)

    def on_mount(self) -> None:
        self.attempt(
            "follow the file", lambda: self.read(self.backend.batches(jobs.follow_file, self._pattern, self.logs.nodes))
        )
