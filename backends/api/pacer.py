"""Decides when the loop of a large cluster works, so that it costs less and leaves the interpreter to the keys."""

from __future__ import annotations

import asyncio
import selectors
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from clusterconsole.backends.core.input_first import give_way

T = TypeVar("T")

MANY_CONNECTIONS = 128
# Waking up for each of a thousand samples a second costs more than reading them, so they are left to gather.
GATHER_S = 0.025


class Pacer(selectors.DefaultSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """Wait for ready sockets, in batches once there are many."""
        if len(self.get_map()) <= MANY_CONNECTIONS:
            return super().select(timeout)
        if timeout != 0 and not super().select(0):
            time.sleep(GATHER_S)
            timeout = timeout and max(0, timeout - GATHER_S)
        give_way()
        return super().select(timeout)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on a loop that this paces. `asyncio.run` takes no loop of ours before Python 3.12."""
        loop = asyncio.SelectorEventLoop(self)
        try:
            return loop.run_until_complete(work)
        finally:
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()
