"""Stop and relaunch, as the list of jobs and one job's screen both offer them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from clusterconsole.backends.errors import ClusterConsoleError
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.status import Ending, JobStatus
from clusterconsole.backends.jobs.stop import unconfirmed
from clusterconsole.console.screens.base import ConsoleScreen
from clusterconsole.widgets import units
from clusterconsole.widgets.ink import labelled
from clusterconsole.widgets.preflight import finding_lines, target_rows


def once(screen: ConsoleScreen, what: str, work: Callable[[], Awaitable[object]]) -> None:
    """As `attempt`, but a second key press does not start it again, and leaving the screen does not cut it short."""
    if not any(worker.group == what and not worker.is_finished for worker in screen.workers):
        screen.console_app.attempt(what, work, group=what)


async def stop_job(screen: ConsoleScreen, job_id: str) -> None:
    app = screen.console_app
    job = await screen.backend.call(lambda cluster: cluster.jobs.status(job_id))
    if job.state.ended and not unconfirmed(job):
        app.notify(f"{job.name} has ended already.")
        return
    force = any(part.ending is Ending.STOPPED and not part.state.ended for part in job.parts)
    ranks = units.count(sum(len(part.ranks) for part in job.parts), "rank")
    how = "SIGKILL now. They were asked to end before." if force else "SIGTERM, and SIGKILL after the grace period."
    lines = labelled(
        [("Job", f"{job.name} ({job.id})"), ("Nodes", fold(job.nodes)), ("Ranks", f"{ranks} will get {how}")]
    )
    verb = "Kill" if force else "Stop"
    if not await screen.confirm(f"{verb} {job.name} on {units.count(len(job.nodes), 'node')}?", lines, verb):
        return

    async def stop() -> None:
        ended = await app.backend.call(lambda cluster: cluster.jobs.stop(job_id, force=force))
        if left := unconfirmed(ended):
            app.notify("\n".join(left), title=f"{job.name} may not have ended", severity="error", timeout=60)
        else:
            app.notify(f"{job.name} has ended on every node.")

    # Leaving the screen must not leave the job half stopped.
    app.attempt(f"stop {job.name}", stop)


async def relaunch_job(screen: ConsoleScreen, job_id: str) -> JobStatus | None:
    """None if the user said no."""
    call = screen.backend.call
    job = await call(lambda cluster: cluster.jobs.status(job_id))
    if not job.state.ended:
        raise ClusterConsoleError(f"{job.name} is {job.state}", "Stop it first.")
    blamed = (await call(lambda cluster: cluster.jobs.why(job_id))).blamed_nodes
    preview = await call(lambda cluster: cluster.jobs.relaunch_preview(job_id, exclude_blamed=bool(blamed)))
    if not preview.ready or not preview.plan:
        reasons = "\n".join(" ".join(filter(None, (f"{each.text}.", each.advice))) for each in preview.failures)
        raise ClusterConsoleError(reasons)
    before = set(job.nodes)
    spares = [node.node for node in preview.plan.nodes if node.node not in before]
    lines = labelled(
        [
            ("Exclude", [(fold(blamed), "warn bold"), ", until you include it again"] if blamed else None),
            ("Spare", [(fold(spares), "accent bold")] if spares else None),
            *target_rows(preview.plan),
        ]
    )
    lines += [[], *finding_lines(preview.warnings, advice=False)] if preview.warnings else []
    heading = f"Relaunch {job.name}{' on a spare' * bool(spares)}?"
    if not await screen.confirm(heading, lines, "Relaunch", danger=False):
        return None
    return await call(lambda cluster: cluster.jobs.relaunch(job_id, exclude_blamed=bool(blamed)))
