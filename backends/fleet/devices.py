"""A node's GPUs or fabric ports as a row: who holds each, which are its peers, and what each reads."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from clusterconsole.backends.fleet.state import JobBrief, NodeState
from clusterconsole.backends.telemetry.samples import NodeTelemetry
from clusterconsole.backends.telemetry.series import Metric, latest, summary

UNKNOWN_USER = "unknown"


class Holder(NamedTuple):
    user: str
    # None for a process that belongs to no known job.
    job: JobBrief | None = None

    def __str__(self) -> str:
        return f"{self.user} · {self.job.name}" if self.job else self.user


def gpu_holders(node: NodeState) -> list[Holder | None]:
    """Say who holds each GPU, in the order of the node's facts."""
    by_index: dict[int, Holder] = {}
    unplaced = None
    for job in reversed(node.jobs):
        holder = Holder(job.owner or UNKNOWN_USER, job)
        by_index.update(dict.fromkeys(job.gpus.get(node.name, ()), holder))
        # Until its ranks have opened their GPUs, any of them may be its own.
        if node.name not in job.gpus and not job.is_foreign:
            unplaced = holder
    return [
        by_index.get(gpu.index) or (Holder(gpu.processes[0].user or UNKNOWN_USER) if gpu.processes else unplaced)
        for gpu in (node.facts.gpus if node.facts else ())
    ]


def holders(node: NodeState, metric: Metric) -> list[Holder | None]:
    """Say who uses each device. A port goes with its GPU, or if they do not pair off, with whoever holds them all."""
    of_gpus = gpu_holders(node)
    if not metric.is_of_ports or node.are_rails_paired:
        return of_gpus
    is_one_holder = of_gpus and of_gpus.count(of_gpus[0]) == len(of_gpus)
    return [of_gpus[0] if is_one_holder else None] * len(node.rails)


def peer_groups(node: NodeState, metric: Metric) -> list[Hashable]:
    """Give each device a key that its peers share: those of its job, or else those on its node that are used alike."""
    return [
        holder.job.id if holder and holder.job else (node.name, holder and holder.user)
        for holder in holders(node, metric)
    ]


def device_names(node: NodeState, metric: Metric) -> Sequence[int | str]:
    """The GPUs' indices, or the fabric ports' names."""
    if metric.is_of_ports:
        return [port.name for port in node.rails]
    return [gpu.index for gpu in node.facts.gpus] if node.facts else []


def readings(node: NodeState, telemetry: NodeTelemetry, metric: Metric, seconds: float = 0) -> list[int | None]:
    """Give each device's newest value, or that over some `seconds`. Errors count from when the node was reached."""
    if metric is Metric.ERRORS:
        values = [None if count < 0 else count for count in telemetry.errors]
    else:
        values = summary(latest(telemetry.history, seconds), metric)
    places = map(telemetry.history[-1].devices.place_of, device_names(node, metric))
    return [None if place is None else values[place] for place in places]
