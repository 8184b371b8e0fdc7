"""Show a job's events on the terminal, and turn signals into what the user meant by them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import signal
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.diagnosis.verdict import Verdict
from clusterconsole.backends.jobs.lines import LogChunk
from clusterconsole.backends.jobs.status import JobState, JobStatus
from clusterconsole.backends.jobs.stop import unconfirmed
from clusterconsole.console.printer import Printer

if TYPE_CHECKING:
    from clusterconsole.backends.cluster.controller import Event


class JobView:
    def __init__(self, printer: Printer, *, as_json: bool, quiet: bool = False) -> None:
        self.verdict: Verdict | None = None
        self._printer = printer
        self._as_json = as_json
        self._quiet = quiet
        self._status: JobStatus | None = None
        self._warned: set[tuple[str, str]] = set()
        self._is_stalled = False

    async def show(self, events: AsyncGenerator[Event, None]) -> None:
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, LogChunk):
                    self._printer.chunk(event)
                    await self._printer.writer.drain()
                elif isinstance(event, JobStatus):
                    self._show_status(event)
                elif isinstance(event, Verdict):
                    self._show_verdict(event)
                else:
                    self._printer.message(event.text)

    def _show_status(self, status: JobStatus) -> None:
        self._status = status
        fresh: dict[str, list[str]] = {}
        for part in status.parts:
            for text in part.warnings:
                if (part.node, text) not in self._warned:
                    self._warned.add((part.node, text))
                    fresh.setdefault(text, []).append(part.node)
        for text, nodes in fresh.items():
            self._printer.message(f"Warning: {fold(nodes)}: {text}")
        is_stalled = any(part.is_stalled for part in status.parts)
        if is_stalled and not self._is_stalled:
            self._printer.message(
                f"Warning: no progress for a minute. See who waits for whom: clusterconsole why {status.id}"
            )
        elif self._is_stalled and not is_stalled and not any(part.ending or part.error for part in status.parts):
            self._printer.message("The job is making progress again.")
        self._is_stalled = is_stalled

    def _show_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if self._as_json:
            self._printer.json({"kind": "verdict", **verdict.to_json()})
        elif not (self._quiet and verdict.state is JobState.SUCCEEDED):
            self._printer.message("\n".join(verdict.lines()))
        for line in unconfirmed(self._status) if self._status else ():
            self._printer.message(f"Warning: {line}")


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


class Watching:
    """For commands that only watch: any signal, or a stdout that takes no more, ends the watching and nothing else."""

    def __init__(self, as_json: bool, paths: bool) -> None:
        self.printer = Printer(self._on_broken, as_json=as_json, paths=paths)
        self._exit_code: int | None = None
        self._task: asyncio.Future[Any] | None = None

    @classmethod
    def main(cls, watch: Callable[[Watching], Awaitable[int]], *, as_json: bool, paths: bool = False) -> int:
        async def run() -> int:
            return await cls(as_json, paths)._run(watch)

        return asyncio.run(run())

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
        self._leave(broken_output(self.printer, error))

    def _leave(self, exit_code: int) -> None:
        self._exit_code = self._exit_code or exit_code
        if self._task:
            self._task.cancel()


def broken_output(printer: Printer, error: OSError) -> int:
    """The exit code. A closed pipe or terminal needs no words, but a full disk does."""
    if error.errno in (errno.EPIPE, errno.EIO):
        return 128 + (signal.SIGPIPE if error.errno == errno.EPIPE else signal.SIGHUP)
    printer.message(f"clusterconsole: cannot write the output: {error.strerror}")
    return 1
