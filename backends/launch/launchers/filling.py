"""Fill in the ranks, counts and address of a command that is a launcher, unless it works as it stands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clusterconsole.backends.core.text import counted
from clusterconsole.backends.launch.findings import Finding, failure, on_nodes, warning
from clusterconsole.backends.launch.launchers import accelerate, deepspeed
from clusterconsole.backends.launch.launchers.command import (
    DEEPSPEED,
    PLACEMENT,
    TORCHRUN,
    LauncherCommand,
    read_command,
)
from clusterconsole.backends.launch.plan import LaunchPlan, NodePlan
from clusterconsole.backends.launch.preflight.candidate import Candidate
from clusterconsole.backends.launch.spec.model import LaunchSpec, Mode
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.transport.target import NodeError

STEP = "launcher"
_CHOICE = "The nodes and their slots decide: see -H, --num-nodes and --num-gpus."


@dataclass(frozen=True, slots=True)
class Filling:
    """How a launcher's command is run on the chosen nodes."""

    command: LauncherCommand
    # NODE if it starts its node's ranks itself.
    mode: Mode
    slots: int
    # Accelerate's config file, and what it needs beside the counts and the address.
    config: Mapping[str, Any] = field(default_factory=dict)
    extra: Mapping[str, object] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    def applied(self, plan: LaunchPlan, nodes: Sequence[Candidate]) -> LaunchPlan:
        """Give the plan with each node's own options in its command."""
        filled = []
        for node, candidate in zip(plan.nodes, nodes, strict=True):
            placement = self._placement(plan, node, len(candidate.assignment.slots))
            ranks = [dataclasses.replace(rank, argv=_placed(rank.argv, plan.spec, placement)) for rank in node.ranks]
            filled.append(dataclasses.replace(node, ranks=tuple(ranks)))
        return dataclasses.replace(plan, nodes=tuple(filled))

    def note(self, plan: LaunchPlan, nodes: Sequence[Candidate]) -> str:
        """Say what was filled in, and what of the user's own that overrides."""
        placement = self._placement(plan, plan.nodes[-1], len(nodes[-1].assignment.slots))
        overridden = self.command.overridden(placement)
        for name, value in placement.items():
            if name not in self.command.values and self.config.get(name) not in (None, value) and value is not None:
                overridden.append(f"{name}: {self.config[name]} of its config file")
        size = f"{counted(self.slots, 'rank')} on {counted(len(nodes), 'node')}"
        said = f"Filled in the counts, ranks and address for {self.command.launcher}: {size}."
        if self.mode is Mode.NODE:
            said += " Each node's launcher has one log, and is listed as one rank."
        return _note(said, overridden)

    def _placement(self, plan: LaunchPlan, node: NodePlan, slots: int) -> dict[str, object]:
        if self.command.launcher == TORCHRUN:
            return {
                "nnodes": len(plan.nodes),
                "nproc_per_node": slots,
                "node_rank": node.node_rank,
                "master_addr": plan.master_addr,
                "master_port": plan.master_port,
            }
        return {
            "num_machines": len(plan.nodes),
            "num_processes": self.slots,
            "machine_rank": node.node_rank,
            "main_process_ip": plan.master_addr,
            "main_process_port": plan.master_port,
            **self.extra,
        }


def counts_ranks(spec: LaunchSpec, process_counts: Sequence[int]) -> bool:
    """Say whether an earlier attempt's processes were its ranks, and not one launcher on each node."""
    is_launcher = spec.mode is Mode.RANKS and read_command(spec.command, spec.module) is not None
    return spec.mode is not Mode.NODE and not (is_launcher and set(process_counts) == {1})


def launcher_to_fill(spec: LaunchSpec, nodes: Sequence[Candidate]) -> LauncherCommand | None:
    """Give the command if it is a launcher, and would not work on these nodes as it stands."""
    if not nodes or spec.mode is not Mode.RANKS or spec.local_rank_argument or spec.deepspeed:
        return None
    command = read_command(spec.command, spec.module)
    if not command or any(len(node.assignment.slots) > 1 for node in nodes):
        return command
    return None if len(nodes) == 1 or _places_itself(spec, command, nodes) else command


def own_launch(spec: LaunchSpec, command: LauncherCommand) -> tuple[LaunchSpec, str] | None:
    """Give the spec that takes the place of a `deepspeed` command line, and the note that says so."""
    if command.launcher != DEEPSPEED or deepspeed.other_options(command):
        return None
    said = "The ranks are started as deepspeed would start them, with its variables."
    return deepspeed.as_own_launch(spec, command), _note(said, command.overridden({}))


async def work_out(command: LauncherCommand, nodes: Sequence[Candidate], pool: SessionPool) -> Filling:
    """Decide how the launcher runs. What speaks against it is in the result's findings."""
    filling = Filling(command, Mode.NODE, sum(len(node.assignment.slots) for node in nodes))
    if command.launcher == TORCHRUN:
        return filling
    if command.launcher == DEEPSPEED:
        message = f"deepspeed's {', '.join(deepspeed.other_options(command))} cannot be used under `launch`"
        return _refused(filling, message, "Write `clusterconsole deepspeed ...`, without `launch`.")
    try:
        config = await accelerate.read_config(command, nodes[0], pool)
    except NodeError as error:
        return dataclasses.replace(filling, findings=(on_nodes(failure(STEP, error.reason), [error.node]),))
    return _for_accelerate(dataclasses.replace(filling, config=config), config, nodes)


def node_mode_findings(spec: LaunchSpec, nodes: Sequence[Candidate]) -> Iterator[Finding]:
    """Warn of a launcher that --mode node runs as it stands, and that cannot learn its node's rank."""
    command = read_command(spec.command, spec.module) if spec.mode is Mode.NODE and len(nodes) > 1 else None
    if command and command.launcher != TORCHRUN and not spec.expand_args:
        message = f"--mode node gives {command.launcher} the same options on every node, so each may take rank 0"
        yield warning(STEP, message, "Leave --mode out, and the ranks, counts and address are filled in.")


def _for_accelerate(filling: Filling, config: dict[str, Any], nodes: Sequence[Candidate]) -> Filling:
    command = filling.command
    if accelerate.reaches_other_machines(command, config):
        message = "accelerate is set to start the job through mpirun, on TPUs or on SageMaker"
        return _refused(filling, message, "Take that out of its options and its config file.")
    extra: dict[str, object] = {"rdzv_backend": "static", "same_network": None, "gpu_ids": "all"}
    if "use_deepspeed" in command.values or config.get("distributed_type") == "DEEPSPEED":
        # Its other launchers log in to the nodes themselves.
        extra["deepspeed_multinode_launcher"] = "standard"
    if not accelerate.starts_ranks(command, config):
        has_devices = any(node.assignment.vendor.name for node in nodes)
        if config or "cpu" in command.values or not has_devices:
            return dataclasses.replace(filling, mode=Mode.RANKS, extra=extra)
        # With no config file it would turn this on by itself, but only on a node that has several.
        extra["multi_gpu"] = None
    if len({len(node.assignment.slots) for node in nodes}) > 1:
        message = "accelerate starts the same number of ranks on every node, and the nodes' slots differ"
        return _refused(filling, message, "--num-gpus takes the same number of each.")
    return dataclasses.replace(filling, extra=extra)


def _places_itself(spec: LaunchSpec, command: LauncherCommand, nodes: Sequence[Candidate]) -> bool:
    """With one slot a node the command runs once on each, and it may have its own way to its peers, or want none."""
    given = {name: value or "" for name, value in command.values.items() if name in PLACEMENT[command.launcher]}
    if spec.expand_args and any("$" in value for value in given.values()):
        return True
    if command.launcher != TORCHRUN:
        return False
    host = given.get("rdzv_endpoint", "").rsplit(":", 1)[0].strip("[]")
    known = {name for node in nodes for name in _names_of(node)}
    meets = given.get("rdzv_backend", "static") != "static" and host in known
    return "standalone" in given or (meets and str(len(nodes)) in given.get("nnodes", "").split(":"))


def _names_of(node: Candidate) -> Iterator[str]:
    yield from (node.name, node.visit.hostname)
    for interface in node.visit.inspection.interfaces or ():
        yield from interface.addresses


def _placed(argv: tuple[str, ...], spec: LaunchSpec, placement: Mapping[str, object]) -> tuple[str, ...]:
    """The planned words end in the user's, which --expand-args may have changed."""
    start = len(argv) - len(spec.command)
    command = read_command(argv[start:], spec.module)
    return (*argv[:start], *command.with_placement(placement)) if command else argv


def _refused(filling: Filling, message: str, advice: str) -> Filling:
    return dataclasses.replace(filling, findings=(failure(STEP, message, advice, ignorable=False),))


def _note(said: str, overridden: Sequence[str]) -> str:
    return f"{said} Overridden: {', '.join(overridden)}. {_CHOICE}" if overridden else said
