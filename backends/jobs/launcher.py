"""Preview and start the attempts of jobs."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from clusterconsole.backends.core.errors import ClusterConsoleError, InputError
from clusterconsole.backends.core.tasks import uninterrupted
from clusterconsole.backends.diagnosis.verdict import CauseClass
from clusterconsole.backends.hosts.host import Host, Selection
from clusterconsole.backends.hosts.names import quoted
from clusterconsole.backends.jobs.claims import Claim, StartCancelled
from clusterconsole.backends.jobs.code_findings import changed_script_findings, unshared_findings
from clusterconsole.backends.jobs.index import JobIndex
from clusterconsole.backends.jobs.planned import PlannedAttempt, PreflightInputs
from clusterconsole.backends.jobs.record import JobRecord, Placement, alerts_digest, digest, new_job_id
from clusterconsole.backends.jobs.start import Start
from clusterconsole.backends.jobs.store import LocalJobStore
from clusterconsole.backends.jobs.voters import choose_voters, voter_findings
from clusterconsole.backends.launch.describe import command_text
from clusterconsole.backends.launch.findings import folded
from clusterconsole.backends.launch.plan import LaunchPlan
from clusterconsole.backends.launch.preview import OnPull, pull_silently
from clusterconsole.backends.launch.spec.model import RESTART_ANY, RESTART_AUTO, RESTART_UNKNOWN, LaunchSpec
from clusterconsole.backends.launch.workspace import working_directory
from clusterconsole.backends.services import NodeServices
from clusterconsole.backends.settings import MIB
from clusterconsole.backends.transport.target import NodeError

Unwanted = Callable[[], Awaitable[bool]]


async def plan_attempt(
    services: NodeServices,
    spec: LaunchSpec,
    selection: Selection,
    previous: JobRecord | None = None,
    *,
    same_size: bool = False,
    left_out: Sequence[str] = (),
    job_id: str | None = None,
    prepared: Collection[str] = (),
    on_pull: OnPull | None = pull_silently,
) -> PlannedAttempt:
    """Run preflight for a job's first attempt, or for the one after `previous`, whose nodes are then preferred.

    The nodes in `left_out` are not in `selection` and get no ranks, but may vote. On the `prepared` ones, --sync and
    --setup have run for the job of `job_id`. With None for `on_pull`, a missing image is not pulled.
    """
    from clusterconsole.backends.launch.preflight.run import prepare_launch

    if spec.restart_on and not previous:
        await asyncio.to_thread(_refuse_unknown_causes, spec.restart_on)
    job_id = previous.id if previous else job_id or new_job_id()
    preview = await prepare_launch(
        spec,
        selection,
        await services.exclusions.in_force(),
        services.pool,
        services.health.survey,
        job_id=job_id,
        prepared=prepared,
        attempt=previous.attempt + 1 if previous else 0,
        prefer=previous.nodes if previous else (),
        rank_counts=[placement.rank_count for placement in previous.placements] if previous and same_size else (),
        on_pull=on_pull,
    )
    if spec.wait and previous and not preview.ready:
        note = "--wait holds only for a new job, so a relaunch does not wait."
        preview = dataclasses.replace(preview, notes=(*preview.notes, note))
    voters = await choose_voters(preview, services.pool, left_out) if preview.ready else ()
    findings = [*preview.findings, *voter_findings(preview, voters)]
    if preview.ready and preview.plan:
        findings += changed_script_findings(preview.script_digests, previous) if previous else []
        findings += [] if prepared else await unshared_findings(preview.plan, voters, services.pool)
    preview = dataclasses.replace(preview, findings=folded(findings))
    return PlannedAttempt(
        **{field.name: getattr(preview, field.name) for field in dataclasses.fields(preview)},
        selection=selection,
        transport=services.pool.options,
        exclusions_path=services.exclusions_path,
        previous=previous,
        voters=voters,
        unprepared=PreflightInputs(selection, same_size, tuple(left_out)) if spec.needs_preparation else None,
        scripts={path: tuple(by_digest) for path, by_digest in preview.script_digests.items()},
    )


def _refuse_unknown_causes(restart_on: Sequence[str]) -> None:
    """A misspelt cause would show only at night, as a restart that did not come."""
    from clusterconsole.backends.diagnosis.signatures import load_signatures

    signatures, _ = load_signatures()
    words = (RESTART_AUTO, RESTART_ANY, RESTART_UNKNOWN, *map(str, CauseClass))
    for name in restart_on:
        if name in words:
            continue
        try:
            signatures[name]
        except KeyError:
            advice = f"Give {', '.join(words)}, or a cause as `why` names it."
            raise InputError(f"--restart-on: there is no cause or class {quoted(name)}", advice) from None


async def start_attempt(
    planned: PlannedAttempt,
    services: NodeServices,
    index: JobIndex,
    store: LocalJobStore,
    claim: Claim | None,
    unwanted: Unwanted | None,
) -> JobRecord:
    """Start the ranks of a plan. `unwanted` is asked at the last moment before they start.

    Every attempt but the first needs a `claim` on the one before it.
    """
    if not planned.ready or not planned.plan:
        raise planned.refusal()
    assert not planned.wait
    if planned.awaits_image:
        raise ClusterConsoleError("this plan was made without pulling its image, so it cannot be started")
    if claim:
        await claim.open()
    record = _record(planned, planned.plan, claim.ballot if claim else ())
    # A node that has gone since preflight fails the start below, with the right words.
    with contextlib.suppress(NodeError):
        record = dataclasses.replace(record, owner=(await services.pool.session(record.nodes[0])).hello.user)
    start = Start(services.pool, planned.plan, record, services.settings.log_limit_mib * MIB)
    await start.prepare()
    try:
        if unwanted and await unwanted():
            raise StartCancelled("the job was stopped before any rank started")
    except BaseException:
        await start.roll_back()
        raise
    # Half of a commit would leave ranks waiting for peers that never come.
    await uninterrupted(_commit(start, record, claim, index, store))
    return record


async def _commit(start: Start, record: JobRecord, claim: Claim | None, index: JobIndex, store: LocalJobStore) -> None:
    try:
        if claim:
            await claim.choose(record)
    except ClusterConsoleError:
        await start.roll_back()
        raise
    index.remember(record)
    # A full disk here must not stop the job: the nodes' copies lead to it as well.
    with contextlib.suppress(ClusterConsoleError):
        await asyncio.to_thread(store.keep_record, record)
    if claim:
        await asyncio.gather(claim.announce(record), start.commit())
    else:
        await start.commit()


def _record(attempt: PlannedAttempt, plan: LaunchPlan, ballot: tuple[int, ...]) -> JobRecord:
    spec, now = plan.spec, time.time()
    return JobRecord(
        plan.job_id,
        spec.name or spec.default_name,
        plan.attempt,
        attempt.previous.created_at if attempt.previous else now,
        now,
        command_text(spec),
        tuple(Placement(node.node, node.ranks[0].rank, len(node.ranks)) for node in plan.nodes),
        attempt.selection,
        attempt.transport,
        attempt.exclusions_path,
        spec.hang_timeout_s,
        spec.max_restarts,
        digest(spec.on_fail),
        restart_on=spec.restart_on,
        restarts=attempt.restarts,
        failures=attempt.earlier_failures,
        voters=attempt.voters,
        deciders=tuple(node.node for node in plan.nodes if node.role and node.role.decides),
        ballot=ballot,
        controllers=_controller_hosts(attempt),
        alerts_digest=alerts_digest(spec.notify, spec.on_event),
        synced_to=working_directory(spec, plan.job_id) if spec.sync else None,
        scripts=attempt.scripts,
    )


def _controller_hosts(attempt: PlannedAttempt) -> tuple[Host, ...] | None:
    if attempt.controllers is not None:
        return tuple(controller.host for controller in attempt.controllers)
    # Only a controller's restart carries failures over.
    return attempt.previous.controllers if attempt.previous and attempt.earlier_failures else None
