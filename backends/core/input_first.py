"""Long work in the console's other threads pauses while a key is painted. Nothing else notes any input."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# About the time from a key to its paint. The work then goes on at least as long, so that a held key starves nothing.
PAUSE_S = 0.03

_paused_until = 0.0


def note_input() -> None:
    """Have the work pause for about the time of one paint."""
    global _paused_until
    now = time.monotonic()
    if now > _paused_until + PAUSE_S:
        _paused_until = now + PAUSE_S


def give_way() -> None:
    """Wait out the pause, if there is one. Never call it on the thread that paints."""
    pause_s = _paused_until - time.monotonic()
    if pause_s > 0:
        time.sleep(pause_s)


def giving_way(items: Iterable[T]) -> Iterator[T]:
    """Give the items of a long loop, with `give_way` before each."""
    for item in items:
        give_way()
        yield item
