"""`clusterconsole jobs`, `attach`, `stop` and `prune`."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping

import click

from clusterconsole.backends.api import jobs, launches
from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.api.options import NodeOptions
from clusterconsole.backends.core.codec import encode
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.hosts.exclusions import parse_duration
from clusterconsole.backends.hosts.host import Selection
from clusterconsole.backends.hosts.nodeset import describe_errors, fold
from clusterconsole.backends.model.job_status import JobState, JobStatus, unconfirmed
from clusterconsole.backends.model.job_summary import JobList, JobSummary
from clusterconsole.console.cli.job_view import JobView
from clusterconsole.console.cli.options import connect, json_option, node_options
from clusterconsole.console.cli.output import note, show, show_json, show_table
from clusterconsole.console.cli.signals import Watching
from clusterconsole.widgets.base import units


@contextlib.asynccontextmanager
async def open_job(
    nodes: NodeOptions, text: str | None, *, to_watch: bool = False
) -> AsyncIterator[tuple[Backend, str]]:
    """Connect, and find a job. Unless nodes are named, one that this machine started is found wherever it runs."""
    async with connect(nodes, nodes.selection()) as backend:
        yield backend, await (jobs.find_to_watch if to_watch else jobs.find)(backend, text)


@click.command("jobs")
@click.option("--all", "everyone", is_flag=True, help="Also the jobs that were started some other way, or by others.")
@node_options
@json_option
def jobs_command(everyone: bool, nodes: NodeOptions, as_json: bool) -> int:
    """List jobs, newest first: those on the chosen nodes, and without -H or -w all that this machine started."""
    selection = nodes.selection()

    async def listing() -> JobList:
        async with connect(nodes, selection) as backend:
            return await (jobs.listing_of_all if everyone else jobs.listing)(backend)

    found = asyncio.run(listing())
    if as_json:
        show_json(encode(found))
    elif found.jobs and everyone:
        show_table(
            ["ID", "NAME", "STATE", "OWNER", "NODES", "GPUS", "LOAD", "AGE", "NOTE"], list(map(_wide_row, found))
        )
    elif found.jobs:
        show_table(
            ["ID", "NAME", "STATE", "NODES", "STARTED", "TOOK", "EXIT", "ATTEMPTS", "NOTE"], list(map(_row, found.jobs))
        )
    else:
        note("No jobs.")
    _warn_of_unreachable(found.unreachable, nodes, selection)
    return 1 if found.unreachable else 0


def _warn_of_unreachable(reasons: Mapping[str, str], nodes: NodeOptions, selection: Selection) -> None:
    if reasons:
        note(f"Not reached, so their jobs may be missing:\n{describe_errors(reasons)}", "warn")
        if not nodes.names_nodes:
            note(f"The nodes of {selection.source} are asked too. Give any ssh flags that they need, such as -F.")


def _row(job: JobSummary) -> list[object]:
    started = time.strftime("%b %d %H:%M", time.localtime(job.created_at))
    until = time.time() if job.state.is_live else job.ended_at
    minutes, seconds = divmod(max(0, int((until or 0) - job.created_at)), 60)
    took = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if until and job.attempts else None
    # A stopped job makes `attach` exit 1, which here would read as a rank's failure.
    exit_code = None if job.state == "stopped" else job.exit_code
    return [job.id, job.name, job.state, fold(job.nodes), started, took, exit_code, job.attempts, _remark(job)]


def _wide_row(job: JobSummary) -> list[object]:
    load = None if job.utilization_pct is None else units.percent(job.utilization_pct)
    age = units.duration(time.time() - job.created_at)
    remark = "ended, with no exit code seen" if job.state is JobState.UNKNOWN and job.ended_at else _remark(job)
    return [job.id, job.name, job.state, job.owner, fold(job.nodes), job.gpus, load, age, remark]


def _remark(job: JobSummary) -> str:
    failed = fold(job.failed_nodes) and f"failed on {fold(job.failed_nodes)}"
    notes = (
        job.not_started,
        job.cause,
        failed,
        job.stalled and "no progress",
        job.diverged and "loss is NaN or infinite",
        job.controller and f"controller {job.controller}",
    )
    return ", ".join(text for text in notes if text)


@click.command("attach")
@click.argument("job", required=False)
@node_options
@json_option
def attach_command(job: str | None, nodes: NodeOptions, as_json: bool) -> int:
    """Stream a job until it ends, and exit as `launch` would. Ctrl-C only detaches.

    JOB is an id, a prefix of one, or a name; the default is the latest. A long log is joined near its end.
    A job whose controllers are gone gets a new one on this machine.
    """

    async def watch(watching: Watching) -> int:
        async with open_job(nodes, job) as (backend, job_id):
            view = JobView(watching.printer, as_json=as_json)
            if adopted := await launches.adopt(backend, job_id):
                watching.printer.message(adopted.text)
            try:
                await view.show(jobs.attach(backend, job_id))
            except asyncio.CancelledError:
                if not view.is_over:
                    advice = f"To stop it: clusterconsole stop {job_id}"
                    watching.printer.message(f"Detached from job {job_id}, which was not stopped. {advice}")
                raise
            assert view.verdict
            return view.verdict.exit_code

    return Watching.main(watch, as_json=as_json)


@click.command("stop")
@click.argument("job")
@click.option("--force", is_flag=True, help="Kill at once, without the job's --stop-grace.")
@node_options
@json_option
def stop_command(job: str, force: bool, nodes: NodeOptions, as_json: bool) -> int:
    """Stop a job on every node, and wait until its processes are gone. Exits 1 if that cannot be confirmed."""

    async def stop() -> JobStatus:
        async with connect(nodes, nodes.selection()) as backend:
            return await jobs.stop(backend, await jobs.find_to_stop(backend, job), force=force)

    status = asyncio.run(stop())
    problems = list(unconfirmed(status))
    if as_json:
        show_json({"job": status.id, "state": status.state, "unconfirmed": problems})
    elif status.state is JobState.STOPPED or problems:
        show(f"Job {status.id} {'may not have stopped everywhere' if problems else 'stopped'}.")
    else:
        show(f"Job {status.id} had already {status.state}.")
    for problem in problems:
        note(problem, "warn")
    return 1 if problems else 0


@click.command("prune")
@click.argument("named", nargs=-1, metavar="[JOBS]...")
@click.option("--older-than", metavar="AGE", help="Jobs that ended this long ago, such as 12h. [default: 30d]")
@click.option("--dry-run", is_flag=True, help="Name the jobs, and delete nothing.")
@click.option("--force", is_flag=True, help="Delete the JOBS even if their end was not seen, as when a node is gone.")
@node_options
@json_option
def prune_command(
    named: tuple[str, ...], older_than: str | None, dry_run: bool, force: bool, nodes: NodeOptions, as_json: bool
) -> int:
    """Delete the logs and folders of ended jobs, on the nodes and here: the JOBS named, or else the old ones."""
    if named and older_than:
        raise InputError("give either jobs or --older-than")
    age_s = None if named else parse_duration(older_than or jobs.DEFAULT_PRUNE_AGE)
    selection = nodes.selection()

    async def prune() -> jobs.PruneReport:
        async with connect(nodes, selection) as backend:
            return await jobs.prune(backend, named, age_s=age_s, dry_run=dry_run, force=force)

    report = asyncio.run(prune())
    if as_json:
        show_json(encode(report))
    else:
        for result in report.jobs:
            done = "would be deleted" if dry_run else f"deleted, {result.freed_bytes / 1e6:,.1f} MB freed"
            show(f"{result.id}: {result.problem or done}")
            for directory, on_nodes in result.kept.items():
                show(f"  Its working directory stays: {directory} on {fold(on_nodes)}")
        if not report.jobs:
            note("No job is that old.")
    _warn_of_unreachable(report.unreachable, nodes, selection)
    return 1 if report.unreachable or any(result.problem for result in report.jobs) else 0
