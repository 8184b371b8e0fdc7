"""A job's ranks by node, with what their GPUs and adapters are doing."""

from __future__ import annotations

import heapq
import signal
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence

from clusterconsole.backends.core.text import counted
from clusterconsole.backends.diagnosis.stragglers import Pace
from clusterconsole.backends.diagnosis.verdict import Verdict
from clusterconsole.backends.fleet.state import FleetState
from clusterconsole.backends.model.job_status import JobState, JobStatus, NodeJobStatus, RankStatus
from clusterconsole.backends.telemetry.samples import NodeTelemetry, mean, total
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line, Span, joined, width_of
from clusterconsole.widgets.base.panes import Pane
from clusterconsole.widgets.base.table import Cell, Column, Table
from clusterconsole.widgets.node.text import load_shares

MAX_RANK_CELLS = 16
# The nodes' activity is the job's only while it runs, and for as long as it takes to see it stop.
ACTIVITY_AFTER_END_S = 3.0
QUIET_FROM_S = 15.0
MIN_LATENESS_ROWS = 3

# Worst first.
MARKS = {
    "failed": glyphs.FAIL,
    "unknown": glyphs.UNKNOWN,
    "stuck": glyphs.WARN,
    "victim": ("×", "dim"),
    "waiting": glyphs.QUIET,
    "stopped": glyphs.EXCLUDED,
    "starting": glyphs.QUIET,
    "running": glyphs.OK,
    "done": (glyphs.OK[0], "dim"),
}
_ORDER = {state: place for place, state in enumerate(MARKS)}


def rank_states(job: JobStatus, verdict: Verdict | None) -> dict[int, str]:
    """Give each rank, by its number, one of the states in `MARKS`."""
    culprit, victims = (verdict.rank, frozenset(verdict.victims)) if verdict else (None, frozenset())
    return {
        rank.rank: _state(node_job, rank, culprit, victims) for node_job in job.node_jobs for rank in node_job.ranks
    }


def _state(node_job: NodeJobStatus, rank: RankStatus, culprit: int | None, victims: Collection[int]) -> str:
    if rank.ended_at is None and not node_job.state.ended:
        if node_job.error or node_job.state is JobState.UNKNOWN:
            return "unknown"
        if _is_suspended(rank) or rank.rank == culprit:
            return "stuck"
        if rank.rank in victims:
            return "waiting"
        return "starting" if rank.started_at is None else "running"
    if rank.exit_code == 0 and rank.signalled_at is None:
        return "done"
    if rank.rank in victims:
        return "victim"
    if rank.signalled_at is not None or rank.started_at is None:
        return "stopped"
    return "unknown" if rank.exit_code is None else "failed"


def _is_suspended(rank: RankStatus) -> bool:
    return rank.progress.get("state") == "stopped"


def rank_steps(job: JobStatus, pace: Pace | None) -> tuple[str, Mapping[int, int]]:
    """Give each rank's step and a title for it. The ranks' own output and DDP count differently, so are never mixed."""
    logged = {rank: step for node_job in job.node_jobs for rank, step in node_job.training.rank_steps.items()}
    counted = {each.rank: each.steps for each in pace.ddp_ranks if each.steps} if pace else {}
    return ("DDP STEP", counted) if len(counted) > len(logged) else ("STEP", logged)


def late_text(late_ms: float | None) -> str:
    """Word how late a rank usually is."""
    if late_ms is None:
        return units.UNKNOWN
    return f"+{late_ms:.0f} ms" if late_ms < 9999 else f"+{late_ms / 1000:.0f} s"


def exit_text(code: int | None) -> str:
    """Word an exit code as `exit 1`, or as the signal's name. Empty if there is none."""
    if code is None:
        return ""
    if code >= 0:
        return f"exit {code}"
    return next((member.name for member in signal.Signals if member == -code), f"signal {-code}")


class RanksPane(Pane):
    def __init__(self) -> None:
        self.table = Table[str](id="nodes")
        self._totals = TextView(wraps=False)
        super().__init__("Ranks", self.table, self._totals, id="ranks")
        self._job: JobStatus | None = None
        self._verdict: Verdict | None = None
        self._pace: Pace | None = None
        self._slow: set[int] = set()
        self._step_title = ""
        self._steps: Mapping[int, int] = {}
        self._late_ms: Mapping[int, float] = {}
        self._node_jobs: dict[str, NodeJobStatus] = {}
        self._states: dict[str, list[str]] = {}
        self._order: list[str] = []
        self._remarks: dict[str, Span] = {}
        self._ended = False
        self._fleet = FleetState()
        self._gpu_pct: deque[float | None] = deque(maxlen=600)
        self._ib_pct: deque[float | None] = deque(maxlen=600)
        self._ib_bytes_per_s: float | None = None

    def show(self, job: JobStatus, verdict: Verdict | None, fleet: FleetState, pace: Pace | None = None) -> None:
        """Show the job's ranks, and add the nodes' latest activity to its history."""
        if job is not self._job or verdict is not self._verdict or pace is not self._pace:
            self._set_pace(job, pace)
            self._set_job(job, verdict)
        is_new_sample = fleet.history is not self._fleet.history
        if is_new_sample and fleet.at < (job.ended_at or fleet.at) + ACTIVITY_AFTER_END_S:
            self._record_activity(fleet)
        self._lay_out()

    @property
    def current_rank(self) -> int | None:
        """The rank that the row at the cursor is about: the worst off on its node, or else the latest."""
        node = self.table.current
        if node not in self._node_jobs:
            return None
        states = {rank.rank: state for rank, state in zip(self._node_jobs[node].ranks, self._states[node], strict=True)}
        return min(states, key=lambda rank: (_ORDER[states[rank]], -self._late_ms.get(rank, 0)), default=None)

    def on_resize(self) -> None:
        self._lay_out()

    def _set_pace(self, job: JobStatus, pace: Pace | None) -> None:
        self._pace = pace
        self._step_title, self._steps = rank_steps(job, pace)
        # One rank's step says nothing that the curves do not.
        if len(self._steps) < 2:
            self._steps = {}
        self._late_ms = pace.late_ms if pace and not job.state.ended else {}
        self._slow = {each.rank for each in pace.slow_ranks} if pace and not job.state.ended else set()

    def _set_job(self, job: JobStatus, verdict: Verdict | None) -> None:
        if self._job and self._job.attempt != job.attempt:
            self._fleet = FleetState()
            self._gpu_pct.clear()
            self._ib_pct.clear()
        self._job, self._verdict = job, verdict
        by_rank = rank_states(job, verdict)
        self._node_jobs = {node_job.node: node_job for node_job in job.node_jobs}
        self._states = {node_job.node: [by_rank[rank.rank] for rank in node_job.ranks] for node_job in job.node_jobs}
        # In rank order, but a node in trouble is never out of sight.
        self._order = sorted(self._node_jobs, key=self._urgency)
        self._remarks = {
            node_job.node: self._remark(node_job, self._states[node_job.node]) for node_job in job.node_jobs
        }
        self._ended = job.state.ended
        self._write_title()

    def _urgency(self, node: str) -> tuple[int, float]:
        slowest_ms = max(
            (self._late_ms[r.rank] for r in self._node_jobs[node].ranks if r.rank in self._slow), default=0
        )
        return min(_ORDER[self._worst(node)], _ORDER["victim"]), -slowest_ms

    def _write_title(self) -> None:
        counts = Counter(state for states in self._states.values() for state in states)
        present = [state for state in MARKS if counts[state]]
        tally = [[MARKS[state], (f" {counts[state]:,} {_noun(state, counts[state])}", "dim")] for state in present]
        in_trouble = counts.keys() & {"failed", "unknown", "stuck"}
        self.annotate(joined(tally, "  "), [MARKS[present[0]]] if in_trouble else ())

    def _record_activity(self, fleet: FleetState) -> None:
        self._fleet = fleet
        live = [telemetry for telemetry in map(self._live, self._node_jobs) if telemetry]
        gpu = mean(self._gpu_now(node) for node in self._node_jobs)
        ib = mean(telemetry.load.ib_pct for telemetry in live)
        # Nodes with neither GPUs nor adapters get no columns for them.
        if self._gpu_pct or (gpu, ib) != (None, None):
            self._gpu_pct.append(gpu)
            self._ib_pct.append(ib)
        self._ib_bytes_per_s = total(telemetry.load.ib_bytes_per_s for telemetry in live)

    def _lay_out(self) -> None:
        if not self._job:
            return
        columns = self._node_columns()
        figures = []
        has_load = bool(self._gpu_pct) and not self._ended
        if has_load:
            figures = [Column(self._title("GPU"), 4, right=True), Column(self._title("IB"), 8, right=True)]
        if self._steps:
            width = max(len(self._step_title), len(f"{max(self._steps.values()):,}"))
            figures.append(Column(self._title(self._step_title), width, right=True))
        if self._late_ms:
            figures.append(Column(self._title("LATE"), 7, right=True))
        remark_width = min(24, max(len(text) for text, _ in self._remarks.values()))
        spare = self.size.width - 5 - remark_width - sum(column.width + column.gap for column in columns + figures)
        spark = max(0, min(len(self._fleet.history), spare - 2)) if self._gpu_pct else 0
        if spark:
            columns.append(Column(self._title("LOAD") if spark >= len("LOAD") else "", spark, gap=1 if figures else 2))
        self.table.columns = [*columns, *figures, Column()]
        self.table.show(self._order, lambda node: self._cells(node, spark, has_load))
        first_remark, _ = self._remarks[self._order[0]]
        if first_remark and not self.table.has_focus:
            self.table.go_to(self._order[0])
        # The title, the header and a blank line on each side of the ranks take four rows.
        room = self.size.height - len(self._order) - 4 - bool(self._gpu_pct)
        ranks = self._lateness_lines(room) if room >= MIN_LATENESS_ROWS and self._late_ms else []
        self._totals.show(
            [
                *ranks,
                *([[]] * (room + 1 - len(ranks)) if ranks else []),
                *([self._totals_line()] if self._gpu_pct else []),
            ]
        )
        # Textual can lose a request for a layout that comes during one, as it does here on a resize.
        height = len(self._totals.lines)
        if height != self._totals.size.height and height < self.size.height:
            self._totals.refresh(layout=True)

    def _lateness_lines(self, room: int) -> list[Line]:
        """List the latest ranks with what their GPUs are doing, and sum up those that find no room."""
        count = len(self._late_ms) if len(self._late_ms) < room else room - 2
        latest = heapq.nlargest(count + 1, self._late_ms, key=self._late_ms.__getitem__)
        wanted = set(latest)
        places = {
            r.rank: (node, r.gpu_index)
            for node, part in self._node_jobs.items()
            for r in part.ranks
            if r.rank in wanted
        }
        node_width = max((len(node) for node, _ in places.values()), default=0)
        lines: list[Line] = [[("  RANKS BY LATENESS", "dim")]]
        for rank in latest[:count]:
            node, index = places.get(rank, ("", None))
            late = (f"{late_text(self._late_ms[rank]):>9}", "warn" if rank in self._slow else "dim")
            step = f"   step {self._steps[rank]:,}" if rank in self._steps else ""
            lines.append(
                [
                    f"  r{rank:<{len(str(max(latest)))}}  {node:<{node_width}}",
                    late,
                    (step + self._gpu_text(node, index), "dim"),
                ]
            )
        if others := len(self._late_ms) - count:
            lines.append([(f"  {counted(others, 'other')} within {self._late_ms[latest[-1]]:.0f} ms", "dim")])
        return lines

    def _gpu_text(self, node: str, index: int | None) -> str:
        telemetry = self._live(node)
        gpu = next((gpu for gpu in telemetry.sample.gpus if gpu.index == index), None) if telemetry else None
        if not gpu:
            return ""
        clock = "" if gpu.clock_mhz is None else f"  {gpu.clock_mhz:,.0f} MHz"
        return f"   GPU {index}  {units.percent(gpu.utilization_pct):>4}  {units.celsius(gpu.temperature_c)}{clock}"

    def _node_columns(self) -> list[Column]:
        """For the node's name, the range of its ranks, and their marks."""
        most_ranks = max(map(len, self._states.values()))
        rank_count = sum(map(len, self._states.values()))
        return [
            Column(self._title("NODE"), min(24, max(4, *map(len, self._node_jobs)))),
            Column(self._title("RANKS"), max(5, 2 * len(str(rank_count)) + 2), right=True, gap=1),
            Column(width=most_ranks if 0 < most_ranks <= MAX_RANK_CELLS else 1),
        ]

    def _title(self, text: str) -> str:
        """A column has a title only if the header would push no node out of view."""
        return text if self.size.height > len(self._order) + 2 else ""

    def _cells(self, node: str, spark: int, has_load: bool) -> Sequence[Cell]:
        ranks, states = self._node_jobs[node].ranks, self._states[node]
        first_and_last = dict.fromkeys(rank.rank for rank in (*ranks[:1], *ranks[-1:]))
        if not 0 < len(states) <= MAX_RANK_CELLS:
            states = [self._worst(node)]
        marks = [MARKS[state] for state in states]
        cells: list[Cell] = [node, ("r" + "-".join(map(str, first_and_last)), "dim"), marks]
        telemetry = self._live(node)
        if spark:
            cells.append(glyphs.sparkline(load_shares(telemetry, self._gpus_of(node)), spark))
        if has_load:
            cells.append(units.percent(self._gpu_now(node)))
            cells.append((units.bit_rate(telemetry.load.ib_bytes_per_s if telemetry else None), "dim"))
        if self._steps:
            step = min((self._steps[rank.rank] for rank in ranks if rank.rank in self._steps), default=None)
            cells.append(units.UNKNOWN if step is None else f"{step:,}")
        if self._late_ms:
            late_ms = max((self._late_ms[rank.rank] for rank in ranks if rank.rank in self._late_ms), default=None)
            cells.append((late_text(late_ms), "warn" if any(rank.rank in self._slow for rank in ranks) else "dim"))
        return [*cells, self._remarks[node]]

    def _remark(self, node_job: NodeJobStatus, states: list[str]) -> Span:
        if node_job.error:
            return node_job.error, "unknown"
        for rank, state in zip(node_job.ranks, states, strict=True):
            if state == "failed":
                return f"r{rank.rank} {exit_text(rank.exit_code)}", "fail"
            if state == "stuck":
                return f"r{rank.rank} is {'suspended' if _is_suspended(rank) else 'stuck'}", "warn"
        if node_job.survivors:
            return f"pid {node_job.survivors[0]} survived", "warn"
        if slow := [rank.rank for rank in node_job.ranks if rank.rank in self._slow]:
            return f"r{max(slow, key=self._late_ms.__getitem__)} is slow", "warn"
        if node_job.quiet_s >= QUIET_FROM_S:
            return f"quiet for {units.duration(node_job.quiet_s)}", "dim"
        return "", ""

    def _totals_line(self) -> Line:
        gpu = "" if self._ended else f" {units.percent(self._gpu_pct[-1])}"
        ib = "" if self._ended else f" {units.bit_rate(self._ib_bytes_per_s)}"
        spark = max(0, (self.size.width - width_of(["  GPU ", " 100%", "   IB ", " 1.0 Tb/s"])) // 2)
        gpus, ports = _sparkline(self._gpu_pct, spark), _sparkline(self._ib_pct, spark)
        return [("  GPU ", "dim"), *gpus, gpu, ("   IB ", "dim"), *ports, ib]

    def _worst(self, node: str) -> str:
        return min(self._states[node], key=_ORDER.__getitem__, default="unknown")

    def _gpus_of(self, node: str) -> set[int]:
        """The indexes of the GPUs that the node's ranks use. Empty, which stands for all, if they have none."""
        return {rank.gpu_index for rank in self._node_jobs[node].ranks if rank.gpu_index is not None}

    def _live(self, node: str) -> NodeTelemetry | None:
        return self._fleet.live(node) if node in self._fleet.nodes else None

    def _gpu_now(self, node: str) -> float | None:
        telemetry, gpus = self._live(node), self._gpus_of(node)
        samples = telemetry.sample.gpus if telemetry else ()
        return mean(gpu.utilization_pct for gpu in samples if not gpus or gpu.index in gpus)


def _sparkline(percentages: Collection[float | None], most_width: int) -> list[Span]:
    shares = (None if pct is None else pct / 100 for pct in percentages)
    return glyphs.sparkline(shares, min(most_width, len(percentages)))


def _noun(state: str, count: int) -> str:
    return "victims" if state == "victim" and count != 1 else state
