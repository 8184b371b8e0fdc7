"""A launch's findings and its plan, as lines."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING

from clusterconsole.backends.core.text import counted
from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.launch.describe import command_text, plan_summary, shown_environment
from clusterconsole.backends.launch.env.layers import why_dropped
from clusterconsole.backends.launch.env.secrets import MASK, masked, masked_command, masked_text
from clusterconsole.backends.launch.findings import COMMAND_STEPS, Finding
from clusterconsole.backends.launch.plan import LaunchPlan, NodePlan
from clusterconsole.backends.launch.preview import NodeRole, Preview
from clusterconsole.backends.launch.spec.model import OPTIONS, PER_NODE, EnvAction, EnvEdit, LaunchSpec
from clusterconsole.widgets.base import glyphs
from clusterconsole.widgets.base.advice import in_console
from clusterconsole.widgets.base.ink import Line, joined, labelled

MAX_CONFIRMED_VARIABLES = 12


def target_rows(plan: LaunchPlan) -> list[tuple[str, Line | str | None]]:
    """A plan's nodes, size and command, and all else that was asked for, as rows for `labelled`."""
    spec = plan.spec
    asked = [edit for edit in spec.env if not edit.ambient and not why_dropped(edit)]
    rows: list[tuple[str, Line | str | None]] = [
        ("Nodes", fold(node.node for node in plan.nodes)),
        ("Size", plan_summary(plan)),
        ("Command", command_text(spec)),
        ("Options", joined(_changed_options(spec))),
    ]
    # The values for some nodes come first, since they are the ones that surprise.
    for nodes in dict.fromkeys(edit.nodes for edit in asked if edit.nodes):
        edits = joined(([_edit_text(edit)] for edit in asked if edit.nodes == nodes), "  ")
        rows.append(("Only on", [(nodes, "accent"), ": ", *edits]))
    for override in spec.overrides:
        values = joined([f"{OPTIONS[name].label} {value}"] for name in PER_NODE if (value := getattr(override, name)))
        rows.append(("Only on", [(override.nodes, "accent"), ": ", *values]))
    everywhere = [[_edit_text(edit)] for edit in asked if not edit.nodes]
    if len(everywhere) > MAX_CONFIRMED_VARIABLES:
        everywhere[MAX_CONFIRMED_VARIABLES:] = [[f"and {len(everywhere) - MAX_CONFIRMED_VARIABLES:,} more"]]
    return [*rows, ("Variables", joined(everywhere, "  "))]


def _changed_options(spec: LaunchSpec) -> Iterator[Line]:
    for option in OPTIONS.values():
        value = getattr(spec, option.field)
        if option.label and option.field != "name" and option.default not in (MISSING, value):
            text = MASK if option.secret else masked_text(option.kind.text(value))
            yield [(f"{option.label} ", "dim"), text]


def _edit_text(edit: EnvEdit) -> str:
    value = masked(edit.name, edit.value)
    forms = {
        EnvAction.SET: f"{edit.name}={value}",
        EnvAction.PREPEND: f"{edit.name}={value}:…",
        EnvAction.APPEND: f"{edit.name}=…:{value}",
        EnvAction.UNSET: f"{edit.name} unset",
    }
    return forms[edit.action]


def failing_nodes(preview: Preview) -> list[str]:
    """Name the nodes that fail preflight, if the job would have some node without them."""
    used = {name for name, node in preview.nodes.items() if node.role is NodeRole.USED}
    # What all of the job's nodes lack was most likely mistyped, and their spares would lack it too.
    own = (each for each in preview.failures if not (each.id in COMMAND_STEPS and used.issubset(each.nodes)))
    blamed = {name for finding in own for name in finding.nodes}
    if all(name in blamed or node.reason for name, node in preview.nodes.items()):
        return []
    return [name for name in preview.nodes if name in blamed]


def readiness(preview: Preview) -> Line:
    """Say in a line whether the launch is ready, with its size or its first problem."""
    if not preview.ready or not preview.plan:
        first, *others = [finding.text for finding in preview.failures] or ["there is no plan"]
        count = f", {counted(len(others) + 1, 'problem')}" if others else ""
        return [(f"{glyphs.FAIL[0]} Not ready{count}", "fail bold"), f": {first}"]
    mark, role = glyphs.WARN if preview.warnings else glyphs.OK
    doubts = f" with {counted(len(preview.warnings), 'warning')}" if preview.warnings else ""
    return [
        (f"{mark} Ready{' to wait' if preview.wait else ''}{doubts}", f"{role} bold"),
        f": {plan_summary(preview.plan)}",
    ]


def roles_line(preview: Preview) -> Line:
    """Count the nodes that the job does not take. One that preflight did not need to ask may well be busy."""
    others = Counter(
        "not checked" if node.role is NodeRole.SPARE and not node.devices else str(node.role)
        for node in preview.nodes.values()
        if node.role is not NodeRole.USED
    )
    words = (NodeRole.SPARE, NodeRole.SKIPPED, NodeRole.EXCLUDED, "not checked")
    counts = joined([(f"{others[word]:,} {word}", "dim")] for word in words if others[word])
    return [("other nodes: ", "dim"), *counts] if counts else []


def _finding_lines(findings: Iterable[Finding], *, advice: bool = True) -> list[Line]:
    lines: list[Line] = []
    for finding in findings:
        mark, role = glyphs.glyph(finding.status)
        text = (finding.message, "dim") if finding.status is CheckStatus.PASS else (finding.text, "")
        name = [(f" [{finding.id}]", "dim")] if finding.status is CheckStatus.FAIL else []
        lines.append([(f"{mark} ", f"label {role}"), text, *name])
        if advice and finding.advice:
            lines.append([("  ", "label"), (in_console(finding.advice), "dim")])
    return lines


def doubt_lines(preview: Preview) -> list[Line]:
    """List the findings that did not pass, for the question before a launch."""
    doubts = [finding for finding in preview.findings if finding.status is not CheckStatus.PASS]
    return [[], *_finding_lines(doubts, advice=False)] if doubts else []


def failure_lines(preview: Preview) -> list[Line]:
    """List what fails on particular nodes."""
    return _finding_lines((finding for finding in preview.failures if finding.nodes), advice=False)


def preflight_lines(preview: Preview) -> list[Line]:
    """List what is wrong, what was left out, and then what is well."""
    passed = [finding for finding in preview.findings if finding.status is CheckStatus.PASS]
    lines = _finding_lines(finding for finding in preview.findings if finding.status is not CheckStatus.PASS)
    lines += [[(f"{glyphs.QUIET[0]} ", "label"), note] for note in preview.notes]
    return lines + _finding_lines(passed)


def plan_lines(preview: Preview, node: NodePlan) -> list[Line]:
    """List all that one node will be told, with secrets masked. What the launcher adds to every job comes last."""
    shared = len({rank.argv for rank in node.ranks}) == 1
    edited, variables = {edit.name for edit in preview.spec.env}, shown_environment(preview, node)
    asked = {name: value for name, value in variables.items() if name in edited or "_VISIBLE_" in name}
    rows: list[tuple[str, Line | str | None]] = [
        ("Role", node.role.name if node.role else None),
        ("Directory", node.cwd),
        ("Launcher", masked_command(node.launcher or ())),
        ("Command", masked_command(node.ranks[0].argv) if shared else None),
        ("Variables", _assignments(asked, "")),
        ("Unset", " ".join(node.unset)),
    ]
    for rank in node.ranks:
        own = joined([_assignments(rank.env, "dim"), [] if shared else [masked_command(rank.argv)]], " ")
        rows.append((f"Rank {rank.rank}", own))
    added = {name: value for name, value in variables.items() if name not in asked}
    return labelled([*rows, ("All ranks", _assignments(added, "dim"))])


def _assignments(variables: Mapping[str, str], role: str) -> Line:
    quoted = {name: value if value == MASK else shlex.quote(value) for name, value in variables.items()}
    return joined(([(f"{name}={value}", role)] for name, value in quoted.items()), " ")
