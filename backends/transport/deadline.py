"""Wait with a limit. Before Python 3.12, asyncio.wait_for loses a cancellation that meets the end of the work."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(work: Awaitable[T], limit_s: float) -> T:
    """Raises asyncio.TimeoutError."""
    task = asyncio.ensure_future(work)
    try:
        done, _ = await asyncio.wait([task], timeout=limit_s)
    finally:
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.exception()
    if not done and task.cancelled():
        raise asyncio.TimeoutError
    return task.result()
