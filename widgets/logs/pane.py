"""The log with its views: all lines, folded, errors, one node, one rank, or several side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from textual import events
from textual.containers import Horizontal
from textual.widgets import Input

from clusterconsole.backends.core.codec import TextEnum
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.logs.folding import FoldedView
from clusterconsole.backends.logs.store import LogStore
from clusterconsole.backends.logs.views import ErrorView, LogView, MatchingView, SourceView
from clusterconsole.widgets.base.canvas import Canvas
from clusterconsole.widgets.base.ink import Line, Span, fit, joined, part_at, width_of
from clusterconsole.widgets.base.panes import Pane
from clusterconsole.widgets.logs.lines import LogLines, LogLook
from clusterconsole.widgets.logs.patterns import LogPattern

MAX_COLUMNS = 4
MIN_COLUMN_CELLS = 48
MAX_LABEL_CELLS = 28
# Folding is slower than a flood. This far behind, it gives way to the plain view, unless the user asked for it.
MAX_FOLDING_LAG_LINES = 100_000


class Showing(TextEnum):
    FOLDED = "folded"
    ALL = "all"
    ERRORS = "errors"
    NODE = "node"
    RANK = "rank"
    SPLIT = "split"


class _LabelWidths(NamedTuple):
    """The widest label of a log's sources. It holds until there are more of them."""

    source_count: int = 0
    with_node: int = 0
    without_node: int = 0


class LogPane(Pane):
    def __init__(self) -> None:
        self._columns = [LogLines() for _ in range(MAX_COLUMNS)]
        self.bar = ViewBar(self)
        self._matches_bar = MatchesBar(self)
        self.search_box = Input(select_on_focus=False)
        columns = Horizontal(*self._columns, id="columns")
        super().__init__("Logs", self.bar, columns, self._matches_bar, self.search_box, id="logs")
        self.search_box.display = self._matches_bar.display = False
        self.look = LogLook()
        self.showing = Showing.FOLDED
        self.nodes: Sequence[str] = ()
        self.ranks: Sequence[int] = ()
        self.node_index = self.rank_index = 0
        self.ended = False
        self.is_whole = True
        # What runs in the background, such as "searching".
        self.activity = ""
        self.store = LogStore()
        self.splits_ranks = False
        # The nodes and ranks that the user named for the split view.
        self._picked: list[str | int] = []
        self._chosen = False
        self._matching: dict[tuple[LogView, LogPattern], MatchingView] = {}
        self._views: dict[object, LogView] = {}
        self._label_widths = _LabelWidths()
        for column in self._columns[1:]:
            column.display = False

    @property
    def columns(self) -> list[LogLines]:
        return [column for column in self._columns if column.display]

    @property
    def lines(self) -> LogLines:
        """The column that keys act on."""
        return next((column for column in self.columns if column.has_focus), self._columns[0])

    @property
    def choices(self) -> list[Showing]:
        """The views on offer. A log without ranks has no rank view, unless that was chosen before they were known."""
        has_rank_view = self.ranks or self.showing is Showing.RANK
        return [showing for showing in Showing if has_rank_view or showing is not Showing.RANK]

    @property
    def gives_way(self) -> bool:
        """Whether the view is one that nobody asked for, and that a flood may replace."""
        return self.showing is Showing.FOLDED and not self._chosen

    @property
    def views(self) -> list[LogView]:
        """The views that must keep up with the log: those of the columns, and the search's matches."""
        matches = self.matches
        return [*(column.view for column in self.columns), *([] if matches is None else [matches])]

    @property
    def matches(self) -> LogView | None:
        """The rows of the cursor's column that the search finds."""
        return self._matching_view(self.lines.view, self.look.search) if self.look.search else None

    @property
    def text(self) -> str:
        return "\n".join(column.text for column in self.columns)

    def finish(self, *, whole: bool) -> None:
        """Mark the log as ended. Unless `whole`, reading it failed before its end."""
        self.ended, self.is_whole = True, whole
        self.redraw()

    def read(self, store: LogStore) -> None:
        """Switch to another log, and follow its end."""
        self.store = store
        self.ended = False
        self._views, self._matching = {}, {}
        self._label_widths = _LabelWidths()
        self._arrange(None)

    def choose(self, showing: Showing, *, node: str | None = None, rank: int | None = None) -> None:
        """Switch to a view, and to a node or rank if one is given. The cursor stays at its place in the log."""
        self.showing, self._chosen = showing, True
        if node in self.nodes:
            self.node_index = self.nodes.index(node)
        if rank in self.ranks:
            self.rank_index = self.ranks.index(rank)
        self._rearrange()

    def split(self, *, by_rank: bool, picked: Sequence[str | int] = ()) -> None:
        """Put neighbouring nodes or ranks side by side, or else the `picked` ones."""
        self.splits_ranks, self._picked = by_rank, list(picked)
        self.choose(Showing.SPLIT)

    def search_for(self, pattern: LogPattern | None) -> None:
        """Mark and count what matches."""
        self.look = dataclasses.replace(self.look, search=pattern)
        self._forget_unused_matches()
        self.redraw()

    def filter_by(self, pattern: LogPattern | None) -> None:
        """Show only the lines that match, in every view. The cursor stays at its place in the log."""
        self.look = dataclasses.replace(self.look, filter=pattern)
        self._rearrange()

    def step(self, by: int) -> None:
        """Go to the next or previous node or rank. Of columns that the user picked, only the cursor's changes."""
        if self.showing is Showing.SPLIT and self._picked:
            place = self._columns.index(self.lines)
            old = self._picked[place]
            peers: Sequence[str | int] = self.nodes if isinstance(old, str) else self.ranks
            if old in peers:
                self._picked[place] = peers[(peers.index(old) + by) % len(peers)]
        elif self.ranks and (self.showing is Showing.RANK or (self.showing is Showing.SPLIT and self.splits_ranks)):
            self.rank_index = (self.rank_index + by) % len(self.ranks)
        elif self.showing in (Showing.NODE, Showing.SPLIT):
            self.node_index = (self.node_index + by) % max(1, len(self.nodes))
        self.choose(self.showing if self.showing in (Showing.RANK, Showing.SPLIT) else Showing.NODE)

    def restyle(self, **changes: bool) -> None:
        """Change fields of the `LogLook` in every column."""
        self.look = dataclasses.replace(self.look, **changes)  # type: ignore[arg-type]
        self.redraw()

    def keep_in_step(self) -> None:
        """Move the other columns to the place in the log that the cursor is at."""
        leader = self.lines
        row = None if leader.following else leader.current
        for column in self.columns:
            if column is not leader:
                column.show(column.view, row.line if row else None)
        self._redraw_bars()

    def redraw(self) -> None:
        """Draw the columns and the bar again, leaving the folded view if it has fallen too far behind."""
        if self.gives_way and self.store.line_count - self._view(Showing.FOLDED).seen_lines > MAX_FOLDING_LAG_LINES:
            self.choose(Showing.ALL)
        one_node, split = self.showing in (Showing.NODE, Showing.SPLIT), self.showing is Showing.SPLIT
        label_width = self._label_width(one_node)
        for column in self.columns:
            column.look = dataclasses.replace(
                self.look,
                label_width=label_width,
                node_names=not one_node,
                times=self.look.times and not (split and column.size.width < 2 * MIN_COLUMN_CELLS),
            )
            column.empty = self._why_empty(column.view)
            column.redraw()
        self._redraw_bars()

    def on_log_lines_moved(self) -> None:
        self.keep_in_step()

    def on_resize(self) -> None:
        if self.showing is Showing.SPLIT and len(self.columns) != len(self._split_keys()):
            self.choose(Showing.SPLIT)

    def _redraw_bars(self) -> None:
        self.bar.redraw()
        self._matches_bar.display = bool(self.look.marked or self.lines.selected)
        self._matches_bar.redraw()

    def _label_width(self, one_node: bool) -> int:
        # A copy, since the backend's thread adds to it.
        sources = self.store.sources[:]
        if self._label_widths.source_count != len(sources):
            self._label_widths = _LabelWidths(
                source_count=len(sources),
                with_node=max((len(source.label) for source in sources), default=0),
                without_node=max((len(source.label) - len(source.node) - 1 for source in sources), default=0),
            )
        only_ranks = self.showing is Showing.SPLIT and all(isinstance(key, int) for key in self._split_keys())
        if self.showing is Showing.RANK or only_ranks:
            return 0
        width = self._label_widths.without_node if one_node else self._label_widths.with_node
        if self.showing is Showing.FOLDED:
            width = max(width, len(f"×{len(sources)} ranks"))
        return max(0, min(width, MAX_LABEL_CELLS))

    def _split_keys(self) -> list[str | int]:
        if self._picked:
            return self._picked
        by_rank = self.splits_ranks and self.ranks
        peers: Sequence[str | int] = self.ranks if by_rank else self.nodes
        first = self.rank_index if by_rank else self.node_index
        count = min(len(peers), MAX_COLUMNS, max(2, self.size.width // MIN_COLUMN_CELLS))
        return [peers[(first + place) % len(peers)] for place in range(count)]

    def _rearrange(self) -> None:
        row = self.lines.current
        self._arrange(row.line if row and not self.lines.following else None)

    def _arrange(self, line: int | None) -> None:
        keys: list[Showing | str | int] = [self.showing]
        if self.showing is Showing.RANK and self.ranks:
            keys = [self.ranks[self.rank_index % len(self.ranks)]]
        elif self.showing is Showing.NODE and self.nodes:
            keys = [self.nodes[self.node_index % len(self.nodes)]]
        elif self.showing is Showing.SPLIT and self.nodes:
            keys = [*self._split_keys()]
        # The views of the whole log are dear to work out, and are kept. There may be thousands of the others.
        self._views = {key: view for key, view in self._views.items() if isinstance(key, tuple) or key in keys}
        if self.lines in self._columns[len(keys) :]:
            self._columns[0].focus()
        for place, column in enumerate(self._columns):
            column.display = place < len(keys)
            if column.display:
                column.heading = [" ", (_title(keys[place]), "bold")] if self.showing is Showing.SPLIT else ()
                view = self._view(keys[place])
                column.show(self._matching_view(view, self.look.filter) if self.look.filter else view, line)
            else:
                column.show(self._view(Showing.ALL), None)
        self._forget_unused_matches()
        self.redraw()

    def _matching_view(self, view: LogView, pattern: LogPattern) -> MatchingView:
        if (view, pattern) not in self._matching:
            self._matching[view, pattern] = MatchingView(view, pattern.lines)
        return self._matching[view, pattern]

    def _forget_unused_matches(self) -> None:
        in_use = self.views
        self._matching = {key: view for key, view in self._matching.items() if view in in_use}

    def _view(self, key: Showing | str | int) -> LogView:
        if isinstance(key, Showing):
            kind = {Showing.FOLDED: FoldedView, Showing.ERRORS: ErrorView}.get(key, LogView)
            return self._views.setdefault((kind,), kind(self.store))
        return self._views.setdefault(key, SourceView(self.store, lambda source: key in (source.node, source.rank)))

    def _why_empty(self, view: LogView) -> str:
        if view.seen_lines < self.store.line_count:
            return "Reading…"
        if self.look.filter and self.store.line_count:
            return "No line of this view passes the filter."
        if self.showing is Showing.ERRORS and self.store.line_count:
            return "No line looks like an error."
        return "No output." if self.ended and self.is_whole else "No output yet."


def _title(key: str | int) -> str:
    return key if isinstance(key, str) else f"rank {key}"


class MatchesBar(Canvas):
    """The filter, the search with its count, and the selection."""

    DEFAULT_CSS = "MatchesBar { height: 1; }"

    def __init__(self, pane: LogPane) -> None:
        super().__init__()
        self._pane = pane

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """Give each count before its pattern, which may be long."""
        pane, lines = self._pane, self._pane.lines
        parts: list[Line] = []
        if lines.selected:
            parts.append([(f"{counted(len(lines.selected), 'line')} selected", "accent"), ("; y copies", "dim")])
        elif pane.look.search:
            parts.append([self._match_count(), (" for ", "dim"), (pane.look.search.text, "warn")])
        if pane.look.filter:
            kept = f"{len(lines.view):,} of {counted(pane.store.line_count, 'line')}"
            parts.append([kept, (" pass the filter ", "dim"), (pane.look.filter.text, "warn")])
        return [[" ", *joined(parts)]]

    def _match_count(self) -> str:
        matches, lines = self._pane.matches, self._pane.lines
        assert matches is not None
        so_far = " so far" if matches.seen_lines < matches.store.line_count else ""
        if len(matches) and not lines.following and (row := lines.current):
            number = min(matches.row_near(row.line), len(matches) - 1)
            if matches.row(number).line == row.line:
                return f"match {number + 1:,} of {len(matches):,}{so_far}"
        return f"{len(matches):,} {'match' if len(matches) == 1 else 'matches'}{so_far}"


class ViewBar(Canvas):
    """The views to choose from, and where the cursor is."""

    def __init__(self, pane: LogPane) -> None:
        super().__init__()
        self._pane = pane

    def draw(self, width: int, height: int) -> Sequence[Line]:
        """Give the views' tabs, and as much of the status as fits."""
        tabs = [span for showing in self._pane.choices for span in self._tab(showing)]
        if self._titled:
            tabs.insert(0, ("LOGS  ", "accent bold" if self._pane.has_focus_within else "dim bold"))
        status = self._status()
        while len(status) > 1 and width_of(joined(status)) > width - width_of(tabs):
            status.pop()
        return [[*tabs, *fit(joined(status), width - width_of(tabs), right=True)]]

    def on_click(self, event: events.Click) -> None:
        x = event.x - len("LOGS  ") if self._titled else event.x
        if showing := part_at(x, ((showing, self._tab(showing)) for showing in self._pane.choices)):
            self._pane.choose(showing)

    @property
    def _titled(self) -> bool:
        return not (self.screen.has_class("-compact") or self._pane.is_maximized)

    def _tab(self, showing: Showing) -> list[Span]:
        pane = self._pane
        if showing is not pane.showing:
            return [(f" {showing} ", "dim")]
        name = str(showing)
        if showing is Showing.NODE and pane.nodes:
            name = pane.nodes[pane.node_index % len(pane.nodes)]
        elif showing is Showing.RANK and pane.ranks:
            name = f"rank {pane.ranks[pane.rank_index % len(pane.ranks)]}"
        return [(f"[{name}]", "accent bold")]

    def _status(self) -> list[Line]:
        """The parts of the status, the most important first."""
        pane, lines = self._pane, self._pane.lines
        view = lines.view
        parts: list[Line] = []
        if pane.store.trouble:
            parts.append([("▲ lines are being dropped", "warn")])
        if pane.activity:
            parts.append([(f"{pane.activity}…", "accent")])
        if pane.store.line_count - view.seen_lines > MAX_FOLDING_LAG_LINES // 2:
            parts.append([(f"reading {view.seen_lines / pane.store.line_count:.0%}", "accent")])
        if pane.ended and not pane.is_whole:
            parts.append([("▲ reading failed", "warn")])
        elif lines.following:
            parts.append([("end of log", "dim")] if pane.ended else [("following", "ok")])
        if lines.following:
            parts.append([(counted(len(view), "line"), "dim")])
        else:
            if not pane.ended:
                parts.append([("paused", "warn")])
            parts.append([(f"line {min(lines.cursor + 1, len(view)):,} of {len(view):,}", "dim")])
        return parts
