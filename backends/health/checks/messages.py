"""The checks that judge the kernel's messages by the table, some of them together with the kernel's counters."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from clusterconsole.backends.core.text import counted, size_text
from clusterconsole.backends.health.baseline import gpu_key, pci_key
from clusterconsole.backends.health.checks.base import (
    FAIL,
    LOG_ADVICE,
    LOGS,
    MAX_QUOTED_LINES,
    NO_LOG,
    PASS,
    SKIPPED,
    UNKNOWN,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    excess_growth,
    listed,
    span_text,
)
from clusterconsole.backends.health.log_table import LogRule
from clusterconsole.backends.model.fabric import fabric_ports
from clusterconsole.backends.model.facts import KernelLine, NodeFacts

# A device that failed to start this lately may be failing by turns, even if it is listed now.
RETRYING_S = 600
# Growth that sound hardware shows in an hour. DCGM allows 8 replays a minute.
PCIE_TOLERATED_PER_HOUR = {"correctable": 100, "pcie_replay": 480}
CORRECTED_MEMORY_ERRORS_PER_HOUR = 10
FEW_CORRECTED_MEMORY_ERRORS = 100
FEW_CORRUPTED_BYTES = 256 * 1024

_ADDRESS = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_OTHER_DEVICE = re.compile(r"\bserver \S+|(?:OST|MDT)[0-9a-f]{4}|\bmd\d+|\bnvme\d+")
_TAINTS = {1 << 7: "hit a bug", 1 << 5: "found a damaged memory page"}
_RESEAT = "Have the card and its riser reseated, or the node serviced."
_DIMM = "Have the memory module replaced. `ras-mc-ctl --errors` or the BMC's log names it."


def gpu_log(node: CheckInput) -> CheckFinding:
    """Check for faults that a GPU driver logs without an Xid.

    Warns if a GPU would not start, or on faults of its firmware, of NVLink's set-up, and of AMD's and Gaudi's drivers.
    Fails if an AMD GPU was lost or its reset failed.

    Source: Kernel log
    """
    return _judged(node, "gpu_log", "no GPU driver fault")


def ib_log(node: CheckInput) -> CheckFinding:
    """Check for faults that the network adapters' drivers log.

    Warns on faults of an adapter's firmware, cable or driver, and on transmit timeouts. Fails if a fabric adapter could
    not be recovered.

    Source: Kernel log
    """
    return _judged(node, "ib_log", "no adapter fault")


def storage_log(node: CheckInput) -> CheckFinding:
    """Check for faults of drives, arrays, file systems and their servers.

    Warns on faults of drives, arrays and local file systems, and on NFS and Lustre servers that have not come back.

    Source: Kernel log
    """
    return _judged(node, "storage_log", "no storage fault")


def kernel_log(node: CheckInput) -> CheckFinding:
    """Check for oopses and lock-ups, and for the user's own messages. The taint shows an oops without a log.

    Warns on an oops, repeated lock-ups or stuck processes, processors slowed by heat, a full kernel table, and your own
    messages.

    Source: Kernel log, `/proc/sys/kernel/tainted`
    """
    facts, expected = node.facts, "no oops, lock-up or other known fault"
    tainted = [
        CheckFault(WARN, f"the kernel has {what} since the boot", "Have the node rebooted.")
        for bit, what in _TAINTS.items()
        if (facts.kernel_taint or 0) & bit
    ]
    if facts.kernel_events is None and not tainted:
        return CheckFinding(
            UNKNOWN, f"faults beyond Xids cannot be seen, as {NO_LOG}", expected, None, LOG_ADVICE, LOGS
        )
    return _judged(node, "kernel_log", expected, tainted, "/proc/sys/kernel/tainted")


def pcie_errors(node: CheckInput) -> CheckFinding:
    """Check for PCIe errors: in the log, in the kernel's counters and in the GPUs' own.

    Warns on a fatal or unrecovered error, over 100 corrected ones or 480 replays an hour, a device that left the bus,
    or IOMMU faults.

    Source: AER's counters, driver, kernel log
    """
    facts, faults = node.facts, []
    for device in facts.pci or ():
        errors = device.errors or {}
        if errors.get("fatal"):
            text = f"{device.address} has had {counted(errors['fatal'], 'fatal PCIe error')}"
            faults.append(CheckFault(WARN, text, _RESEAT))
        counts = {"correctable": errors.get("correctable", 0)}
        for _, growth, span_s in excess_growth(node, pci_key(device), counts, PCIE_TOLERATED_PER_HOUR, from_boot=True):
            text = f"{device.address} corrected {growth:,} PCIe errors in {span_text(span_s)}"
            faults.append(CheckFault(WARN, text, _RESEAT))
    for gpu in facts.gpus:
        counts = {"pcie_replay": (gpu.link_errors or {}).get("pcie_replay", 0)}
        for _, growth, span_s in excess_growth(node, gpu_key(gpu), counts, PCIE_TOLERATED_PER_HOUR, from_boot=True):
            text = f"GPU {gpu.index} repeated {growth:,} PCIe packets in {span_text(span_s)}"
            faults.append(CheckFault(WARN, text, _RESEAT, (gpu.index,)))
    has_counters = bool(faults) or any(device.errors for device in facts.pci or ())
    source = "the devices' PCIe error counters" if has_counters else None
    return _judged(node, "pcie_errors", "no PCIe errors of note", faults, source)


def memory_errors(node: CheckInput) -> CheckFinding:
    """Check for errors of the host's memory and processors: in the log, and in the memory controllers' counters.

    Warns on an uncorrected error, over 100 corrected ones at more than 10 an hour, over 256 KiB taken out of use, or
    repeated machine checks.

    Source: EDAC's counters, `/proc/meminfo`, kernel log
    """
    facts, faults = node.facts, []
    if count := facts.memory_errors_uncorrected:
        faults.append(CheckFault(WARN, f"host memory has had {counted(count, 'uncorrected error')}", _DIMM))
    corrected, hours = facts.memory_errors_corrected or 0, (facts.uptime_s or 0) / 3600
    if corrected > max(FEW_CORRECTED_MEMORY_ERRORS, CORRECTED_MEMORY_ERRORS_PER_HOUR * hours):
        faults.append(CheckFault(WARN, f"host memory has corrected {corrected:,} errors since the boot", _DIMM))
    corrupted = facts.memory_corrupted_bytes or 0
    if corrupted > FEW_CORRUPTED_BYTES:
        faults.append(CheckFault(WARN, f"{size_text(corrupted)} of host memory was taken out of use", _DIMM))
    has_counters = bool(faults) or facts.memory_errors_uncorrected is not None
    source = "/sys/devices/system/edac, /proc/meminfo" if has_counters else None
    return _judged(node, "memory_errors", "no host memory errors of note", faults, source)


def device_of(text: str) -> str | None:
    """Find what a kernel message is about: a PCI address, or else a drive, an array or a server."""
    found = _ADDRESS.search(text) or _OTHER_DEVICE.search(text)
    return found[0] if found else None


def _judged(
    node: CheckInput,
    check_id: str,
    expected: str,
    counter_faults: Sequence[CheckFault] = (),
    counters: str | None = None,
) -> CheckFinding:
    """Judge by the check's entries of the table. `counters` names what else was read, which found `counter_faults`."""
    facts = node.facts
    source = ", ".join(filter(None, (facts.log_source, counters)))
    logged = sorted(_logged_faults(node, check_id), key=lambda pair: pair[0].status is not FAIL)
    if logged or counter_faults:
        finding = combined([*dict.fromkeys(fault for fault, _ in logged), *counter_faults], expected, source)
        evidence = [*dict.fromkeys(line for _, line in logged), *(fault.text for fault in counter_faults)]
        return finding._replace(found=listed(evidence, MAX_QUOTED_LINES, "; "))
    if not source:
        return CheckFinding(SKIPPED, f"{NO_LOG}: see kernel_log", expected)
    return CheckFinding(PASS, expected, expected, "none", source=source)


def _logged_faults(node: CheckInput, check_id: str) -> Iterator[tuple[CheckFault, str]]:
    """Each fault, with the latest line that shows it. Lines are counted for each entry and device."""
    shown: dict[tuple[LogRule, str | None], list[KernelLine]] = defaultdict(list)
    for line in node.facts.kernel_lines:
        for rule in node.log_table.rules_shown_by(line.text):
            if rule.check == check_id:
                shown[rule, device_of(line.text)].append(line)
    for (rule, device), lines in shown.items():
        since = _counts_from(node, rule, device)
        times = [at for line in lines for at in line.times if at >= since]
        if len(times) >= rule.count:
            ago = span_text(max(0, node.facts.at - max(times)))
            how_often = f"{len(times)} times, last {ago} ago" if len(times) > 1 else f"{ago} ago"
            yield _fault(node.facts, rule, device), f"{lines[-1].text} ({how_often})"


def _counts_from(node: CheckInput, rule: LogRule, device: str | None) -> float:
    """The time before which the rule's lines are too old, part of the boot, or of a fault that is over."""
    facts = node.facts
    hours = node.profile.xid_hours if rule.hours is None else rule.hours
    starts = [facts.at - 3600 * hours]
    if rule.after_boot_s and facts.uptime_s is not None:
        starts.append(facts.at - facts.uptime_s + rule.after_boot_s)
    for line in facts.kernel_lines:
        if rule.is_cleared_by(line.text) and device in (None, device_of(line.text)):
            starts += line.times[-1:]
    working = {gpu.pci_address for gpu in facts.gpus if not gpu.error} | {port.pci_address for port in facts.ib}
    if rule.until_listed and device and device in working:
        starts.append(facts.at - RETRYING_S)
    return max(starts)


def _fault(facts: NodeFacts, rule: LogRule, device: str | None) -> CheckFault:
    gpus = tuple(gpu.index for gpu in facts.gpus if device and gpu.pci_address == device)
    ports = [port for port in facts.ib if device and port.pci_address == device]
    status = rule.status
    # The log is the whole machine's, with devices that training does not use or that this session is not given.
    if device and _ADDRESS.match(device) and rule.check in ("gpu_log", "ib_log"):
        is_in_use = gpus or any(port in fabric_ports(facts) for port in ports)
        status = status if is_in_use else WARN
    names = [f"GPU {index}" for index in gpus] + [port.device for port in ports] + [device]
    return CheckFault(status, f"{rule.title} ({names[0]})" if device else rule.title, rule.advice, gpus)
