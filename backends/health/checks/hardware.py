"""What the machine is built of. A difference from the profile fails, and one from peers only warns."""

from __future__ import annotations

from collections.abc import Iterator

from clusterconsole.backends.core.text import counted, size_text
from clusterconsole.backends.health.checks.base import (
    FAIL,
    NOTHING_TO_COMPARE,
    PASS,
    SKIPPED,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    from_peers,
    from_profile,
    listed,
    peers_have,
    unreadable,
)
from clusterconsole.backends.health.peers import MEMORY_TOLERANCE, ethernet_links
from clusterconsole.backends.health.profile import SizeRange

# Azure's files list it because their checks run in Docker, which ours do not need.
_DOCKER_BRIDGE = "docker0"


def _compared(found: str, fits: bool, expected: str, advice: str, peers: str | None = None) -> CheckFinding:
    """Pass or fault one value. `peers` is the phrase for what they have, if the expectation is theirs."""
    source = from_peers(expected) if peers else from_profile(expected)
    if fits:
        return CheckFinding(PASS, found, source, found)
    summary = f"{found}, where {peers}" if peers else f"{found}, expected {expected}"
    return CheckFinding(WARN if peers else FAIL, summary, source, found, advice)


def hw_cpuinfo(node: CheckInput) -> CheckFinding:
    """Compare the numbers of sockets, cores and threads with the profile's, or else the peers'.

    Sockets, cores and threads. Fails against the profile, and warns against peers.

    Source: `/proc/cpuinfo`
    """
    facts, profile, usual = node.facts, node.profile, node.peers.usual.get("cpu")
    if not facts.cpu_threads:
        return unreadable("/proc/cpuinfo")
    counts = (facts.cpu_sockets, facts.cpu_cores, facts.cpu_threads)
    wanted = (profile.cpu_sockets, profile.cpu_cores, profile.cpu_threads)
    found, advice = _cpu_text(counts), "Check the BIOS's SMT setting, and `lscpu` for processors that are offline."
    if any(wanted):
        fits = all(not has or not needs or has == needs for has, needs in zip(counts, wanted, strict=True))
        return _compared(found, fits, _cpu_text(wanted), advice)
    if usual:
        expected = _cpu_text(usual.value)
        return _compared(found, counts == usual.value, expected, advice, peers_have(usual, expected))
    return CheckFinding(PASS, found, NOTHING_TO_COMPARE, found)


def _cpu_text(counts: tuple[int | None, ...]) -> str:
    return ", ".join(
        counted(count, noun) for count, noun in zip(counts, ("socket", "core", "thread"), strict=True) if count
    )


def hw_physmem(node: CheckInput) -> CheckFinding:
    """Compare the size of memory with the profile's, or else the peers'.

    Fails outside the profile's range. Warns at over 2% less than peers.

    Source: `/proc/meminfo`
    """
    size, wanted, usual = node.facts.memory_total_bytes, node.profile.memory, node.peers.usual.get("memory")
    if size is None:
        return unreadable("/proc/meminfo")
    found, advice = f"{size_text(size)} of memory", "A memory module may have failed. See `sudo dmidecode -t memory`."
    if wanted:
        return _compared(found, wanted.holds(size), _range_text(wanted), advice)
    if usual:
        expected = f"about {size_text(usual.value)}"
        fits = size >= usual.value * (1 - MEMORY_TOLERANCE)
        return _compared(found, fits, expected, advice, peers_have(usual, expected))
    return CheckFinding(PASS, found, NOTHING_TO_COMPARE, found)


def hw_swap(node: CheckInput) -> CheckFinding:
    """Compare the size of swap with the profile's, or else whether there is any with the peers.

    Fails outside the profile's range. Warns if it has swap and peers have none, or the reverse.

    Source: `/proc/meminfo`
    """
    size, wanted, usual = node.facts.swap_total_bytes, node.profile.swap, node.peers.usual.get("swap")
    if size is None:
        return unreadable("/proc/meminfo")
    found = f"{size_text(size)} of swap" if size else "no swap"
    advice = "A rank that swaps holds up all the others. See `swapon --show` and /etc/fstab."
    if wanted:
        return _compared(found, wanted.holds(size), _range_text(wanted), advice)
    if usual:
        expected = "swap" if usual.value else "none"
        return _compared(found, bool(size) == usual.value, expected, advice, peers_have(usual, expected))
    return CheckFinding(PASS, found, NOTHING_TO_COMPARE, found)


def _range_text(wanted: SizeRange) -> str:
    if not wanted.maximum_bytes and not wanted.tolerance_bytes:
        return "none"
    sizes = " to ".join(dict.fromkeys(map(size_text, (wanted.minimum_bytes, wanted.maximum_bytes))))
    slack = size_text(wanted.tolerance_bytes) if wanted.tolerance_bytes else f"{wanted.tolerance_pct:g}%"
    return sizes if slack == "0%" else f"{sizes} within {slack}"


def hw_eth(node: CheckInput) -> CheckFinding:
    """Check that the profile's interfaces are there and up, or else as many as on peers, at their speed and MTU.

    Fails if an interface of the profile is missing. Warns if one is down, or fewer links are up than on peers, or one
    is slower or has another MTU than theirs.

    Source: `/proc/net/dev`, `/sys/class/net`
    """
    interfaces, wanted = node.facts.interfaces, node.profile.interfaces
    usual = node.peers.usual.get("links_up")
    if interfaces is None:
        return unreadable("/proc/net/dev")
    by_name = {interface.name: interface for interface in interfaces}
    advice = "See `ip link` on the node, and have the cable looked at if the link is down."
    if wanted:
        faults = [
            CheckFault(WARN if name == _DOCKER_BRIDGE else FAIL, f"{name} is missing", advice)
            for name in wanted
            if name not in by_name
        ]
        present = [by_name[name] for name in wanted if name in by_name]
        down = [one.name for one in present if one.up is False and not one.rdma]
        faults += [CheckFault(WARN, f"{name} is down", advice) for name in down if name != _DOCKER_BRIDGE]
        faults += _unlike_peers(node)
        expected = from_profile(listed(wanted))
        return combined(faults, expected) if faults else CheckFinding(PASS, "all are there", expected, listed(wanted))
    up = ethernet_links(node.facts)
    found = f"{counted(len(up), 'Ethernet link')} up"
    faults = list(_unlike_peers(node))
    if faults and (not usual or len(up) >= usual.value):
        return combined(faults, from_peers("the same speeds and MTUs"), "/sys/class/net")
    if usual:
        return _compared(found, len(up) >= usual.value, str(usual.value), advice, peers_have(usual))
    return CheckFinding(PASS, found, NOTHING_TO_COMPARE, listed(up) or found)


def _unlike_peers(node: CheckInput) -> Iterator[CheckFault]:
    for interface in node.facts.interfaces or ():
        name = interface.name
        speed, mtu = node.peers.usual.get(f"speed {name}"), node.peers.usual.get(f"mtu {name}")
        if speed and interface.speed_mbps and interface.speed_mbps < speed.value:
            usual = peers_have(speed, f"{speed.value / 1000:g}")
            text = f"{name} runs at {interface.speed_mbps / 1000:g} Gb/s, where {usual}"
            yield CheckFault(WARN, text, "Have the cable and its switch port looked at.")
        if mtu and interface.mtu not in (None, mtu.value):
            advice = f"Large packets may be dropped. Set it with `sudo ip link set {name} mtu {mtu.value}`."
            yield CheckFault(WARN, f"{name} has an MTU of {interface.mtu}, where {peers_have(mtu)}", advice)


def hw_topology(node: CheckInput) -> CheckFinding:
    """Check that each GPU and adapter is on the NUMA node where the profile, or else its peers, have it.

    Each GPU and adapter is on its NUMA node. Fails against the profile, and warns against peers.

    Source: `numa_node` of PCI devices
    """
    facts, wanted = node.facts, node.profile.topology
    places = wanted or dict(node.peers.values.get("topology", ()))
    if not places:
        return CheckFinding(SKIPPED, "no profile or peers say where the devices belong")
    if facts.pci is None:
        return unreadable("/sys/bus/pci/devices")
    cite = from_profile if wanted else from_peers
    expected = cite(f"{counted(len(places), 'device')} on their NUMA nodes")
    advice = "NCCL will pair GPUs with distant adapters. Check the BIOS's NUMA setting, or have the VM redeployed."
    # A device that is missing is reported by gpu_count or hw_ib.
    present = [device for device in facts.pci if device.address in places]
    if not present:
        wrong_profile = CheckFault(
            WARN, "none of the profile's PCI devices is there", "Check that the profile is right."
        )
        return combined([wrong_profile], expected) if wanted else CheckFinding(SKIPPED, "its PCI addresses are its own")
    faults = []
    for device in present:
        place = places[device.address]
        if device.numa_node not in (None, place):
            text = f"{device.address} is on NUMA node {device.numa_node}, expected {place}"
            faults.append(CheckFault(FAIL if wanted else WARN, text, advice))
    if faults:
        return combined(faults, expected)
    if unplaced := [device.address for device in present if device.numa_node is None]:
        return unreadable(f"the NUMA node of {listed(unplaced, 2)}")
    found = f"{counted(len(present), 'device')} on their NUMA nodes"
    return CheckFinding(PASS, found, expected, found)


def nvme_count(node: CheckInput) -> CheckFinding:
    """Check that there are as many NVMe drives as the profile, or else its peers, have.

    Fails with fewer than the profile, and warns with fewer than peers.

    Source: PCI bus
    """
    bus, wanted, usual = node.facts.pci, node.profile.nvme_count, node.peers.usual.get("nvme_count")
    if wanted is None and not (usual and usual.value):
        return CheckFinding(SKIPPED, "no profile or peers say how many NVMe drives there are")
    if bus is None:
        return unreadable("/sys/bus/pci/devices")
    count = sum(device.kind == "nvme" for device in bus)
    found, advice = counted(count, "NVMe drive"), "A drive may have failed. See `lsblk` and `dmesg`."
    if wanted is None and usual:
        return _compared(found, count >= usual.value, str(usual.value), advice, peers_have(usual))
    return _compared(found, count >= (wanted or 0), str(wanted), advice)
