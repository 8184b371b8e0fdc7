"""The last day of every GPU and port, in SQLite, thinned as it ages. Any number of consoles and monitors share it."""

from __future__ import annotations

import contextlib
import itertools
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.input_first import giving_way
from clusterconsole.backends.telemetry.series import Devices, Point, thin


class Tier(NamedTuple):
    step_s: int
    # At this age its points are thinned into the next tier's, or dropped.
    kept_s: int


TIERS = (Tier(10, 600), Tier(30, 3600), Tier(300, 86_400))
STEP_S = TIERS[0].step_s
# A change of format takes a new name, as a day of history is not worth a migration.
FILE_NAME = "telemetry-1.sqlite"

_BUSY_TIMEOUT_S = 3.0
# After a pause a whole hour is due to be thinned. It is spread over several writes, so that each stays short.
_STEPS_THINNED_AT_ONCE = 4
# Points are ordered by time and not by node, so that a write touches a few pages and not one for each node.
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS devices (id INTEGER PRIMARY KEY, names TEXT NOT NULL UNIQUE)",
    "CREATE TABLE IF NOT EXISTS points (step INTEGER, start INTEGER, node TEXT, since REAL, at REAL, devices INTEGER,"
    " packed BLOB, PRIMARY KEY (step, start, node)) WITHOUT ROWID",
)
# Of two writers' points for one step, the one that saw more of it stays.
_INSERT = (
    "INSERT INTO points VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (step, start, node) DO UPDATE SET"
    " since = excluded.since, at = excluded.at, devices = excluded.devices, packed = excluded.packed"
    " WHERE excluded.at - excluded.since > at - since"
)
_COLUMNS = "node, since, at, devices, packed"


def start_of(at: float, step_s: int) -> int:
    """The start of the step that holds a time."""
    return int(at // step_s) * step_s


class SeriesStore:
    """Its methods block on the disk, and raise `ClusterConsoleError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, points: Mapping[str, Sequence[Point]], now: float) -> None:
        """Keep the nodes' new points, one for each step, and thin or drop those that have aged."""
        with self._opened("write") as database:
            database.execute("BEGIN IMMEDIATE")
            _insert(database, STEP_S, points.items())
            # What lies far ahead was written while the clock was wrong, and would never age.
            oldest, newest = now - TIERS[-1].kept_s - TIERS[-1].step_s, now + TIERS[-1].kept_s
            for tier in TIERS:
                database.execute("DELETE FROM points WHERE step = ? AND start < ?", (tier.step_s, oldest))
                database.execute("DELETE FROM points WHERE step = ? AND start > ?", (tier.step_s, newest))
            for tier, coarser in itertools.pairwise(TIERS):
                _thin_aged(database, tier, coarser.step_s, now)
            database.execute("COMMIT")

    def read(self, names: Sequence[str], since: float, until: float) -> dict[str, list[Point]]:
        """Give the nodes' points between two times, oldest first."""
        found: dict[str, list[Point]] = {name: [] for name in names}
        with self._opened("read") as database:
            database.execute("BEGIN")
            # Naming each step makes this a few lookups, where a range would read every node's points.
            query = (
                f"SELECT {_COLUMNS} FROM points WHERE step = ? AND start IN (SELECT value FROM json_each(?))"
                " AND node IN (SELECT value FROM json_each(?))"
            )
            for step_s, _ in TIERS:
                starts = list(range(start_of(since, step_s), int(until) + 1, step_s))
                rows = database.execute(query, (step_s, json.dumps(starts), json.dumps(list(names))))
                for name, point in _points(database, rows):
                    found[name].append(point)
        return {name: sorted(points, key=lambda point: point.at) for name, points in found.items()}

    @contextlib.contextmanager
    def _opened(self, verb: str) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self.path, _BUSY_TIMEOUT_S, isolation_level=None)) as database:
                for statement in _SCHEMA:
                    database.execute(statement)
                yield database
        except (sqlite3.Error, OSError) as error:
            is_damaged = type(error) is sqlite3.DatabaseError
            advice = "Delete it to start anew. It holds only the last day's charts." if is_damaged else None
            raise ClusterConsoleError(f"cannot {verb} {self.path}: {error}", advice) from error


def _insert(database: sqlite3.Connection, step_s: int, nodes: Iterable[tuple[str, Sequence[Point]]]) -> None:
    ids: dict[Devices, int] = {}
    rows = []
    for name, points in giving_way(nodes):
        steps = defaultdict(list)
        for point in points:
            steps[start_of(point.at, step_s)].append(point)
        for start, members in steps.items():
            point = thin(members)
            if point.devices not in ids:
                names = (json.dumps(point.devices),)
                database.execute("INSERT OR IGNORE INTO devices (names) VALUES (?)", names)
                (ids[point.devices],) = database.execute("SELECT id FROM devices WHERE names = ?", names).fetchone()
            rows.append((step_s, start, name, point.since, point.at, ids[point.devices], point.packed))
    database.executemany(_INSERT, sorted(rows))


def _thin_aged(database: sqlite3.Connection, tier: Tier, coarser_s: int, now: float) -> None:
    for _ in range(_STEPS_THINNED_AT_ONCE):
        (first,) = database.execute("SELECT min(start) FROM points WHERE step = ?", (tier.step_s,)).fetchone()
        if first is None or start_of(first, coarser_s) + coarser_s > now - tier.kept_s:
            return
        aged = "FROM points WHERE step = ? AND start < ?"
        bounds = (tier.step_s, start_of(first, coarser_s) + coarser_s)
        nodes = defaultdict(list)
        for name, point in _points(database, database.execute(f"SELECT {_COLUMNS} {aged} ORDER BY start", bounds)):
            nodes[name].append(point)
        database.execute(f"DELETE {aged}", bounds)
        _insert(database, coarser_s, nodes.items())


def _points(database: sqlite3.Connection, rows: Iterable[Any]) -> Iterator[tuple[str, Point]]:
    known = {}
    for number, names in database.execute("SELECT id, names FROM devices"):
        gpu_count, ports = json.loads(names)
        known[number] = Devices(gpu_count, tuple(ports))
    for name, since, at, devices, packed in rows:
        yield name, Point(since, at, known[devices], packed)
