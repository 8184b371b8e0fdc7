"""Settings that make a sound node slow or unusable: those of its GPUs, and what RDMA needs of the kernel."""

from __future__ import annotations

from collections.abc import Iterator

from clusterconsole.backends.health.checks.base import (
    PASS,
    SKIPPED,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    judge_each_gpu,
    listed,
    peers_have,
    unreadable,
)
from clusterconsole.backends.health.devices import training_gpus
from clusterconsole.backends.model.fabric import fabric_ports
from clusterconsole.backends.model.facts import Gpu

# Where a GPU shares a budget with its processor, its limit moves a little.
POWER_TOLERANCE = 0.05

_PASS_DEVICES = "NCCL will fall back to sockets. Load ib_uverbs, or give the container /dev/infiniband."


def gpu_settings(node: CheckInput) -> CheckFinding:
    """Warn of a GPU whose power limit or ECC mode is unlike its peers' or its neighbours', or that refuses work.

    Warns if a GPU's power limit is over 5% below its peers' or neighbours', if ECC is off unlike theirs, or if its
    compute mode refuses programs.

    Source: Driver
    """
    gpus, usual = training_gpus(node.facts), node.peers.values
    indices = {gpu.index for gpu in gpus}

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        if gpu.index not in indices:
            return
        twins = [other for other in gpus if other.name == gpu.name]
        limit_w = usual.get("power_limit") or max(other.power_limit_w or 0 for other in twins)
        if gpu.power_limit_w and gpu.power_limit_w < limit_w * (1 - POWER_TOLERANCE):
            advice = f"The slowest GPU sets a job's pace. Set it with `sudo nvidia-smi -pl {limit_w:.0f}`."
            yield CheckFault(WARN, f"is limited to {gpu.power_limit_w:.0f} W, expected {limit_w:.0f} W", advice)
        if gpu.ecc_enabled is False and usual.get("ecc_enabled", any(other.ecc_enabled for other in twins)):
            advice = "Its memory errors go unseen. Turn ECC on with `sudo nvidia-smi -e 1`, and have the node rebooted."
            yield CheckFault(WARN, "has ECC turned off, unlike the others", advice)
        if gpu.compute_prohibited:
            yield CheckFault(WARN, "is set to refuse all programs", "Allow them with `sudo nvidia-smi -c DEFAULT`.")

    expected = "power limits and ECC modes agree"
    return judge_each_gpu(node, rule, ("power_limit_w", "ecc_enabled"), expected, "these GPUs report no settings")


def rdma_setup(node: CheckInput) -> CheckFinding:
    """Warn if programs cannot open the fabric's adapters, or if its modules or IOMMU mode are unlike the peers'.

    Warns if a fabric adapter has no device file, if a module such as `nvidia_peermem` is loaded only on peers, or if
    the IOMMU's mode is unlike theirs.

    Source: `/dev/infiniband`, `/proc/modules`, the IOMMU's groups
    """
    facts, expected = node.facts, "device files for every adapter, and modules and IOMMU mode as on peers"
    if facts.ib_error:
        return unreadable("the adapters")
    ports = [port for port in fabric_ports(facts) if port.active]
    if not ports:
        return CheckFinding(SKIPPED, "no fabric port is in use")
    faults = list(_unlike_peers(node))
    with_files = [port for port in ports if port.has_device_file]
    should_have = node.peers.values.get("device_files")
    closed = [
        port.device for port in ports if port.has_device_file is False or (should_have and port not in with_files)
    ]
    if closed:
        faults.insert(0, CheckFault(WARN, f"/dev/infiniband has no file for {listed(closed, 4)}", _PASS_DEVICES))
    elif not with_files and facts.rdma_modules is not None and "ib_uverbs" not in facts.rdma_modules:
        faults.insert(0, CheckFault(WARN, "ib_uverbs is not loaded", _PASS_DEVICES))
    if faults:
        return combined(list(dict.fromkeys(faults)), expected)
    if not with_files:
        return CheckFinding(SKIPPED, "sysfs names no device file for the adapters")
    found = f"{listed(facts.rdma_modules or ()) or 'device files'}; IOMMU {facts.iommu}"
    return CheckFinding(PASS, "RDMA is set up", expected, found)


def _unlike_peers(node: CheckInput) -> Iterator[CheckFault]:
    facts, modules, iommu = node.facts, node.peers.usual.get("rdma_modules"), node.peers.usual.get("iommu")
    if modules and facts.rdma_modules is not None:
        for name in modules.value:
            if name not in facts.rdma_modules:
                advice = f"Transfers may take a slower path. Load it with `sudo modprobe {name}`."
                yield CheckFault(WARN, f"{name} is not loaded, where {peers_have(modules, 'it')}", advice)
    if iommu and facts.iommu not in (None, iommu.value):
        advice = "It can slow or block GPUDirect. Compare /proc/cmdline and the BIOS's settings with its peers'."
        yield CheckFault(WARN, f"the IOMMU is {facts.iommu}, where {peers_have(iommu)}", advice)
