"""Keeps one node connected, checked and sampled. Nothing here waits for another node."""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.health.checker import HealthChecker
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.rpc.session import NodeSession
from clusterconsole.backends.telemetry.samples import (
    DeviceStates,
    NodeTelemetry,
    decode_samples,
    device_states_of,
    next_telemetry,
)
from clusterconsole.backends.transport.target import NodeDown, NodeError, Step

FIRST_RETRY_S = 1.0
LONGEST_RETRY_S = 30.0
# Only a person can mend these, and repeated logins get an account locked or an address banned.
REFUSED_STEPS = (Step.CONFIG, Step.HOST_KEY, Step.LOGIN)
REFUSED_RETRY_S = 600.0
SAMPLE_RETRY_S = 5.0
SAMPLE_SLACK_S = 3.0
TRAFFIC_OVER_S = 0.5
# A flapping port asks for a check with every sample.
LEAST_CHECK_GAP_S = 1.0


class Sampling(NamedTuple):
    interval_s: float
    # How many samples the node sends together.
    batch: int = 1


class Pace(NamedTuple):
    sampling: Sampling
    check_interval_s: float
    # An open NVML client would block the reset that a failed or excluded node is waiting for.
    release_gpus: bool


def retry_delay_s(error: NodeError, failures: int) -> float:
    """Say how long to wait before a node that failed is tried again."""
    if isinstance(error, NodeDown) and error.step in REFUSED_STEPS:
        return REFUSED_RETRY_S
    return min(LONGEST_RETRY_S, FIRST_RETRY_S * 2.0 ** min(failures, 10))


async def read_telemetry(session: NodeSession, facts: NodeFacts | None) -> NodeTelemetry:
    """Read a node's telemetry once. That takes two samples, since traffic is what the counters gain between them."""
    async with contextlib.aclosing(session.stream_samples(TRAFFIC_OVER_S)) as samples:
        await anext(samples)
        second = decode_samples(*await anext(samples))
    return next_telemetry(None, second, facts, time.time(), math.inf)


class NodeWatch:
    def __init__(
        self, pool: SessionPool, checker: HealthChecker, name: str, pace: Pace, on_checked: Callable[[], None]
    ) -> None:
        self.name = name
        self.error: NodeError | None = None
        self.retry_at: float | None = None
        self.reading: NodeTelemetry | None = None
        self._pool = pool
        self._checker = checker
        self._pace = pace
        self._on_checked = on_checked
        self._wake = asyncio.Event()
        self._check_wanted = False
        self._shape: DeviceStates | None = None

    def set_pace(self, pace: Pace) -> None:
        """Change how often the node is sampled and checked."""
        if pace != self._pace:
            self._pace = pace
            if not self.error:
                self._wake.set()

    def check_soon(self) -> None:
        """Have the node checked at once. If it is down, try to reach it now."""
        self._check_wanted = True
        self._wake.set()

    async def run(self) -> None:
        """Watch the node until cancelled, reconnecting with a growing pause."""
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await self._watch(await self._connect())
            except NodeError as error:
                self.error = error
            except Exception as error:
                self.error = NodeError(self.name, f"cannot be watched: {type(error).__name__}: {error}")
            assert self.error
            if self.retry_at is None and time.monotonic() - began > LONGEST_RETRY_S:
                failures = 0
            # The jitter keeps a fleet that went down together from coming back to one bastion together.
            delay_s = retry_delay_s(self.error, failures) * random.uniform(0.8, 1.0)
            self.retry_at, failures = time.time() + delay_s, failures + 1
            self._wake.clear()
            await self._pause(delay_s)

    async def _connect(self) -> NodeSession:
        # The two share one attempt. The check also records the outcome in the node's history.
        session, checked = await asyncio.gather(self._pool.session(self.name), self._check(), return_exceptions=True)
        if isinstance(session, BaseException):
            raise session
        if isinstance(checked, BaseException):
            raise checked
        self.error = self.retry_at = None
        return session

    async def _check(self) -> None:
        self._check_wanted = False
        await self._checker.refresh(self.name)
        self._on_checked()

    async def _watch(self, session: NodeSession) -> None:
        """Sample and check the node until the connection is lost."""
        applied: Pace | None = None
        sampling: asyncio.Task[None] | None = None
        # Nodes that connected together are not checked together.
        checked_at, spread = time.monotonic(), random.random()
        try:
            while not session.down:
                pace = self._pace
                if not applied or pace.sampling != applied.sampling:
                    await _end(sampling)
                    sampling = asyncio.create_task(self._sample(session, pace.sampling))
                elif sampling and sampling.done():
                    sampling.result()
                if pace.release_gpus != (applied.release_gpus if applied else False):
                    with contextlib.suppress(NodeError):
                        await session.release_gpus(pace.release_gpus)
                applied = pace
                gap_s = LEAST_CHECK_GAP_S if self._check_wanted else pace.check_interval_s * spread
                wait_s = checked_at + gap_s - time.monotonic()
                if wait_s > 0:
                    await self._pause(wait_s)
                else:
                    await self._check()
                    checked_at, spread = time.monotonic(), 1.0
            raise session.down
        finally:
            await _end(sampling)

    async def _sample(self, session: NodeSession, sampling: Sampling) -> None:
        take = partial(self._take, (sampling.batch + 1) * sampling.interval_s + SAMPLE_SLACK_S)
        try:
            while not session.down:
                # Garbage or silence leaves the last reading to go stale, which is what the user should see.
                with contextlib.suppress(ClusterConsoleError):
                    await session.listen_to_samples(*sampling, take)
                if not session.down:
                    await asyncio.sleep(SAMPLE_RETRY_S)
        finally:
            self._wake.set()

    def _take(self, stale_after_s: float, event: object, blob: bytes) -> None:
        health, last = self._checker.latest.get(self.name), self.reading
        facts = health.facts if health else None
        self.reading = next_telemetry(last, decode_samples(event, blob), facts, time.time(), stale_after_s)
        # The first sample is held against the facts, since something may have changed between the two.
        if before := self._shape or (facts and device_states_of(facts)):
            self._shape = self.reading.shape
            if self._shape != before:
                self.check_soon()

    async def _pause(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()
        self._wake.clear()


async def _end(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
