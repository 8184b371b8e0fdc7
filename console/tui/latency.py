"""What the console does so that keys stay quick while the backend's thread is busy.

These change the whole interpreter, so only the console applies them, and never the API.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import time
from collections.abc import Callable

from textual.timer import Timer
from textual.widget import Widget

from clusterconsole.backends.core import input_first

# A key waits this long for the backend's thread, each time that it needs the interpreter.
SWITCH_INTERVAL_S = 0.001

# Drawing this many nodes afresh takes longer than a key may, so they follow a filter when the typing pauses.
MANY_NODES = 1000
TYPING_PAUSE_S = 0.2

IDLE_S = 3.0
LEAST_INTERVAL_S = 30.0
# Collections that find little take at most one part in this many of the time.
REST_FACTOR = 300
MUCH_GARBAGE = 30_000
# While the user types, new objects are collected this often, so that there are too few to delay a key.
# Python's own count would not do: it is of allocations less frees, and stays low while a fleet replaces its facts.
YOUNG_INTERVAL_S = 0.05
IDLE_POLL_S = 0.5
# Each line that Textual paints refers to itself, and must have left the screen by the next such collection.
MIDDLE_INTERVAL_S = 5.0


def switch_threads_sooner() -> None:
    """Have a busy thread hand over the interpreter sooner than Python's default of 5 ms."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)


class TypingPause:
    """Puts off the redrawing of a large fleet until the user stops typing."""

    def __init__(self, owner: Widget, redraw: Callable[[], None]) -> None:
        self._owner = owner
        self._redraw = redraw
        self._timer: Timer | None = None

    def redraw_soon(self, node_count: int) -> None:
        """Redraw at the next pause, or at once if there are few nodes."""
        if node_count <= MANY_NODES:
            self.redraw_now()
            return
        if self._timer:
            self._timer.stop()
        self._timer = self._owner.set_timer(TYPING_PAUSE_S, self._redraw)

    def redraw_now(self) -> None:
        """Redraw, in place of any redrawing that was put off."""
        if self._timer:
            self._timer.stop()
        self._redraw()


class Collector:
    """Collects cyclic garbage when that delays no key.

    With a thousand connections a full collection takes half a second, and even the young ones cost a quarter of the
    console's time, since every sample is new. Almost all of our objects are freed by their reference counts anyway.
    """

    def __init__(self) -> None:
        self._input_at = time.monotonic()

    @property
    def is_user_idle(self) -> bool:
        return time.monotonic() - self._input_at > IDLE_S

    def note_input(self) -> None:
        """Put off the longer collections, and hold the other threads back until the input is painted."""
        input_first.note_input()
        self._input_at = time.monotonic()

    async def run(self) -> None:
        """Stand in for Python's own collector until cancelled."""
        gc.disable()
        full_at, middle_at = time.monotonic() + LEAST_INTERVAL_S, 0.0
        try:
            while True:
                await asyncio.sleep(IDLE_POLL_S if self.is_user_idle else YOUNG_INTERVAL_S)
                now, start = time.monotonic(), time.thread_time()
                if not self.is_user_idle:
                    gc.collect(0)
                elif now > full_at:
                    found = gc.collect()
                    full_at = now + rest_s(found, time.thread_time() - start)
                elif now > middle_at:
                    gc.collect(1)
                    middle_at = now + MIDDLE_INTERVAL_S
        finally:
            gc.enable()


def rest_s(found: int, took_s: float) -> float:
    """How long to wait for the next full collection.

    Freeing much is slow too, and a longer rest would only leave more for the next time.
    """
    return LEAST_INTERVAL_S if found > MUCH_GARBAGE else max(LEAST_INTERVAL_S, REST_FACTOR * took_s)
