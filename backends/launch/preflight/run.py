"""From a spec to a checked plan. All nodes are asked at once: four requests each, and two more of the master."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from clusterconsole.backends.health.result import CheckStatus, Survey
from clusterconsole.backends.hosts.host import Exclusion, Selection
from clusterconsole.backends.hosts.names import is_loopback
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.launch.devices.masks import MASK_NAMES
from clusterconsole.backends.launch.env.arguments import with_expanded_arguments
from clusterconsole.backends.launch.env.layers import why_dropped
from clusterconsole.backends.launch.findings import (
    COMMAND_STEPS,
    MAX_SHOWN_OF_A_KIND,
    NODES,
    Finding,
    by_kind,
    failure,
    folded,
    on_nodes,
    warning,
)
from clusterconsole.backends.launch.launchers import filling
from clusterconsole.backends.launch.planner import Planner
from clusterconsole.backends.launch.preflight import roles
from clusterconsole.backends.launch.preflight.candidate import Candidate, ResolvedSpec, about
from clusterconsole.backends.launch.preflight.container import STEPS as CONTAINER_STEPS
from clusterconsole.backends.launch.preflight.container import image_findings, option_findings
from clusterconsole.backends.launch.preflight.fabric import fabric_findings
from clusterconsole.backends.launch.preflight.master import ADDRESS, PORT, prove_master
from clusterconsole.backends.launch.preflight.readiness import (
    nested_launcher_findings,
    node_findings,
    peer_findings,
    version_findings,
)
from clusterconsole.backends.launch.preflight.scripts import Digests, by_script, read_scripts, script_findings
from clusterconsole.backends.launch.preflight.select import NodeSelector
from clusterconsole.backends.launch.preflight.wrappers import wrapper_findings
from clusterconsole.backends.launch.preview import OnPull, Preview
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.backends.rpc.pool import SessionPool

# What is said when none of the steps found anything.
_ALL_WELL = {
    COMMAND_STEPS: "the directory and the command are on every node",
    (ADDRESS, PORT): "the master's port is free, and every node reaches it",
    ("slots", "gpu_busy", "visibility"): "the slots fit the devices, and those are idle",
}


async def prepare_launch(
    spec: LaunchSpec,
    selection: Selection,
    exclusions: Sequence[Exclusion],
    pool: SessionPool,
    survey: Survey,
    *,
    job_id: str,
    attempt: int = 0,
    prefer: Sequence[str] = (),
    rank_counts: Sequence[int] = (),
    prepared: Collection[str] = (),
    on_pull: OnPull | None = None,
) -> Preview:
    """Choose and check the nodes, and plan the launch. It starts no rank, and only with `on_pull` pulls an image.

    `prefer` has the nodes of the last attempt, which keep their places. With their `rank_counts`, each place also keeps
    its size, whichever node fills it. Only on the `prepared` nodes have --sync and --setup run.
    """
    selection = roles.sized_for_roles(spec, selection)
    resolved = ResolvedSpec(spec, selection, exclusions, job_id, prepared)
    choice = NodeSelector(
        resolved, pool, survey, prefer, rank_counts if filling.counts_ranks(spec, rank_counts) else (), on_pull
    )
    await choice.make()
    nodes = [choice.candidates[name] for name in choice.chosen if name in choice.candidates]
    roles.assign_roles(spec, choice.chosen, nodes)
    misfits = list(roles.count_findings(spec, choice.wanted))
    command = filling.launcher_to_fill(spec, nodes)
    if own := command and filling.own_launch(spec, command):
        preview = await prepare_launch(
            own[0],
            selection,
            exclusions,
            pool,
            survey,
            job_id=job_id,
            attempt=attempt,
            prefer=prefer,
            prepared=prepared,
            on_pull=on_pull,
        )
        return replace(preview, notes=(own[1], *preview.notes))
    filled = await filling.work_out(command, nodes, pool) if command else None
    # The job keeps the spec as it was given, so that a restart fills the command in anew.
    running = replace(spec, mode=filled.mode) if filled else spec
    findings = [*_choice_findings(choice, selection), *misfits, *_spec_findings(resolved, nodes)]
    notes = [*_choice_notes(choice), *roles.role_notes(nodes), *_folded_notes(nodes), *_dropped_note(spec)]
    if any(pool.capabilities(node.name).ends_with_allocation for node in nodes):
        notes.append("This job runs in Slurm steps, and ends with its allocation.")

    master = plan = None
    scripts: Digests = {}
    if nodes and len(nodes) == choice.wanted and not misfits:
        proof = prove_master(spec, nodes, pool, afresh=attempt > 0 or bool(prefer))
        master, scripts = await asyncio.gather(proof, read_scripts(spec, nodes, pool))
        findings += master.findings
        notes += master.notes
        findings += await wrapper_findings(pool, [node.name for node in nodes])
    has_peers = len(nodes) > 1 and not (master and is_loopback(master.address))
    for node in nodes:
        fabric = fabric_findings(node.visit.environment, node.visit.inspection.interfaces, node.facts, has_peers)
        own_findings = (*node_findings(running.of_role(node.role), node), *fabric)
        findings += [*node.findings, *(on_nodes(found, [node.name]) for found in own_findings)]
    findings += [*version_findings(nodes), *option_findings(spec)]
    if spec.image:
        findings += image_findings(spec.image, {node.name: node.visit.container for node in nodes})
    for role_spec, peers in roles.by_role(spec, nodes):
        findings += [*peer_findings(peers), *filling.node_mode_findings(role_spec, peers)]
        findings += script_findings(role_spec, peers, scripts)
        findings += filled.findings if filled else nested_launcher_findings(role_spec, peers)
    if master and spec.commands and all(node.assignment.slots for node in nodes):
        plan = Planner(running, job_id, attempt, master.address, master.port).plan(nodes, choice.spares)
        if spec.expand_args:
            plan, unexpanded = with_expanded_arguments(plan, [node.visit.environment for node in nodes])
            findings += unexpanded
        if filled and not filled.findings:
            notes.append(filled.note(plan, nodes))
            plan = filled.applied(plan, nodes)
        plan = replace(plan, spec=spec)
        findings += list(_passes(findings, spec, nodes))
    all_findings = folded(about(None, found, spec) for found in findings)
    return Preview(spec, plan, all_findings, tuple(notes), choice.previews(), script_digests=by_script(scripts))


def _choice_findings(choice: NodeSelector, selection: Selection) -> Iterator[Finding]:
    usable = [name for name in choice.chosen if name not in choice.obstacles]
    if not choice.wanted:
        yield failure(NODES, "every node is excluded", "See `clusterconsole exclusions`.", ignorable=False)
    elif selection.num_nodes and len(usable) < choice.wanted:
        message = f"{choice.wanted} nodes are asked for, and only {len(usable)} can be used"
        yield failure(NODES, message, ignorable=len(choice.chosen) == choice.wanted)
    chosen = set(choice.chosen)
    if len(usable) < choice.wanted:
        for name, obstacles in choice.obstacles.items():
            if name not in chosen or name not in choice.candidates:
                yield from obstacles


def _spec_findings(resolved: ResolvedSpec, nodes: Sequence[Candidate]) -> Iterator[Finding]:
    if not resolved.spec.commands:
        yield failure("script", "there is no command to run", ignorable=False)
    names = {host.name for host in resolved.selection.hosts}
    strangers = [nodes for nodes, members in resolved.members.items() if not members]
    for nodeset in sorted([*strangers, *(resolved.spec.devices.keys() - names)]):
        yield warning(NODES, f"the settings for {nodeset} apply to none of the selected nodes")
    if any(edit.scheduler_host and edit.name in MASK_NAMES for edit in resolved.spec.env):
        unguarded = [n.name for n in nodes if n.facts.gpus and not n.visit.masks.granted and not n.facts.confined]
        if unguarded:
            message = "which GPUs the scheduler gave you here is not known, so the slots count over all of them"
            yield on_nodes(
                warning("visibility", message, "With --transport srun each node has its own mask."), unguarded
            )


def _choice_notes(choice: NodeSelector) -> Iterator[str]:
    for reason, names in _by_text(choice.excluded.items()).items():
        yield f"Excluded: {fold(names)} ({reason})"
    if not any(name in choice.obstacles for name in choice.chosen):
        for found in by_kind(folded(found for name in choice.skipped for found in choice.obstacles[name])):
            yield from (f"Skipped: {fold(one.nodes)} ({one.message})" for one in found[:MAX_SHOWN_OF_A_KIND])
            if rest := [name for one in found[MAX_SHOWN_OF_A_KIND:] for name in one.nodes]:
                yield f"Skipped: {fold(rest)} (likewise)"


def _folded_notes(nodes: Sequence[Candidate]) -> Iterator[str]:
    for note, names in _by_text((node.name, note) for node in nodes for note in node.assignment.notes).items():
        yield f"{fold(names)}: {note}"


def _dropped_note(spec: LaunchSpec) -> Iterator[str]:
    reasons = dict.fromkeys((edit.name, why_dropped(edit)) for edit in spec.env)
    dropped = _by_text((name, reason) for name, reason in reasons if reason)
    if dropped:
        yield "Dropped from the environment: " + "; ".join(
            f"{', '.join(names)} ({why})" for why, names in dropped.items()
        )


def _passes(findings: Sequence[Finding], spec: LaunchSpec, nodes: Sequence[Candidate]) -> Iterator[Finding]:
    troubled = {finding.id for finding in findings}
    if any(node.visit.is_unprepared or (spec.image and not node.visit.container) for node in nodes):
        # The command has not been tried.
        troubled.add("script")
    if spec.image and troubled.isdisjoint((*CONTAINER_STEPS, "unreachable")):
        yield Finding(CONTAINER_STEPS[0], CheckStatus.PASS, "every node has the same image, and can run it")
    for steps, message in _ALL_WELL.items():
        if troubled.isdisjoint((*steps, "unreachable")):
            yield Finding(steps[0], CheckStatus.PASS, message)


def _by_text(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, text in pairs:
        groups.setdefault(text, []).append(name)
    return groups
