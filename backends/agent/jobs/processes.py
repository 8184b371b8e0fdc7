"""Know processes by pid and start time, so that a reused pid is never mistaken for ours."""

import contextlib
import os
import socket
import time
from typing import Callable, Container, Iterable, Iterator, NamedTuple

from .. import protocol

_PR_SET_CHILD_SUBREAPER = 36
_NEWEST_PROCESSES = 8
_STAT_BYTES = 4096
# On a node that never stops forking, a scan must still end.
_MOST_LISTINGS = 50


class Process(NamedTuple):
    pid: int
    start_ticks: int


def machine() -> "protocol.Machine":
    """Identify the boot and the namespace within which a pid and a start time mean one process."""
    boot_id = namespace = None
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        boot_id = file.read().strip()
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return {"hostname": socket.gethostname(), "boot_id": boot_id, "pid_namespace": namespace}


def identify(pid: int) -> "Process | None":
    """Pair a pid with its start time, or return None if it has ended."""
    found = _stat(pid)
    return found[0] if found else None


def is_alive(process: Process) -> bool:
    """Say whether this very process still runs, and not another with its pid."""
    return identify(process.pid) == process


def name_of(process: Process) -> str:
    """Return the process's command name, or its pid if that cannot be read."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/comm", "rb") as file:
        return file.read().decode(errors="replace").strip()
    return f"pid {process.pid}"


def descendants(roots: "Iterable[int]") -> "set[Process]":
    """Find every live process below the given pids, without those themselves."""
    children: "dict[int, list[Process]]" = {}
    for found in map(_stat, _pids()):
        if found:
            children.setdefault(found[1], []).append(found[0])
    family: "set[Process]" = set()
    parents = list(roots)
    while parents:
        for child in children.pop(parents.pop(), ()):
            family.add(child)
            parents.append(child.pid)
    return family


def is_below(pid: int, root: int) -> bool:
    """Say whether a live process descends from `root`."""
    found = _stat(pid)
    while found and found[1] != root:
        found = _stat(found[1])
    return found is not None


def has_children() -> bool:
    """Say whether this process has any child. Unlike a scan of /proc, the kernel's answer misses none."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def carrying(variable: bytes) -> "set[Process]":
    """Find this user's processes that inherited `NAME=value`."""
    return {process for process in map(identify, _pids()) if process and carries(process.pid, variable)}


def carries(pid: int, variable: bytes) -> bool:
    """Say whether a process is this user's, and inherited `NAME=value`."""
    with contextlib.suppress(OSError):
        if os.stat(f"/proc/{pid}").st_uid == os.getuid():
            with open(f"/proc/{pid}/environ", "rb") as file:
                return variable in file.read().split(b"\0")
    return False


def chase(is_ours: "Callable[[int], bool]", number: int, for_s: float, spared: "Container[int]") -> "set[Process]":
    """Signal the processes of ours that are born during `for_s`, each as soon as it appears, and return them.

    One that forks a successor and exits is gone before a scan of every process comes to it. Its group is signalled
    too, unless `spared` has its leader, since no fork escapes a signal to a group.
    """
    caught = set()
    deadline = time.monotonic() + for_s
    known = set(os.listdir("/proc"))
    # The first round has none that are new, and the newest may be about to fork.
    born = sorted(_numbers(known))[-_NEWEST_PROCESSES:]
    while True:
        for pid in reversed(born):
            process = identify(pid)
            if process and pid not in spared and is_ours(pid):
                caught.add(process)
                _signal_with_group(pid, number, spared)
        if time.monotonic() > deadline:
            return caught
        earlier, known = known, set(os.listdir("/proc"))
        born = sorted(_numbers(known - earlier))


def _signal_with_group(pid: int, number: int, spared: "Container[int]") -> None:
    """A group lies within a session, and a job's sessions are all its own."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        group = os.getpgid(pid)
        if group in spared or os.getsid(pid) == os.getsid(0):
            os.kill(pid, number)
        else:
            os.killpg(group, number)


def send(processes: "Iterable[Process]", *signals: int) -> None:
    """Signal each process, checking just before that its pid has not been reused.

    The oldest is first. A parent that saw its child die before it got its own TERM would exit without saving.
    """
    for process in sorted(processes, key=lambda process: (process.start_ticks, process.pid)):
        for number in signals:
            if is_alive(process):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(process.pid, number)


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that no daemon of a rank escapes."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_code(wait_status: int) -> int:
    """Turn a wait status into an exit code, negative for a signal."""
    return -os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def _pids() -> "Iterator[int]":
    """Every pid, and then those born while the caller looked at them, until there is no new one.

    A process can fork and exit between being listed and being looked at. Only a later listing has its successor.
    """
    seen: "set[str]" = set()
    for _ in range(_MOST_LISTINGS):
        born = set(os.listdir("/proc")) - seen
        if not born:
            return
        seen |= born
        yield from sorted(_numbers(born))


def _numbers(names: "Iterable[str]") -> "list[int]":
    return [int(name) for name in names if name.isdigit()]


def _stat(pid: int) -> "tuple[Process, int] | None":
    """The process and its parent's pid."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(_STAT_BYTES).rpartition(b")")[2].split()
    except OSError:
        return None
    # A process whose first thread has ended looks like a zombie while its other threads still hold the GPU.
    if len(fields) < 20 or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[19])), int(fields[1])
