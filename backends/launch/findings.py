"""What preflight has to say about a launch, and how equal findings fold."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.hosts.nodeset import fold

NODES = "nodes"
WRAPPER = "wrapper"
IMAGE = "image"
MAX_SHOWN_OF_A_KIND = 8

# The steps that try what the user typed as the command.
COMMAND_STEPS = ("script", "cwd", "python", "venv_script", "torchrun")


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
    """Make a finding that stops the launch, unless it is `ignorable` and the user ignores its step."""
    return Finding(step, CheckStatus.FAIL, message, advice, ignorable=ignorable)


def warning(step: str, message: str, advice: str | None = None) -> Finding:
    """Make a finding that is shown and stops nothing."""
    return Finding(step, CheckStatus.WARN, message, advice)


def on_nodes(finding: Finding, nodes: Iterable[str]) -> Finding:
    """Say which nodes a finding is about."""
    return dataclasses.replace(finding, nodes=tuple(nodes))


def folded(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Merge the equal findings of different nodes, and put the gravest first."""
    groups: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        groups.setdefault(dataclasses.replace(finding, nodes=()), {}).update(dict.fromkeys(finding.nodes))
    order = (CheckStatus.FAIL, CheckStatus.WARN, CheckStatus.UNKNOWN, CheckStatus.PASS)
    merged = (dataclasses.replace(finding, nodes=tuple(nodes)) for finding, nodes in groups.items())
    return tuple(sorted(merged, key=lambda finding: order.index(finding.status)))


def by_kind(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group findings by id, in the order of first appearance."""
    kinds: dict[str, list[Finding]] = {}
    for finding in findings:
        kinds.setdefault(finding.id, []).append(finding)
    return list(kinds.values())


def kind_lines(findings: Sequence[Finding], prefix: str = "") -> list[str]:
    """Write the findings of one id, each advice once. A thousand nodes can each word one fault differently."""
    lines = []
    shown, rest = findings[:MAX_SHOWN_OF_A_KIND], findings[MAX_SHOWN_OF_A_KIND:]
    for advice in dict.fromkeys(finding.advice for finding in shown):
        lines += [f"{prefix}{finding.text} [{finding.id}]" for finding in shown if finding.advice == advice]
        lines += [f"  {advice}"] if advice else []
    if rest:
        lines.append(f"{prefix}{fold(node for finding in rest for node in finding.nodes)}: likewise [{rest[0].id}]")
    return lines
