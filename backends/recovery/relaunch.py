"""Plan the next attempt of a job: the same spec and size, with spares in place of the nodes that are out."""

from __future__ import annotations

import asyncio
import enum
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.diagnosis.verdict import Verdict
from clusterconsole.backends.hosts.host import Selection
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.control import end_job, read_spec
from clusterconsole.backends.jobs.false_starts import is_false_start, with_roll_backs
from clusterconsole.backends.jobs.launcher import plan_attempt
from clusterconsole.backends.jobs.planned import PlannedAttempt
from clusterconsole.backends.jobs.record import JobRecord, alerts_digest, digest
from clusterconsole.backends.jobs.tracker import JobTracker, blame_text
from clusterconsole.backends.launch.env.secrets import masked_command
from clusterconsole.backends.launch.findings import Finding, failure, folded, warning
from clusterconsole.backends.launch.preview import NodeRole, OnPull, pull_silently
from clusterconsole.backends.launch.spec.changes import NO_CHANGES, SpecChanges
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.backends.launch.workspace import working_directory
from clusterconsole.backends.model.job_status import Ending, JobStatus
from clusterconsole.backends.model.job_summary import ControllerState
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.services import NodeServices

CONTROLLER_EXIT_S = 10.0


class Blamed(enum.Enum):
    """What a relaunch does with the nodes that the last attempt's verdict blames."""

    KEEP = enum.auto()
    # Even if the job then cannot start.
    EXCLUDE_NOW = enum.auto()
    # The plan does without them, so that a person can look at it before anything changes.
    EXCLUDE_AT_START = enum.auto()


async def plan_relaunch(
    jobs: JobTracker,
    job_id: str,
    *,
    blamed: Blamed = Blamed.KEEP,
    selection: Selection | None = None,
    may_resize: bool = False,
    changes: SpecChanges = NO_CHANGES,
    dry_run: bool = False,
    force: bool = False,
    on_pull: OnPull | None = None,
) -> PlannedAttempt:
    """Plan a person's relaunch of an ended job. Unless `dry_run`, it first kills what the last attempt left.

    A `selection` replaces the job's nodes. With it, or with `may_resize`, a change of size is only a warning.
    With `force` it will start although too few of the last attempt's voters answer.
    """
    record = await jobs.index.latest(job_id, ask_spares=True)
    pool = jobs.pool_of(record)
    found = await jobs.status_of(record)
    status = await with_roll_backs(jobs, record, await _confirm_ended(pool, record, found, dry_run=dry_run))
    await _outwait_controller(jobs, record)
    notes = []
    reasons = {} if blamed is Blamed.KEEP else blamed_nodes(record, await jobs.judge(record, status))
    if not reasons and blamed is Blamed.EXCLUDE_NOW:
        notes.append("No node is to blame, so none is excluded.")
    if reasons and blamed is Blamed.EXCLUDE_NOW and not dry_run:
        await exclude_blamed(jobs, record, reasons)
        notes.append(f"Excluded {fold(reasons)}.")
        reasons = {}
    if dry_run and found.nodes_with_survivors:
        left_on = fold(found.nodes_with_survivors)
        notes.append(f"The last attempt has left processes on {left_on}, which a relaunch kills first.")
    spec = await stored_spec(jobs, record, status)
    if selection and selection.num_gpus is None:
        selection = replace(selection, num_gpus=record.selection.num_gpus)
    services = jobs.connections.for_next_attempt(selection or record.selection, record)
    planned = await next_attempt(
        services, record, status, spec, selection=selection, without=reasons, changes=changes, on_pull=on_pull
    )
    if (may_resize or changes.may_resize) and not selection and planned.plan and not planned.ready:
        planned = await next_attempt(
            services,
            record,
            status,
            spec,
            selection=record.selection,
            without=reasons,
            changes=changes,
            on_pull=on_pull,
        )
    # The voters were nodes of an allocation that has ended, and so has whatever ran in it.
    is_new_allocation = record.transport.slurm_job not in (None, planned.transport.slurm_job)
    return replace(planned, notes=(*notes, *planned.notes), to_exclude=reasons, force=force or is_new_allocation)


def blamed_nodes(record: JobRecord, verdict: Verdict) -> dict[str, str]:
    """Give the nodes that an ended attempt's verdict blames, each with the reason for its exclusion."""
    return dict.fromkeys(verdict.blamed_nodes, blame_text(record, verdict.summary)) if verdict.state.ended else {}


async def exclude_blamed(
    jobs: JobTracker, record: JobRecord, reasons: Mapping[str, str], *, automatic: bool = False
) -> None:
    """Exclude what `blamed_nodes` gave. A controller's exclusions are `automatic`, and refuse to take many nodes."""
    exclusions = jobs.connections.of(record).exclusions
    if automatic:
        await exclusions.auto_exclude(reasons)
        return
    for reason in dict.fromkeys(reasons.values()):
        await exclusions.exclude([name for name in reasons if reasons[name] == reason], reason)


async def _outwait_controller(jobs: JobTracker, record: JobRecord) -> None:
    """A script that stops a job and relaunches it is quicker than the controller is to notice the stop."""
    if jobs.store.controller(record.id) is not ControllerState.ALIVE:
        return
    deadline = time.monotonic() + CONTROLLER_EXIT_S
    while jobs.store.controller(record.id) is ControllerState.ALIVE:
        if time.monotonic() > deadline:
            raise ClusterConsoleError(f"the controller of job {record.id} is still deciding whether to restart it")
        await asyncio.sleep(0.1)
    if (await jobs.index.latest(record.id)).attempt > record.attempt:
        raise ClusterConsoleError(f"the controller of job {record.id} has just restarted it")


async def stored_spec(jobs: JobTracker, record: JobRecord, status: JobStatus) -> LaunchSpec:
    """Fetch what an attempt ran from its nodes, or what the one before it ran if it never started."""
    nodes = (node_job.node for node_job in status.node_jobs if not node_job.error)
    if spec := await read_spec(jobs.pool_of(record), status, nodes):
        return spec
    if record.attempt and is_false_start(status):
        earlier = await jobs.index.attempt(record.id, record.attempt - 1)
        found = await jobs.status_of(earlier)
        return await stored_spec(jobs, earlier, await with_roll_backs(jobs, earlier, found))
    raise ClusterConsoleError(
        f"no node of job {status.id} can be read, and only they know what it ran", "Start it again with `launch`."
    )


async def _confirm_ended(
    pool: SessionPool, record: JobRecord, status: JobStatus, *, dry_run: bool = False
) -> JobStatus:
    """Refuse a job that still runs, and kill what an ended one left: two attempts must never write one checkpoint.

    A `dry_run` only supposes the kill.
    """
    if status.state.is_live:
        raise ClusterConsoleError(
            f"job {record.id} is still {status.state}", f"Stop it first: clusterconsole stop {record.id}"
        )
    if dry_run:
        return replace(status, node_jobs=tuple(replace(node_job, survivors=()) for node_job in status.node_jobs))
    if status.nodes_with_survivors:
        return await end_job(pool, record, Ending.PEER_FAILED, force=True)
    return status


def without_foreign_commands(spec: LaunchSpec, record: JobRecord) -> tuple[LaunchSpec, list[str]]:
    """Drop from a spec that came from a node what would act on this machine, unless this machine was given it."""
    notes = []
    if digest(spec.on_fail) != record.on_fail_digest:
        notes.append("--on-fail is left out: only the machine that was given that command runs it.")
        spec = replace(spec, on_fail=None)
    if alerts_digest(spec.notify, spec.on_event) != record.alerts_digest:
        notes.append("--notify and --on-event are left out: only the machine that was given them passes them on.")
        spec = replace(spec, notify=None, on_event=None)
    return spec, notes


async def next_attempt(
    services: NodeServices,
    record: JobRecord,
    status: JobStatus,
    spec: LaunchSpec,
    *,
    selection: Selection | None = None,
    without: Collection[str] = (),
    changes: SpecChanges = NO_CHANGES,
    on_pull: OnPull | None = pull_silently,
) -> PlannedAttempt:
    """Plan the attempt after `record`. A `selection` of the user's own may change the job's size."""
    if spec.sync and not spec.snapshot:
        # Only the user may name a folder of this machine to send, and this spec came from a node.
        raise ClusterConsoleError(f"the plan of job {record.id} names no snapshot", "Start it again with `launch`.")
    earlier, notes = without_foreign_commands(spec, record)
    spec = changes.applied(earlier)
    if changes.changes_command and spec.command:
        notes.append(f"It now runs: {masked_command(spec.command)}")
    chosen = selection or record.selection
    chosen = replace(chosen, num_nodes=(selection and selection.num_nodes) or len(record.nodes))
    # A node that cannot confirm the end of its ranks gets no new ones.
    out = {*without, *(node_job.node for node_job in status.node_jobs if node_job.error or node_job.survivors)}
    # A spare that an earlier failure names is the last choice.
    named = {earlier.node for earlier in record.failures if not selection}
    hosts = sorted((host for host in chosen.hosts if host.name not in out), key=lambda host: host.name in named)
    usable = replace(chosen, hosts=tuple(hosts))
    left_out = [host.name for host in chosen.hosts if host.name in without]
    attempt = await plan_attempt(
        services, spec, usable, record, same_size=selection is None, left_out=left_out, on_pull=on_pull
    )
    findings = [*_size_findings(attempt, record, chosen, out, selection is None), *_leftover_findings(status)]
    was_in, directory = working_directory(earlier, record.id), working_directory(spec, record.id)
    if directory != was_in:
        findings.append(warning("cwd", f"it now runs in {directory}, and what it has written in {was_in} stays there"))
    if attempt.plan:
        planned_nodes = [node.node for node in attempt.plan.nodes]
        added = [node for node in planned_nodes if node not in record.nodes]
        gone = set(record.nodes) - set(planned_nodes)
        if added and gone:
            notes.append(f"{fold(added)} {'takes' if len(added) == 1 else 'take'} the place of {fold(gone)}.")
    return replace(
        attempt,
        selection=chosen,
        findings=folded([*findings, *attempt.findings]),
        notes=(*attempt.notes, *notes),
    )


def _size_findings(
    attempt: PlannedAttempt, record: JobRecord, chosen: Selection, out: set[str], same_size: bool
) -> list[Finding]:
    usable = [node.name for node in attempt.nodes.values() if node.role in (NodeRole.USED, NodeRole.SPARE)]
    lost = [node for node in record.nodes if node not in usable and (node in out or node in attempt.nodes)]
    if lost and len(usable) < (chosen.num_nodes or 0):
        advice = f"Add nodes to a hostfile and run: clusterconsole relaunch {record.id} -H FILE"
        return [failure("nodes", f"there is no spare for {fold(lost)}", advice, ignorable=False)]
    if attempt.plan and attempt.plan.world_size != record.world_size:
        message = f"the job had {record.world_size} ranks, and would now have {attempt.plan.world_size}"
        advice = "To accept that, choose the nodes yourself with -H or -w."
        return [failure("nodes", message, advice, ignorable=False) if same_size else warning("nodes", message)]
    return []


def _leftover_findings(status: JobStatus) -> list[Finding]:
    findings = []
    for node_job in status.node_jobs:
        if node_job.error:
            message = f"not reached, so the end of its ranks is not confirmed ({node_job.error})"
        elif node_job.survivors:
            message = f"pid {', '.join(map(str, node_job.survivors))} of the last attempt is stuck after SIGKILL"
        else:
            continue
        findings.append(replace(warning("leftovers", message), nodes=(node_job.node,)))
    return findings
