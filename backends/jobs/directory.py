"""Find jobs from the folders on a set of nodes, as a machine that did not start them must."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from clusterconsole.backends.jobs.record import JobRecord, is_job_id, unpack_record
from clusterconsole.backends.jobs.status import JobState
from clusterconsole.backends.records import MalformedRecord, decode
from clusterconsole.backends.transport.pool import SessionPool
from clusterconsole.backends.transport.session import NodeSession
from clusterconsole.backends.transport.target import NodeError

LISTING_TIMEOUT_S = 15.0


@dataclass(frozen=True, slots=True)
class PartEntry:
    job: str
    attempt: int
    state: JobState
    is_stalled: bool = False


@dataclass(frozen=True, slots=True)
class _Listing:
    digest: int
    parts: tuple[PartEntry, ...]


@dataclass(frozen=True, slots=True)
class Sightings:
    # By job id and attempt, then by node.
    parts: Mapping[tuple[str, int], Mapping[str, PartEntry]]
    errors: Mapping[str, str]

    def latest_attempts(self) -> dict[str, int]:
        return dict(sorted(self.parts))


class Directory:
    def __init__(self, pool: SessionPool) -> None:
        self._pool = pool
        self._listings: dict[str, _Listing] = {}
        self._records: dict[tuple[str, int], JobRecord] = {}

    async def look(self, nodes: Iterable[str]) -> Sightings:
        parts: dict[tuple[str, int], dict[str, PartEntry]] = {}
        errors = {}
        for node, listing in (await self._pool.each(nodes, self._list)).items():
            if isinstance(listing, NodeError):
                errors[node] = listing.reason
                continue
            for entry in listing.parts:
                if is_job_id(entry.job):
                    parts.setdefault((entry.job, entry.attempt), {})[node] = entry
        return Sightings(parts, errors)

    async def record(self, job_id: str, attempt: int, nodes: Iterable[str]) -> JobRecord | None:
        """From the first of `nodes` that has a sound copy."""
        for node in nodes:
            if (job_id, attempt) in self._records:
                break
            try:
                session = await self._pool.session(node)
                record = unpack_record((await session.exchange("jobs.operations.record", job=job_id, attempt=attempt))[1])
            except (NodeError, MalformedRecord):
                continue
            if (record.id, record.attempt) == (job_id, attempt):
                self._records[job_id, attempt] = record
        return self._records.get((job_id, attempt))

    async def _list(self, session: NodeSession) -> _Listing:
        known = self._listings.get(session.name)
        answer = await session.call(
            "jobs.operations.listing", digest=known.digest if known else None, timeout_s=LISTING_TIMEOUT_S
        )
        listing = self._listings[session.name] = known if known and answer is None else decode(_Listing, answer)
        return listing
