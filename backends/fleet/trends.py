"""One GPU or port over time, beside the median of its peers."""

from __future__ import annotations

import bisect
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from clusterconsole.backends.fleet.devices import device_names, peer_groups
from clusterconsole.backends.fleet.state import FleetState, NodeState
from clusterconsole.backends.history.store import Event
from clusterconsole.backends.telemetry.series import GPU_METRICS, PORT_METRICS, Metric, Point

# Of a larger job, nodes spread evenly over it stand for the rest.
MOST_PEER_NODES = 8
# Two recorders' points do not meet exactly.
_LEAST_GAP_S = 2.0

# A time and the value from then on. None was not observed.
Curve = list[tuple[float, float | None]]
# A GPU's index or a port's name.
Device = int | str


class Trend(NamedTuple):
    metric: Metric
    device: Device
    own: Curve
    peers: Curve


class DeviceHistory(NamedTuple):
    since: float
    until: float
    trends: tuple[Trend, ...]
    # The node's, oldest first.
    events: tuple[Event, ...]
    # Why no more than the last minute is known.
    trouble: str | None

    @property
    def known_s(self) -> float:
        """How far back its first point lies."""
        return self.until - min((trend.own[0][0] for trend in self.trends if trend.own), default=self.until)


def charted(node: NodeState, device: Device) -> list[tuple[Metric, Device]]:
    """List a device's own metrics, and then those of the port or GPU beside it."""
    gpus, ports = device_names(node, Metric.UTIL), device_names(node, Metric.SENT)
    own, others = (GPU_METRICS, PORT_METRICS) if isinstance(device, int) else (PORT_METRICS, GPU_METRICS)
    beside = dict(zip([*gpus, *ports], [*ports, *gpus], strict=True)).get(device) if node.are_rails_paired else None
    return [(metric, device) for metric in own] + [(metric, beside) for metric in others if beside is not None]


def peers_of(fleet: FleetState, name: str, metric: Metric, device: Device) -> dict[str, list[Device]]:
    """Find the devices, by node, that are a device's peers now."""
    node = fleet.nodes[name]
    group = dict(zip(device_names(node, metric), peer_groups(node, metric), strict=True)).get(device)
    in_job = [other for job in node.jobs if job.id == group for other in job.nodes if other in fleet.nodes]
    stride = max(1, -(-len(in_job) // MOST_PEER_NODES))
    found = {}
    for other in dict.fromkeys([name, *in_job[::stride]]):
        row = zip(device_names(fleet.nodes[other], metric), peer_groups(fleet.nodes[other], metric), strict=True)
        found[other] = [peer for peer, its_group in row if its_group == group and (other, peer) != (name, device)]
    return found


def trend(
    fleet: FleetState, name: str, metric: Metric, device: Device, points: Mapping[str, Sequence[Point]], since: float
) -> Trend:
    """Work a chart's two curves out from the points of the node and its peers. Errors add up from `since`."""
    own = [point for point in points[name] if point.at > since]
    values: list[float | None] = [point.value(metric, device) for point in own]
    is_live = bool(fleet.live(name))
    if metric is Metric.ERRORS:
        return Trend(metric, device, _curve(own, _running_total(values), since, is_live), [])
    middles = [(point.since + point.at) / 2 for point in own]
    found: list[list[int]] = [[] for _ in own]
    for other, devices in peers_of(fleet, name, metric, device).items():
        for known, more in zip(found, _values_at(middles, points[other], metric, devices), strict=True):
            known += more
    medians = [statistics.median(known) if known else None for known in found]
    return Trend(metric, device, _curve(own, values, since, is_live), _curve(own, medians, since, is_live))


def _running_total(values: Sequence[float | None]) -> list[float | None]:
    total = 0.0
    totals: list[float | None] = []
    for value in values:
        total += value or 0
        totals.append(None if value is None else total)
    return totals


def _values_at(
    times: Sequence[float], points: Sequence[Point], metric: Metric, devices: Sequence[Device]
) -> Iterator[list[int]]:
    """What is known of some of a node's devices at each of the times."""
    ends, named, places = [point.at for point in points], None, list[int]()
    for at in times:
        point = points[min(bisect.bisect_left(ends, at), len(points) - 1)] if points else None
        if not point or not point.since - _LEAST_GAP_S <= at <= point.at + _LEAST_GAP_S:
            yield []
            continue
        if point.devices is not named:
            named = point.devices
            places = [place for place in map(named.place_of, devices) if place is not None]
        values = point.values(metric)
        yield [value for place in places if (value := values[place]) is not None]


def _curve(points: Sequence[Point], values: Sequence[float | None], since: float, is_live: bool) -> Curve:
    curve: Curve = []
    for point, value, following in zip(points, values, [*points[1:], None], strict=False):
        curve.append((max(since, point.since, curve[-1][0] if curve else since), value))
        if not following:
            curve += [(point.at, value)] if is_live else [(point.at, value), (point.at, None)]
        elif following.since - point.at > _LEAST_GAP_S:
            curve += [(point.at, value), (point.at, None)]
    return curve
