"""End an attempt on its nodes, and wait until its processes are gone."""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from clusterconsole.backends.jobs.observe import ask_part, status_from
from clusterconsole.backends.jobs.record import JobRecord
from clusterconsole.backends.jobs.status import Ending, JobStatus, PartStatus
from clusterconsole.backends.transport.pool import SessionPool
from clusterconsole.backends.transport.session import NodeSession
from clusterconsole.backends.transport.target import NodeDown

# With no supervisor left the agent itself waits out the grace period, which may be long. Pings find a dead node.
END_TIMEOUT_S = 3600.0
MAX_POLL_S = 1.0


async def end_part(
    session: NodeSession, record: JobRecord, ending: Ending, detail: str | None = None, *, force: bool = False
) -> None:
    await session.call(
        "jobs.operations.end",
        job=record.id,
        attempt=record.attempt,
        ending=ending.value,
        detail=detail,
        force=force,
        timeout_s=END_TIMEOUT_S,
    )


async def end_job(pool: SessionPool, record: JobRecord, ending: Ending, *, force: bool = False) -> JobStatus:
    """Afterwards each part has ended, or is unknown because its node could not be reached."""
    placements = {placement.node: placement for placement in record.placements}

    async def see_out(session: NodeSession) -> PartStatus:
        await end_part(session, record, ending, force=force)
        pause_s = 0.05
        while not (part := await ask_part(session, record, placements[session.name])).state.ended:
            await asyncio.sleep(pause_s)
            pause_s = min(MAX_POLL_S, pause_s * 1.2)
        if part.survivors:
            # The supervisor may have been killed while it was ending them.
            await end_part(session, record, ending, force=force)
            part = await ask_part(session, record, placements[session.name])
        return part

    async def see_out_reconnecting(session: NodeSession) -> PartStatus:
        try:
            return await see_out(session)
        except NodeDown:
            return await see_out(await pool.session(session.name))

    status = status_from(record, await pool.each(placements, see_out_reconnecting))
    await dismiss(pool, status)
    return status


async def dismiss(pool: SessionPool, status: JobStatus) -> None:
    """Let the supervisors go, unless a node that we cannot reach may still need to hear from them."""
    if all(part.state.ended for part in status.parts):
        await pool.each(
            status.nodes, lambda session: session.call("jobs.operations.dismiss", job=status.id, attempt=status.attempt)
        )


def unconfirmed(status: JobStatus) -> Collection[str]:
    """What may still be running after an end, one line for each node."""
    return [
        f"{part.node}: {part.error}; its ranks may still be running"
        if part.error
        else f"{part.node}: pid {', '.join(map(str, part.survivors))} survived SIGKILL"
        for part in status.parts
        if part.error or part.survivors
    ]
