"""Run a command that only watches: any signal, or a stdout that takes no more, ends the watching and nothing else."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from clusterconsole.console.interrupts import signals
from clusterconsole.console.printer import Printer


class Watching:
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
        self._leave(self.printer.report_broken(error))

    def _leave(self, exit_code: int) -> None:
        self._exit_code = self._exit_code or exit_code
        if self._task:
            self._task.cancel()
