"""Turn Ctrl-C into the cancellation of one piece of work, so that a command can still report what it has."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine, Iterator
from typing import Any


@contextlib.contextmanager
def signals(handler: Callable[[int], None]) -> Iterator[None]:
    """A signal that was ignored when we started, as under nohup, stays ignored."""
    loop = asyncio.get_running_loop()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is not signal.SIG_IGN]
    for number in numbers:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)


class Interrupts:
    def __init__(self, on_first_signal: Callable[[], None] = lambda: None) -> None:
        # Replaces the work's own.
        self.exit_code: int | None = None
        self._on_first_signal = on_first_signal
        self._work: asyncio.Task[object] | None = None

    async def during(self, work: Coroutine[Any, Any, object]) -> None:
        """A second signal cancels the work's clean-up too. A signal that is ignored, as under nohup, stays so."""
        self._work = asyncio.create_task(work)
        with signals(self._on_signal):
            await asyncio.wait([self._work])
        if not self._work.cancelled():
            self._work.result()

    def interrupt(self, exit_code: int) -> None:
        if self.exit_code is None and self._work:
            self.exit_code = exit_code
            self._work.cancel()

    def _on_signal(self, number: int) -> None:
        if self.exit_code is None:
            self._on_first_signal()
            self.interrupt(128 + number)
        elif self._work:
            self._work.cancel()
