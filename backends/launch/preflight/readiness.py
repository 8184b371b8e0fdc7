"""Judge what the chosen nodes said of the job's directory, interpreter, script and CPUs, and of logging out."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from clusterconsole.backends.launch.devices.masks import is_scheduled
from clusterconsole.backends.launch.env.expansion import is_reference
from clusterconsole.backends.launch.env.secrets import MASK, masked
from clusterconsole.backends.launch.findings import Finding, failure, on_nodes, warning
from clusterconsole.backends.launch.launchers.command import script_behind
from clusterconsole.backends.launch.planner import cores_to_share, process_count
from clusterconsole.backends.launch.preflight.candidate import Candidate, NodeInspection
from clusterconsole.backends.launch.preflight.inspection import Logind
from clusterconsole.backends.launch.spec.model import LaunchSpec, Mode

_YES = ("yes", "true", "on", "1", "y", "t")
_FIRST_ORDINARY_UID = 1000
_LAUNCHERS = ("torchrun", "deepspeed", "accelerate", "torch.distributed.run", "torch.distributed.launch")
COPY_ADVICE = "--sync sends this directory, and `clusterconsole copy` puts files on every node."


def node_findings(spec: LaunchSpec, node: Candidate) -> Iterator[Finding]:
    """Find what would keep the job from starting or lasting on one node."""
    visit, activation = node.visit, node.visit.inspection.activation
    if activation and activation.error and not visit.is_unprepared:
        yield failure("venv_script", f"the venv script {visit.settings.venv_script} {activation.error}")
    if visit.trial.cwd_error:
        yield failure(
            "cwd", f"the directory {visit.cwd} {visit.trial.cwd_error}", f"Give another with --cwd. {COPY_ADVICE}"
        )
    else:
        yield from _command_findings(spec, visit)
    if visit.trial.log_dir_error:
        yield failure("log_dir", f"cannot write logs to {visit.log_dir}: {visit.trial.log_dir_error}")
    for name, edit in visit.environment.undefined.items():
        # What looks like a name may be the end of a password.
        is_hidden = masked(edit.name, edit.value) != edit.value and not is_reference(edit.value)
        message = (
            f"${MASK if is_hidden else name} is not set on the node, and is left empty in {edit.name} ({edit.origin})"
        )
        yield warning("env", message, "To keep a $ as it is, write \\$.")
    if spec.bind_cores and node.assignment.slots:
        yield from _core_findings(spec, node)
    if logind := visit.inspection.logind:
        own = visit.inspection.environ
        yield from logind_findings(logind, in_session="XDG_SESSION_ID" in own and not is_scheduled(own))


def version_findings(nodes: Sequence[Candidate]) -> Iterator[Finding]:
    """Find where the nodes' Python and PyTorch differ, and name the fewer."""

    def python(node: Candidate) -> str | None:
        return node.visit.trial.python.version if node.visit.trial.python else None

    def torch(node: Candidate) -> str | None:
        return node.visit.trial.python.torch_version if node.visit.trial.python else None

    for version, usual, names in minorities({node.name: python(node) for node in nodes}):
        report = warning if version.rpartition(".")[0] == usual.rpartition(".")[0] else failure
        advice = "Name the same interpreter everywhere with --python."
        yield on_nodes(report("python_version", f"Python is {version}, and {usual} on the other nodes", advice), names)
    for version, usual, names in minorities({node.name: torch(node) for node in nodes}):
        yield on_nodes(warning("torch_version", f"PyTorch is {version}, and {usual} on the other nodes"), names)


def peer_findings(nodes: Sequence[Candidate]) -> Iterator[Finding]:
    """Find where nodes that run the same command differ from each other, and name the fewer."""

    def slots(node: Candidate) -> str | None:
        return str(len(node.assignment.slots)) if node.assignment.slots and not node.obstacles else None

    for count, usual, names in minorities({node.name: slots(node) for node in nodes}):
        advice = "Parallelism that assumes equal nodes will break. --num-gpus takes the same number of each."
        yield on_nodes(warning("uneven", f"slots in use: {count}, and {usual} on the other nodes", advice), names)
    if any(node.facts.gpus for node in nodes):
        without = [node.name for node in nodes if not node.assignment.vendor.name]
        if without:
            yield on_nodes(warning("slots", "no GPU was found here, while other nodes of the job have some"), without)


def nested_launcher_findings(spec: LaunchSpec, nodes: Sequence[Candidate]) -> Iterator[Finding]:
    """Refuse a command that is itself a launcher: each copy would start ranks of its own on every GPU."""
    program, *arguments = spec.command or ("",)
    name = arguments[1] if arguments[:1] == ["-m"] and len(arguments) > 1 else os.path.basename(program)
    if name in _LAUNCHERS and any(process_count(spec, node) > 1 for node in nodes):
        advice = f"Leave {name} out and name your script, or add --mode node to run it once on each node."
        yield failure("launcher", f"{name} starts ranks of its own, and would be started once for each slot", advice)


def logind_findings(logind: Logind, in_session: bool) -> Iterator[Finding]:
    """Warn if logind would kill the job, or delete its shared memory, when the user logs out."""
    settings = logind.settings
    # An empty KillOnlyUsers leaves it to KillUserProcesses, and root is spared unless the list is set.
    only, spared = settings.get("KillOnlyUsers", "").split(), settings.get("KillExcludeUsers", "root").split()
    kills = logind.user in only if only else settings.get("KillUserProcesses", "no").lower() in _YES
    if kills and in_session and logind.user not in spared:
        message = "logind will kill the job when this connection closes (KillUserProcesses)"
        yield warning("logind", message, f"Stay attached, or ask for KillExcludeUsers={logind.user} in logind.conf.")
    elif settings.get("RemoveIPC", "yes").lower() in _YES and logind.uid >= _FIRST_ORDINARY_UID and not logind.lingers:
        message = "logind may delete the job's shared memory when you log out (RemoveIPC)"
        yield warning("logind", message, "Run `clusterconsole exec -- loginctl enable-linger` once.")


def _command_findings(spec: LaunchSpec, visit: NodeInspection) -> Iterator[Finding]:
    trial, python = visit.trial, visit.trial.python
    if trial.python_error:
        advice = "Name the nodes' own with --python, or activate it with --venv-script."
        if spec.image:
            advice = "Give its path in the image with --python, or activate it with --venv-script."
        yield failure("python", f"the interpreter {visit.python} {trial.python_error}", advice)
    where = f"The job runs in {visit.cwd}." + ("" if spec.sync else f" {COPY_ADVICE}")
    if spec.image:
        where += " The container sees only that directory of the node, and what --mount adds."
    if trial.target_error:
        advice = where
        if not spec.runs_python and "/" not in spec.command[0]:
            advice += " If a Python environment has it, name that with --python or --venv-script."
        if not spec.runs_python and not trial.target_is_missing:
            advice = f"Mend the file, or name what runs it, as in `bash {spec.command[0]}`."
        yield failure("script", f"{spec.command[0]} {trial.target_error}", advice)
    if trial.script_error:
        yield failure("script", f"{script_behind(spec.command, spec.module)} {trial.script_error}", where)
    if python and python.has_module is False:
        yield failure("script", f"{visit.python} finds no module {spec.command[0]} from {visit.cwd}")
    if python and spec.mode is Mode.TORCHRUN and not python.has_torch:
        yield failure("torchrun", f"{visit.python} has no PyTorch, so it cannot run torchrun", "See --python.")
    if python and spec.deepspeed and python.has_deepspeed and not trial.has_ninja:
        advice = "Install it in the job's environment."
        yield warning("ninja", "ninja is not on the ranks' PATH, and DeepSpeed builds its extensions with it", advice)


def _core_findings(spec: LaunchSpec, node: Candidate) -> Iterator[Finding]:
    cores, count = cores_to_share(spec, node), process_count(spec, node)
    if absent := sorted(set(cores) - set(node.visit.inspection.cpus)):
        yield failure("cores", f"CPU {absent[0]} of --bind-core-list is not one that the job may use", ignorable=False)
    elif len(cores) < count:
        yield failure("cores", f"{count} ranks need a core each, and there are {len(cores)} to bind them to")
    if node.visit.environment.get("KMP_AFFINITY"):
        yield warning("cores", "KMP_AFFINITY may undo the binding of ranks to cores", "Add --unset KMP_AFFINITY.")


def minorities(by_node: Mapping[str, str | None]) -> Iterator[tuple[str, str, list[str]]]:
    """Give each value but the commonest, with the commonest and the nodes that have it. Empty ones do not count."""
    groups: dict[str, list[str]] = {}
    for name, value in by_node.items():
        if value:
            groups.setdefault(value, []).append(name)
    usual = max(groups, key=lambda value: len(groups[value]), default="")
    return ((value, usual, names) for value, names in groups.items() if value != usual)
