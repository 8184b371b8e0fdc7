"""The fleet's newest snapshot as Prometheus's metrics. What is unknown or stale has no sample, and is never a zero."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.fleet.state import FleetState, NodeState
from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.telemetry.samples import Sample

_NODE, _GPU, _PORT, _JOB = ("node",), ("node", "gpu"), ("node", "device", "port"), ("job_id", "name")
# By their names less `clusterconsole_`: the labels and the help. A name that ends in _total is a counter's.
METRICS = {
    "snapshot_timestamp_seconds": ((), "When the monitor last brought these figures up to date."),
    "node_up": (_NODE, "1 if the node answers, and 0 if it cannot be reached."),
    "node_status": ((*_NODE, "status"), "1, under the node's present status."),
    "node_excluded": (_NODE, "1 if the node as a whole is kept out of launches."),
    "node_cpu_utilization_ratio": (_NODE, "The share of the node's CPU time that is in use."),
    "node_memory_used_bytes": (_NODE, "The node's memory that is in use."),
    "check_status": ((*_NODE, "check", "status"), "1, under the present status of each check that applies."),
    "gpu_info": ((*_GPU, "uuid", "model"), "1, with what identifies the GPU."),
    "gpu_lost": (_GPU, "1 if the GPU cannot be read."),
    "gpu_utilization_ratio": (_GPU, "The share of the time in which the GPU ran a kernel."),
    "gpu_memory_used_bytes": (_GPU, "The GPU's memory that is in use."),
    "gpu_memory_size_bytes": (_GPU, "All of the GPU's memory."),
    "gpu_temperature_celsius": (_GPU, "The GPU's temperature."),
    "gpu_power_watts": (_GPU, "The power that the GPU draws."),
    "gpu_processes": (_GPU, "How many processes compute on the GPU."),
    "ib_active": (_PORT, "1 if the port is active."),
    "ib_transmitted_bytes_total": (_PORT, "What the port has sent."),
    "ib_received_bytes_total": (_PORT, "What the port has received."),
    "ib_errors_total": (_PORT, "The growth of the port's error counters since the monitor connected."),
    "job_running": (_JOB, "1 for each job that has not ended."),
    "job_stalled": (_JOB, "1 if the job has made no progress for a minute."),
}

# A metric's name, its labels as they are written, and its value.
_Point = tuple[str, str, float | None]

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def exposition(fleet: FleetState) -> bytes:
    """Write every metric that has a sample, in Prometheus's text format.

    Its client library takes ten times as long, and 100 MB, over the 130,000 samples of 1,024 nodes.
    """
    lines: dict[str, list[str]] = {name: [] for name in METRICS}
    for name, labels, value in _points(fleet):
        if value is not None:
            # Adding 0 makes a number of True and False.
            lines[name].append(f"clusterconsole_{name}{{{labels}}} {value + 0}\n")
    families = []
    for name, (_, help_text) in METRICS.items():
        if samples := lines.pop(name):
            kind = "counter" if name.endswith("_total") else "gauge"
            head = f"# HELP clusterconsole_{name} {help_text}\n# TYPE clusterconsole_{name} {kind}\n"
            families.append((head + "".join(samples)).encode(errors="replace"))
    return b"".join(families)


def _labels(names: tuple[str, ...], *values: str) -> str:
    return ",".join(f'{name}="{one_line(text).translate(_ESCAPES)}"' for name, text in zip(names, values, strict=True))


# For those that every node repeats.
_common_labels = functools.lru_cache(maxsize=4096)(_labels)


def _points(fleet: FleetState) -> Iterator[_Point]:
    yield "snapshot_timestamp_seconds", "", fleet.at
    for node in fleet.nodes.values():
        of_node = _labels(_NODE, node.name)
        yield from _node_points(of_node, node)
        if telemetry := fleet.live(node.name):
            yield from _sample_points(of_node, telemetry.sample)
    for job in fleet.jobs:
        if job.state.is_live:
            of_job = _labels(_JOB, job.id, job.name)
            yield "job_running", of_job, 1
            yield "job_stalled", of_job, None if job.is_foreign else job.stalled


def _node_points(of_node: str, node: NodeState) -> Iterator[_Point]:
    yield "node_excluded", of_node, node.exclusion is not None
    if node.status is None:
        return
    yield "node_up", of_node, not node.error
    yield "node_status", f'{of_node},status="{node.status}"', 1
    # The last health of a node that is down is kept for people, who see its age.
    if node.error or not node.health:
        return
    for check in node.health.checks:
        if check.status is not CheckStatus.SKIPPED:
            yield "check_status", f"{of_node},{_common_labels(('check', 'status'), check.id, check.status)}", 1
    for gpu in node.facts.gpus if node.facts else ():
        of_gpu = f'{of_node},gpu="{gpu.index}"'
        model = _common_labels(("model",), gpu.name or "")
        yield "gpu_info", f"{of_gpu},{_labels(('uuid',), gpu.uuid or '')},{model}", 1
        yield "gpu_memory_size_bytes", of_gpu, gpu.memory_total_bytes
        yield "gpu_processes", of_gpu, None if gpu.processes is None else len(gpu.processes)


def _sample_points(of_node: str, sample: Sample) -> Iterator[_Point]:
    yield "node_cpu_utilization_ratio", of_node, _ratio(sample.cpu_pct)
    yield "node_memory_used_bytes", of_node, sample.memory_used_bytes
    for gpu in sample.gpus:
        of_gpu = f'{of_node},gpu="{gpu.index}"'
        yield "gpu_lost", of_gpu, gpu.lost
        yield "gpu_utilization_ratio", of_gpu, _ratio(gpu.utilization_pct)
        yield "gpu_memory_used_bytes", of_gpu, gpu.memory_used_bytes
        yield "gpu_temperature_celsius", of_gpu, gpu.temperature_c
        yield "gpu_power_watts", of_gpu, gpu.power_w
    for port in sample.ib:
        of_port = f"{of_node},{_common_labels(('device', 'port'), port.device, str(port.port))}"
        yield "ib_active", of_port, port.active
        yield "ib_transmitted_bytes_total", of_port, port.tx_bytes
        yield "ib_received_bytes_total", of_port, port.rx_bytes
        yield "ib_errors_total", of_port, port.new_errors


def _ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100
