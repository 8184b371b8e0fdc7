"""Ask an attempt's nodes how it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from clusterconsole.backends.jobs.record import JobRecord, Placement
from clusterconsole.backends.jobs.status import JobState, JobStatus, PartStatus, RankStatus
from clusterconsole.backends.launch.spec import LaunchSpec
from clusterconsole.backends.records import MalformedRecord, decode
from clusterconsole.backends.transport.pool import SessionPool
from clusterconsole.backends.transport.session import NodeSession
from clusterconsole.backends.transport.target import NodeError

STATUS_TIMEOUT_S = 15.0


async def observe(pool: SessionPool, record: JobRecord, unreachable: Mapping[str, str] | None = None) -> JobStatus:
    """`unreachable` gives the reason for each node that has just failed to answer, and is not waited for again."""
    down = {node: NodeError(node, reason) for node, reason in (unreachable or {}).items()}
    placements = {placement.node: placement for placement in record.placements if placement.node not in down}
    answers = await pool.each(placements, lambda session: ask_part(session, record, placements[session.name]))
    return status_from(record, {**down, **answers})


def status_from(record: JobRecord, answers: dict[str, PartStatus | NodeError]) -> JobStatus:
    return record.status(
        tuple(
            unseen(placement, answer.reason) if isinstance(answer := answers[placement.node], NodeError) else answer
            for placement in record.placements
        )
    )


async def ask_part(session: NodeSession, record: JobRecord, placement: Placement) -> PartStatus:
    answer = await session.call(
        "jobs.operations.status", job=record.id, attempt=record.attempt, timeout_s=STATUS_TIMEOUT_S
    )
    return decode_part(answer, placement, session.clock_offset_s)


async def read_spec(pool: SessionPool, job: JobStatus, nodes: Iterable[str]) -> LaunchSpec | None:
    """From the first of `nodes` that gives it. Its secrets rest nowhere else."""
    for node in nodes:
        with contextlib.suppress(NodeError, MalformedRecord):
            session = await pool.session(node)
            return decode(LaunchSpec, await session.call("jobs.operations.spec", job=job.id, attempt=job.attempt))
    return None


def decode_part(answer: Any, placement: Placement, clock_offset_s: float) -> PartStatus:
    if not isinstance(answer, dict):
        raise MalformedRecord("malformed job status")
    part = decode(PartStatus, {**answer, "node": placement.node})

    def ours(at: float | None) -> float | None:
        return None if at is None else at - clock_offset_s

    ranks = tuple(
        replace(
            rank, started_at=ours(rank.started_at), ended_at=ours(rank.ended_at), signalled_at=ours(rank.signalled_at)
        )
        for rank in part.ranks
    )
    return replace(part, ranks=ranks or _planned_ranks(placement), ended_at=ours(part.ended_at))


def unseen(placement: Placement, error: str | None, last: PartStatus | None = None) -> PartStatus:
    return PartStatus(placement.node, JobState.UNKNOWN, last.ranks if last else _planned_ranks(placement), error=error)


def _planned_ranks(placement: Placement) -> tuple[RankStatus, ...]:
    return tuple(RankStatus(rank, local_rank) for local_rank, rank in enumerate(placement.ranks))
