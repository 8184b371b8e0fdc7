"""What a job needs of the operating system: disks, shared and locked memory, and the time."""

from __future__ import annotations

from collections.abc import Iterator

from clusterconsole.backends.core.text import counted, size_text
from clusterconsole.backends.health.checks.base import (
    FAIL,
    GIB,
    MIB,
    PASS,
    SKIPPED,
    UNKNOWN,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    listed,
    peers_have,
    span_text,
    unreadable,
)
from clusterconsole.backends.model.facts import Mount

LOW_SPACE_SHARE = 0.05
# On a large file system, even a small share is room enough.
LOW_SPACE_BYTES = 50 * GIB
NO_SPACE_BYTES = 64 * MIB
FEW_INODES = 100
SMALL_SHM_BYTES = GIB
MAX_SKEW_S = 2.0

_FAILED_STATES = ("dead", "deleting", "deleting (no IO)", "offline", "transport-offline")
_RECOVERING_STATES = ("resetting", "connecting")
_SHM = "/dev/shm"


def disk_space(node: CheckInput) -> CheckFinding:
    """Check that every writable file system has free space and inodes.

    Warns below both 5% and 50 GiB free. Fails if the root, home or temporary folder, or a mount of the profile, has
    under 64 MiB or 100 inodes.

    Source: `statvfs`
    """
    if node.facts.mounts is None:
        return unreadable("/proc/mounts")
    disks = [one for one in node.facts.mounts if one.total_bytes and not one.read_only and one.path != _SHM]
    if not disks:
        return CheckFinding(UNKNOWN, "no writable file system gave its size", advice="See fs_mounts.")
    expected = f"{LOW_SPACE_SHARE:.0%} or {size_text(LOW_SPACE_BYTES)} free"
    if faults := [fault for disk in disks for fault in _lack_of_room(disk)]:
        return combined(faults, expected)
    if silent := [mount.path for mount in node.facts.mounts if mount.error]:
        return CheckFinding(UNKNOWN, f"{listed(silent, 2)} gave no size", expected, advice="See fs_mounts.")
    return CheckFinding(PASS, "every file system has room", expected, f"room on {counted(len(disks), 'file system')}")


def _lack_of_room(disk: Mount) -> Iterator[CheckFault]:
    free, total, advice = disk.free_bytes or 0, disk.total_bytes or 0, "Free some: logs and checkpoints need room."
    if free < min(LOW_SPACE_SHARE * total, LOW_SPACE_BYTES):
        status = FAIL if disk.essential and free < NO_SPACE_BYTES else WARN
        yield CheckFault(status, f"{disk.path} has {size_text(free)} free of {size_text(total)}", advice)
    # Some network and FUSE file systems make their inode counts up.
    elif disk.free_inodes is not None and disk.free_inodes < FEW_INODES and not disk.type.startswith("fuse"):
        text = f"{disk.path} has {counted(disk.free_inodes, 'inode')} free"
        yield CheckFault(FAIL if disk.essential else WARN, text, "Delete files: no more can be made.")


def fs_mounts(node: CheckInput) -> CheckFinding:
    """Check that the profile's and the peers' file systems are mounted, and that none hangs or has turned read-only.

    Fails on a hung or stale mount, or a missing one of the profile. Warns on a dead FUSE mount, one that peers have and
    this node lacks, and a read-only one that is the root, is writable on peers or was stopped by the kernel.

    Source: `/proc/mounts`, `statvfs`
    """
    mounts, expected = node.facts.mounts, "every file system answers"
    if mounts is None:
        return unreadable("/proc/mounts")
    paths = {mount.path for mount in mounts}
    faults = [
        CheckFault(FAIL, f"{path} is not mounted", "Mount it.") for path in node.profile.mounts if path not in paths
    ]
    for mount in mounts:
        if mount.error:
            # A dead FUSE mount is usually one user's leftover.
            status = WARN if mount.type.startswith("fuse") and not mount.essential else FAIL
            advice = "Whatever touches it may hang. Check its server, and have it mounted again."
            faults.append(CheckFault(status, f"{mount.path} ({mount.type}): {mount.error}", advice))
        elif mount.read_only and _should_be_writable(node, mount):
            advice = "The kernel does this after a disk error. See `dmesg`."
            faults.append(CheckFault(WARN, f"{mount.path} is read-only", advice))
    if usual := node.peers.usual.get("mounts"):
        for path in sorted(set(usual.value) - paths - set(node.profile.mounts)):
            advice = "Jobs that use it will fail here, or fill the root. See /etc/fstab and `dmesg`."
            faults.append(CheckFault(WARN, f"{path} is not mounted, where {peers_have(usual, 'it')}", advice))
    return combined(faults, expected) if faults else CheckFinding(PASS, expected, expected, f"{len(mounts)} answered")


def _should_be_writable(node: CheckInput, mount: Mount) -> bool:
    """Data sets are often mounted read-only on purpose, and so is much of a container."""
    if mount.stopped or node.peers.values.get(f"writable {mount.path}"):
        return True
    return mount.essential and mount.type in ("ext4", "xfs") and not node.facts.confined


def drive_health(node: CheckInput) -> CheckFinding:
    """Warn of drives that the kernel has given up on, and of RAID arrays that have lost a member.

    Warns on a drive that is dead, offline or being reset, and on an array that has lost a member.

    Source: `/sys/class/nvme`, `/sys/block`, `/proc/mdstat`
    """
    facts, expected = node.facts, "every drive is live, and every array whole"
    if facts.drives is None:
        return unreadable("the drives' states")
    advice = "See `dmesg` and `smartctl -a`, and have the drive replaced."
    faults = [
        CheckFault(WARN, f"{drive.name} is {drive.state}", advice)
        for drive in facts.drives
        if drive.state in (*_FAILED_STATES, *_RECOVERING_STATES)
    ]
    for array in facts.arrays:
        if array.failed:
            faults.append(CheckFault(WARN, f"{array.name} has lost {listed(array.failed)}", advice))
        elif array.missing:
            faults.append(CheckFault(WARN, f"{array.name} lacks {counted(array.missing, 'drive')}", advice))
        elif array.state == "broken":
            faults.append(CheckFault(WARN, f"{array.name} is broken", advice))
    if faults:
        return combined(faults, expected)
    known = [drive for drive in facts.drives if drive.state]
    if not known and not facts.arrays:
        return CheckFinding(SKIPPED, "no drive reports its state")
    return CheckFinding(
        PASS, expected, expected, f"{counted(len(known), 'drive')}, {counted(len(facts.arrays), 'array')}"
    )


def dev_shm(node: CheckInput) -> CheckFinding:
    """Check that /dev/shm has room for NCCL and for data loaders.

    Warns if `/dev/shm` is under 1 GiB, or nearly full.

    Source: `statvfs`
    """
    if node.facts.mounts is None:
        return unreadable("/proc/mounts")
    shm = next((mount for mount in node.facts.mounts if mount.path == _SHM), None)
    if not shm or shm.total_bytes == 0:
        return CheckFinding(SKIPPED, f"{_SHM} has no size of its own")
    if shm.total_bytes is None or shm.free_bytes is None:
        return unreadable(f"the size of {_SHM}")
    expected, found = f"{size_text(SMALL_SHM_BYTES)} free", f"{size_text(shm.total_bytes)} in all"
    if shm.total_bytes < SMALL_SHM_BYTES:
        advice = "NCCL and data loaders may fail with 'No space left on device'. For Docker, pass --shm-size=16g."
        return CheckFinding(WARN, f"{_SHM} is only {size_text(shm.total_bytes)}", expected, found, advice)
    if shm.free_bytes < min(SMALL_SHM_BYTES, shm.total_bytes / 2):
        advice = f"Look in {_SHM} for files that dead jobs left behind."
        return CheckFinding(WARN, f"{_SHM} has only {size_text(shm.free_bytes)} free", expected, found, advice)
    return CheckFinding(PASS, f"{_SHM} has room", expected, found)


def memlock(node: CheckInput) -> CheckFinding:
    """Check that RDMA can lock enough memory, on a node that has an active port.

    With an active RDMA port, warns if the session that starts jobs can lock less than half the memory.

    Source: `/proc/self/limits`
    """
    facts, limit = node.facts, node.facts.memlock_bytes
    if not facts.ib_error and not any(port.active for port in facts.ib):
        return CheckFinding(SKIPPED, "no active RDMA port needs locked memory")
    if limit is None:
        return unreadable("/proc/self/limits")
    found = "unlimited" if limit < 0 else size_text(limit)
    half_of_memory = (facts.memory_total_bytes or 0) / 2
    if limit < 0 or 0 < half_of_memory <= limit:
        return CheckFinding(PASS, f"locked memory is {found}", "unlimited", found)
    advice = (
        "RDMA may fail to register memory. Set memlock to unlimited in limits.conf, or --ulimit memlock=-1 in Docker."
    )
    return CheckFinding(WARN, f"locked memory is limited to {found}", "unlimited", found, advice)


def clock_skew(node: CheckInput) -> CheckFinding:
    """Compare the node's clock with the fleet's, or with this machine's if the fleet has no usual one.

    Warns at over 2 s from peers, or without peers from this machine, beyond the measurement's own error.

    Source: The agent's clock
    """
    if node.clock_offset_s is None:
        return unreadable("the node's clock")
    usual, slack_s = node.fleet_clock_offset_s, node.clock_error_s
    if usual:
        # The fleet's offset is in whole seconds, and its nodes agree within one.
        slack_s += 1
    reference = "this machine" if usual is None else "its peers"
    skew_s, expected = node.clock_offset_s - (usual or 0), f"within {MAX_SKEW_S:g} s of {reference}"
    if abs(skew_s) <= MAX_SKEW_S + slack_s:
        return CheckFinding(PASS, "the clock is right", expected, expected)
    found = f"{span_text(abs(skew_s))} {'ahead of' if skew_s > 0 else 'behind'} {reference}"
    advice = "Logs and file times will mislead. Check time synchronisation with `timedatectl`."
    return CheckFinding(WARN, f"the clock is {found}", expected, found, advice)
