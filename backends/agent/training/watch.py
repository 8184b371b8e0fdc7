"""Follow the step and the loss in a node's output, and tell when the loss stays NaN or infinite."""

import contextlib
import math
import re
import time
from typing import Any

from .. import protocol
from ..jobs import logfile
from .lines import LINE_BYTES, MetricValues, parse_line, total_steps
from .names import UNITS

# The loss has diverged after this many reports in a row that are not finite, or after fewer that last this long.
DIVERGED_REPORTS = 10
SLOW_DIVERGED_REPORTS, SLOW_DIVERGED_S = 3, 600.0
# Ranks that share a pipe each report the same step. Without its number, only their timing shows that.
SAME_STEP_S, SAME_STEP_LINES = 0.05, 16

# Parsing is paid for from an allowance, so that a flood of losses costs about a hundredth of a CPU.
ALLOWANCE_BYTES = 256 * 1024
ALLOWANCE_BYTES_PER_S = 32 * 1024
# Once it is spent, reading rests until enough lines in a row can be read to show a divergence.
RESUME_BYTES = 64 * 1024

_LINE_COST_BYTES = 64
_LOSS_AND_VALUE = re.compile(rb"loss[\w/]{0,24}(?: value| is)?[^\w\n]{1,12}(?:\d|nan|inf|tensor|array|np\.)")
_STEP_KEYWORDS = (b"loss", b"step", b"iter", b"it/s", b"s/it")


class _NanRun:
    """Reports in a row of a loss that is not finite, each of another step."""

    def __init__(self, at: float, step: "int | None") -> None:
        self.first_step = step
        self._began_at = self._counted_at = at
        self._steps = [step]
        self._uncounted = 0

    @property
    def is_divergence(self) -> bool:
        is_long = self._counted_at - self._began_at >= SLOW_DIVERGED_S
        return len(self._steps) >= (SLOW_DIVERGED_REPORTS if is_long else DIVERGED_REPORTS)

    def add(self, at: float, step: "int | None", stride: int) -> None:
        """Count a report, unless it may repeat an earlier one. A loss is new only every `stride` steps."""
        if step is None:
            self._uncounted += 1
            is_new = at - self._counted_at >= SAME_STEP_S or self._uncounted >= SAME_STEP_LINES
        else:
            is_new = all(earlier is None or abs(step - earlier) >= stride for earlier in self._steps)
        if is_new and not self.is_divergence:
            self._steps.append(step)
            self._counted_at, self._uncounted = at, 0


class TrainingWatch:
    """Reads one node's output for the supervisor. No method raises: watching a job must never be what ends it."""

    def __init__(self) -> None:
        self._step: "int | None" = None
        self._furthest_step: "int | None" = None
        self._loss: "float | None" = None
        self._throughput: "float | None" = None
        self._unit: "str | None" = None
        self._rank_steps: "dict[int, int]" = {}
        # The newest line that gave the step, until it has been searched for the total.
        self._step_line = b""
        self._total_steps: "int | None" = None
        self._nan_run: "_NanRun | None" = None
        self._has_direct_loss = False
        self._has_step_with_loss = False
        # For how many steps a progress bar shows one loss, and the step at which it last changed.
        self._bar_stride = 1
        self._changed_at_step: "int | None" = None
        self._last_losses: "dict[int, float]" = {}
        self._unfinished: "dict[int, bytes]" = {}
        self._unread = logfile.NO_RANK, b""
        self._allowance_bytes: float = ALLOWANCE_BYTES
        self._refilled_at = time.monotonic()
        self._is_resting = False

    @property
    def has_diverged(self) -> bool:
        return self._nan_run is not None and self._nan_run.is_divergence

    def restore(self, stored: "protocol.Training | None") -> None:
        """Take over how far a killed supervisor had seen the job get."""
        if stored:
            self._step, self._furthest_step = stored["step"], stored["furthest_step"]

    def observe(self, record: logfile.Record) -> None:
        """Look at a record on its way to the log."""
        if record.rank == logfile.NO_RANK or record.kind not in (logfile.OUTPUT, logfile.EXIT):
            return
        data = self._unfinished.get(record.rank, b"") + (record.data if record.kind == logfile.OUTPUT else b"\n")
        data = data.replace(b"\r", b"\n")
        end = data.rfind(b"\n") + 1
        self._unfinished[record.rank] = data[end : end + LINE_BYTES]
        if end > 1:
            with contextlib.suppress(Exception):
                self._scan(record, data[:end])

    def catch_up(self) -> None:
        """Read the newest line that may hold a step. Call it now and then: such lines are too many to read each."""
        (rank, line), self._unread = self._unread, (logfile.NO_RANK, b"")
        with contextlib.suppress(Exception):
            values = parse_line(line) if line else None
            if values:
                self._note(values, rank, line)

    def report(self) -> "dict[str, Any]":
        """Give the latest step, loss and throughput, for the recording."""
        self.catch_up()
        loss = None if self._loss is None else repr(self._loss)
        return {"step": self._step, "loss": loss, "throughput": self._throughput, "unit": self._unit}

    def status(self) -> "protocol.Training":
        """Describe the training as far as the output has shown it."""
        self.catch_up()
        line, self._step_line = self._step_line, b""
        if line and self._step is not None:
            self._total_steps = total_steps(line, self._step) or self._total_steps
        run = self._nan_run if self.has_diverged else None
        return {
            "total_steps": self._total_steps,
            "rank_steps": {str(rank): step for rank, step in self._rank_steps.items()},
            "step": self._step,
            "furthest_step": self._furthest_step,
            "loss": None if self._loss is None else repr(self._loss),
            "diverged": run is not None,
            "nan_since_step": run.first_step if run else None,
        }

    def warnings(self) -> "list[str]":
        """Give the warning that the loss has diverged, if it has."""
        if not self._nan_run or not self.has_diverged:
            return []
        step = self._nan_run.first_step
        return ["the loss has been NaN or infinite" + ("" if step is None else f" since step {step}")]

    def _scan(self, record: logfile.Record, lines: bytes) -> None:
        lowered = lines.lower()
        found = _LOSS_AND_VALUE.search(lowered)
        if found and not self._may_parse():
            # What goes unread may be finite, so the reports before and after it are not in a row.
            self._nan_run = self._nan_run if self.has_diverged else None
            found = None
        read_to = 0
        while found:
            start, read_to = _line_at(lines, found.start())
            self._allowance_bytes -= min(read_to - start, LINE_BYTES) + _LINE_COST_BYTES
            self._read(record, lines[start:read_to])
            found = _LOSS_AND_VALUE.search(lowered, read_to)
        newest = max(lowered.rfind(keyword, max(read_to, len(lines) - LINE_BYTES)) for keyword in _STEP_KEYWORDS)
        if newest >= 0:
            start, end = _line_at(lines, newest)
            self._unread = record.rank, lines[start:end]

    def _may_parse(self) -> bool:
        refilled_at, self._refilled_at = self._refilled_at, time.monotonic()
        earned = (self._refilled_at - refilled_at) * ALLOWANCE_BYTES_PER_S
        self._allowance_bytes = min(ALLOWANCE_BYTES, self._allowance_bytes + earned)
        self._is_resting = self._allowance_bytes < (RESUME_BYTES if self._is_resting else 0)
        return not self._is_resting

    def _read(self, record: logfile.Record, line: bytes) -> None:
        values = parse_line(line)
        if not values:
            return
        self.catch_up()
        if values.loss is None or values.is_indirect:
            self._note(values, record.rank, line)
        elif not math.isfinite(values.loss):
            self._note(values, record.rank, line)
            self._last_losses.pop(record.rank, None)
            if self._nan_run:
                self._nan_run.add(record.at, values.step, self._bar_stride if b"%|" in line else 1)
            else:
                self._nan_run = _NanRun(record.at, values.step)
        # A pipeline's early stages report a constant in place of the loss, which says nothing against a NaN.
        elif self._last_losses.get(record.rank) != values.loss:
            self._note(values, record.rank, line)
            self._note_change(values.step)
            self._last_losses[record.rank], self._nan_run = values.loss, None
        elif not self._nan_run:
            self._note(values, record.rank, line)

    def _note_change(self, step: "int | None") -> None:
        if step is not None and self._changed_at_step is not None and step > self._changed_at_step:
            self._bar_stride = step - self._changed_at_step
        self._changed_at_step = step

    def _note(self, values: MetricValues, rank: int, line: bytes) -> None:
        # Of several rates, the one in the best unit is kept.
        is_best = values.unit in UNITS[: UNITS.index(self._unit or UNITS[-1]) + 1]
        if is_best and values.throughput is not None and math.isfinite(values.throughput):
            self._throughput, self._unit = values.throughput, values.unit
        if values.loss is not None and not (values.is_indirect and self._has_direct_loss):
            self._loss, self._has_direct_loss = values.loss, not values.is_indirect
        if values.step is None or (values.loss is None and self._has_step_with_loss):
            return
        # Until a step comes with a loss, it may be a count of something else, such as a bar over the data.
        if values.loss is not None and not self._has_step_with_loss:
            self._has_step_with_loss, self._furthest_step = True, None
        self._step, self._furthest_step = values.step, max(values.step, self._furthest_step or 0)
        self._rank_steps[rank], self._step_line = values.step, line[:LINE_BYTES]


def _line_at(lines: bytes, offset: int) -> "tuple[int, int]":
    return lines.rfind(b"\n", 0, offset) + 1, lines.index(b"\n", offset)
