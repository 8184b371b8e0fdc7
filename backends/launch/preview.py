"""What preflight found: the plan, and all that a person needs in order to judge it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from clusterconsole.backends.errors import ClusterConsoleError
from clusterconsole.backends.facts import Gpu
from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.launch.environment import Environment, Variable
from clusterconsole.backends.launch.plan import LaunchPlan
from clusterconsole.backends.launch.spec import LaunchSpec
from clusterconsole.backends.records import TextEnum

NODES = "nodes"
MAX_SHOWN_OF_A_KIND = 8


@dataclass(frozen=True, slots=True)
class Finding:
    # A preflight step or a health check: what `--ignore` takes.
    id: str
    # PASS, WARN, UNKNOWN or FAIL. Only FAIL stops a launch.
    status: CheckStatus
    message: str
    advice: str | None = None
    nodes: tuple[str, ...] = ()
    # False where there would be nothing to launch.
    ignorable: bool = True

    @property
    def text(self) -> str:
        """One line, with the nodes and without the advice."""
        return f"{fold(self.nodes)}: {self.message}" if self.nodes else self.message


def failure(step: str, message: str, advice: str | None = None, *, ignorable: bool = True) -> Finding:
    return Finding(step, CheckStatus.FAIL, message, advice, ignorable=ignorable)


def warning(step: str, message: str, advice: str | None = None) -> Finding:
    return Finding(step, CheckStatus.WARN, message, advice)


def on_nodes(finding: Finding, nodes: Iterable[str]) -> Finding:
    return dataclasses.replace(finding, nodes=tuple(nodes))


def folded(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Equal findings of different nodes become one, and the gravest come first."""
    groups: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        groups.setdefault(dataclasses.replace(finding, nodes=()), {}).update(dict.fromkeys(finding.nodes))
    order = (CheckStatus.FAIL, CheckStatus.WARN, CheckStatus.UNKNOWN, CheckStatus.PASS)
    merged = (dataclasses.replace(finding, nodes=tuple(nodes)) for finding, nodes in groups.items())
    return tuple(sorted(merged, key=lambda finding: order.index(finding.status)))


def by_kind(findings: Iterable[Finding]) -> list[list[Finding]]:
    kinds: dict[str, list[Finding]] = {}
    for finding in findings:
        kinds.setdefault(finding.id, []).append(finding)
    return list(kinds.values())


def kind_lines(findings: Sequence[Finding], prefix: str = "") -> list[str]:
    """Findings of one id, each advice once. A thousand nodes can each have their own wording of one fault."""
    lines = []
    shown, rest = findings[:MAX_SHOWN_OF_A_KIND], findings[MAX_SHOWN_OF_A_KIND:]
    for advice in dict.fromkeys(finding.advice for finding in shown):
        lines += [f"{prefix}{finding.text} [{finding.id}]" for finding in shown if finding.advice == advice]
        lines += [f"  {advice}"] if advice else []
    if rest:
        lines.append(f"{prefix}{fold(node for finding in rest for node in finding.nodes)}: likewise [{rest[0].id}]")
    return lines


class DeviceState(TextEnum):
    USED = "used"
    OFF = "off"
    BUSY = "busy"
    FAILED = "failed"
    EXCLUDED = "excluded"


@dataclass(frozen=True, slots=True)
class DeviceCell:
    """One slot of a node. `LaunchSpec.devices` takes these slots."""

    slot: int
    state: DeviceState
    # A chosen device may also be busy or failed, which is what then stops the launch.
    chosen: bool
    # None for a CPU rank, and for a vendor whose devices cannot be listed.
    gpu: Gpu | None = None
    reason: str | None = None


class Role(TextEnum):
    USED = "used"
    SPARE = "spare"
    SKIPPED = "skipped"
    EXCLUDED = "excluded"


@dataclass(frozen=True, slots=True)
class NodePreview:
    name: str
    role: Role
    # Why it is excluded or not usable.
    reason: str | None = None
    # Both are empty for a node that was not asked, or did not answer.
    devices: tuple[DeviceCell, ...] = ()
    environment: Environment | None = None

    @property
    def variables(self) -> tuple[Variable, ...]:
        """Every variable that the node's ranks share, with secrets masked. The node's untouched ones come last."""
        return self.environment.variables() if self.environment else ()


@dataclass(frozen=True, slots=True)
class Preview:
    spec: LaunchSpec
    # There whenever it can be worked out, even if the launch is not ready.
    plan: LaunchPlan | None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    # Every selected node, in the selection's order.
    nodes: Mapping[str, NodePreview] = field(default_factory=dict)

    @property
    def failures(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.status is CheckStatus.FAIL)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.status is CheckStatus.WARN)

    @property
    def ready(self) -> bool:
        return self.plan is not None and not self.failures

    def refusal(self) -> ClusterConsoleError:
        """Every failure with its advice, as one error."""
        lines = ["preflight refused the launch, and no rank was started"]
        for findings in by_kind(self.failures):
            lines += (f"  {line}" for line in kind_lines(findings))
        # Too few nodes is only what the other failures add up to.
        flags = " ".join(dict.fromkeys(f"--ignore {found.id}" for found in self.failures if found.id != NODES))
        can_ignore = self.plan is not None and all(finding.ignorable for finding in self.failures)
        return ClusterConsoleError("\n".join(lines), f"To launch anyway, add {flags}" if can_ignore else None)
