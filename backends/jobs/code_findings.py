"""What preflight says of a job's code and directory over its attempts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.record import JobRecord
from clusterconsole.backends.jobs.sharing import first_sharers, grouped
from clusterconsole.backends.launch.findings import Finding, on_nodes, warning
from clusterconsole.backends.launch.plan import LaunchPlan
from clusterconsole.backends.launch.workspace import working_directory
from clusterconsole.backends.rpc.pool import SessionPool

SCRIPT_CHANGED = "script_changed"


def changed_script_findings(scripts: Mapping[str, Mapping[str, Sequence[str]]], previous: JobRecord) -> list[Finding]:
    """Warn of each script that is not as the attempt before found it on any of its nodes."""
    findings = []
    for path, by_digest in scripts.items():
        known = previous.scripts.get(path)
        changed = [node for digest, nodes in by_digest.items() if known and digest not in known for node in nodes]
        if changed:
            message = f"{path} has changed since attempt {previous.attempt + 1} started, and the new one will run"
            advice = "With `launch --sync`, every attempt runs the same code."
            findings.append(on_nodes(warning(SCRIPT_CHANGED, message, advice), changed))
    return findings


async def unshared_findings(plan: LaunchPlan, voters: Sequence[str], pool: SessionPool) -> list[Finding]:
    """Warn a synced job that may restart on a spare, if that would not see its directory. Spares vote if any answer."""
    if not (plan.spec.sync and plan.spec.max_restarts and plan.spares):
        return []
    directory = working_directory(plan.spec, plan.job_id)
    nodes = dict.fromkeys([*(node.node for node in plan.nodes), *(node for node in voters if node in plan.spares)])
    firsts = await first_sharers(pool, nodes, directory)
    first, *others = grouped(firsts, firsts) or [[]]
    if not others:
        return []
    apart = fold(node for group in others for node in group)
    message = f"{fold(first)} and {apart} do not share {directory}, so a spare would find no checkpoint in it"
    return [warning("unshared", message, "Name a shared folder with --sync-to, or write checkpoints to one.")]
