"""The width and speed of the PCIe links of GPUs, adapters and drives, and of the bridges above them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from clusterconsole.backends.health.checks.base import (
    FAIL,
    PASS,
    SKIPPED,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    judge_each_gpu,
)
from clusterconsole.backends.health.devices import (
    ADAPTER_KINDS,
    adapter_generation,
    bridge_widths,
    generation_under_load,
    training_gpus,
)
from clusterconsole.backends.model.fabric import fabric_ports
from clusterconsole.backends.model.facts import Gpu, PciDevice

# No machine for training is built this slow, so a link that is has failed to train.
FALLBACK_GENERATION = 2

# They state 16 lanes, and healthy cloud machines give them 8.
_OFTEN_ON_8_LANES = re.compile(r"\b(T4|T4G|L4|L40S?|A10G)\b")
# They reach their processor over NVLink, and their PCIe link carries no data.
_ON_A_SUPERCHIP = re.compile(r"\b(GB10|GH200|GB[23]00)\b")
_RESEAT = "It works, but more slowly. Have the node power-cycled, and the card reseated if it stays so."
_BUS = "/sys/bus/pci/devices"


def pcie_width(node: CheckInput) -> CheckFinding:
    """Check that devices have all their PCIe lanes and their full speed. A GPU's speed is judged only under load.

    Warns if a GPU, an adapter, a drive or a bridge above them is narrower or slower than it should be. Fails below the
    profile's width.

    Source: Driver, PCI bus
    """
    facts, expected = node.facts, "full PCIe width and speed"
    bus = {device.address: device for device in facts.pci or ()}
    gpus = [gpu for gpu in training_gpus(facts) if not _ON_A_SUPERCHIP.search(gpu.name or "")]
    indices = {gpu.index for gpu in gpus}

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        if gpu.index in indices:
            device = bus.get(gpu.pci_address or "") or PciDevice("", gpu.vendor)
            yield from _narrow_gpu(node, gpu, device)
            yield from _slow_gpu(node, gpu, device)

    finding = judge_each_gpu(node, rule, ("pcie_width",), expected, "no PCIe width is reported")
    if faults := list(_bus_faults(node, gpus)):
        if finding.status in (WARN, FAIL):
            faults.insert(0, CheckFault(finding.status, finding.summary, _RESEAT, finding.gpus))
        return combined(faults, expected, _BUS)
    in_use = {one.pci_address for one in facts.gpus} | {one.pci_address for one in facts.ib}
    seen = any(one.width and (one.kind == "infiniband" or one.address in in_use) for one in bus.values())
    if finding.status is SKIPPED and seen:
        return CheckFinding(PASS, expected, expected, expected, source=_BUS)
    return finding


def _narrow_gpu(node: CheckInput, gpu: Gpu, device: PciDevice) -> Iterator[CheckFault]:
    wanted = node.profile.pcie_width
    widest = max(other.pcie_width or 0 for other in node.facts.gpus)
    width = gpu.pcie_width or device.width
    most = gpu.pcie_width_max or device.width_max or widest
    if _OFTEN_ON_8_LANES.search(gpu.name or ""):
        most = min(most, max(widest, 8))
    needed = wanted or node.peers.values.get("gpu_width", min(most, device.slot_width_max or most))
    if width and width < needed:
        yield CheckFault(FAIL if wanted else WARN, f"is on PCIe x{width}, expected x{needed}", _RESEAT)


def _slow_gpu(node: CheckInput, gpu: Gpu, device: PciDevice) -> Iterator[CheckFault]:
    facts, usual = node.facts, node.peers.values
    most = gpu.pcie_generation_max or device.generation_max or 0
    generation = generation_under_load(gpu, facts)
    if generation:
        # A virtual machine does not know what its host can do, so the GPU's own maximum alone is no standard.
        twins = [generation_under_load(other, facts) or 0 for other in facts.gpus if other.name == gpu.name]
        needed = usual.get("gpu_generation") or max(*twins, min(most, device.slot_generation_max or 0))
        if generation <= FALLBACK_GENERATION:
            needed = max(needed, most)
        if generation < needed:
            yield CheckFault(WARN, f"runs at PCIe Gen{generation} under load, expected Gen{needed}", _RESEAT)
            return
    if gpu.pcie_generation_max and most < usual.get("gpu_generation_max", 0):
        text = f"is limited to PCIe Gen{most}, expected Gen{usual['gpu_generation_max']}"
        yield CheckFault(WARN, text, "Compare the BIOS's PCIe settings with its peers'.")


def _bus_faults(node: CheckInput, gpus: list[Gpu]) -> Iterator[CheckFault]:
    """Fabric adapters and GPUs' bridges are held to what they can do. Other devices are only held to their peers."""
    facts, usual = node.facts, node.peers.values
    names = {port.pci_address: port.device for port in facts.ib}
    indices = {gpu.pci_address: gpu.index for gpu in gpus}
    fabric = {port.pci_address for port in fabric_ports(facts)}
    adapters = [
        device
        for device in facts.pci or ()
        if device.address in fabric or (device.kind in ("infiniband", "efa") and device.address not in names)
    ]
    bridges, adapter_addresses = bridge_widths(facts), {adapter.address for adapter in adapters}
    for device in facts.pci or ():
        address, width = device.address, device.width
        if address in indices:
            name, blamed = f"GPU {indices[address]}", [indices[address]]
        elif device.kind in (*ADAPTER_KINDS, "nvme"):
            name, blamed = names.get(address, address), []
        else:
            continue
        own = address in adapter_addresses
        needed = usual.get(f"width {address}", _designed_width(device, usual.get("ib_width")) if own else 0)
        if width and not blamed and width < needed:
            yield CheckFault(WARN, f"{name} is on PCIe x{width}, expected x{needed}", _RESEAT)
        elif width and bridges[address] < width:
            # A hypervisor's bridges state one lane, whatever lies behind them.
            designed = (device.bridge_width_max or width) if (own or blamed) and bridges[address] > 1 else 0
            needed = min(width, usual.get(f"bridge {address}", designed))
            if bridges[address] < needed:
                text = f"a bridge above {name} is on PCIe x{bridges[address]}, expected x{needed}"
                yield CheckFault(WARN, text, _RESEAT, tuple(blamed))
        generation = adapter_generation(device) if device.kind in ADAPTER_KINDS else None
        needed = usual.get(f"generation {address}", _designed_generation(device, adapters) if own else 0)
        if generation and generation < needed:
            yield CheckFault(WARN, f"{name} runs at PCIe Gen{generation}, expected Gen{needed}", _RESEAT)


def _designed_width(device: PciDevice, narrowest_of_peers: int | None) -> int:
    most = device.width_max or 0
    return min(most, device.slot_width_max or most, narrowest_of_peers or most)


def _designed_generation(device: PciDevice, adapters: list[PciDevice]) -> int:
    """What it and its slot can do, or else what the node's other such adapters reach."""
    most = device.generation_max or 0
    if device.generation and device.generation <= FALLBACK_GENERATION:
        return most
    if device.slot_generation_max and adapter_generation(device) == device.generation:
        return min(most, device.slot_generation_max)
    return max(adapter_generation(other) or 0 for other in adapters if other.generation_max == device.generation_max)
