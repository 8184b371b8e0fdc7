"""Why a node has its status, and what to do about it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable

from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.state import CHECK_ORDER, Condition, NodeState
from clusterconsole.backends.health.result import CheckResult
from clusterconsole.backends.hosts.exclusions import summarised
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.ink import Line, Span, joined, labelled
from clusterconsole.widgets.base.table import Cell, Column, Table
from clusterconsole.widgets.node.text import retry_note

TOLD_ABOVE = "see above"


class CheckTable(Table[str]):
    """One node's checks, worst first."""

    def __init__(self) -> None:
        super().__init__(empty="Not checked yet.")
        self._node_name = ""

    def show_checks(self, node: NodeState, told: CheckResult | None = None, pointer: str = TOLD_ABOVE) -> None:
        """Show the node's checks, with only a `pointer` to the one `told` nearby. The focus holds the rows' order."""
        checks = {check.id: check for check in node.checks}
        held = self.has_focus and node.name == self._node_name and checks.keys() == set(self.keys)
        self._node_name = node.name
        self.columns = [Column(width=1, gap=1), Column(width=min(20, max(map(len, checks), default=1))), Column()]

        def cells(check_id: str) -> list[Cell]:
            check = checks[check_id]
            role = "dim" if node.error else glyphs.emphasis(check.status)
            summary = (pointer, "dim") if check is told else (check.summary, role or "dim")
            return [glyphs.glyph(check.status), (check.id, role), summary]

        self.show(self.keys if held else list(checks), cells)


def finding(state: str, text: str) -> list[Span]:
    """A heading: the glyph of a state, then the text in its colour."""
    mark, role = glyphs.glyph(state)
    return [(f"{mark} ", f"label {role}"), (text, f"bold {glyphs.emphasis(state)}")]


def evidence_lines(
    check: CheckResult, since: float | None, *, brief: bool = False, is_told: bool = False
) -> list[Line]:
    """What a check expected and found, and the next step.

    `brief` leaves out its source and age. If it `is_told` nearby, the finding and the next step are not said again.
    """
    seen = None
    if since and not brief:
        seen = f"since {units.moment(since)} ({units.duration(time.time() - since)})"
    rows: list[tuple[str, Line | str | None]] = [
        ("Expected", check.expected),
        ("Found", [(TOLD_ABOVE, "dim")] if check.found == check.summary else check.found),
        ("Source", None if brief else check.source),
        ("Seen", seen),
        ("Next", None if is_told else check.advice),
    ]
    return labelled(rows) if is_told else [finding(check.status, check.summary), *labelled(rows)]


def unreached_lines(node: NodeState) -> list[Line]:
    """Why a node cannot be reached, when it is tried again, and the next step."""
    lines: list[Line] = [[*finding(Condition.DOWN, node.error or ""), (retry_note(node), "dim")]]
    return lines + next_step(node.advice)


def verdict_lines(node: NodeState) -> list[Line]:
    """Sum a node up: the worst that is wrong, the next step, and its exclusions."""
    lines: list[Line] = [
        [(f"{glyphs.EXCLUDED[0]} ", "label"), (f"{target} is excluded: ", "bold"), text]
        for target, text in summarised(node.exclusions)
    ]
    if node.error:
        return unreached_lines(node) + lines
    if not node.health:
        return [[("Connecting.", "dim")], *lines]
    trouble = node.trouble
    if not trouble:
        unknown = len(node.unknown_checks)
        text = f"No fault found, but {counted(unknown, 'check')} could not be read." if unknown else "No fault found."
        return [finding(Condition.OK, text), *lines]
    check = node.worst_check
    others = sum(problem is not check for problem in node.problems)
    more = (f"  and {counted(others, 'more problem')}" if others else "", "dim")
    advice = node.health.advice or (check.advice if check else None)
    return [[*finding(node.health_condition, trouble), more], *next_step(advice), *lines]


def tally(checks: Iterable[CheckResult]) -> Line:
    """Count the checks in each status, worst first."""
    counts = Counter(check.status for check in checks)
    return joined(
        [(f"{counts[status]} {status}", glyphs.emphasis(status) or "dim")] for status in CHECK_ORDER if counts[status]
    )


def next_step(advice: str | None) -> list[Line]:
    """The line that gives the advice, if there is any."""
    return [[("  Next: ", "label"), advice]] if advice else []
