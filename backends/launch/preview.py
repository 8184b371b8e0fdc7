"""What preflight found: the plan, and all that a person needs in order to judge it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from clusterconsole.backends.core.codec import TextEnum
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.launch.env.layers import Environment, Variable
from clusterconsole.backends.launch.findings import NODES, WRAPPER, Finding, by_kind, kind_lines
from clusterconsole.backends.launch.plan import LaunchPlan
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.backends.model.facts import Gpu

_Preview = TypeVar("_Preview", bound="Preview")

# It is given a node's name and the last line of that node's pull, and None once the pull is over.
OnPull = Callable[[str, str | None], None]


def pull_silently(node: str, line: str | None) -> None:
    """Be the `OnPull` of a launch that nobody watches."""


class LaunchRefused(ClusterConsoleError):
    """Preflight found a reason not to launch, so no rank was started. `findings` has each one."""

    def __init__(self, message: str, advice: str | None = None, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message, advice)
        self.findings = tuple(findings)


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


class NodeRole(TextEnum):
    USED = "used"
    SPARE = "spare"
    SKIPPED = "skipped"
    EXCLUDED = "excluded"


@dataclass(frozen=True, slots=True)
class NodePreview:
    name: str
    role: NodeRole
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
class Wait:
    """Why a job cannot start yet."""

    reason: str
    # The id of the job that must succeed first.
    after: str | None


@dataclass(frozen=True, slots=True)
class Preview:
    spec: LaunchSpec
    # There whenever it can be worked out, even if the launch is not ready.
    plan: LaunchPlan | None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    # Every selected node, in the selection's order.
    nodes: Mapping[str, NodePreview] = field(default_factory=dict)
    # With this the plan is only what the job would have on idle nodes, and is made anew when its turn comes.
    wait: Wait | None = None
    # By path and then by digest, the nodes that have each script of the command.
    script_digests: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)

    @property
    def failures(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.status is CheckStatus.FAIL)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.status is CheckStatus.WARN)

    @property
    def ready(self) -> bool:
        return self.plan is not None and not self.failures

    @property
    def is_blocked(self) -> bool:
        """Whether it cannot be launched even with its failures ignored."""
        return self.plan is None or not all(finding.ignorable for finding in self.failures)

    @property
    def awaits_image(self) -> bool:
        """Whether it was made without pulling, and so has not been inside the image on every node. It cannot start."""
        return bool(self.plan and self.spec.image and not all(node.container for node in self.plan.nodes))

    @property
    def ends_with_connection(self) -> bool:
        """Whether some node's wrapper would end the job when this process leaves."""
        return any(finding.id == WRAPPER for finding in self.warnings)

    def for_detaching(self: _Preview) -> _Preview:
        """Give the preview of a launch that leaves at once, which such a wrapper would make pointless."""
        if self.spec.ignores(WRAPPER):
            return self
        fatal = [finding for finding in self.warnings if finding.id == WRAPPER]
        failed = [replace(finding, status=CheckStatus.FAIL) for finding in fatal]
        return replace(self, findings=(*failed, *(finding for finding in self.findings if finding not in fatal)))

    def refusal(self) -> LaunchRefused:
        """Every failure with its advice, as one error."""
        lines = ["preflight refused the launch, and no rank was started"]
        for findings in by_kind(self.failures):
            lines += (f"  {line}" for line in kind_lines(findings))
        # Too few nodes is only what the other failures add up to.
        flags = " ".join(dict.fromkeys(f"--ignore {found.id}" for found in self.failures if found.id != NODES))
        advice = [] if self.is_blocked else [f"To launch anyway, add {flags}"]
        if count := self._count_that_would_do():
            advice.insert(0, f"To pass over those nodes, add --num-nodes {count}")
        return LaunchRefused("\n".join(lines), "\n".join(advice) or None, self.failures)

    def _count_that_would_do(self) -> int:
        """How many nodes remain, if all failures are of nodes that a count would pass over, and none was given."""
        used = {node.name: node.reason for node in self.nodes.values() if node.role is NodeRole.USED}
        usable = [name for name, reason in used.items() if not reason]
        can_pass_over = all(found.nodes and all(map(used.get, found.nodes)) for found in self.failures)
        return len(usable) if self.failures and can_pass_over and not self.spec.roles else 0
