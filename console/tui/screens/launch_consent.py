"""The questions between the launch key and the start: whether to leave failing nodes out, and whether to launch."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from clusterconsole.backends.api.launches import PlannedAttempt
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.launch.preview import Preview
from clusterconsole.console.tui.consent import agreed_preview, refusal
from clusterconsole.console.tui.launch_form import Draft
from clusterconsole.console.tui.screens.base import ConsoleScreen
from clusterconsole.widgets.base.ink import labelled
from clusterconsole.widgets.launch.preflight import doubt_lines, failing_nodes, failure_lines, target_rows


class _Declined(Exception):
    """The user would not launch without the nodes that block it."""


async def agreed_launch(
    screen: ConsoleScreen,
    draft: Draft,
    check: Callable[[Draft, Sequence[str]], Awaitable[PlannedAttempt]],
    on_narrowed: Callable[[Draft, Draft], None],
) -> PlannedAttempt | None:
    """Get the plan that the user agrees to start, or None.

    `check` runs preflight, ignoring some findings. `on_narrowed` gets the draft before and after nodes are left out.
    """

    async def look(agreed: PlannedAttempt | None) -> PlannedAttempt:
        nonlocal draft
        overridden = [*agreed.spec.ignore, *(finding.id for finding in agreed.failures)] if agreed else []
        preview = await check(draft, overridden)
        while preview.is_blocked and (failing := failing_nodes(preview)):
            if not await _confirm_leaving_out(screen, preview, failing):
                raise _Declined
            before, draft = draft, without_failing(draft, preview, failing)
            on_narrowed(before, draft)
            preview = await check(draft, overridden)
        return preview

    try:
        return await agreed_preview(look, partial(_confirm_launch, screen))
    except _Declined:
        return None


def without_failing(draft: Draft, preview: Preview, failing: Sequence[str]) -> Draft:
    """Leave nodes out of a draft, and ask for no more nodes than are left."""
    return draft.without_nodes(set(failing), _usable_count(preview, failing))


async def _confirm_leaving_out(screen: ConsoleScreen, preview: Preview, failing: Sequence[str]) -> bool:
    rest = counted(_usable_count(preview, failing), "node")
    outcome = f"That leaves {rest}. Nothing is excluded from other launches, and you will see the plan first."
    lines = [*failure_lines(preview), [], [outcome]]
    return await screen.confirm(f"Leave {fold(failing)} out of this launch?", lines, "Leave out", danger=False)


async def _confirm_launch(screen: ConsoleScreen, preview: Preview) -> bool:
    blockers = [finding for finding in preview.failures if not finding.ignorable]
    if not preview.plan or blockers:
        raise refusal(blockers or preview.failures)
    waits = ("Waits", preview.wait.reason if preview.wait else None)
    lines = [*labelled([*target_rows(preview.plan), waits]), *doubt_lines(preview)]
    name = preview.spec.name or Path(preview.spec.commands[0][0]).name
    if preview.failures:
        heading = f"Launch {name} despite {counted(len(preview.failures), 'failure')} in preflight?"
        if failing := failing_nodes(preview):
            lines += [[], [(f"To go without {fold(failing)} instead, cancel and press x.", "dim")]]
        return await screen.confirm(heading, lines, "Launch anyway")
    return await screen.confirm(f"Launch {name}?", lines, "Launch", danger=False)


def _usable_count(preview: Preview, failing: Sequence[str]) -> int:
    left_out = set(failing)
    return sum(not node.reason and name not in left_out for name, node in preview.nodes.items())
