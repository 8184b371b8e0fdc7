"""Requests and streams to one node's agent, over any pipe."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from clusterconsole.backends.agent import protocol
from clusterconsole.backends.agent.wire import MARKER, FrameReader, WireError, pack
from clusterconsole.backends.core.codec import MalformedRecord
from clusterconsole.backends.core.tasks import within
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.rpc.client import CALL_TIMEOUT_S, PING_TIMEOUT_S, AgentClient, EventStream, Refused
from clusterconsole.backends.rpc.replies import Hello
from clusterconsole.backends.transport.bundle import NO_PYTHON_EXIT_CODE, agent_payload, resource
from clusterconsole.backends.transport.pipe import Pipe
from clusterconsole.backends.transport.target import NodeDown, NodeError, Step

R = TypeVar("R")

START_TIMEOUT_S = 30.0
PING_INTERVAL_S = 10.0
# Longer than the pause between two batches of samples, and shorter than that since the last ping.
QUIET_S = 9.0
# A node that is talking is alive. It is pinged only for its clock, and so that it hears from us.
TALKING_PING_INTERVAL_S = 45.0
MAX_NOISE_BYTES = 1024 * 1024
MAX_QUEUED_EVENTS = 256

_Frame = tuple[dict[str, Any], bytes]
# None wakes the reader: its time is up, or the connection is lost.
_Frames = asyncio.Queue[_Frame | None]
_OnEvent = Callable[[Any, bytes], None]


@dataclass(slots=True)
class _Listener:
    on_event: _OnEvent
    heard_at: float
    error: Exception | None = None


class NodeSession(AgentClient):
    """The connection that carries the client's calls, and keeps watch on the node's clock and silence."""

    hello: Hello

    def __init__(self, name: str, pipe: Pipe) -> None:
        self.name = name
        # The node's clock minus ours, taken from the quickest round trip, which bounds the error.
        self.clock_offset_s = 0.0
        self.round_trip_s = float("inf")
        self.down: NodeDown | None = None
        self._pipe = pipe
        self._ids = itertools.count(1)
        self._waiting: dict[int, _Frames] = {}
        self._listeners: dict[int, _Listener] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._closing: asyncio.Task[None] | None = None
        self._heard_at = 0.0

    @classmethod
    async def open(cls, name: str, pipe: Pipe) -> NodeSession:
        """Send the agent down `pipe`, which runs `agent_argv`."""
        session = cls(name, pipe)
        try:
            await within(session._start(), START_TIMEOUT_S)
        except asyncio.TimeoutError:
            advice = "Look for a shell start-up file that waits for input or a hung home directory."
            down = NodeDown(name, Step.AGENT, f"the agent did not start within {START_TIMEOUT_S:g} s", advice)
            session._fail(down)
            raise down from None
        except BaseException:
            session._fail(NodeDown(name, Step.AGENT, "the agent did not start"))
            raise
        return session

    async def _exchange(self, call: protocol.Call[Any], timeout_s: float, blob: bytes) -> tuple[Any, bytes]:
        with self._request(call, blob) as (_, frames):
            message, data = await self._next(frames, call.name, timeout_s)
            return message.get("result"), data

    async def _stream(self, call: protocol.Call[protocol.Events[R]], timeout_s: float) -> EventStream[R]:
        with self._request(call, b"") as (_, frames):
            while True:
                message, data = await self._next(frames, call.name, timeout_s)
                if "event" not in message:
                    return
                yield message["event"], data

    async def _listen(self, call: protocol.Call[protocol.Events[R]], on_event: Callable[[R, bytes], None]) -> None:
        """For what every node sends each second: unlike in `_stream`, an event wakes no task and sets no timer."""
        with self._request(call, b"") as (request_id, frames):
            listener = self._listeners[request_id] = _Listener(on_event, time.monotonic())
            try:
                while not listener.error:
                    wait_s = listener.heard_at + CALL_TIMEOUT_S - time.monotonic()
                    if wait_s <= 0:
                        break
                    if await self._frame(frames, wait_s):
                        return
            finally:
                del self._listeners[request_id]
        raise listener.error or NodeError(self.name, f"no answer to {call.name} within {CALL_TIMEOUT_S:g} s")

    async def close(self) -> None:
        """End the connection, and with it the agent and every request that still waits."""
        self._fail(NodeDown(self.name, Step.CONNECTION, "the connection was closed"))
        assert self._closing
        await self._closing

    @contextlib.contextmanager
    def _request(self, call: protocol.Call[Any], blob: bytes) -> Iterator[tuple[int, _Frames]]:
        if self.down:
            raise self.down.with_traceback(None)
        request_id = next(self._ids)
        try:
            self._pipe.write(pack({"id": request_id, "op": call.name, "arguments": call.arguments}, blob))
        except WireError as error:
            raise NodeError(self.name, f"cannot send {call.name}: {error}") from error
        frames = self._waiting[request_id] = asyncio.Queue()
        try:
            yield request_id, frames
        finally:
            if self._waiting.pop(request_id, None) and not self.down:
                self._pipe.write(pack({"cancel": request_id}))

    async def _next(self, frames: _Frames, op: str, timeout_s: float) -> _Frame:
        if frame := await self._frame(frames, timeout_s):
            return frame
        raise NodeError(self.name, f"no answer to {op} within {timeout_s:g} s")

    async def _frame(self, frames: _Frames, timeout_s: float) -> _Frame | None:
        # A timer, not wait_for: that makes a task for each frame, and can swallow a cancellation.
        timer = asyncio.get_running_loop().call_later(timeout_s, frames.put_nowait, None)
        try:
            frame = await frames.get()
        finally:
            timer.cancel()
        if frame is None and self.down:
            raise self.down.with_traceback(None)
        if frame and "error" in frame[0]:
            raise Refused(self.name, one_line(str(frame[0]["error"])), frame[0].get("code"))
        return frame

    async def _start(self) -> None:
        # The greeting travels right behind the agent, which saves a round trip.
        self._pipe.write(agent_payload())
        self._tasks.append(asyncio.create_task(self._read_frames()))
        sent_at = time.time()
        try:
            self.hello = await self._say_hello()
        except MalformedRecord as error:
            raise NodeDown(self.name, Step.AGENT, f"the node sent garbage: {error}") from error
        # Most of that time went before the node read its clock. The first ping, which nothing waits for, is exact.
        self.round_trip_s, self.clock_offset_s = 2 * (time.time() - sent_at), self.hello.time - time.time()
        self._tasks.append(asyncio.create_task(self._keep_alive()))

    async def _skip_noise(self) -> bytes:
        noise = b""
        while MARKER not in noise:
            if len(noise) > MAX_NOISE_BYTES:
                raise NodeDown(self.name, Step.AGENT, "the login printed over 1 MiB, and no agent started")
            data = await self._pipe.read()
            if not data:
                raise self._start_failure(*await self._pipe.ending())
            noise += data
        return noise.partition(MARKER)[2]

    def _start_failure(self, exit_code: int | None, stderr: str) -> NodeDown:
        said = one_line(stderr.strip().rpartition("\n")[2])
        if exit_code == NO_PYTHON_EXIT_CODE:
            advice = "Install Python 3.6 or later there, or give its path under `nodes` in the settings."
            return NodeDown(self.name, Step.PYTHON, "no Python found" + (f" ({said})" if said else ""), advice)
        return NodeDown(self.name, Step.AGENT, f"the agent did not start: {said or f'exit code {exit_code}'}")

    async def _read_frames(self) -> None:
        reader = FrameReader()
        try:
            data = await self._skip_noise()
            while True:
                self._heard_at = time.monotonic()
                for frame in reader.feed(data):
                    self._deliver(frame)
                data = await self._pipe.read()
                if not data:
                    break
        except NodeDown as down:
            self._fail(down)
        except WireError as error:
            self._fail(NodeDown(self.name, Step.AGENT, f"the node sent garbage: {error}"))
        else:
            self._fail(NodeDown(self.name, Step.CONNECTION, "the connection was lost"))

    def _deliver(self, frame: _Frame) -> None:
        message = frame[0]
        request_id = message.get("id")
        if "need" in message:
            self._pipe.write(pack({"resource": True}, resource(str(message["need"]))))
        elif not isinstance(request_id, int):
            raise WireError("a frame has no request id")
        elif "event" in message and request_id in self._listeners:
            listener = self._listeners[request_id]
            listener.heard_at = self._heard_at
            try:
                listener.on_event(message["event"], frame[1])
            except Exception as error:  # It belongs to the listener, and must not end the other requests.
                if not listener.error and request_id in self._waiting:
                    self._waiting[request_id].put_nowait(None)
                listener.error = error
        elif frames := self._waiting.get(request_id):
            if frames.qsize() >= MAX_QUEUED_EVENTS:
                frames.get_nowait()
            frames.put_nowait(frame)
            if "event" not in message:
                del self._waiting[request_id]

    async def _keep_alive(self) -> None:
        asked_at = -math.inf
        while True:
            now = time.monotonic()
            if now - self._heard_at >= QUIET_S or now - asked_at >= TALKING_PING_INTERVAL_S:
                sent_at, asked_at = time.time(), now
                try:
                    self._note_clock(sent_at, await self.ping())
                except NodeError:
                    # A ping may queue behind log data on a slow line; only silence means that the node is gone.
                    if self._heard_at < asked_at:
                        self._fail(NodeDown(self.name, Step.CONNECTION, f"no answer for {PING_TIMEOUT_S:g} s"))
            await asyncio.sleep(PING_INTERVAL_S)

    def _note_clock(self, sent_at: float, node_time: object) -> None:
        round_trip_s = time.time() - sent_at
        if isinstance(node_time, float):
            offset_s = node_time - sent_at - round_trip_s / 2
            stepped = abs(offset_s - self.clock_offset_s) > round_trip_s + self.round_trip_s
            if round_trip_s <= self.round_trip_s or stepped:
                self.round_trip_s, self.clock_offset_s = round_trip_s, offset_s

    def _fail(self, down: NodeDown) -> None:
        if self.down:
            return
        self.down = down
        for frames in self._waiting.values():
            frames.put_nowait(None)
        for task in self._tasks:
            task.cancel()
        self._closing = asyncio.create_task(self._close_pipe())

    async def _close_pipe(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._pipe.close()
