"""What the screens that show a log share: its keys, and the work that must stay off the keyboard's thread."""

from __future__ import annotations

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from clusterconsole.backends.core.errors import ClusterConsoleError, InputError
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.logs.lines import LogChunk
from clusterconsole.backends.logs.metrics import MetricsReader
from clusterconsole.backends.logs.search import Matcher, error_lines
from clusterconsole.backends.logs.store import LogStore
from clusterconsole.backends.logs.views import LogView
from clusterconsole.backends.model.job_report import JobReport
from clusterconsole.backends.model.job_status import JobStatus
from clusterconsole.console.tui.dialogs.base import AskText
from clusterconsole.console.tui.dialogs.save import ask_path
from clusterconsole.console.tui.screens.base import ConsoleScreen
from clusterconsole.widgets.job.plot import TrainingPane
from clusterconsole.widgets.logs.pane import MAX_COLUMNS, LogPane, Showing
from clusterconsole.widgets.logs.patterns import LogPattern, SlowPattern

FRAME_S = 0.1
# Nobody can read this many lines a frame, and a key that meets a repaint waits for it. So repaints are then rarer.
FLOOD_LINES = 500
FLOOD_FRAME_S = 0.3


class LogScreen(ConsoleScreen):
    """A screen around a log. A subclass composes `logs` and `training`, and awaits `read`."""

    SECTION = "jobs"
    AUTO_FOCUS = "LogLines"
    KEY_ORDER: ClassVar[tuple[str, ...]] = ("log.search", "log.next_error", "log.view", "app.next_pane", "app.escape")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "escape", "back", id="app.escape", tooltip="Clear, or go back"),
        Binding("tab", "pane(1)", "pane", id="app.next_pane", tooltip="Next pane"),
        Binding("slash", "search", "search", id="log.search", tooltip="Search the log by regular expression"),
        Binding("ampersand", "filter", "filter", id="log.filter", tooltip="Show only the lines that match"),
        Binding("n", "find(False)", "Next match", show=False, id="log.next_match"),
        Binding("N", "find(True)", "Previous match", show=False, id="log.previous_match"),
        Binding("e", "error(False)", "error", id="log.next_error", tooltip="Next error; the first, from the end"),
        Binding("E", "error(True)", "Previous error", show=False, id="log.previous_error"),
        Binding("m", "view(1)", "view", id="log.view", tooltip="Next view: folded, all, errors, node, rank, split"),
        Binding("M", "view(-1)", "Previous view", show=False, id="log.previous_view"),
        Binding("right_square_bracket", "step(1)", "node", id="log.next_node", tooltip="Next node's or rank's log"),
        Binding("left_square_bracket", "step(-1)", "Previous node's or rank's log", show=False, id="log.previous_node"),
        Binding("F", "follow", "follow", id="log.follow", tooltip="Follow the end of the log, or pause"),
        Binding("b", "fold", "Fold equal lines across ranks, or unfold", show=False, id="log.fold"),
        Binding("vertical_line", "split", "Nodes side by side, then ranks", show=False, id="log.split"),
        Binding("at", "pick", "The logs of some nodes or ranks, by name", show=False, id="log.pick"),
        Binding("enter", "open", "This line's rank alone, or the line among all", show=False, id="log.open"),
        Binding("w", "wrap", "wrap", id="log.wrap", tooltip="Wrap long lines"),
        Binding("t", "times", "Show or hide the times", show=False, id="log.times"),
        Binding("v", "select", "select", id="log.select", tooltip="Select lines from here on, or stop"),
        Binding("y", "copy", "copy", id="log.copy", tooltip="Copy the selection, or the line"),
        Binding("ctrl+s", "save", "Save the selection, or this view, to a file", show=False, id="log.save"),
    ]
    # Those that need a log, by the names that `possible_actions` uses.
    LOG_ACTIONS: ClassVar[frozenset[str]] = frozenset(
        binding.action.partition("(")[0]
        for binding in BINDINGS
        if isinstance(binding, Binding) and binding.id and binding.id.startswith("log.")
    )

    def __init__(self) -> None:
        super().__init__()
        self.logs = LogPane()
        self.training = TrainingPane()
        self.metrics = MetricsReader(self.logs.store)
        # Where a job has recorded itself, its curves replace those of the log.
        self.recorded_run: JobReport | None = None
        self._times: bool | None = None
        # Whether the search box is open for the filter.
        self._asks_for_filter = False

    @property
    def log_name(self) -> str:
        """The stem of a saved log's name."""
        raise NotImplementedError

    def on_mount(self) -> None:
        self.attempt("show the log", self._keep_drawing)

    def update_view(self) -> None:
        """Show the times of the lines where there is room, unless the user has chosen."""
        self.logs.restyle(times=not self.is_compact if self._times is None else self._times)

    async def read(
        self,
        batches: AsyncGenerator[Sequence[LogChunk | JobStatus], None],
        on_status: Callable[[JobStatus], None] = lambda status: None,
    ) -> None:
        """Show the stream's lines in place of the present ones, until it ends."""
        store = LogStore()
        self.workers.cancel_group(self, "search")
        self.logs.read(store)
        self.metrics = MetricsReader(store)
        try:
            async with contextlib.aclosing(batches):
                async for batch in batches:
                    # Lines are stored off the keyboard's thread, and drawn from the store at our own pace.
                    for status in await asyncio.to_thread(_store_lines, store, batch):
                        on_status(status)
        except Exception:
            self.logs.finish(whole=False)
            raise
        self.logs.finish(whole=True)

    def clear(self) -> bool:
        """Close the search box, or else end the selection, the search or the filter."""
        if self.logs.search_box.display:
            self._close_search_box()
        elif self.logs.lines.selected:
            self.logs.lines.select(False)
        elif self.logs.look.search or self.logs.activity:
            self.workers.cancel_group(self, "search")
            self.logs.search_for(None)
        elif self.logs.look.filter:
            self._filter_by(None)
        else:
            return False
        return True

    def on_descendant_focus(self) -> None:
        # A key of the log's gives it the focus, and it must then be seen.
        if self.maximized and self.focused and self.maximized not in self.focused.ancestors_with_self:
            self.minimize()
            self.call_after_refresh(self.refresh_view)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            pattern = LogPattern(event.value) if event.value else None
        except InputError as error:
            self.notify(str(error), severity="error")
            return
        self._close_search_box()
        if self._asks_for_filter:
            self._filter_by(pattern)
            return
        self.logs.search_for(pattern)
        if pattern:
            self.action_find(False)

    def on_log_lines_dragged(self) -> None:
        self.action_copy()

    def action_search(self) -> None:
        self._open_search_box(for_filter=False)

    def action_filter(self) -> None:
        self._open_search_box(for_filter=True)

    def action_select(self) -> None:
        lines = self.logs.lines
        lines.select(not lines.selected)
        lines.focus()

    def action_find(self, backwards: bool) -> None:
        if pattern := self.logs.look.search:
            self._search(pattern.lines, backwards, f"No line of this view matches “{pattern.text}”.")
        else:
            self.action_search()

    def action_error(self, backwards: bool) -> None:
        self._search(error_lines, backwards, "No line of this view looks like an error.")

    def action_view(self, by: int) -> None:
        choices = self.logs.choices
        self.show_log(choices[(choices.index(self.logs.showing) + by) % len(choices)])

    def action_fold(self) -> None:
        self.show_log(Showing.ALL if self.logs.showing is Showing.FOLDED else Showing.FOLDED)

    def action_split(self) -> None:
        logs = self.logs
        if logs.showing is not Showing.SPLIT:
            self._split(by_rank=logs.showing is Showing.RANK)
        elif logs.ranks and not logs.splits_ranks:
            self._split(by_rank=True)
        else:
            self.show_log(Showing.ALL)

    def action_step(self, by: int) -> None:
        self.logs.step(by)
        self.logs.lines.focus()

    def action_open(self) -> None:
        row = self.logs.lines.current
        if not self.logs.has_focus_within:
            self.action_zoom()
        elif row and row.source.node and self.logs.showing in (Showing.ALL, Showing.FOLDED):
            showing = Showing.NODE if row.source.rank is None else Showing.RANK
            self.show_log(showing, node=row.source.node, rank=row.source.rank)
        else:
            self.show_log(Showing.ALL)

    def action_pick(self) -> None:
        async def pick() -> None:
            dialog = AskText("Whose log?", placeholder="a node's name or a rank's number; several go side by side")
            answer = re.sub(r"\brank (?=[0-9])", "", await self.ask(dialog) or "")
            picked = [self._source_named(word) for word in answer.replace(",", " ").split()]
            if len(picked) > MAX_COLUMNS:
                raise ClusterConsoleError(f"at most {MAX_COLUMNS} logs go side by side")
            if len(picked) > 1:
                self._split(by_rank=True, picked=picked)
            elif picked and isinstance(picked[0], str):
                self.show_log(Showing.NODE, node=picked[0])
            elif picked:
                self.show_log(Showing.RANK, rank=int(picked[0]))

        self.attempt("show that log", pick)

    def action_follow(self) -> None:
        lines = self.logs.lines
        lines.show(lines.view, lines.current.line if lines.following and lines.current else None)
        self.logs.keep_in_step()

    def action_wrap(self) -> None:
        self.logs.restyle(wraps=not self.logs.look.wraps)

    def action_times(self) -> None:
        self._times = not self.logs.look.times
        self.update_view()

    def action_copy(self) -> None:
        async def copy() -> None:
            self.app.copy_to_clipboard(await asyncio.to_thread(view.text_of, rows))
            self.notify(f"Copied {len(rows):,} lines." if len(rows) > 1 else "Copied the line.")

        lines = self.logs.lines
        view, rows = lines.view, lines.selected or range(lines.cursor, lines.cursor + 1)
        if lines.current:
            self.attempt("copy", copy, group="copy")

    def action_save(self) -> None:
        async def save() -> None:
            view, rows = self.logs.lines.view, self.logs.lines.selected or None
            name, filtered = re.sub(r"[^\w.-]+", "-", self.log_name), ", filtered" if self.logs.look.filter else ""
            what = f"{counted(len(rows), 'selected line')}" if rows else f"{self.logs.showing} view{filtered}"
            about = f"The {what}, on this machine."
            if path := await ask_path(self.app, "Save the log as", about, f"{name}.log"):
                count = await asyncio.to_thread(view.save, path, rows)
                self.notify(f"Saved {counted(count, 'line')} to {path}")

        self.attempt("save the log", save)

    def show_log(self, showing: Showing, *, node: str | None = None, rank: int | None = None) -> None:
        """Switch to another view of the log, and give it the focus."""
        self.workers.cancel_group(self, "search")
        self.logs.choose(showing, node=node, rank=rank)
        self.logs.lines.focus()

    def _split(self, *, by_rank: bool, picked: Sequence[str | int] = ()) -> None:
        self.workers.cancel_group(self, "search")
        self.logs.split(by_rank=by_rank, picked=picked)
        self.logs.lines.focus()

    def _source_named(self, word: str) -> str | int:
        if word in self.logs.nodes:
            return word
        rank = re.fullmatch(r"(?:r|rank)?([0-9]{1,9})", word)
        if rank and int(rank[1]) in self.logs.ranks:
            return int(rank[1])
        raise ClusterConsoleError(f"there is no node or rank {word} here")

    def _filter_by(self, pattern: LogPattern | None) -> None:
        self.workers.cancel_group(self, "search")
        self.logs.filter_by(pattern)

    def _give_up(self, error: SlowPattern) -> None:
        """End the search or the filter that is too slow, unless the user has moved on from it."""
        if error.pattern is self.logs.look.search:
            self.logs.search_for(None)
        elif error.pattern is self.logs.look.filter:
            self.logs.filter_by(None)
        else:
            return
        self.notify(str(error), severity="error")

    def _open_search_box(self, *, for_filter: bool) -> None:
        box, old = self.logs.search_box, self.logs.look.filter
        self._asks_for_filter = for_filter
        purpose = "keep lines by" if for_filter else "find"
        box.placeholder = f"{purpose} a regular expression; ! negates; a capital makes case count"
        box.value = old.text if for_filter and old else ""
        box.cursor_position, box.display = len(box.value), True
        self.set_focus(box)

    def _close_search_box(self) -> None:
        self.set_focus(self.logs.lines)
        self.logs.search_box.display = False

    def _search(self, matcher: Matcher, backwards: bool, nothing: str) -> None:
        lines, cancelled = self.logs.lines, threading.Event()
        view, from_the_end = lines.view, lines.following
        step = -1 if backwards else 1
        start = lines.cursor + step

        def find() -> int | None:
            wanted = view.store.line_count
            while view.seen_lines < wanted and not cancelled.is_set():
                view.catch_up(FRAME_S)
            look = partial(view.find, matcher, backwards=backwards, cancelled=cancelled)
            found = None if from_the_end else look(start)
            if found is not None:
                return found
            return look(len(view) - 1 if backwards else 0)

        async def search() -> None:
            self.logs.activity = "searching"
            try:
                row = await asyncio.to_thread(find)
            except SlowPattern as error:
                self._give_up(error)
                return
            finally:
                cancelled.set()
                self.logs.activity = ""
            if row is None:
                self.notify(nothing)
            elif lines.view is view:
                lines.go_to(row)
                lines.focus()
                self.call_later(self.logs.keep_in_step)

        self.attempt("search the log", search, group="search")

    def show_training(self) -> None:
        """Draw the curves that the log has given so far."""
        had_focus = self.training.has_focus_within
        self.training.show(self.metrics.latest, self.recorded_run)
        if had_focus and not self.training.display:
            self.set_focus(self.logs.lines)
        self.set_class(self.training.display, "-plots")

    async def _keep_drawing(self) -> None:
        drawn: object = None
        drawn_views: list[LogView] = []
        drawn_at, line_count, trouble = 0.0, 0, None
        while True:
            began, store, metrics = time.monotonic(), self.logs.store, self.metrics
            views = self.logs.views
            state = (store, store.version, self.logs.activity, [(view, view.seen_lines) for view in views])
            flooded = store.line_count - line_count >= FLOOD_LINES
            line_count = store.line_count
            if self.is_in_view and state != drawn:
                try:
                    await asyncio.to_thread(_catch_up, views, metrics, FRAME_S / 6 if self.logs.gives_way else FRAME_S)
                except SlowPattern as error:
                    self._give_up(error)
                if not flooded or views != drawn_views or began >= drawn_at + FLOOD_FRAME_S:
                    drawn = None if metrics.behind else state
                    drawn_views, drawn_at = views, began
                    self.logs.redraw()
                    self.show_training()
            if store.trouble and not trouble:
                self.notify(
                    f"The console {store.trouble}. The job and its own logs are not affected.", severity="error"
                )
            trouble = store.trouble
            await asyncio.sleep(FRAME_S / 10)
            # A view that was just chosen does not wait for the next frame.
            while time.monotonic() < began + FRAME_S and self.logs.lines.view in views:
                await asyncio.sleep(FRAME_S / 5)


def _store_lines(store: LogStore, batch: Sequence[LogChunk | JobStatus]) -> list[JobStatus]:
    """Add the batch's lines to the store, and give its statuses."""
    statuses = []
    for event in batch:
        if isinstance(event, LogChunk):
            store.add(event)
        else:
            statuses.append(event)
    return statuses


def _catch_up(views: list[LogView], metrics: MetricsReader, budget_s: float) -> None:
    for view in views:
        view.catch_up(budget_s / len(views))
    metrics.catch_up(FRAME_S / 8)
