"""What Ctrl-C, SIGTERM and a closed terminal do to a command that starts no job."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from clusterconsole.backends.api import operations
from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.api.pacer import Pacer
from clusterconsole.console.cli.printer import Printer

T = TypeVar("T")


@contextlib.contextmanager
def signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Handle SIGINT, SIGTERM and SIGHUP. One that was ignored when we started, as under nohup, stays ignored."""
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
    """Turns Ctrl-C into the interruption of one operation, so that a command can still report what it has."""

    def __init__(self, backend: Backend, on_interrupt: Callable[[], None] = lambda: None) -> None:
        self.operation = operations.new_operation()
        # Replaces the work's own.
        self.exit_code: int | None = None
        self._backend = backend
        self._on_interrupt = on_interrupt

    async def during(self, work: Awaitable[T]) -> T:
        """Await the work that reads the operation's stream. A second signal cuts its clean-up short too."""
        with signals(lambda number: self.interrupt(128 + number)):
            return await work

    def interrupt(self, exit_code: int) -> None:
        """Interrupt the operation. The first call decides the exit code."""
        if self.exit_code is None:
            self.exit_code = exit_code
            self._on_interrupt()
        operations.interrupt(self._backend, self.operation)


class Watching:
    """Runs a command that only watches: any signal, or a stdout that takes no more, ends the watching alone."""

    def __init__(self, as_json: bool, paths: bool) -> None:
        self.printer = Printer(self._on_broken, as_json=as_json, paths=paths)
        self._exit_code: int | None = None
        self._task: asyncio.Future[Any] | None = None

    @classmethod
    def main(
        cls, watch: Callable[[Watching], Awaitable[int]], *, as_json: bool, paths: bool = False, paced: bool = False
    ) -> int:
        """Run `watch` on a new event loop, and give the exit code. A `paced` loop trades a little delay for CPU."""

        async def run() -> int:
            return await cls(as_json, paths)._run(watch)

        return Pacer().run(run()) if paced else asyncio.run(run())

    async def _run(self, watch: Callable[[Watching], Awaitable[int]]) -> int:
        code = 1
        with signals(lambda number: self._leave(128 + number)):
            self._task = asyncio.ensure_future(watch(self))
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    code = await self._task
            finally:
                self._task = asyncio.create_task(self.printer.finish())
                await asyncio.wait([self._task], timeout=None if self._exit_code is None else 1)
        return code if self._exit_code is None else self._exit_code

    def _on_broken(self, error: OSError) -> None:
        self._leave(self.printer.report_broken(error))

    def _leave(self, exit_code: int) -> None:
        self._exit_code = self._exit_code or exit_code
        if self._task:
            self._task.cancel()
