"""Ports that carry less than their peers in the same job, though their links are up."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from clusterconsole.backends.core.input_first import giving_way
from clusterconsole.backends.fleet.devices import holders, readings
from clusterconsole.backends.fleet.outliers import LEAST_PEERS, distance
from clusterconsole.backends.fleet.state import FleetState, JobBrief, NodeState, SlowPort
from clusterconsole.backends.telemetry.series import Metric, latest

WINDOW_S = 30


class _Port(NamedTuple):
    node: NodeState
    rail: int
    sent: int


def find_slow_ports(fleet: FleetState) -> tuple[SlowPort, ...]:
    """Name each job's slow ports, with those on one rail together."""
    jobs: dict[str, JobBrief] = {}
    ports: dict[str, dict[str, list[_Port]]] = defaultdict(lambda: defaultdict(list))
    for name, node in giving_way(fleet.nodes.items()):
        telemetry = fleet.live(name) if node.jobs else None
        if not telemetry or telemetry.at - latest(telemetry.history, WINDOW_S)[0].since < WINDOW_S:
            continue
        row = zip(holders(node, Metric.SENT), readings(node, telemetry, Metric.SENT, WINDOW_S), strict=True)
        for rail, (holder, sent) in enumerate(row):
            # A port that is down is a failed check already.
            if holder and holder.job and sent is not None and node.rails[rail].active:
                jobs[holder.job.id] = holder.job
                ports[holder.job.id][name].append(_Port(node, rail, sent))
    return tuple(slow for job_id, job in jobs.items() for slow in _of_job(job, list(ports[job_id].values())))


def _of_job(job: JobBrief, nodes: list[list[_Port]]) -> Iterator[SlowPort]:
    everyone = [port.sent for ports in nodes for port in ports]
    if len(job.nodes) < 2 or len(everyone) < LEAST_PEERS:
        return
    peers = statistics.median(everyone)
    rails: dict[int, list[_Port]] = defaultdict(list)
    for ports in nodes:
        # A node whose ports all carry less has another part in the job, as the last stage of a pipeline does.
        neighbours = statistics.median(port.sent for port in ports) if len(ports) > 1 else peers
        usual = min(peers, neighbours)
        for port in ports:
            if port.sent < usual and distance(Metric.SENT, port.sent, usual) >= 1:
                rails[port.rail].append(port)
    for rail, slow in sorted(rails.items()):
        names = tuple(port.node.name for port in slow)
        is_whole_rail = len(slow) > 1 and 2 * len(slow) >= len(nodes)
        sent = statistics.median(port.sent for port in slow)
        yield SlowPort(job, rail, slow[0].node.rails[rail].device, names, is_whole_rail, sent, peers)
