"""Attempts that were chosen, and whose ranks never started: their starter died, or a node did."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from clusterconsole.backends.jobs.control import end_node_job
from clusterconsole.backends.jobs.record import JobRecord
from clusterconsole.backends.jobs.tracker import JobTracker
from clusterconsole.backends.logs.lines import LogChunk
from clusterconsole.backends.model.job_status import Ending, JobState, JobStatus

# The commit follows the choice at once, so a starter that has not sent it by now is dead or suspended.
COMMIT_WAIT_S = 15.0
LOOK_INTERVAL_S = 0.25

_DETAIL = "whoever was starting the ranks did not finish"
_BEFORE_THE_RANKS = (Ending.SUPERVISOR_LOST, Ending.REBOOTED)


def is_false_start(status: JobStatus) -> bool:
    """Say whether a failed attempt's ranks never started on some node."""
    endings = {node_job.ending for node_job in status.node_jobs} - {None}
    # The node that failed told its peers before they were committed, and has been out of reach since.
    if endings == {Ending.PEER_FAILED} and not any(rank.pid for each in status.node_jobs for rank in each.ranks):
        return True
    return any(
        node_job.ending is Ending.NEVER_STARTED
        or (node_job.ending in _BEFORE_THE_RANKS and not any(rank.pid for rank in node_job.ranks))
        for node_job in status.node_jobs
    )


async def follow_chosen(
    jobs: JobTracker, record: JobRecord, *, output: bool
) -> AsyncGenerator[LogChunk | JobStatus, None]:
    """Follow an attempt as its controller must: to an end, even if whoever was starting it never finishes."""
    if record.attempt:
        found = await _cancel_overdue_start(jobs, record)
        status = await with_roll_backs(jobs, record, found)
        # With no folder to read, following it would never see an end.
        if status is not found and not any(rank.pid for node_job in found.node_jobs for rank in node_job.ranks):
            yield status
            return
    async with contextlib.aclosing(jobs.follow(record.id, attempt=record.attempt, output=output)) as events:
        async for event in events:
            yield event


async def _cancel_overdue_start(jobs: JobTracker, record: JobRecord) -> JobStatus:
    """Wait until a chosen attempt is committed, and cancel it on the nodes where that does not come."""
    deadline = time.monotonic() + COMMIT_WAIT_S
    while True:
        status = await jobs.status_of(record)
        waiting = [node_job.node for node_job in status.node_jobs if node_job.state is JobState.STARTING]
        if not waiting:
            return status
        if time.monotonic() > deadline:
            await jobs.pool_of(record).each(
                waiting, lambda session: end_node_job(session, record, Ending.NEVER_STARTED, _DETAIL)
            )
        await asyncio.sleep(LOOK_INTERVAL_S)


async def with_roll_backs(jobs: JobTracker, record: JobRecord, status: JobStatus) -> JobStatus:
    """Show a chosen attempt as never started on the nodes where it was rolled back, so that they can be used again.

    Its starter may have given it up before it was chosen, or a rival may have replaced it, and those nodes then have no
    folder. Nor have those of a job that was pruned, but no voter remembers that one.
    """
    lacks_folders = any(node_job.lacks_folder for node_job in status.node_jobs)
    if status.state.is_live or not lacks_folders or not await jobs.index.was_chosen(record):
        return status
    node_jobs = (
        replace(node_job, state=JobState.FAILED, ending=Ending.NEVER_STARTED, error=None, lacks_folder=False)
        if node_job.lacks_folder
        else node_job
        for node_job in status.node_jobs
    )
    return replace(status, node_jobs=tuple(node_jobs))
