"""Typed facts from a node. None always means unknown, never zero."""

from __future__ import annotations

from dataclasses import dataclass

from clusterconsole.backends.records import decode


@dataclass(frozen=True, slots=True)
class GpuProcess:
    pid: int
    user: str | None = None
    command: str | None = None
    memory_bytes: int | None = None
    # The id of our job that it belongs to: CLUSTERCONSOLE_JOB_ID in its environment.
    job: str | None = None


@dataclass(frozen=True, slots=True)
class Gpu:
    # In PCI order.
    index: int
    vendor: str
    name: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    # Why this GPU could not be read at all, such as "GPU is lost".
    error: str | None = None
    utilization_pct: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    pcie_width_max: int | None = None
    nvlinks_active: int | None = None
    nvlinks_total: int | None = None
    ecc_uncorrected_volatile: int | None = None
    numa_node: int | None = None
    # Gaudi's stable id, which differs from the index.
    module_id: int | None = None
    mig_enabled: bool | None = None
    mig_uuids: tuple[str, ...] = ()
    processes: tuple[GpuProcess, ...] | None = None


@dataclass(frozen=True, slots=True)
class IbPort:
    device: str
    port: int
    # As sysfs names them, without the number: "ACTIVE", "DOWN"; "LinkUp", "Polling".
    state: str | None = None
    physical_state: str | None = None
    rate_gbps: float | None = None
    # "InfiniBand", "Ethernet" (RoCE) or "EFA".
    link_layer: str | None = None
    numa_node: int | None = None
    pci_address: str | None = None


@dataclass(frozen=True, slots=True)
class KernelEvent:
    # "xid", "sxid", "oom" or "link".
    kind: str
    text: str
    # By the node's clock.
    at: float | None = None
    code: int | None = None
    pci_address: str | None = None
    pid: int | None = None


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """Everything that the checks read: the answer to "probes.collect.facts"."""

    at: float
    boot_id: str | None = None
    uptime_s: float | None = None
    driver_version: str | None = None
    gpus: tuple[Gpu, ...] = ()
    # Why the node's GPUs could not be listed. A node that simply has none has no error.
    gpu_error: str | None = None
    ib: tuple[IbPort, ...] = ()
    kernel_events: tuple[KernelEvent, ...] | None = None


@dataclass(frozen=True, slots=True)
class GpuSample:
    index: int
    utilization_pct: float | None = None
    memory_used_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    lost: bool = False


@dataclass(frozen=True, slots=True)
class IbSample:
    device: str
    port: int
    active: bool | None = None
    rx_bytes_per_s: float | None = None
    tx_bytes_per_s: float | None = None
    # Since the agent connected.
    new_errors: int | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """What changes by the second: one event of the "probes.telemetry.samples" stream."""

    cpu_pct: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    gpus: tuple[GpuSample, ...] = ()
    ib: tuple[IbSample, ...] = ()


def decode_sample(event: object) -> Sample:
    return decode(Sample, event)
