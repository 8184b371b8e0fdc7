"""How many GPUs are busy, held but idle, and free, in all and by user."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from clusterconsole.backends.core.input_first import giving_way
from clusterconsole.backends.fleet.devices import UNKNOWN_USER, Holder, gpu_holders
from clusterconsole.backends.fleet.state import Condition, FleetState, GpuUsage, GpuUse, NodeState, UserUsage
from clusterconsole.backends.telemetry.samples import IN_USE_BYTES, NodeTelemetry, mean
from clusterconsole.backends.telemetry.series import Metric, latest, peaks

IDLE_BELOW_PCT = 5
# Longer than the pause between two steps.
IDLE_FOR_S = 30

_USABLE = (Condition.OK, Condition.WARN)


def count_usage(fleet: FleetState) -> GpuUsage:
    """Count every GPU that a node is known to have, once."""
    counts: Counter[GpuUse] = Counter()
    loads: dict[str, list[float | None]] = defaultdict(list)
    jobs: dict[str, set[str]] = defaultdict(set)
    idle_by_user: Counter[str] = Counter()
    idle: dict[str, int] = Counter()
    for name, node in giving_way(fleet.nodes.items()):
        for use, holder, load_pct in gpu_uses(node, fleet.live(name)):
            counts[use] += 1
            if holder:
                loads[holder.user].append(load_pct)
                if holder.job:
                    jobs[holder.user].add(holder.job.id)
                if use is GpuUse.IDLE:
                    idle_by_user[holder.user] += 1
                    idle[name] += 1
    users = [UserUsage(user, len(of), mean(of), idle_by_user[user], len(jobs[user])) for user, of in loads.items()]
    return GpuUsage(counts, tuple(sorted(users, key=lambda user: (-user.gpus, user.name))), dict(idle))


def gpu_uses(node: NodeState, telemetry: NodeTelemetry | None) -> Iterator[tuple[GpuUse, Holder | None, int | None]]:
    """Give each GPU's use, its holder and its load. `telemetry` is None unless it is live."""
    gpus = node.facts.gpus if node.facts else ()
    if not telemetry:
        yield from [(GpuUse.UNKNOWN if node.condition in _USABLE else GpuUse.UNUSABLE, None, None)] * len(gpus)
        return
    now = telemetry.history[-1]
    loads, used_bytes = now.values(Metric.UTIL), now.values(Metric.MEMORY)
    highest: list[int | None] | None = None
    for gpu, holder in zip(gpus, gpu_holders(node), strict=True):
        is_sampled = gpu.index < len(loads)
        load_pct, used = (loads[gpu.index], used_bytes[gpu.index]) if is_sampled else (None, None)
        # In a container, the processes of others are hidden.
        if not holder and ((load_pct or 0) >= IDLE_BELOW_PCT or (used or 0) > IN_USE_BYTES):
            holder = Holder(UNKNOWN_USER)
        if gpu.error:
            yield GpuUse.UNUSABLE, None, None
        elif holder and load_pct is not None and load_pct < IDLE_BELOW_PCT:
            highest = highest or _highest_loads(telemetry)
            peak = highest[gpu.index]
            yield GpuUse.IDLE if peak is not None and peak < IDLE_BELOW_PCT else GpuUse.BUSY, holder, load_pct
        elif holder:
            yield GpuUse.BUSY, holder, load_pct
        elif node.condition not in _USABLE or (node.exclusions and node.gpu_exclusion(gpu.index)):
            yield GpuUse.UNUSABLE, None, load_pct
        else:
            yield GpuUse.FREE if gpu.processes == () else GpuUse.UNKNOWN, None, load_pct


def _highest_loads(telemetry: NodeTelemetry) -> list[int | None]:
    """Unknown until the whole of `IDLE_FOR_S` has been observed."""
    points = latest(telemetry.history, IDLE_FOR_S)
    if telemetry.at - points[0].since < IDLE_FOR_S:
        return [None] * points[-1].devices.gpu_count
    return peaks(points, Metric.UTIL)
