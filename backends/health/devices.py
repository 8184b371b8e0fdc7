"""What the checks and the tallies of peers both work out about a node's devices."""

from __future__ import annotations

import re

from clusterconsole.backends.health.log_table import LINK_LIMITED
from clusterconsole.backends.model.facts import Gpu, Mount, NodeFacts, PciDevice
from clusterconsole.backends.model.memo import for_the_last_facts

GPU_KINDS = ("nvidia", "amd", "gaudi")
ADAPTER_KINDS = ("infiniband", "efa", "ethernet")
# Below this, a GPU may lower its PCIe speed to save power.
BUSY_PCT = 50

_DISPLAY_CARD = re.compile(r"Display|\bNVS\b|\bGT \d|\b(RTX A|T|P|K)(400|600|620|1000)\b")
_LIMITED = re.compile(rf"(\S+): [\d.]+ Gb/s available {LINK_LIMITED} .*? x(\d{{1,2}}) link at")


@for_the_last_facts
def training_gpus(facts: NodeFacts) -> list[Gpu]:
    """Pick the GPUs that are there to compute. A display card beside them is an optional part."""
    displays = display_addresses(facts)
    gpus = [gpu for gpu in facts.gpus if gpu.pci_address not in displays and not _DISPLAY_CARD.search(gpu.name or "")]
    return gpus or list(facts.gpus)


def display_addresses(facts: NodeFacts) -> set[str]:
    """Give the PCI addresses of the GPUs that have a display output, on a node where others have none."""
    on_bus = [device for device in facts.pci or () if device.kind in GPU_KINDS]
    displays = {device.address for device in on_bus if device.vga}
    return displays if len(displays) < len(on_bus) else set()


def gpus_on_bus(facts: NodeFacts) -> list[PciDevice]:
    """Pick the training GPUs on the PCI bus, whether or not the driver shows them."""
    vendors = {gpu.vendor for gpu in facts.gpus} or set(GPU_KINDS)
    optional = {gpu.pci_address for gpu in facts.gpus} - {gpu.pci_address for gpu in training_gpus(facts)}
    optional |= display_addresses(facts)
    return [device for device in facts.pci or () if device.kind in vendors and device.address not in optional]


def generation_under_load(gpu: Gpu, facts: NodeFacts) -> int | None:
    """Give the GPU's PCIe generation, if it is busy enough for that to mean something."""
    if (gpu.utilization_pct or 0) < BUSY_PCT:
        return None
    on_bus = (device.generation for device in facts.pci or () if device.address == gpu.pci_address)
    return gpu.pcie_generation or next(on_bus, None)


def bridge_widths(facts: NodeFacts) -> dict[str, int]:
    """Give the narrowest link above each device, by its address.

    Where sysfs shows no bridge, the kernel's notice from when the driver loaded serves.
    """
    notices = filter(None, (_LIMITED.search(line.text) for line in facts.kernel_lines if LINK_LIMITED in line.text))
    logged = {notice[1]: int(notice[2]) for notice in notices}
    widths = {one.address: one.bridge_width or logged.get(one.address) or one.width for one in facts.pci or ()}
    return {address: width for address, width in widths.items() if width}


def adapter_generation(device: PciDevice) -> int | None:
    """Give the slowest PCIe generation between an adapter and the processor."""
    return device.generation and min(device.generation, device.bridge_generation or device.generation)


def lasting_mounts(facts: NodeFacts) -> list[Mount]:
    """Pick the file systems that like nodes should share: not a user's own, nor one that comes and goes."""
    return [one for one in facts.mounts or () if not one.automounted and not one.type.startswith("fuse")]
