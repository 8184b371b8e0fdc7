"""Plan an attempt, start it, and see it through. Every launch and relaunch goes through `start`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from clusterconsole.backends.api import pulls
from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.api.streams import Events
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.hosts.host import Selection
from clusterconsole.backends.jobs.claims import StartCancelled
from clusterconsole.backends.jobs.launcher import plan_attempt
from clusterconsole.backends.jobs.planned import PlannedAttempt, PreparationProgress
from clusterconsole.backends.jobs.start import NodesRefused
from clusterconsole.backends.launch.preview import Wait
from clusterconsole.backends.launch.spec.changes import NO_CHANGES, SpecChanges
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.backends.launch.workspace import synced_name
from clusterconsole.backends.model.notice import Notice
from clusterconsole.backends.recovery import adoption, relaunch, waiting
from clusterconsole.backends.recovery.controller import JobEvent
from clusterconsole.backends.recovery.placement import place_controllers
from clusterconsole.backends.recovery.relaunch import Blamed
from clusterconsole.backends.services import NodeServices

__all__ = [
    "Blamed",
    "Detached",
    "LaunchedJob",
    "PlannedAttempt",
    "PreparationProgress",
    "StartCancelled",
    "StartedJob",
    "abandon_start",
    "adopt",
    "as_launched",
    "control",
    "detach",
    "plan",
    "plan_relaunch",
    "prepare",
    "start",
]

PROGRESS_INTERVAL_S = 0.1


@dataclass(frozen=True, slots=True)
class StartedJob:
    id: str
    name: str
    attempt: int
    nodes: tuple[str, ...]
    world_size: int
    # What preparing it did, and where its controllers are.
    notices: tuple[Notice, ...] = ()
    # It has no nodes yet, and no client is attached to it. `jobs.attach` follows it through its start.
    is_waiting: bool = False


@dataclass(frozen=True, slots=True)
class Detached:
    # Whether the job had ended, with no restart to come.
    is_over: bool
    # What now depends on this machine, if a process in the background has taken over.
    note: str | None


@dataclass(frozen=True, slots=True)
class LaunchedJob:
    id: str
    name: str
    spec: LaunchSpec
    selection: Selection
    # What was left out of `spec`, and why.
    notes: tuple[str, ...]


async def as_launched(backend: Backend, job_id: str) -> LaunchedJob:
    """Read back what a job's latest attempt was launched with, to start a new job from. The job is not touched."""
    record = await backend.jobs.index.latest(job_id)
    stored = await relaunch.stored_spec(backend.jobs, record, await backend.jobs.status_of(record))
    spec, notes = relaunch.without_foreign_commands(stored, record)
    return LaunchedJob(record.id, record.name, spec, record.selection, tuple(notes))


async def plan(
    backend: Backend,
    spec: LaunchSpec,
    selection: Selection | None = None,
    *,
    starts_at_once: bool = False,
    dry_run: bool = False,
) -> PlannedAttempt:
    """Run preflight for a new job, on the backend's nodes or on another selection. No rank is started.

    Unless `dry_run`, the nodes first pull the job's image, of which `pulls.progress` tells.
    A caller that `starts_at_once` spares a look at the files of --sync, since the start looks at them anyway.
    """
    services: NodeServices = backend
    if selection is None:
        selection = backend.selection
    else:
        services = backend.jobs.connections.reaching(selection, backend.pool.options, backend.exclusions_path)
    on_pull = None if dry_run else functools.partial(pulls.note, backend)
    if spec.wait or spec.after:
        planned = await waiting.plan_or_wait(backend.jobs, services, spec, selection, on_pull)
    else:
        planned = await plan_attempt(services, spec, selection, on_pull=on_pull)
    return await place_controllers(backend.jobs, planned if starts_at_once else await _with_preparation_notes(planned))


async def _with_preparation_notes(planned: PlannedAttempt) -> PlannedAttempt:
    """Say what --sync would send, or raise the reason why it cannot, and what --setup may yet change in the plan."""
    spec, notes = planned.spec, list(planned.notes)
    if spec.sync and not (spec.snapshot and planned.previous):
        from clusterconsole.backends.launch.snapshot import describe

        notes.append(f"--sync sends {await asyncio.to_thread(describe, spec)}.")
    if spec.setup:
        made = synced_name(spec, spec.venv_script) or synced_name(spec, spec.python)
        notes.append("--setup runs before the ranks." + (f" If it makes {made}, they use that one." if made else ""))
    return replace(planned, notes=tuple(notes))


async def plan_relaunch(
    backend: Backend,
    job_id: str,
    *,
    blamed: Blamed = Blamed.KEEP,
    selection: Selection | None = None,
    may_resize: bool = False,
    changes: SpecChanges = NO_CHANGES,
    dry_run: bool = False,
    force: bool = False,
) -> PlannedAttempt:
    """Run preflight for an ended job's next attempt. Unless `dry_run`, what the last one left is killed first.

    A `selection` replaces the job's nodes. With it, or with `may_resize`, a change of size is only a warning.
    With `force` it will start although too few of the last attempt's voters answer.
    """
    await backend.jobs.controllers.join_exclusions(await backend.jobs.index.latest(job_id))
    planned = await relaunch.plan_relaunch(
        backend.jobs,
        job_id,
        blamed=blamed,
        selection=selection,
        may_resize=may_resize,
        changes=changes,
        dry_run=dry_run,
        force=force,
        on_pull=None if dry_run else functools.partial(pulls.note, backend),
    )
    return await place_controllers(backend.jobs, await _with_preparation_notes(planned) if dry_run else planned)


def prepare(
    backend: Backend, planned: PlannedAttempt
) -> AsyncGenerator[PreparationProgress | Notice | PlannedAttempt, None]:
    """Sync and set up the nodes, for a client that shows how that goes. The last event is the attempt to `start`."""
    events: Events[PreparationProgress | Notice | PlannedAttempt] = Events()
    reported_at = 0.0

    def on_event(event: PreparationProgress | Notice) -> None:
        nonlocal reported_at
        if isinstance(event, Notice):
            reported_at = 0.0
            events.put(event)
        elif time.monotonic() - reported_at >= PROGRESS_INTERVAL_S:
            reported_at = time.monotonic()
            events.put(event)

    async def work() -> None:
        events.put(await backend.jobs.prepare(planned, on_event))

    return events.of(work, backend, None)


async def start(backend: Backend, planned: PlannedAttempt, *, attached: bool = False) -> StartedJob:
    """Start a planned attempt, or raise `LaunchRefused`. If it is yet to be prepared, that comes first.

    Restarts are left to controllers on nodes, or else to one in the background. A client that stays `attached`
    runs the latter itself, by reading `control`, and must `detach` in the end. A job that must wait is left to a
    process in the background.
    """
    if planned.wait:
        return await _enqueue(backend, planned)
    notices = []
    if planned.unprepared:
        async with contextlib.aclosing(prepare(backend, planned)) as events:
            async for event in events:
                if isinstance(event, Notice):
                    notices.append(event)
                elif isinstance(event, PlannedAttempt):
                    planned = event
    try:
        record, about_controllers = await backend.controllers.start(planned, attached=attached)
    except NodesRefused as error:
        if planned.previous or not planned.spec.wait:
            raise
        # Launches that are made at the same moment all find the GPUs free.
        return await _enqueue(backend, replace(planned, wait=Wait(one_line(error.message), None)))
    notices += about_controllers
    return StartedJob(record.id, record.name, record.attempt, record.nodes, record.world_size, tuple(notices))


async def _enqueue(backend: Backend, planned: PlannedAttempt) -> StartedJob:
    planned = planned.for_detaching()
    if not planned.ready:
        raise planned.refusal()
    job = await waiting.enqueue(backend.jobs, backend.settings, planned)
    log = backend.jobs.store.controller_log(job.id)
    notice = Notice(f"A process in the background will start it, so this machine must stay on. It writes to {log}")
    return StartedJob(job.id, job.name, 0, (), 0, (notice,), is_waiting=True)


async def adopt(backend: Backend, job_id: str) -> Notice | None:
    """Give a job whose controllers are gone one on this machine, and say so. Any other job is left as it is."""
    return await adoption.adopt(backend.jobs, backend.settings, job_id)


def abandon_start(backend: Backend, job_id: str) -> bool:
    """Have a `start` that is under way raise `StartCancelled`. False if its ranks are already being started."""
    return backend.controllers.abandon_start(job_id)


def control(backend: Backend, job_id: str) -> AsyncGenerator[JobEvent, None]:
    """See an attached job through its restarts, and stream what happens. Each attempt ends with its verdict."""
    return backend.controllers.attached[job_id].events()


async def detach(backend: Backend, job_id: str) -> AsyncGenerator[Detached | Notice, None]:
    """Leave an attached job, to a controller in the background if it needs one.

    The first event says so. The rest are what came of its reports to the owner, which are waited for.
    """
    controller = backend.controllers.attached.pop(job_id)
    yield Detached(controller.source.is_over, controller.leave())
    for text in await controller.reported():
        yield Notice(text)
