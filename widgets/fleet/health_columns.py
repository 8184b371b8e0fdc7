"""Which checks get a column of their own in the health matrix, and which share one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from clusterconsole.backends.fleet.matrix import MatrixRow
from clusterconsole.backends.fleet.state import CHECK_ORDER
from clusterconsole.backends.health.catalog import describe
from clusterconsole.backends.health.result import CheckStatus

GROUP_GAP = 3


class Heading(NamedTuple):
    """One column of the matrix, for one check or for several of a group."""

    group: str
    title: str
    check_ids: tuple[str, ...]

    def worst(self, row: MatrixRow) -> str | None:
        """The id of the column's worst check in this row."""
        present = (check_id for check_id in self.check_ids if check_id in row.statuses)
        return min(present, key=lambda check_id: CHECK_ORDER.index(row.statuses[check_id]), default=None)


def choose_headings(rows: Sequence[MatrixRow], width: int, opened: Collection[str], *, compact: bool) -> list[Heading]:
    """Choose the columns that fit in `width`.

    For as long as there is room, checks in trouble stand alone, the worst first, and then whole groups. When
    `compact`, each group is one column. Those that the user `opened` are spread out, room or not.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    seen = _statuses_by_check(rows)
    for check_id, found in seen.items():
        if found != {CheckStatus.SKIPPED}:
            groups[describe(check_id).group].append(check_id)
    troubled = [check_id for check_id, found in seen.items() if found - {CheckStatus.PASS, CheckStatus.SKIPPED}]
    troubled.sort(key=lambda check_id: min(map(CHECK_ORDER.index, seen[check_id])))

    def headings(alone: Collection[str]) -> list[Heading]:
        return [heading for group, ids in groups.items() for heading in _group(group, ids, alone)]

    alone = {check_id for group in opened for check_id in groups.get(group, ())}
    if not compact:
        for more in (*([check_id] for check_id in troubled), *groups.values()):
            if width_needed(headings(alone.union(more))) <= width:
                alone.update(more)
    return headings(alone)


def _statuses_by_check(rows: Sequence[MatrixRow]) -> dict[str, set[CheckStatus]]:
    # Rows that came out alike share one mapping, which is then read once.
    distinct = {id(row.statuses): row.statuses for row in reversed(rows)}
    seen: dict[str, set[CheckStatus]] = defaultdict(set)
    for statuses in distinct.values():
        for check_id, status in statuses.items():
            seen[check_id].add(status)
    return seen


def column_widths(headings: Sequence[Heading]) -> list[tuple[int, int]]:
    """The width of each column, and the gap after it. A group is at least as wide as its name."""
    sizes, used = [], 0
    for heading, following in zip(headings, [*headings[1:], None], strict=False):
        width = max(3, len(heading.title))
        if following and following.group == heading.group:
            sizes.append((width, 1))
            used += width + 1
        else:
            sizes.append((max(width, len(heading.group) - used), GROUP_GAP))
            used = 0
    return sizes


def width_needed(headings: Sequence[Heading]) -> int:
    """How many cells these columns take, with the gaps between them."""
    return sum(width + gap for width, gap in column_widths(headings)) - GROUP_GAP


def _group(group: str, check_ids: Sequence[str], alone: Collection[str]) -> list[Heading]:
    shared = tuple(check_id for check_id in check_ids if check_id not in alone)
    # A column for a single check may as well bear its name.
    if len(shared) == 1:
        shared = ()
    headings = [
        Heading(group, describe(check_id).title, (check_id,)) for check_id in check_ids if check_id not in shared
    ]
    if shared:
        title = f"{len(shared)} more" if headings else f"{len(shared)} checks"
        headings.append(Heading(group, title, shared))
    return headings
