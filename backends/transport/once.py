"""Work that many nodes need, done once for all of them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """Callers share one attempt, which outlives any of them. A failure, or a result that is stale, is not kept."""

    def __init__(self, is_stale: Callable[[T], bool] = lambda _: False) -> None:
        self._is_stale = is_stale
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._tasks.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception() or self._is_stale(task.result()))):
            task = self._tasks[key] = asyncio.create_task(make())
        return await asyncio.shield(task)

    async def close(self) -> list[T]:
        """Cancel the attempts, and hand over the results."""
        tasks, self._tasks = list(self._tasks.values()), {}
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        return [result for result in results if not isinstance(result, BaseException)]
