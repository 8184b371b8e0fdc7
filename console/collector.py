"""Collect cyclic garbage when that delays no key.

With a thousand connections a full collection takes half a second, and even the young ones cost a quarter of the
console's time, since every sample is new. Almost all of our objects are freed by their reference counts anyway.
"""

from __future__ import annotations

import asyncio
import gc
import time

IDLE_S = 3.0
LEAST_INTERVAL_S = 30.0
# Collections take at most one part in this many of the time.
REST_FACTOR = 300
# With this many more objects than after the last collection, the new ones are collected whatever the user is doing.
MAX_NEW_OBJECTS = 500_000


class Collector:
    def __init__(self) -> None:
        self._input_at = time.monotonic()

    def note_input(self) -> None:
        self._input_at = time.monotonic()

    async def run(self) -> None:
        gc.disable()
        due_at = time.monotonic() + LEAST_INTERVAL_S
        try:
            while True:
                await asyncio.sleep(1)
                now = time.monotonic()
                if now > due_at and now - self._input_at > IDLE_S:
                    gc.collect()
                    due_at = now + max(LEAST_INTERVAL_S, REST_FACTOR * (time.monotonic() - now))
                elif gc.get_count()[0] > MAX_NEW_OBJECTS:
                    gc.collect(0)
        finally:
            gc.enable()
