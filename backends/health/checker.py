"""Reads the nodes' facts, and judges each against its peers, its profile and its own past."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property

from clusterconsole.backends.agent import disk
from clusterconsole.backends.agent.probes.gpu_timing import OPENING_FACTOR
from clusterconsole.backends.core.codec import MalformedRecord
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.paths import cache_dir
from clusterconsole.backends.health.baseline import Baselines, Counters, counters_of
from clusterconsole.backends.health.checks.base import CheckInput
from clusterconsole.backends.health.evaluate import node_status, run_checks
from clusterconsole.backends.health.log_table import LogTable, load_table
from clusterconsole.backends.health.peers import Norm, Peers
from clusterconsole.backends.health.profile import Profile, Profiles
from clusterconsole.backends.health.result import CheckResult, CheckStatus, NodeHealth, NodeStatus
from clusterconsole.backends.hosts.nodeset import expand
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.transport.target import NodeError

# On top of the longest deadline that the agent keeps.
ANSWER_SLACK_S = 15.0
SAVE_INTERVAL_S = 60.0
NODES_BETWEEN_PAUSES = 8


@dataclasses.dataclass(frozen=True, slots=True)
class NodeReading:
    """All that a node is judged by, but for its peers and its profile. Captures store it."""

    facts: NodeFacts
    earlier: Counters | None
    clock_offset_s: float
    clock_error_s: float
    at: float


class HealthChecker:
    """`on_judged` hears of every change."""

    def __init__(
        self,
        pool: SessionPool,
        profile_source: str | None,
        on_judged: Callable[[Iterable[NodeHealth]], Awaitable[None]],
    ) -> None:
        # Changed only by `judge`.
        self.latest: dict[str, NodeHealth] = {}
        # Why the ports' counters are not kept from one run to the next.
        self.trouble: ClusterConsoleError | None = None
        self._pool = pool
        self._profile_source = profile_source
        self._on_judged = on_judged
        self._only: Collection[str] | None = None
        self._readings: dict[str, NodeReading | NodeHealth] = {}
        self._added: dict[str, dict[str, CheckResult]] = {}
        self._boot_ids: dict[str, str | None] = {}
        self._hostnames: dict[str, str] = {}
        self._peers = Peers()
        self._unjudged: set[str] = set()
        self._judged_by: dict[str, tuple[Norm, float | None]] = {}
        self._judging = asyncio.Lock()
        self._baselines = Baselines(cache_dir() / "counters.json")
        self._loading: asyncio.Task[None] | None = None
        self._saved_at = time.monotonic()

    @cached_property
    def profile(self) -> Profiles:
        """What the nodes are expected to have. It is read when first needed."""
        return _load_profiles(self._profile_source, self._log_table)

    @cached_property
    def _log_table(self) -> LogTable:
        return load_table()

    def set_profile(self, source: str | None) -> None:
        """Judge by a built-in size or a file from the next `judge` on. Its commands run from the next `refresh`."""
        self.profile = _load_profiles(source, self._log_table)
        for name, reading in self._readings.items():
            if isinstance(reading, NodeReading):
                self._keep(name, reading)
        self._unjudged.update(self._readings)

    def keep_own_checks(self, ids: Collection[str]) -> None:
        """Run none of the user's own checks but these."""
        self._only = ids

    def profile_for(self, name: str) -> Profile:
        """Give what one node is expected to have."""
        profile = self.profile.for_node([name, self._hostnames[name]] if name in self._hostnames else [name])
        if self._only is None or not profile.commands:
            return profile
        return dataclasses.replace(profile, commands=tuple(one for one in profile.commands if one.id in self._only))

    def add_results(self, name: str, results: Iterable[CheckResult]) -> None:
        """Add deep results. They count from the next `judge`, until they are replaced or the node reboots."""
        added = self._added.setdefault(name, {})
        for result in results:
            old = added.get(result.id)
            # A run that measured nothing, as on a busy node, does not clear a fault.
            is_unmeasured = result.status is CheckStatus.UNKNOWN or result.missing_program
            if not (is_unmeasured and old and old.status in (CheckStatus.FAIL, CheckStatus.WARN)):
                added[result.id] = result
        if name in self._readings:
            self._unjudged.add(name)

    async def survey(
        self, names: Sequence[str], on_read: Callable[[str], None] | None = None
    ) -> Mapping[str, NodeHealth]:
        """Read the nodes afresh and judge them. `on_read` hears of each node as it answers or fails."""

        async def read(name: str) -> None:
            await self.refresh(name)
            if on_read:
                on_read(name)

        # A bad profile is one error, raised before any node is asked.
        _ = self.profile
        await asyncio.gather(*map(read, names))
        judged = await self.judge()
        return {name: judged[name] for name in names}

    async def refresh(self, name: str) -> None:
        """Read the node's facts. A node that gives none will be judged unreachable."""
        try:
            reading = await self._read(name)
        except NodeError as error:
            self._note_unreached(name, error.reason, error.advice)
        except MalformedRecord as error:
            self._note_unreached(name, f"the node sent garbage: {error.message}", None)
        else:
            boot_id = reading.facts.boot_id
            if self._boot_ids.get(name, boot_id) != boot_id:
                self._added.pop(name, None)
            self._boot_ids[name] = boot_id
            self._keep(name, reading)
        self._unjudged.add(name)

    def reading(self, name: str) -> NodeReading | None:
        """Give what was last read of a node, or None if it gave no facts."""
        reading = self._readings.get(name)
        return reading if isinstance(reading, NodeReading) else None

    def own_names(self, name: str) -> list[str]:
        """List what a node that has answered calls itself."""
        return [self._hostnames[name]] if name in self._hostnames else []

    def restore(self, name: str, reading: NodeReading | None) -> None:
        """Count a captured reading in. This machine's environment has no say in it."""
        if reading is None:
            self._note_unreached(name, "it gave no facts when the capture was made", None)
        else:
            ports = tuple(self.profile_for(name).ib_ports_gbps) or reading.facts.profile_ports
            facts = dataclasses.replace(reading.facts, profile_ports=ports)
            self._readings[name] = dataclasses.replace(reading, facts=facts)
            self._peers.put(name, facts, reading.clock_offset_s)
        self._unjudged.add(name)

    async def judge(self) -> Mapping[str, NodeHealth]:
        """Give the health of every node that has been read. Only those whose facts or peers changed are judged anew."""
        async with self._judging:
            judged: dict[str, NodeHealth] = {}
            for name in list(self._readings):
                health = self._judged_anew(name)
                if health and health != self.latest.get(name):
                    self.latest[name] = judged[name] = health
                    if len(judged) % NODES_BETWEEN_PAUSES == 0:
                        await asyncio.sleep(0)
        if judged:
            await self._on_judged(judged.values())
        if time.monotonic() - self._saved_at > SAVE_INTERVAL_S:
            await self._save_baselines()
        return dict(self.latest)

    async def forget(self, names: Iterable[str]) -> None:
        """Stop judging these nodes, and holding others against them."""
        async with self._judging:
            for name in names:
                self._peers.remove(name)
                for known in (self.latest, self._readings, self._judged_by, self._added):
                    known.pop(name, None)

    async def close(self) -> None:
        """Save the ports' counters for the next run."""
        await self._save_baselines()

    def _keep(self, name: str, reading: NodeReading) -> None:
        """Count a reading in, together with what the user has said of the node's fabric."""
        facts = dataclasses.replace(
            reading.facts,
            profile_ports=tuple(self.profile_for(name).ib_ports_gbps),
            nccl_ib_hca=os.environ.get("NCCL_IB_HCA") or reading.facts.nccl_ib_hca,
        )
        self._readings[name] = dataclasses.replace(reading, facts=facts)
        self._peers.put(name, facts, reading.clock_offset_s)

    def _judged_anew(self, name: str) -> NodeHealth | None:
        reading, changed = self._readings[name], name in self._unjudged
        self._unjudged.discard(name)
        if isinstance(reading, NodeHealth):
            return reading if changed else None
        norm, fleet_offset_s = self._peers.norm(name), self._peers.clock_offset_s()
        if not changed:
            old_norm, old_offset_s = self._judged_by[name]
            # Only a complaint says how many peers differ.
            counts_matter = self.latest[name].status is not NodeStatus.PASS
            if counts_matter:
                same = norm is old_norm or norm == old_norm
            else:
                same = norm is old_norm or norm.values == old_norm.values
            if same and fleet_offset_s == old_offset_s:
                self._judged_by[name] = norm, fleet_offset_s
                return None
        self._judged_by[name] = norm, fleet_offset_s
        facts, clock = reading.facts, (reading.clock_offset_s, reading.clock_error_s, fleet_offset_s)
        subject = CheckInput(facts, self.profile_for(name), norm, reading.earlier, *clock, self._log_table)
        added = [result for result in self._added.get(name, {}).values() if result.id not in subject.profile.skip]
        checks = (*run_checks(subject), *added)
        return NodeHealth(name, node_status(facts, checks), checks, facts, checked_at=reading.at)

    async def _read(self, name: str) -> NodeReading:
        session = await self._pool.session(name)
        self._hostnames[name] = session.hello.hostname
        profile = self.profile_for(name)
        commands = [check for check in profile.commands if check.id not in profile.skip]
        gpu_limit_s = (1 + OPENING_FACTOR) * profile.deadline_s
        facts = await session.read_facts(
            timeout_s=max([gpu_limit_s, *(check.timeout_s for check in commands)]) + ANSWER_SLACK_S,
            deadline_s=profile.deadline_s,
            commands=[
                {"id": check.id, "command": check.command, "timeout_s": check.timeout_s, "expect": check.expect}
                for check in commands
            ],
            paths=profile.mounts,
            log_keywords=self._log_table.keywords,
        )
        earlier = None
        if counters_of(facts):
            self._loading = self._loading or asyncio.create_task(self._use_file(self._baselines.load))
            await asyncio.shield(self._loading)
            earlier = self._baselines.advance(name, facts)
        return NodeReading(facts, earlier, session.clock_offset_s, session.round_trip_s / 2, time.time())

    def _note_unreached(self, name: str, reason: str, advice: str | None) -> None:
        health = NodeHealth(name, NodeStatus.UNREACHABLE, error=reason, advice=advice, checked_at=time.time())
        self._readings[name] = health
        self._peers.remove(name)

    async def _save_baselines(self) -> None:
        self._saved_at = time.monotonic()
        if self._baselines.has_unsaved:
            await self._use_file(self._baselines.save)

    async def _use_file(self, action: Callable[[], None]) -> None:
        try:
            await asyncio.to_thread(disk.bounded, str(self._baselines.path), action)
        except disk.Hung as error:
            self.trouble = ClusterConsoleError(str(error))
        except ClusterConsoleError as error:
            self.trouble = error


def _load_profiles(source: str | None, log_table: LogTable) -> Profiles:
    """What is wrong with the user's table of kernel messages is shown with the profile's notes."""
    if source is None:
        return Profiles(notes=log_table.notes)
    from clusterconsole.backends.health.profiles.sources import load_profiles

    profiles = load_profiles(source, expand)
    return dataclasses.replace(profiles, notes=(*profiles.notes, *log_table.notes))
