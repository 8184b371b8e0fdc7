"""A progress bar that redraws one line of stderr, where that is a terminal."""

from __future__ import annotations

import contextlib
import sys

BAR_WIDTH = 20
# A line that wraps cannot be erased.
MAX_LINE_LENGTH = 79


def draw_bar(share: float, text: str) -> None:
    _redraw(f"[{'#' * int(share * BAR_WIDTH):{BAR_WIDTH}}] {text}"[:MAX_LINE_LENGTH])


def erase_bar() -> None:
    _redraw("")


def _redraw(line: str) -> None:
    if sys.stderr.isatty():
        with contextlib.suppress(OSError):
            sys.stderr.write(f"\r\x1b[K{line}")
            sys.stderr.flush()
