"""What happened over all of a job's attempts, with an attribute for each key of `report --json`.

Attempts count from 1, times are by this machine's clock, and what could not be known is None.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from clusterconsole.backends.core.codec import TextEnum, encode
from clusterconsole.backends.model.job_status import JobState

# A time and a value. None was not observed.
Point = tuple[float, float | None]


class Activity(TextEnum):
    TRAINING = "training"
    STARTUP = "startup"
    STALLED = "stalled"
    RECOVERY = "recovery"
    REDONE = "redone"
    UNKNOWN = "unknown"


MEANINGS = {
    Activity.TRAINING: "new steps",
    Activity.STARTUP: "from each attempt's start to its first step",
    Activity.STALLED: "no progress",
    Activity.RECOVERY: "from an attempt's failure or end to the next one's start",
    Activity.REDONE: "steps that an earlier attempt had made",
    Activity.UNKNOWN: "no recording, or one with no steps",
}


@dataclass(frozen=True, slots=True)
class Phase:
    activity: Activity
    started_at: float
    ended_at: float


@dataclass(frozen=True, slots=True)
class TimeSplit:
    """Seconds. With a report's `unknown_s`, they add up to its `elapsed_s`."""

    startup: float | None
    training: float | None
    stalled: float | None
    recovery: float
    redone: float | None


@dataclass(frozen=True, slots=True)
class AttemptReport:
    attempt: int
    nodes: tuple[str, ...]
    state: JobState
    cause: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    # When its first rank failed, which is some time before its end.
    failed_at: float | None = None
    # The verdict's sentence and evidence, and the node that it names.
    summary: str | None = None
    evidence: tuple[str, ...] = ()
    node: str | None = None
    first_step: int | None = None
    last_step: int | None = None

    @property
    def steps_text(self) -> str | None:
        if self.last_step is None:
            return None
        return f"to {self.last_step:,}" if self.first_step is None else f"{self.first_step:,}-{self.last_step:,}"

    def lasted_s(self, now: float) -> float | None:
        """Give how long it ran, or has run by `now`."""
        ended_at = now if self.state.is_live else self.ended_at
        return max(0.0, ended_at - self.started_at) if ended_at and self.started_at else None


@dataclass(frozen=True, slots=True)
class Metric:
    attempt: int
    at: float
    step: int | None
    loss: float | None
    throughput: float | None
    unit: str | None


@dataclass(frozen=True, slots=True)
class Progress:
    step: int | None = None
    total_steps: int | None = None
    # Lately, and without stalls.
    step_s: float | None = None
    # Only while it runs.
    left_s: float | None = None

    @property
    def steps_text(self) -> str | None:
        if self.step is None:
            return None
        return f"{self.step:,} of {self.total_steps:,}" if self.total_steps else f"{self.step:,}"


@dataclass(frozen=True, slots=True)
class GpuReport:
    node: str
    index: int
    utilization_mean_pct: float | None
    temperature_max_c: float | None
    energy_wh: float | None
    observed_s: float


@dataclass(frozen=True, slots=True)
class PortReport:
    node: str
    port: str
    received_bytes: float | None
    sent_bytes: float | None
    errors: float | None


@dataclass(frozen=True, slots=True)
class Curve:
    name: str
    unit: str
    points: tuple[Point, ...]
    # The same of the node's other GPUs.
    peers: tuple[Point, ...] = ()


@dataclass(frozen=True, slots=True)
class LastMinutes:
    """What led up to an attempt's failure or stall, on the node that its verdict names, or else on the first."""

    attempt: int
    node: str
    # None for the mean of the node's GPUs.
    gpu: int | None
    started_at: float
    ended_at: float
    curves: tuple[Curve, ...]

    @property
    def place(self) -> str:
        return self.node if self.gpu is None else f"{self.node} GPU {self.gpu}"


@dataclass(frozen=True, slots=True)
class JobReport:
    """What happened over all of a job's attempts, with an attribute for each key of `report --json`."""

    job: str
    name: str
    state: JobState
    started_at: float
    elapsed_s: float
    # The share of the elapsed time that made new steps. None while any of that time is unknown.
    goodput: float | None
    time_s: TimeSplit
    unknown_s: float
    progress: Progress
    attempts: tuple[AttemptReport, ...]
    # In order, with no gaps.
    phases: tuple[Phase, ...]
    metrics: tuple[Metric, ...]
    warnings: tuple[str, ...]
    gpus: tuple[GpuReport, ...] = ()
    ports: tuple[PortReport, ...] = ()
    # Over all of the job's GPUs and ports.
    load: tuple[Curve, ...] = ()
    last_minutes: tuple[LastMinutes, ...] = ()

    @property
    def ended_at(self) -> float:
        """The end of what it covers, which for a live job is when it was made."""
        return self.started_at + self.elapsed_s

    @property
    def energy_text(self) -> str | None:
        energy_wh = sum(gpu.energy_wh or 0 for gpu in self.gpus)
        return watt_hours(energy_wh) if energy_wh else None

    def notable_gpus(self, most: int) -> list[GpuReport]:
        """Give all the GPUs, or if they are more than `most`, the least busy and then the hottest."""
        if len(self.gpus) <= most:
            return list(self.gpus)
        least_busy = sorted(self.gpus, key=lambda gpu: gpu.utilization_mean_pct or 0)[: most // 2]
        hottest = sorted(self.gpus, key=lambda gpu: -(gpu.temperature_max_c or 0))[:most]
        return list(dict.fromkeys(least_busy + hottest))[:most]

    def seconds_by_activity(self) -> dict[Activity, float]:
        """Give the time of each activity that took any."""
        spent = {**encode(self.time_s), "unknown": self.unknown_s}
        return {activity: spent[activity.value] for activity in Activity if spent[activity.value]}

    def training_curves(self) -> list[Curve]:
        """Give the loss and the throughput, where there are any. Each attempt's line is apart from the next."""
        return training_curves(self.metrics)

    def to_json(self) -> dict[str, Any]:
        """Give what `report --json` prints, where a number that JSON lacks is text, such as "nan"."""
        fields: dict[str, Any] = _spelled_out(encode(self))
        return fields


def training_curves(metrics: tuple[Metric, ...]) -> list[Curve]:
    """Give the loss and the throughput of some metrics, in the last one's unit."""
    unit = next((metric.unit for metric in reversed(metrics) if metric.unit), "")
    losses: list[Point] = []
    rates: list[Point] = []
    for before, metric in zip((None, *metrics), metrics, strict=False):
        if before and before.attempt != metric.attempt:
            losses.append((before.at, None))
            rates.append((before.at, None))
        losses.append((metric.at, metric.loss))
        rates.append((metric.at, metric.throughput if metric.unit == unit else None))
    curves = Curve("loss", "", tuple(losses)), Curve("throughput", unit, tuple(rates))
    return [curve for curve in curves if any(value is not None for _, value in curve.points)]


def watt_hours(energy_wh: float | None) -> str:
    """Write an energy in the unit that suits it."""
    if energy_wh is None:
        return "-"
    scale, unit = (1, "Wh") if energy_wh < 1e3 else (1e3, "kWh") if energy_wh < 1e6 else (1e6, "MWh")
    return f"{energy_wh / scale:,.1f} {unit}"


def _spelled_out(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spelled_out, value))
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
