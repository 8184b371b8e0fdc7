"""A `Backend` on a thread and event loop of its own, so that a thousand connections never delay a key."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.api.pacer import Pacer
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.tasks import cancel_and_wait
from clusterconsole.backends.transport.asker import Asker

T = TypeVar("T")
P = ParamSpec("P")
OpenBackend = Callable[[], AbstractAsyncContextManager[Backend]]

CLOSE_TIMEOUT_S = 20.0
MAX_QUEUED_BATCHES = 4
MAX_BATCH_EVENTS = 1024


class BackendThread:
    """Its coroutines are awaited on another loop. The use cases given to them run on the backend's."""

    def __init__(self, open_backend: OpenBackend, asker: Asker | None = None) -> None:
        self._open_backend = open_backend
        self._asker = asker
        self._opened: Future[tuple[Backend, asyncio.AbstractEventLoop]] = Future()
        self._closing: Future[None] = Future()
        self._closed: Future[None] = Future()
        # A running future cannot be cancelled by one of those who wait for it.
        for future in (self._opened, self._closing, self._closed):
            future.set_running_or_notify_cancel()
        self._calls: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="backend", daemon=True)

    def start(self) -> None:
        """Open the backend. An error in that is raised by each call."""
        self._thread.start()

    async def close(self) -> None:
        """Cancel the calls in progress, and close the connections. Jobs go on."""
        if not self._closing.done():
            self._closing.set_result(None)
        if self._thread.is_alive():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._closed), CLOSE_TIMEOUT_S)

    @overload
    async def call(
        self, use_case: Callable[Concatenate[Backend, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def call(self, use_case: Callable[Concatenate[Backend, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    async def call(self, use_case: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a use case, and give its result or raise its error. Cancelling the caller cancels it."""
        backend, loop = await asyncio.wrap_future(self._opened)
        if self._closing.done():
            raise ClusterConsoleError("the console is closing")
        work = self._perform(partial(use_case, backend, *args, **kwargs))
        # A connection that the work opens would inherit the caller's context, and keep its screen alive for good.
        running = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop)
        return await asyncio.wrap_future(running)

    async def stream(
        self, use_case: Callable[Concatenate[Backend, P], AsyncGenerator[T, None]], /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[T, None]:
        """Give the events of a use case, which waits for a slow reader. Use it under `contextlib.aclosing`."""
        async with contextlib.aclosing(self.batches(use_case, *args, **kwargs)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def batches(
        self, use_case: Callable[Concatenate[Backend, P], AsyncGenerator[T, None]], /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[list[T], None]:
        """Give the events as `stream` does, in lists of those that came together.

        Waking the other thread costs more than most events do, and a log has thousands a second.
        """
        queue: asyncio.Queue[list[T] | None] = asyncio.Queue()
        room = asyncio.Semaphore(MAX_QUEUED_BATCHES)
        reader = asyncio.get_running_loop()
        _, writer = await asyncio.wrap_future(self._opened)

        def send(batch: list[T]) -> None:
            reader.call_soon_threadsafe(queue.put_nowait, batch)

        async def pump(backend: Backend) -> None:
            await _send_in_batches(use_case(backend, *args, **kwargs), send, room)

        pumping = asyncio.create_task(self.call(pump))
        pumping.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while batch := await queue.get():
                if not pumping.done():
                    writer.call_soon_threadsafe(room.release)
                yield batch
            await pumping
        finally:
            pumping.cancel()

    async def _perform(self, work: Callable[[], Any]) -> Any:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        result = work()
        return await result if inspect.isawaitable(result) else result

    def _run(self) -> None:
        try:
            Pacer().run(self._serve())
        except Exception as error:
            if self._opened.done():
                self._closed.set_exception(error)
                return
            self._opened.set_exception(error)
        self._closed.set_result(None)

    async def _serve(self) -> None:
        async with self._open_backend() as backend:
            if self._asker:
                backend.pool.asker = self._asker
            self._opened.set_result((backend, asyncio.get_running_loop()))
            await asyncio.wrap_future(self._closing)
            await cancel_and_wait(*self._calls)


async def _send_in_batches(
    events: AsyncGenerator[T, None], send: Callable[[list[T]], object], room: asyncio.Semaphore
) -> None:
    """A batch takes one place of `room`, and is sent when it is full or as soon as `events` has to wait."""
    batch: list[T] = []

    def flush() -> None:
        if batch:
            send(batch.copy())
            batch.clear()

    try:
        async for event in events:
            if not batch:
                await room.acquire()
                asyncio.get_running_loop().call_soon(flush)
            batch.append(event)
            if len(batch) >= MAX_BATCH_EVENTS:
                flush()
    finally:
        flush()
        await events.aclose()
