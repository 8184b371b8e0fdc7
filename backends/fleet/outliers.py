"""Every GPU or port against the median of its peers, for one metric."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from clusterconsole.backends.core.input_first import giving_way
from clusterconsole.backends.fleet.devices import peer_groups, readings
from clusterconsole.backends.fleet.state import FleetState, NodeState
from clusterconsole.backends.telemetry.series import Metric

# One sample catches each rank at another part of its step.
WINDOW_S = 10
LEAST_PEERS = 3


class _Tolerance(NamedTuple):
    """How far from its peers a value may lie: by the larger of an amount and a share of their median."""

    amount: float
    share: float = 0.0
    minds_above: bool = True
    minds_below: bool = True


_GBPS = 1e9 / 8
_TOLERANCES = {
    Metric.UTIL: _Tolerance(25),
    Metric.TEMP: _Tolerance(12, minds_below=False),
    Metric.POWER: _Tolerance(50, 0.25),
    Metric.MEMORY: _Tolerance(2 * 2**30, 0.2),
    Metric.CLOCK: _Tolerance(100, 0.15, minds_above=False),
    Metric.SENT: _Tolerance(_GBPS, 0.4, minds_above=False),
    Metric.RECEIVED: _Tolerance(_GBPS, 0.4, minds_above=False),
    Metric.ERRORS: _Tolerance(1, minds_below=False),
}


class Outlier(NamedTuple):
    # In tolerances, so 1 or more.
    distance: float
    value: float
    peers: float


@dataclass(frozen=True)
class Ranking:
    metric: Metric
    # Every node: outliers first, then those that lack a value or hold idle GPUs, and then as in the hostfile.
    names: Sequence[str] = ()
    # By node, and then by the device's place in its row.
    outliers: Mapping[str, Mapping[int, Outlier]] = field(default_factory=dict)
    # By the keys of `peer_groups`.
    medians: Mapping[Hashable, float] = field(default_factory=dict)
    highest: float = 0.0
    most_devices: int = 0

    def peers_of(self, node: NodeState, place: int) -> float | None:
        """The median of a device's peers. None if it has too few."""
        groups = peer_groups(node, self.metric)
        return self.medians.get(groups[place]) if place < len(groups) else None


def distance(metric: Metric, value: float, peers: float) -> float:
    """How many tolerances a value lies from its peers' median, in a direction that matters."""
    amount, share, minds_above, minds_below = _TOLERANCES[metric]
    minds = minds_above if value > peers else minds_below
    return abs(value - peers) / max(amount, share * peers) if minds else 0.0


def rank(fleet: FleetState, metric: Metric) -> Ranking:
    """Find the devices that stand out from their peers, and order the nodes by them. Stale values count in nothing."""
    rows: dict[str, tuple[list[int | None], list[Hashable]]] = {}
    members: dict[Hashable, list[int]] = defaultdict(list)
    for name, node in giving_way(fleet.nodes.items()):
        if telemetry := fleet.live(name):
            values, groups = rows[name] = readings(node, telemetry, metric, WINDOW_S), peer_groups(node, metric)
            for value, group in zip(values, groups, strict=True):
                if value is not None:
                    members[group].append(value)
    # Errors are never normal, however many ports have them.
    medians = {
        group: 0 if metric is Metric.ERRORS else statistics.median(found)
        for group, found in members.items()
        if len(found) >= LEAST_PEERS or metric is Metric.ERRORS
    }
    least = _TOLERANCES[metric].amount
    outliers: dict[str, dict[int, Outlier]] = defaultdict(dict)
    for name, (values, groups) in rows.items():
        for place, (value, peers) in enumerate(zip(values, map(medians.get, groups), strict=True)):
            if value is None or peers is None or abs(value - peers) < least:
                continue
            if (far := distance(metric, value, peers)) >= 1:
                outliers[name][place] = Outlier(far, value, peers)

    idle = fleet.usage.idle_by_node if metric is Metric.UTIL else {}

    def prominence(name: str) -> tuple[float, bool, bool]:
        furthest = max(outliers[name].values()).distance if name in outliers else 0
        is_whole = name in rows and None not in rows[name][0]
        return -furthest, is_whole, name not in idle

    most_devices = max(
        (len(node.rails if metric.is_of_ports else node.facts.gpus) for node in fleet.nodes.values() if node.facts),
        default=0,
    )
    highest = max(map(max, members.values()), default=0)
    return Ranking(metric, sorted(fleet.nodes, key=prominence), dict(outliers), medians, highest, most_devices)
