"""The parts of the jobs' use cases that concern jobs which clusterconsole did not start for this user."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.logs.filter import LineChoice, LineFilter
from clusterconsole.backends.logs.lines import LogChunk
from clusterconsole.backends.model.job_summary import JobList


async def with_foreign_jobs(backend: Backend, ours: JobList) -> JobList:
    """Add to a listing the jobs that the nodes' processes make up, and to our own jobs their GPUs and load."""
    foreign = backend.jobs.foreign
    errors = await foreign.look((name for name in backend.names if name not in ours.unreachable), read_gpus=True)
    await foreign.ask_slurm()
    await foreign.judge_ended()
    found = [foreign.with_load(job, foreign.our_gpus[job.id]) if job.id in foreign.our_gpus else job for job in ours]
    for job in foreign.summaries():
        found.append(foreign.with_load(job, foreign.running[job.id].gpus) if job.id in foreign.running else job)
    found.sort(key=lambda job: job.created_at, reverse=True)
    return JobList(tuple(found), {**ours.unreachable, **errors})


async def latest_job(backend: Backend) -> str | None:
    """Give the id of the job that the user started last, with clusterconsole or without.

    Lone programs on a GPU, such as notebooks, are not counted. The default nodes are asked for their processes only
    if clusterconsole has no job, since its own may have been launched with ssh flags that are not given now.
    """
    ours = await backend.jobs.index.listing(everywhere=not backend.options.names_nodes)
    starts = {job.record.id: job.record.started_at for job in ours.jobs}
    queued = await backend.jobs.index.queued(everywhere=not backend.options.names_nodes)
    starts |= {job.id: job.created_at for job in queued}
    if backend.options.chooses_nodes or not starts:
        foreign = backend.jobs.foreign
        await foreign.look(name for name in backend.names if name not in ours.unreachable)
        await foreign.ask_slurm()
        starts |= {job.id: job.started_at for job in foreign.own_jobs() if job.is_distributed}
    return max(starts, key=starts.__getitem__, default=None)


async def logs(backend: Backend, job_id: str, *, follow: bool, lines: LineChoice) -> AsyncGenerator[LogChunk, None]:
    """Stream the chosen lines of the files that a job's output goes to."""
    if lines.since is not None:
        raise InputError(
            f"--since cannot choose among the lines of {job_id}: a file does not say when each was written"
        )
    if lines.tail is not None and follow:
        raise InputError(f"--tail cannot go with --follow for {job_id}, which starts near the end anyway")
    chosen = LineFilter(lines)
    async with contextlib.aclosing(backend.jobs.foreign.logs(job_id, follow=follow)) as chunks:
        async for chunk in chunks:
            for shown in chosen.feed(chunk):
                yield shown
    for shown in chosen.release():
        yield shown
