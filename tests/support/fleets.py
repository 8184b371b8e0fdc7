"""Made-up snapshots, for fleets too large to start and for states that are hard to bring about."""

import dataclasses
import time
from collections import Counter

from clusterconsole.backends.agent.sample import pack_rows
from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.fleet.monitor import Monitor
from clusterconsole.backends.fleet.slow_ports import find_slow_ports
from clusterconsole.backends.fleet.state import FleetState, JobBrief, NodeState
from clusterconsole.backends.fleet.usage import count_usage
from clusterconsole.backends.health.result import CheckResult, CheckStatus, NodeHealth, NodeStatus
from clusterconsole.backends.hosts.host import Host, Selection
from clusterconsole.backends.model.facts import Gpu, IbPort, NodeFacts
from clusterconsole.backends.model.job_status import JobState
from clusterconsole.backends.settings import Settings
from clusterconsole.backends.telemetry.samples import combined, decode_samples, next_telemetry
from clusterconsole.backends.transport.target import TransportOptions

GIB = 2**30
CHECK_IDS = ("gpu_count", "gpu_xid", "gpu_ecc", "hw_ib")
FACTS = NodeFacts(
    0.0,
    driver_version="570.86",
    gpus=tuple(
        Gpu(n, "nvidia", "H100", f"GPU-{n}", f"0000:{n}8:00.0", memory_total_bytes=80 * GIB, processes=())
        for n in range(8)
    ),
    ib=tuple(IbPort(f"mlx5_{n}", 1, "ACTIVE", rate_gbps=400, pci_address=f"0000:{n}9:00.0") for n in range(8)),
)


def problem(check_id, summary, status="fail", **more):
    return CheckResult(check_id, CheckStatus(status), summary, **more)


def node(name, *problems, facts=FACTS, **state):
    checks = {check_id: CheckResult(check_id, CheckStatus.PASS, "fine") for check_id in CHECK_IDS}
    checks |= {check.id: check for check in problems}
    status = next((word for word in ("fail", "warn") if any(check.status == word for check in problems)), "pass")
    health = NodeHealth(name, NodeStatus(status), tuple(checks.values()), facts, checked_at=time.time())
    return NodeState(name, health, **state)


def sample(host=(None, None, None), gpus=(), ports=()):
    """From rows as an agent sends them. A port's row starts with its device, and may leave out its counters."""
    gpus = [(*gpu, None)[:6] for gpu in gpus]
    ports = [(*port, None, None)[:8] for port in ports]
    return one_sample([port[0] for port in ports], pack_rows([host, *gpus, *(port[1:] for port in ports)]))


def one_sample(devices, blob):
    (decoded,) = decode_samples({"devices": devices, "count": 1}, blob)
    return decoded


def reading(util=0, temp=35, *, age_s=0.0, last=None):
    gpus = [(util, util * GIB * 3 // 4, temp, 70 + 6 * util, 0)] * 8
    ports = [(f"mlx5_{n}", 1, 1, util * 300_000_000, util * 300_000_000, 0) for n in range(8)]
    return next_telemetry(
        last, [sample((5, GIB, 8 * GIB), gpus, ports)], FACTS, time.time() - age_s, 0 if age_s else 3600
    )


def watched(seconds=40, *, util=90, temp=65, sent_gbps=250, errors=0, facts=FACTS, ago_s=0):
    """A node's last seconds. Each value is a number, or a function of the device's index and the second."""

    def at(value, index, second):
        return value(index, second) if callable(value) else value

    last, end = None, time.time() - ago_s
    for second in range(seconds):
        loads = [at(util, n, second) for n in range(len(facts.gpus))]
        gpus = [(load, 0, at(temp, n, second), 70 + 6 * (load or 0), 0, 1980) for n, load in enumerate(loads)]
        rates = [at(sent_gbps, n, second) * 125_000_000 for n in range(len(facts.ib))]
        ports = [(f"mlx5_{n}", 1, 1, rate, rate, at(errors, n, second)) for n, rate in enumerate(rates)]
        last = next_telemetry(last, [sample((5, GIB, 8 * GIB), gpus, ports)], facts, end - seconds + 1 + second, 3600)
    return last


def job_on(names, owner="ml", name="pretrain", gpus=range(8)):
    held = dict.fromkeys(names, tuple(gpus))
    return JobBrief(f"{name}-id", name, JobState.RUNNING, tuple(names), time.time() - 5000, owner=owner, gpus=held)


def fleet_of(nodes, readings=None, **more):
    nodes, idle = {entry.name: entry for entry in nodes}, reading()
    readings = {name: idle for name, entry in nodes.items() if entry.health} | (readings or {})
    counts = Counter(entry.condition for entry in nodes.values())
    history = (combined([entry.load for entry in readings.values()]),)
    fleet = FleetState(nodes, readings, counts, history=history, at=time.time(), **more)
    return dataclasses.replace(fleet, usage=count_usage(fleet), slow_ports=find_slow_ports(fleet))


def healthy(count):
    return [node(f"g{number:0{len(str(count))}}") for number in range(1, count + 1)]


def changed(fleet, *nodes, readings=None):
    merged = {**fleet.nodes, **{entry.name: entry for entry in nodes}}
    return dataclasses.replace(fleet_of(merged.values(), {**fleet.readings, **(readings or {})}), jobs=fleet.jobs)


class _StillMonitor(Monitor):
    @property
    def is_running(self):
        return True

    def start(self):
        """No node is contacted."""


def _hold(backend, fleet):
    backend.monitor.fleet = fleet
    backend.health.latest = {name: entry.health for name, entry in fleet.nodes.items() if entry.health}


def showing(fleet):
    """For `open_console`: a backend whose monitor holds `fleet` until the test gives it another."""

    def open_backend():
        hosts = tuple(Host(name, "127.0.0.1", port=1) for name in fleet.nodes)
        backend = Backend(Selection(hosts, "hosts"), TransportOptions(), Settings())
        backend.monitor = _StillMonitor(backend, backend.jobs, simulated=False)
        _hold(backend, fleet)
        return backend

    return open_backend


async def publish(console, fleet):
    await console.call(_hold, fleet)
    await console.until(lambda: console.app.fleet is fleet, "the new snapshot")
    await console.pilot.pause()
