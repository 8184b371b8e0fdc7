"""Look at one node as its ranks would find it, and say whether it can be used."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from clusterconsole.backends.agent import protocol
from clusterconsole.backends.agent.environ import expand_home
from clusterconsole.backends.core.codec import decode_complete
from clusterconsole.backends.health.result import CheckStatus, NodeHealth
from clusterconsole.backends.hosts.exclusions import by_node, respelt
from clusterconsole.backends.hosts.host import Exclusion, Host, Selection
from clusterconsole.backends.hosts.names import HostIndex
from clusterconsole.backends.hosts.nodeset import expand
from clusterconsole.backends.launch.devices.assign import SLOTS, DeviceAssignment, DeviceRequest
from clusterconsole.backends.launch.devices.masks import MASK_NAMES, Masks, is_scheduled
from clusterconsole.backends.launch.devices.vendors import STEP as VISIBILITY
from clusterconsole.backends.launch.devices.vendors import VENDORS, vendor_of
from clusterconsole.backends.launch.env.layers import LAUNCHER, LAUNCHER_NAMES, Environment
from clusterconsole.backends.launch.findings import Finding, failure
from clusterconsole.backends.launch.launchers.command import script_behind
from clusterconsole.backends.launch.preflight.container import NodeContainer, open_container
from clusterconsole.backends.launch.preflight.inspection import Activation, CommandTrial, Inspection
from clusterconsole.backends.launch.preflight.synced_paths import (
    in_working_directory,
    lead_path_with_copies,
    redirect_python_path,
)
from clusterconsole.backends.launch.preview import OnPull
from clusterconsole.backends.launch.spec.model import EnvAction, EnvEdit, LaunchSpec, Mode, NodeOverride, Role
from clusterconsole.backends.launch.workspace import synced_name
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.backends.rpc.session import NodeSession

UNREACHABLE = "unreachable"
# Longer than the agent's own limits on a venv script and an interpreter, so that it is the one to say which hung.
CALL_TIMEOUT_S = 70.0

_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")


class ResolvedSpec:
    """The spec and the stored exclusions, sorted by node once, so that each node costs the same however many."""

    def __init__(
        self,
        spec: LaunchSpec,
        selection: Selection,
        exclusions: Sequence[Exclusion],
        job_id: str,
        prepared: Collection[str] = (),
    ) -> None:
        self.prepared = prepared
        self.spec = spec
        self.job_id = job_id
        self.selection = selection
        self._index = HostIndex(selection.hosts)
        self.exclusions = by_node(respelt(exclusions, self._index))
        nodesets = {edit.nodes for edit in spec.env if edit.nodes} | {override.nodes for override in spec.overrides}
        self.members = {nodes: self._named(expand(nodes)) for nodes in nodesets}
        self._scheduled = {
            edit.scheduler_host: self._named([edit.scheduler_host]) for edit in spec.env if edit.scheduler_host
        }

    def settings(self, node: str) -> NodeOverride:
        """Merge the overrides that name the node. `python` is None where the spec's own applies."""
        found = NodeOverride(node, None, self.spec.venv_script, self.spec.vendor)
        for override in self.spec.overrides:
            if node in self.members[override.nodes]:
                found = NodeOverride(
                    node,
                    override.python or found.python,
                    override.venv_script or found.venv_script,
                    override.vendor or found.vendor,
                )
        return found

    def applies(self, edit: EnvEdit, host: Host, hostname: str) -> bool:
        """Say whether an edit of the environment is meant for this node."""
        if not edit.scheduler_host:
            return edit.nodes is None or host.name in self.members[edit.nodes]
        if named := self._scheduled[edit.scheduler_host]:
            return host.name in named
        return _short(hostname) == _short(edit.scheduler_host)

    def _named(self, names: Sequence[str]) -> frozenset[str]:
        return frozenset(host.name for name in names for host in self._index.find(name))


@dataclass(slots=True)
class NodeInspection:
    """A node that answered."""

    host: Host
    inspection: Inspection
    environment: Environment
    masks: Masks
    settings: NodeOverride
    cwd: str
    python: str
    log_dir: str | None
    trial: CommandTrial
    hostname: str
    # Its own end of our connection, if SSH made it.
    ssh_address: str | None = None
    # One for each of the job's roles. `trial` becomes that of the role which the node gets.
    role_trials: Sequence[CommandTrial] = ()
    # --sync or --setup is yet to run there, so the trial has left out what those may bring.
    is_unprepared: bool = False
    # For a script that was named by its path on the launching machine, its path in the working directory.
    synced_scripts: Mapping[str, str] = field(default_factory=dict)
    # None also where the job's image is yet to be pulled. The trial is then empty.
    container: NodeContainer | None = None


@dataclass(slots=True)
class Candidate:
    visit: NodeInspection
    facts: NodeFacts
    assignment: DeviceAssignment
    # Of its health and its devices.
    findings: list[Finding] = field(default_factory=list)
    role: Role | None = None

    @property
    def name(self) -> str:
        return self.visit.host.name

    @property
    def obstacles(self) -> list[Finding]:
        """Why a spare should take its place. A wrong mask is the launch's fault, and no spare would mend it."""
        return [found for found in self.findings if found.status is CheckStatus.FAIL and found.id != VISIBILITY]


async def visit(
    session: NodeSession, host: Host, resolved: ResolvedSpec, by_ssh: bool, on_pull: OnPull | None = None
) -> NodeInspection:
    """Inspect a node in two round trips: its own environment, and then a trial in the ranks' environment.

    With an image, the ranks' environment is found inside it, or `NoContainer` is raised.
    """
    spec, settings = resolved.spec, resolved.settings(host.name)
    is_unprepared = spec.needs_preparation and host.name not in resolved.prepared
    scripts: dict[str, str] = {}
    if spec.sync:
        spec, settings, scripts = await in_working_directory(session, spec, settings, resolved.job_id)
    answer = await session.inspect_node(
        spec.cwd, None if spec.image else settings.venv_script, with_cores=spec.bind_cores, timeout_s=CALL_TIMEOUT_S
    )
    inspection = decode_complete(Inspection, answer)
    own, cwd = inspection.environ, expand_home(spec.cwd, inspection.environ)
    container = await open_container(session, spec, cwd, own, on_pull) if spec.image else None
    if container and settings.venv_script:
        script = expand_home(settings.venv_script, own)
        answer = await container.inside.inspect_node(cwd, script, with_cores=False, timeout_s=CALL_TIMEOUT_S)
        inspection = dataclasses.replace(inspection, activation=decode_complete(Inspection, answer).activation)
    python = expand_home(settings.python or _python(spec, inspection.activation), own)
    log_dir = spec.log_dir and expand_home(spec.log_dir, inspection.environ)

    in_job = is_scheduled(own) or "SLURM_JOB_ID" in own
    granted = {name: own[name] for name in MASK_NAMES & own.keys()} if in_job else {}
    edits = [edit for edit in spec.env if resolved.applies(edit, host, session.hello.hostname)]
    edits = [edit for edit in edits if not (edit.scheduler_host and edit.name in granted)]
    granted.update({edit.name: edit.value for edit in edits if edit.scheduler_host})
    environment = _layered(container.environ if container else own, inspection.activation, settings, edits, python, cwd)
    if spec.deepspeed:
        environment.apply(EnvEdit("PYTHONPATH", EnvAction.PREPEND, cwd, LAUNCHER))

    if spec.sync:
        redirect_python_path(environment, resolved.spec, cwd)
        if is_unprepared and spec.setup:
            lead_path_with_copies(environment, resolved.spec, cwd)
    awaits_python = is_unprepared and bool(spec.setup or synced_name(resolved.spec, settings.venv_script))

    async def try_command(spec: LaunchSpec) -> CommandTrial:
        target = spec.command[0] if spec.command else ""
        if spec.image and not container:
            return CommandTrial()
        tried = await (container.inside if container else session).try_command(
            cwd="/" if is_unprepared and spec.sync else cwd,
            env=environment.changes(),
            unset=environment.removals(),
            python=python if (spec.runs_python or spec.mode is Mode.TORCHRUN) and not awaits_python else None,
            kind="nothing" if is_unprepared else _target_kind(spec),
            target=scripts.get(target, target),
            script=None if is_unprepared else script_behind(spec.command, spec.module),
            log_dir=None if container else log_dir,
            timeout_s=CALL_TIMEOUT_S,
        )
        trial = decode_complete(CommandTrial, tried)
        if container and log_dir:
            return dataclasses.replace(trial, log_dir_error=await _log_dir_error(session, log_dir))
        return trial

    role_trials = [await try_command(spec.of_role(role)) for role in spec.roles]
    trial = role_trials[0] if role_trials else await try_command(spec)
    address = session.hello.ssh_address if by_ssh else None
    masks, hostname = Masks(environment, granted), session.hello.hostname
    seen = NodeInspection(
        host, inspection, environment, masks, settings, cwd, python, log_dir, trial, hostname, address, role_trials
    )
    seen.is_unprepared, seen.synced_scripts, seen.container = is_unprepared, scripts, container
    return seen


def _python(spec: LaunchSpec, activation: Activation | None) -> str:
    if not spec.python_is_default:
        return spec.python
    return (activation and activation.python) or ("python3" if spec.image else spec.python)


async def _log_dir_error(session: NodeSession, log_dir: str) -> str | None:
    """The supervisor writes there, from outside the container."""
    tried = await session.try_command(
        cwd="/",
        env={},
        unset=(),
        python=None,
        kind="nothing",
        target="",
        script=None,
        log_dir=log_dir,
        timeout_s=CALL_TIMEOUT_S,
    )
    return decode_complete(CommandTrial, tried).log_dir_error


def _target_kind(spec: LaunchSpec) -> protocol.TargetKind:
    if not spec.command:
        return "nothing"
    if spec.module:
        return "module"
    return "script" if spec.runs_python else "program"


def assess(seen: NodeInspection, health: NodeHealth, facts: NodeFacts, resolved: ResolvedSpec) -> Candidate:
    """Assign the node's devices, and find what in them or in its health speaks against using it."""
    name, spec = seen.host.name, resolved.spec
    # A GPU whose driver does not answer is still on the bus.
    on_bus = next((device.kind for device in facts.pci or () if device.kind in VENDORS), None)
    named = seen.settings.vendor or (on_bus if facts.gpu_error and not facts.gpus else None)
    vendor = vendor_of(named, facts.gpus, seen.masks, seen.inspection.amd_order)
    exclusions = resolved.exclusions.get(name, ())
    # What a rival has prepared of this same job gives way to our claim, or else ours to theirs.
    jobs = tuple(job for job in seen.inspection.jobs if job.job != resolved.job_id)
    request = DeviceRequest(
        seen.host, spec.devices.get(name), resolved.selection.num_gpus, exclusions, jobs, health.failed, spec.wait
    )
    assignment = DeviceAssignment(vendor, request)
    findings = [*_health_findings(health, assignment), *assignment.findings]
    if facts.gpu_error and not facts.gpus and not seen.settings.vendor:
        advice = "`clusterconsole check` says more."
        findings.append(failure(SLOTS, f"the GPUs could not be listed: {facts.gpu_error}", advice))
    return Candidate(seen, facts, assignment, [about(name, finding, spec) for finding in findings])


def about(node: str | None, finding: Finding, spec: LaunchSpec) -> Finding:
    """Tie the finding to the node, and make it only a warning if the user said to ignore it."""
    nodes = (node,) if node else finding.nodes
    if finding.status is CheckStatus.FAIL and finding.ignorable and spec.ignores(finding.id):
        return Finding(finding.id, CheckStatus.WARN, f"{finding.message} (ignored)", nodes=nodes)
    return dataclasses.replace(finding, nodes=nodes)


def _health_findings(health: NodeHealth, assignment: DeviceAssignment) -> Iterator[Finding]:
    for check in health.checks:
        if check.status is CheckStatus.FAIL and check.gpus and all(map(assignment.is_set_aside, check.gpus)):
            yield Finding(check.id, CheckStatus.WARN, f"{check.summary} (left out of this job)")
        elif check.status not in (CheckStatus.PASS, CheckStatus.SKIPPED):
            yield Finding(check.id, check.status, check.summary, check.advice)


def _layered(
    own: Mapping[str, str],
    activation: Activation | None,
    settings: NodeOverride,
    edits: Sequence[EnvEdit],
    python: str,
    cwd: str,
) -> Environment:
    environment = Environment(own)
    if activation:
        for name, value in activation.changed.items():
            environment.set(name, value, str(settings.venv_script))
        for name in activation.removed:
            environment.unset(name, str(settings.venv_script))
    environment.set("PWD", cwd)
    # A launch from inside another job inherits these, and TORCHELASTIC_USE_AGENT_STORE alone makes ranks hang.
    for name in sorted(LAUNCHER_NAMES):
        environment.unset(name)
    # First, so that what the user prepends comes before it; and again if the user's PATH has lost it.
    _put_on_path(environment, os.path.dirname(python), in_front=os.path.dirname(python) not in _SYSTEM_FOLDERS)
    for edit in edits:
        environment.apply(edit)
    _put_on_path(environment, os.path.dirname(python), in_front=False)
    return environment


def _put_on_path(environment: Environment, folder: str, in_front: bool) -> None:
    entries = (environment.get("PATH") or "").split(":")
    if folder and folder not in (entries[:1] if in_front else entries):
        environment.apply(EnvEdit("PATH", EnvAction.PREPEND, folder, LAUNCHER))


def _short(hostname: str) -> str:
    return hostname.lower().partition(".")[0]
