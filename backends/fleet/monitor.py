"""Watches every node at once, and publishes the fleet as immutable snapshots."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.tasks import cancel_and_wait
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.fleet.hostfile_watch import HostfileWatch
from clusterconsole.backends.fleet.job_briefs import JobBriefs
from clusterconsole.backends.fleet.recording import Recording
from clusterconsole.backends.fleet.slow_ports import find_slow_ports
from clusterconsole.backends.fleet.state import (
    Condition,
    FleetState,
    GpuUsage,
    ListChange,
    NodeState,
    SlowPort,
)
from clusterconsole.backends.fleet.usage import count_usage
from clusterconsole.backends.fleet.watch import NodeWatch, Pace, Sampling, read_telemetry
from clusterconsole.backends.health.result import NodeStatus
from clusterconsole.backends.history.series_store import STEP_S
from clusterconsole.backends.history.store import UNREACHABLE_PROBLEM
from clusterconsole.backends.hosts.exclusions import by_node
from clusterconsole.backends.hosts.host import Exclusion, Selection
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.tracker import JobTracker
from clusterconsole.backends.services import NodeServices
from clusterconsole.backends.telemetry.samples import NodeTelemetry, combined
from clusterconsole.backends.telemetry.series import LAST_MINUTE_S

PUBLISH_INTERVAL_S = 1.0
JUDGE_INTERVAL_S = 0.25
RECORDS_INTERVAL_S = 2.0
HOSTFILE_INTERVAL_S = 1.0
PROCESSES_INTERVAL_S = 3.0
CHECK_INTERVAL_S = 30.0
OPEN_CHECK_INTERVAL_S = 5.0
CHECKS_PER_S = 16
# Judging looks at every node, to see whether its peers have changed.
JUDGED_PER_S = 1024
# So do counting the GPUs and comparing the ports.
COUNTED_PER_S = 128
COMPARED_PER_S = 32
# In a fleet of more nodes than this, those out of view are sampled less often than once a second.
SAMPLES_PER_S = 1024
# They send their samples several at a time, so that about this many packets come.
PACKETS_PER_S = 128
# Simulated nodes make their samples on this machine too.
SIMULATED_SAMPLES_PER_S = 256
LONGEST_SILENCE_S = 8
# A chore rests this many times as long as it took, so that it slows down as the fleet grows.
REST_FACTOR = 4

_UNSEEN = (Condition.DOWN, Condition.UNKNOWN)


class Monitor:
    def __init__(self, services: NodeServices, jobs: JobTracker, *, simulated: bool) -> None:
        self.fleet = FleetState(
            {name: NodeState(name) for name in services.names},
            counts=Counter({Condition.CONNECTING: len(services.names)}),
            at=time.time(),
            source=services.selection.source,
            simulated=simulated,
        )
        self.recording = Recording()
        # Given before `start`, if the list comes from a file that is to be followed.
        self.hostfile: HostfileWatch | None = None
        self._services = services
        self._tracker = jobs
        self._watches: dict[str, NodeWatch] = {}
        self._watch_tasks: dict[str, asyncio.Task[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._in_view: frozenset[str] = frozenset()
        self._open: str | None = None
        self._exclusions: dict[str, tuple[Exclusion, ...]] = {}
        self._jobs = JobBriefs(jobs)
        self._troubles: dict[str, str] = {}
        self._unjudged = False
        # The next tick shows these, so that they cause no snapshot of their own.
        self._usage = GpuUsage()
        self._slow_ports: tuple[SlowPort, ...] = ()
        # From the history, by node and check id, until the node is next updated.
        self._onsets: dict[str, Mapping[str, float]] = {}

    @property
    def is_running(self) -> bool:
        return bool(self._tasks)

    def start(self, *, for_screens: bool = True) -> None:
        """Begin to watch every node. Raises `InputError` if the health profile cannot be read.

        Only screens show the counts of GPUs and the slow ports.
        """
        if self._tasks:
            return
        _ = self._services.health.profile
        self._watch_new_nodes()
        work = [
            self._repeat("read the exclusions", self.read_exclusions, RECORDS_INTERVAL_S),
            self._repeat("list the jobs", self.read_jobs, RECORDS_INTERVAL_S),
            self._repeat("list the processes", self.read_processes, PROCESSES_INTERVAL_S),
            self._repeat("judge the jobs that have ended", self._judge_ended_jobs, PROCESSES_INTERVAL_S),
            self._repeat("judge the nodes", self._judge, max(JUDGE_INTERVAL_S, len(self._watches) / JUDGED_PER_S)),
            self._repeat("record the charts", lambda: self.recording.write(self.fleet), STEP_S),
            self._repeat("follow the hostfile", self._follow_hostfile, HOSTFILE_INTERVAL_S),
            self._read_onsets(),
            self._tick(),
        ]
        if for_screens:
            work += [
                self._repeat("count the GPUs", self._count, max(1.0, len(self._watches) / COUNTED_PER_S)),
                self._repeat("compare the ports", self._compare, max(2.0, len(self._watches) / COMPARED_PER_S)),
            ]
        self._tasks = [asyncio.create_task(coroutine) for coroutine in work]

    async def read_once(self) -> FleetState:
        """Check every node once, without `start` and so without telemetry."""
        await self.read_exclusions()
        await self.recheck(self._services.names)
        return self.fleet

    async def read_in_full(self) -> FleetState:
        """As `read_once`, with the jobs, and with one reading of each node that has ports, for their traffic."""
        await asyncio.gather(self.read_once(), self.read_jobs())
        nodes = self.fleet.nodes
        with_ports = [name for name, node in nodes.items() if node.facts and node.facts.ib and not node.error]
        readings, _ = await asyncio.gather(
            self._services.pool.each(with_ports, lambda session: read_telemetry(session, nodes[session.name].facts)),
            self.read_processes(),
        )
        found = {name: reading for name, reading in readings.items() if isinstance(reading, NodeTelemetry)}
        return replace(self.fleet, readings=found)

    def look_at(self, in_view: Iterable[str], opened: str | None = None) -> None:
        """Say which nodes are in view, to be sampled every second, and which is open, to be checked more often."""
        self._in_view, self._open = frozenset(in_view), opened

    async def recheck(self, names: Sequence[str]) -> None:
        """Check the nodes now. For one that is down this is the user's own reconnect, so SSH may ask again."""
        if any(self.fleet.nodes[name].error for name in names):
            self._services.pool.ask_again()
        for name, health in (await self._services.health.survey(names)).items():
            watch = self._watches.get(name)
            if watch and watch.error and health.status is not NodeStatus.UNREACHABLE:
                watch.error = None
                watch.check_soon()
        self.publish()

    async def read_exclusions(self) -> None:
        """Bring the snapshot's exclusions up to date."""
        found = by_node(await self._services.exclusions.in_force())
        exclusions = {name: tuple(entries) for name, entries in found.items()}
        if exclusions != self._exclusions:
            self._exclusions = exclusions
            self.publish()

    async def read_jobs(self) -> None:
        """Bring the snapshot's jobs up to date."""
        if await self._jobs.read_ours():
            self.publish()

    async def read_processes(self) -> None:
        """Bring up to date who holds each GPU, and the jobs that were started some other way."""
        if await self._jobs.read_processes(self.fleet.nodes):
            self.publish()

    async def _judge_ended_jobs(self) -> None:
        if await self._jobs.judge_ended():
            self.publish()

    def publish(self, *, add_history: bool = False) -> None:
        """Make a new snapshot, in which nodes that have not changed keep their objects."""
        before, now = self.fleet, time.time()
        nodes, counts = before.nodes, before.counts
        changed = {}
        for name, old in nodes.items():
            new = self._updated(old, now)
            if new is not old:
                changed[name] = new
        if changed:
            nodes = {**nodes, **changed}
            counts = Counter(node.condition for node in nodes.values())
        readings = {name: watch.reading for name, watch in self._watches.items() if watch.reading}
        troubles = tuple(self._troubles.values())
        if unwritten := self._services.history.trouble or self._services.health.trouble:
            troubles += (str(unwritten),)
        fleet = replace(
            before, nodes=nodes, readings=readings, counts=counts, jobs=self._jobs.all, at=now, troubles=troubles
        )
        if add_history:
            load = combined([reading.load for reading in map(fleet.live, readings) if reading])
            history = (*before.history, load)[-LAST_MINUTE_S:]
            fleet = replace(fleet, history=history, usage=self._usage, slow_ports=self._slow_ports)
        self.fleet = fleet

    def _updated(self, node: NodeState, now: float) -> NodeState:
        watch, health = self._watches.get(node.name), self._services.health.latest.get(node.name)
        error, advice = (watch.error.reason, watch.error.advice) if watch and watch.error else (None, None)
        if health and health.status is NodeStatus.UNREACHABLE:
            if not error:
                error, advice = health.error or "not reached", health.advice
            health = node.health
        retry_at = watch.retry_at if watch and error else None
        exclusions, jobs = self._exclusions.get(node.name, ()), self._jobs.by_node.get(node.name, ())
        if health is node.health and (error, retry_at, exclusions, jobs) == (
            node.error,
            node.retry_at,
            node.exclusions,
            node.jobs,
        ):
            return node
        if watch and not error and [job.id for job in jobs] != [job.id for job in node.jobs]:
            watch.check_soon()
        new = NodeState(node.name, health, error, advice, retry_at, exclusions, jobs)
        problems = [check.id for check in new.problems]
        if new.health_condition in _UNSEEN:
            problems.append(UNREACHABLE_PROBLEM)
        since = self._onsets.pop(node.name, node.since) if new.status else node.since
        return replace(new, since={problem: since.get(problem, now) for problem in problems}) if problems else new

    def _pace(self, node: NodeState) -> Pace:
        opened, size = node.name == self._open, len(self.fleet.nodes)
        return _pace_of(size, self.fleet.simulated, opened, node.name in self._in_view, node.condition)

    def _watch_new_nodes(self) -> None:
        pool, checker = self._services.pool, self._services.health
        for name, node in self.fleet.nodes.items():
            if name not in self._watches:
                watch = self._watches[name] = NodeWatch(pool, checker, name, self._pace(node), self._note_checked)
                self._watch_tasks[name] = asyncio.create_task(watch.run())

    async def _follow_hostfile(self) -> None:
        try:
            selection = await self.hostfile.look() if self.hostfile else None
            if selection and selection.hosts != self._services.selection.hosts:
                await self._take_list(selection)
        except ClusterConsoleError as error:
            sentences = (error.message, error.advice, "The last good list stays in use")
            raise ClusterConsoleError(" ".join(f"{one_line(s).rstrip('.')}." for s in sentences if s)) from None

    async def _take_list(self, selection: Selection) -> None:
        """Nodes that stay keep their connections and all that is known of them."""
        self._services.reselect(selection)
        self._tracker.index.nodes = names = self._services.names
        before = self.fleet.nodes
        nodes = {name: before.get(name) or NodeState(name) for name in names}
        added, removed = [name for name in nodes if name not in before], [name for name in before if name not in nodes]
        parts = [f"{word} {fold(group)}" for word, group in (("added", added), ("removed", removed)) if group]
        change = ListChange(time.time(), f"{selection.source} has changed: {'; '.join(parts) or 'slots or order'}.")
        ended = [self._watch_tasks.pop(name) for name in removed]
        for name in removed:
            del self._watches[name]
        counts = Counter(node.condition for node in nodes.values())
        self.fleet = replace(self.fleet, nodes=nodes, counts=counts, list_change=change)
        self._watch_new_nodes()
        self.publish()
        await cancel_and_wait(*ended)
        await self._services.health.forget(removed)
        self._unjudged = True

    def _note_checked(self) -> None:
        self._unjudged = True

    async def _read_onsets(self) -> None:
        """So that a problem's age does not start anew with each console. A history that fails is reported elsewhere."""
        found: dict[str, dict[str, float]] = defaultdict(dict)
        with contextlib.suppress(ClusterConsoleError):
            for (name, check_id), at in (await self._services.history.onsets()).items():
                found[name][check_id] = at
        self._onsets.update(found)

    async def _judge(self) -> None:
        if not self._unjudged:
            return
        self._unjudged = False
        judged = await self._services.health.judge()
        nodes = self.fleet.nodes
        if any(name in nodes and nodes[name].status is not new.status for name, new in judged.items()):
            self.publish()

    async def _count(self) -> None:
        self._usage = await asyncio.to_thread(count_usage, self.fleet)

    async def _compare(self) -> None:
        self._slow_ports = await asyncio.to_thread(find_slow_ports, self.fleet)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_INTERVAL_S - time.monotonic() % PUBLISH_INTERVAL_S)
            self.publish(add_history=True)
            for name, node in self.fleet.nodes.items():
                self._watches[name].set_pace(self._pace(node))

    async def _repeat(self, what: str, chore: Callable[[], Awaitable[None]], interval_s: float) -> None:
        while True:
            began = time.monotonic()
            try:
                await chore()
                self._troubles.pop(what, None)
            except ClusterConsoleError as error:
                self._troubles[what] = f"Cannot {what}: {error}"
            except Exception as error:
                self._troubles[what] = f"Cannot {what}: {type(error).__name__}: {error}"
            rest_s = REST_FACTOR * (time.monotonic() - began)
            await asyncio.sleep(min(10 * interval_s, max(interval_s, rest_s)))

    async def close(self) -> None:
        """Stop watching, and record the last seconds."""
        await cancel_and_wait(*self._tasks, *self._watch_tasks.values())
        if self.is_running:
            with contextlib.suppress(ClusterConsoleError):
                await self.recording.write(self.fleet, is_last=True)


# Every node's is asked for each second, and there are only a few.
@functools.lru_cache(maxsize=64)
def _pace_of(fleet_size: int, simulated: bool, opened: bool, in_view: bool, condition: Condition) -> Pace:
    samples_per_s = SIMULATED_SAMPLES_PER_S if simulated else SAMPLES_PER_S
    interval_s = min(LONGEST_SILENCE_S, math.ceil(fleet_size / samples_per_s))
    batch = max(1, min(LONGEST_SILENCE_S, fleet_size // PACKETS_PER_S) // interval_s)
    return Pace(
        Sampling(1) if opened or in_view else Sampling(interval_s, batch),
        OPEN_CHECK_INTERVAL_S if opened else max(CHECK_INTERVAL_S, fleet_size / CHECKS_PER_S),
        condition in (Condition.FAIL, Condition.EXCLUDED),
    )
