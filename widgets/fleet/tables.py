"""The fleet screen's three lists: nodes, issues and jobs."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.issues import Issue
from clusterconsole.backends.fleet.state import FleetState, JobBrief, NodeState
from clusterconsole.backends.model.job_status import JobState
from clusterconsole.backends.telemetry.samples import NO_LOAD, NodeSummary, NodeTelemetry, total
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.ink import Line, Span, joined
from clusterconsole.widgets.base.table import Cell, Column, Table, faded
from clusterconsole.widgets.fleet.map_data import MapData
from clusterconsole.widgets.node.text import device_fault, doing, load_shares, node_set, ports_up, retry_note, staleness

MAX_NAME_WIDTH = 32
MEASURED_ISSUES = 100
MAX_GPUS_SHOWN = 16
SPARK_WIDTH = 20


class _NodeRow(NamedTuple):
    node: NodeState
    telemetry: NodeTelemetry | None
    summary: NodeSummary


class _Field(NamedTuple):
    column: Column
    cell: Callable[[_NodeRow], Cell]
    # The order that a click on its title chooses.
    order: str | None = None
    from_width: int = 0


def _gpu_blocks(row: _NodeRow) -> Cell:
    blocks: list[Span] = []
    for gpu in row.telemetry.sample.gpus if row.telemetry else ():
        share = None if gpu.utilization_pct is None else gpu.utilization_pct / 100
        blocks.append(device_fault(row.node, gpu.index, lost=gpu.lost) or glyphs.block(share))
    return blocks


def _history(row: _NodeRow) -> Cell:
    return glyphs.sparkline(glyphs.thinned(load_shares(row.telemetry), SPARK_WIDTH), SPARK_WIDTH)


def _temperature(row: _NodeRow) -> Cell:
    return units.celsius(row.summary.temperature_c), glyphs.heat(row.summary.temperature_c)


def _cpu(row: _NodeRow) -> Cell:
    return units.percent(row.telemetry.sample.cpu_pct if row.telemetry else None)


def _driver(row: _NodeRow) -> Cell:
    version = row.node.facts.driver_version if row.node.facts else None
    return (version or "", "dim")


def _power(row: _NodeRow) -> Cell:
    return units.watts(total(gpu.power_w for gpu in row.telemetry.sample.gpus) if row.telemetry else None)


def _model(row: _NodeRow) -> Cell:
    gpus = row.node.facts.gpus if row.node.facts else ()
    return (next((gpu.name for gpu in gpus if gpu.name), ""), "dim")


_FIELDS = (
    _Field(Column("UTIL", 5, right=True, gap=1), lambda row: units.percent(row.summary.utilization_pct), "util"),
    _Field(Column("last minute", SPARK_WIDTH), _history, from_width=150),
    _Field(Column("MEM", 4, right=True, gap=1), lambda row: units.percent(row.summary.memory_pct), "mem"),
    _Field(Column("TEMP", 5, right=True), _temperature, "temp"),
    _Field(Column("POWER", 5, right=True), _power, from_width=105),
    _Field(Column("CPU", 4, right=True), _cpu, from_width=135),
    _Field(Column("PORTS", 5, right=True), lambda row: ports_up(row.node)),
    _Field(Column("SENT", 8, right=True), lambda row: units.bit_rate(row.summary.ib_bytes_per_s), "ib", 105),
    _Field(Column("MODEL", 22), _model, from_width=185),
    _Field(Column("DRIVER", 10), _driver, from_width=170),
)
JOB_COLUMN_FROM_WIDTH = 105


class NodeTable(Table[str]):
    def __init__(self) -> None:
        super().__init__(empty="No node matches the filter. Press esc to clear it.")
        # The order that a click on each column's title chooses.
        self.orders: list[str | None] = []

    def show_nodes(self, names: Sequence[str], map_data: MapData, width: int, order: str) -> None:
        """Show a row for each of `names`, with as many columns as `width` allows."""
        fleet = map_data.fleet
        name_width = min(MAX_NAME_WIDTH, max(5, max(map(len, fleet.nodes), default=0)))
        gpus = max((telemetry.sample.gpu_count for telemetry in fleet.readings.values()), default=0)
        fields = [_Field(Column("GPUS", min(MAX_GPUS_SHOWN, max(4, gpus)), gap=1), _gpu_blocks)]
        fields += [field for field in _FIELDS if width - name_width + 8 >= field.from_width]
        has_job_column = width >= JOB_COLUMN_FROM_WIDTH
        heads = [
            (Column("", 1, gap=1), "status"),
            (Column("NODE", name_width), "node"),
            *((field.column, field.order) for field in fields),
        ]
        if has_job_column:
            heads += [(Column("JOB", 18 if width < 150 else 26), "job"), (Column("NOTE"), "status")]
        else:
            heads.append((Column("NOTE"), "job"))
        self.orders = [own for _, own in heads]
        self.columns = [column for column, _ in heads]
        self.sorted_column = self.orders.index(order) if order in self.orders else None

        def cells(name: str) -> list[Cell]:
            node, telemetry = fleet.nodes[name], fleet.readings.get(name)
            row = _NodeRow(node, telemetry, telemetry.load if telemetry else NO_LOAD)
            values = [field.cell(row) for field in fields]
            if not fleet.live(name):
                values = faded(values)
            work = doing(node, map_data.job_badges.get(node.jobs[0].id) if node.jobs else None)
            note = _note(node, map_data)
            ending: list[Cell] = [work, note] if has_job_column else [note or work]
            return [glyphs.glyph(node.condition), name, *values, *ending]

        self.show(names, cells)


def _note(node: NodeState, map_data: MapData) -> list[Span | str]:
    parts: list[Line] = []
    if node.exclusion:
        parts.append([(node.exclusion.reason, "dim")])
    elif node.trouble and map_data.are_faults_told:
        check_ids = [] if node.error else [check.id for check in node.problems]
        parts += [[(check_id, "dim")] for check_id in check_ids]
    elif trouble := node.trouble:
        parts.append([(trouble, glyphs.emphasis(node.condition))])
    elif node.exclusions:
        parts.append([(f"{counted(len(node.exclusions), 'GPU')} excluded", "dim")])
    elif unknown := node.unknown_checks:
        parts.append([(counted(len(unknown), "unknown check"), "dim")])
    return joined([*parts, staleness(node, map_data.fleet)])


class IssueTable(Table[tuple[str, str]]):
    def __init__(self) -> None:
        super().__init__()
        self.issues: dict[tuple[str, str], Issue] = {}

    @property
    def issue(self) -> Issue | None:
        return self.issues[self.current] if self.current else None

    @property
    def badge(self) -> list[Span]:
        """The count of issues for the tab, in the colour of the worst."""
        worst = next(iter(self.issues.values()), None)
        return [(f"{len(self.issues)}", f"{glyphs.emphasis(worst.condition)} bold")] if worst else []

    def go_to_node(self, name: str) -> None:
        """Move the cursor to the node's worst issue, unless it is on one of its issues already."""
        if self.issue and name not in self.issue.nodes:
            for issue in self.issues.values():
                if name in issue.nodes:
                    self.go_to(issue.key)
                    return

    def show_issues(self, issues: Sequence[Issue], fleet: FleetState) -> None:
        """Show a row for each issue, with its nodes and its age."""
        self.issues = {issue.key: issue for issue in issues}
        longest = max((len(node_set(issue.nodes)) for issue in issues[:MEASURED_ISSUES]), default=1)
        self.columns = [
            Column(width=1, gap=1),
            Column(width=min(MAX_NAME_WIDTH, longest)),
            Column(),
            Column(width=5, right=True),
        ]

        def cells(key: tuple[str, str]) -> list[Cell]:
            issue = self.issues[key]
            nodes = node_set(issue.nodes)
            summary = [(issue.summary, ""), ("" if issue.check_id else retry_note(fleet.nodes[issue.nodes[0]]), "dim")]
            age = units.age(time.time() - issue.since) if issue.since else ""
            return [
                glyphs.glyph(issue.condition),
                (nodes, f"bold {glyphs.emphasis(issue.condition)}"),
                summary,
                (age, "dim"),
            ]

        self.show(list(self.issues), cells)


class JobTable(Table[str]):
    def __init__(self) -> None:
        super().__init__(empty="None has been seen.")
        self.jobs: dict[str, JobBrief] = {}

    @property
    def badge(self) -> list[Span]:
        """A mark for the tab, if a job has stalled or diverged, or the newest has failed."""
        if any(job.trouble for job in self.jobs.values()):
            return [glyphs.WARN]
        newest = max(self.jobs.values(), key=lambda job: job.created_at, default=None)
        return [glyphs.FAIL] if newest and newest.state is JobState.FAILED else []

    def show_jobs(self, map_data: MapData) -> None:
        """Show the fleet's jobs, with those that have not ended first."""
        self.jobs = {job.id: job for job in sorted(map_data.fleet.jobs, key=lambda job: job.state.ended)}
        longest = max((len(job.name) for job in self.jobs.values()), default=1)
        counts = {job.id: counted(len(job.nodes), "node") for job in self.jobs.values()}
        self.columns = [
            Column(width=1, gap=1),
            Column(width=min(16, longest)),
            Column(width=max(map(len, counts.values()), default=1), right=True),
            Column(),
        ]

        def cells(job_id: str) -> list[Cell]:
            job, badge = self.jobs[job_id], map_data.job_badges.get(job_id)
            age = units.age(time.time() - (job.ended_at or job.created_at))
            when = f"{age} ago" if job.state.ended else age
            state = (f"{job.state} {when}", glyphs.emphasis(job.state) or "dim")
            mark = badge if badge and map_data.metric == "job" else glyphs.glyph(job.state)
            if job.trouble:
                mark, state = glyphs.WARN, (job.trouble, "warn")
            elif job.is_foreign and not job.state.ended:
                state = (f"{job.owner} {when}", "dim")
            return [mark, job.name, (counts[job_id], "dim"), state]

        self.show(list(self.jobs), cells)
