"""Ways to read a stored log. A view keeps a count for each block, and works out a block's rows when they are read."""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.input_first import give_way
from clusterconsole.backends.core.text import MAX_SHOWN_BYTES, plain
from clusterconsole.backends.logs.search import Matcher, error_lines, without_escapes
from clusterconsole.backends.logs.store import BLOCK_BYTES, EVERYWHERE, Block, LogStore, Source

_CACHED_BLOCKS = 8
# About a millisecond of searching. Yielding after each block makes a search take half as long again.
_BLOCKS_A_TURN = 8
# Terminals drop a longer text that is sent to their clipboard, and some a much shorter one.
MAX_COPIED_BYTES = 512 * 1024


class LogRow(NamedTuple):
    # Its number in the whole log, from 0.
    line: int
    source: Source
    at: float
    text: bytes
    note: bool = False
    # How much of a long line is left out of `text`.
    cut_bytes: int = 0


def _yield_interpreter() -> None:
    """Hand the interpreter to the thread that reads the keys, if it waits.

    Reading a block lets go of it too briefly for that thread to wake, and each time starts its switch interval anew.
    """
    time.sleep(0)
    give_way()


class LogView:
    """Every line, in order. `catch_up`, `find` and `save` take long, and belong in a thread."""

    def __init__(self, store: LogStore) -> None:
        self.store = store
        self._cache: OrderedDict[int, tuple[Block, Sequence[int], int | None]] = OrderedDict()

    def __len__(self) -> int:
        return self.store.line_count

    @property
    def seen_lines(self) -> int:
        """How many lines of the log it has looked at."""
        return self.store.line_count

    def catch_up(self, budget_s: float) -> None:
        """Look at new lines for about this long. All lines are shown here, so there is nothing to work out."""

    def takes(self, source: Source) -> bool:
        """Whether all of this source's lines belong here, the unfinished one too."""
        return True

    def hides_frames_of(self, row: LogRow) -> bool:
        """Whether the row starts a traceback whose frames this view leaves out."""
        return False

    def row(self, number: int) -> LogRow:
        """Read a row of this view, with a very long line cut short."""
        index = self._block_of(number)
        block, shown = self._cached(index)
        line = shown[number - self._first_row(index)]
        text, run = block.lines[line], block.run_of(line)
        return LogRow(
            block.first_line + line,
            self.store.sources[block.sources[run]],
            block.times[run],
            text[:MAX_SHOWN_BYTES],
            bool(block.notes[run]),
            max(0, len(text) - MAX_SHOWN_BYTES),
        )

    def copies(self, row: LogRow) -> int:
        """How many ranks wrote the row's line. This may grow, while the rest of a row never changes."""
        index = self.store.block_of(row.line)
        return self._copies(index)[row.line - self.store.first_line(index)]

    def row_near(self, line: int) -> int:
        """The row that shows this line of the log, or else the last before it."""
        if line >= self.seen_lines:
            return max(0, len(self) - 1)
        index = self.store.block_of(line)
        block, shown = self._cached(index)
        return max(0, self._first_row(index) + bisect_right(shown, line - block.first_line) - 1)

    def find(self, matcher: Matcher, start: int, *, backwards: bool, cancelled: threading.Event) -> int | None:
        """Find the nearest matching row, from `start` itself on. None if there is none, or if `cancelled`."""
        end = len(self)
        if not 0 <= start < end:
            return None
        first = self._block_of(start)
        indexes = range(first, -1, -1) if backwards else range(first, self._block_of(end - 1) + 1)
        for index in indexes:
            if cancelled.is_set():
                return None
            if index % _BLOCKS_A_TURN == 0:
                _yield_interpreter()
            block = self.store.block(index)
            lines = matcher(block.data)
            if not lines:
                continue
            shown = self._shown(index, block)
            for line in reversed(lines) if backwards else lines:
                place = bisect_left(shown, line)
                row = self._first_row(index) + place
                is_shown = place < len(shown) and shown[place] == line
                is_in_range = row <= start if backwards else start <= row < end
                if is_shown and is_in_range:
                    return row
        return None

    def text_of(self, rows: range) -> str:
        """Give some rows as plain text for the clipboard. They are labelled unless one source wrote them all."""
        lines: list[tuple[bytes, bytes]] = []
        size = 0
        for batch in self._labelled(rows):
            lines += batch
            size += sum(len(label) + len(text) + len(": \n") for label, text in batch)
            if size > MAX_COPIED_BYTES:
                raise ClusterConsoleError(
                    f"that is over the clipboard's limit of {MAX_COPIED_BYTES // 1024} KiB", "Save it to a file."
                )
        is_mixed = len({label for label, _ in lines}) > 1
        texts = (b"%s: %s" % line if is_mixed else line[1] for line in lines)
        return "\n".join(plain(without_escapes(text).decode(errors="replace")) for text in texts)

    def save(self, path: Path, rows: range | None = None) -> int:
        """Write some rows or all, whole, as `node rN: line` to a new file. Returns how many there were."""
        wanted = self.store.line_count
        while rows is None and self.seen_lines < wanted:
            self.catch_up(1.0)
        count = 0
        try:
            with path.open("xb") as file:
                try:
                    for lines in self._labelled(range(len(self)) if rows is None else rows):
                        file.writelines(b"%s: %s\n" % line for line in lines)
                        count += len(lines)
                    file.flush()
                except OSError:
                    with contextlib.suppress(OSError):
                        path.unlink()
                    raise
        except FileExistsError:
            raise ClusterConsoleError(f"{path} exists already", "Choose another name.") from None
        except OSError as error:
            raise ClusterConsoleError(f"cannot write {path}: {error.strerror}") from error
        return count

    def _labelled(self, rows: range) -> Iterator[list[tuple[bytes, bytes]]]:
        """Give the label and the whole text of each row, a block at a time."""
        if not rows:
            return
        for index in range(self._block_of(rows[0]), self._block_of(rows[-1]) + 1):
            _yield_interpreter()
            block, first, lines = self.store.block(index), self._first_row(index), []
            shown, copies = self._shown(index, block), self._copies(index)
            for line in shown[max(0, rows.start - first) : rows.stop - first]:
                run, text = block.run_of(line), block.lines[line]
                label = f"x{copies[line]}" if copies[line] > 1 else self.store.sources[block.sources[run]].label
                lines.append((label.encode(errors="replace"), b"-- %s --" % text if block.notes[run] else text))
            yield lines

    def _cached(self, index: int) -> tuple[Block, Sequence[int]]:
        # What is worked out from the newest blocks holds only until more lines come, or more are looked at.
        seen = self.seen_lines
        is_final = index + 1 < self.store.block_count and self.store.first_line(index + 1) <= seen
        stamp = None if is_final else seen
        if index not in self._cache or self._cache[index][2] != stamp:
            block = self.store.block(index)
            self._cache[index] = (block, self._shown(index, block), stamp)
        self._cache.move_to_end(index)
        block, shown, _ = self._cache[index]
        # A block with a huge line is kept alone.
        most_blocks = 1 if len(block.data) > 16 * BLOCK_BYTES else _CACHED_BLOCKS
        while len(self._cache) > most_blocks:
            self._cache.popitem(last=False)
        return block, shown

    def _block_of(self, row: int) -> int:
        return self.store.block_of(row)

    def _first_row(self, index: int) -> int:
        return self.store.first_line(index)

    def _shown(self, index: int, block: Block) -> Sequence[int]:
        """The lines of a block that are rows of this view, ascending."""
        return range(block.ends[-1] if block.ends else 0)

    def _copies(self, index: int) -> Sequence[int]:
        return _ONES


# A block is closed by the run that fills it, so it has fewer lines than this.
_ONES = b"\x01" * 16_384


class PartialView(LogView):
    """Some of the lines. Rows appear as `catch_up` finds them."""

    def __init__(self, store: LogStore) -> None:
        super().__init__(store)
        self._first_rows = array("Q", [0])
        self._row_count = 0
        self._seen_lines = 0
        self._catching_up = threading.Lock()

    def __len__(self) -> int:
        return self._row_count

    @property
    def seen_lines(self) -> int:
        return self._seen_lines

    def catch_up(self, budget_s: float) -> None:
        """Find this view's rows among the new lines, for about `budget_s`."""
        deadline = time.monotonic() + budget_s
        with self._catching_up:
            while self._seen_lines < self._readable_lines and time.monotonic() < deadline:
                index = len(self._first_rows) - 1
                closed = index + 1 < self.store.block_count
                block = self.store.block(index)
                end = block.first_line + (block.ends[-1] if block.ends else 0)
                seen_lines = min(end, self._readable_lines)
                row_count = self._first_rows[index] + self._examine(index, block)
                self._seen_lines, self._row_count = seen_lines, row_count
                if not closed or seen_lines < end:
                    return
                self._first_rows.append(row_count)
                _yield_interpreter()

    @property
    def _readable_lines(self) -> int:
        """How many lines of the log it can look at."""
        return self.store.line_count

    def _examine(self, index: int, block: Block) -> int:
        """Count a block's rows. Blocks come in order, and the last comes again when it has grown."""
        return len(self._shown(index, block))

    def _block_of(self, row: int) -> int:
        return bisect_right(self._first_rows, row) - 1

    def _first_row(self, index: int) -> int:
        return self._first_rows[index]


class SourceView(PartialView):
    """The lines of one node or one rank."""

    def __init__(self, store: LogStore, wanted: Callable[[Source], bool]) -> None:
        super().__init__(store)
        self._wanted = wanted

    def takes(self, source: Source) -> bool:
        """Whether the source is a wanted one, or that of the notes on the whole log."""
        return source == EVERYWHERE or self._wanted(source)

    def _shown(self, index: int, block: Block) -> Sequence[int]:
        sources = self.store.sources
        ours = {each for each in set(block.sources) if self.takes(sources[each])}
        return [line for source, lines in block.runs() if source in ours for line in lines] if ours else []


class ErrorView(PartialView):
    """The lines that report an error."""

    def takes(self, source: Source) -> bool:
        """Take no source whole, since each line is judged by itself."""
        return False

    def _shown(self, index: int, block: Block) -> Sequence[int]:
        return error_lines(block.data)


class MatchingView(PartialView):
    """The rows of another view that match. It is a filter, and its length is the count of a search's matches."""

    def __init__(self, base: LogView, matcher: Matcher) -> None:
        super().__init__(base.store)
        self._base, self._matcher = base, matcher
        # For each block a flag for each line, compressed. Matching again would be too slow for the keyboard's thread.
        self._flags: list[bytes] = []

    def catch_up(self, budget_s: float) -> None:
        """Have the other view look at new lines, and then find the matches among its rows."""
        self._base.catch_up(budget_s / 2)
        super().catch_up(budget_s / 2)

    def takes(self, source: Source) -> bool:
        """Take no source whole, since each line is judged by itself."""
        return False

    def hides_frames_of(self, row: LogRow) -> bool:
        """As the other view does."""
        return self._base.hides_frames_of(row)

    @property
    def _readable_lines(self) -> int:
        return self._base.seen_lines

    def _examine(self, index: int, block: Block) -> int:
        flags = bytearray(block.ends[-1] if block.ends else 0)
        shown = self._base._shown(index, block)
        # The other view may have read the block when it was longer.
        shown = shown[: bisect_left(shown, len(flags))]
        if len(shown) == len(flags):
            matching = self._matcher(block.data)
        else:
            matching = [shown[place] for place in self._matcher(b"".join(block.lines[line] + b"\n" for line in shown))]
        for line in matching:
            flags[line] = 1
        self._flags[index:] = [zlib.compress(flags, 1) if matching else b""]
        return len(matching)

    def _shown(self, index: int, block: Block) -> Sequence[int]:
        flags = zlib.decompress(self._flags[index]) if self._flags[index] else b""
        return list(compress(range(len(flags)), flags))

    def _copies(self, index: int) -> Sequence[int]:
        return self._base._copies(index)
