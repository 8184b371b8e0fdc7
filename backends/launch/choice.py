"""Choose the job's nodes: the first usable ones, asking no more nodes than it takes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from clusterconsole.backends.health.result import Survey
from clusterconsole.backends.hosts.exclusions import is_whole_node
from clusterconsole.backends.launch.candidate import UNREACHABLE, Brief, Candidate, about, assess, visit
from clusterconsole.backends.launch.preview import Finding, NodePreview, Role, failure
from clusterconsole.backends.transport.pool import SessionPool
from clusterconsole.backends.transport.target import NodeError

# Spares that are asked as well, as health checks compare a node with its peers. A slow one is not waited for.
PEERS = 4
PEER_WAIT_S = 0.25


class Choice:
    def __init__(self, brief: Brief, pool: SessionPool, survey: Survey, prefer: Sequence[str]) -> None:
        self._brief, self._pool, self._survey = brief, pool, survey
        self._hosts = {host.name: host for host in brief.selection.hosts}
        self._prefer = prefer
        # Why each node was left out on purpose.
        self.excluded = {name: reason for name in self._hosts if (reason := self._why_excluded(name))}
        self.candidates: dict[str, Candidate] = {}
        self.obstacles: dict[str, list[Finding]] = {}
        preferred_first = dict.fromkeys([*(name for name in prefer if name in self._hosts), *self._hosts])
        self._order = [name for name in preferred_first if name not in self.excluded]
        self.wanted = brief.selection.num_nodes or len(self._order)
        # In rank order. Where there are too few usable nodes, it holds unusable ones too.
        self.chosen: list[str] = []

    @property
    def skipped(self) -> list[str]:
        """The unusable nodes that a spare stands in for."""
        chosen = set(self.chosen)
        passed = self._order[: max((n for n, name in enumerate(self._order) if name in chosen), default=0)]
        return [name for name in passed if name not in chosen]

    @property
    def spares(self) -> tuple[str, ...]:
        chosen = set(self.chosen)
        return tuple(name for name in self._order if name not in chosen and name not in self.obstacles)

    async def make(self) -> None:
        self._refuse_outside_allocation()
        extra = 0
        while unasked := [name for name in self._in_line(extra) if name not in self.candidates]:
            await self._ask(unasked)
            if all(name in self.candidates for name in self._in_line(0)):
                break
            # On a cluster that is mostly busy, one node at a time would take a round for each.
            extra = 2 * extra + PEERS
        usable = self._in_line(0)
        unusable = [name for name in self._order if name in self.obstacles][: self.wanted - len(usable)]
        taken = {*usable, *unusable}
        self.chosen = _keeping_places([name for name in self._order if name in taken], self._prefer)

    def previews(self) -> dict[str, NodePreview]:
        chosen = set(self.chosen)
        return {name: self._preview(name, name in chosen) for name in self._hosts}

    def _in_line(self, extra: int) -> list[str]:
        return [name for name in self._order if name not in self.obstacles][: self.wanted + extra]

    def _why_excluded(self, name: str) -> str | None:
        for exclusion in self._brief.exclusions.get(name, ()):
            if is_whole_node(exclusion):
                return exclusion.reason or "no reason given"
        return "every GPU is switched off" if self._brief.spec.devices.get(name) == () else None

    def _refuse_outside_allocation(self) -> None:
        allocation, spec = self._brief.selection.allocation, self._brief.spec
        if allocation is not None and not spec.ignores("allocation"):
            outside = failure("allocation", "not in this allocation", "Use only the nodes that the scheduler gave you.")
            self.obstacles.update(
                {name: [about(name, outside, spec)] for name in self._order if name not in allocation}
            )

    async def _ask(self, needed: list[str]) -> None:
        known = {*needed, *self.candidates, *self.obstacles}
        peers = [name for name in self._order if name not in known][:PEERS]
        names = await self._connect(needed, peers)
        if not names:
            return
        visits, healths = await asyncio.gather(
            self._pool.each(names, lambda s: visit(s, self._hosts[s.name], self._brief, self._is_by_ssh(s.name))),
            self._survey(names),
        )
        for name, seen in visits.items():
            health = healths[name]
            if isinstance(seen, NodeError):
                self._unreachable(name, seen.reason, seen.advice)
            elif health.facts is None:
                self._unreachable(name, health.error or "it could not be read", health.advice)
            else:
                candidate = self.candidates[name] = assess(seen, health, health.facts, self._brief)
                if candidate.obstacles:
                    self.obstacles[name] = candidate.obstacles

    async def _connect(self, needed: list[str], peers: list[str]) -> list[str]:
        """Those that answered. A node that is down is tried once here, and not again by each step."""
        connected = set()

        async def connect(name: str) -> None:
            try:
                await self._pool.session(name)
                connected.add(name)
            except NodeError as error:
                self._unreachable(name, error.reason, error.advice)

        optional = asyncio.gather(*map(connect, peers))
        try:
            await asyncio.gather(*map(connect, needed))
            await asyncio.wait([optional], timeout=PEER_WAIT_S)
        finally:
            optional.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await optional
        return [name for name in (*needed, *peers) if name in connected]

    def _is_by_ssh(self, name: str) -> bool:
        """Otherwise the agent's SSH_CONNECTION is that of the user's own login."""
        return not self._pool.uses_srun(name) and self._hosts[name].host != "localhost"

    def _unreachable(self, name: str, reason: str, advice: str | None) -> None:
        self.obstacles[name] = [about(name, failure(UNREACHABLE, reason, advice, ignorable=False), self._brief.spec)]

    def _preview(self, name: str, chosen: bool) -> NodePreview:
        if name in self.excluded:
            return NodePreview(name, Role.EXCLUDED, self.excluded[name])
        reason = "; ".join(finding.message for finding in self.obstacles.get(name, ())) or None
        role = Role.USED if chosen else Role.SKIPPED if reason else Role.SPARE
        if not (candidate := self.candidates.get(name)):
            return NodePreview(name, role, reason)
        return NodePreview(name, role, reason, candidate.allotment.cells(), candidate.visit.environment)


def _keeping_places(names: list[str], earlier: Sequence[str]) -> list[str]:
    """A newcomer takes the place of a node that left, so that the others keep their ranks and their local shards."""
    staying, known = set(names), set(earlier)
    newcomers = iter([name for name in names if name not in known])
    placed = [name if name in staying else next(newcomers, None) for name in earlier]
    return [*filter(None, placed), *newcomers]
