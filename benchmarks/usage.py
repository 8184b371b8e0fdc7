"""What running processes use, from /proc."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.figures import require


def cpu_s(pid: int) -> float:
    """With that of the children that it has reaped."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid: int, *, peak: bool = False) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM" if peak else "VmRSS"].split()[0]) * 1024 / 1e6


class PeakMemory:
    """Of a running child. The peak that wait4 gives is never under what its parent had at the fork."""

    def __init__(self, pid: int) -> None:
        self.mb = 0.0
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(pid,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, pid: int) -> None:
        with contextlib.suppress(OSError, KeyError):
            while not self._stopped.wait(0.05):
                self.mb = resident_mb(pid, peak=True)


def open_files(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def core_share_pct(pids: Callable[[], Sequence[int]], duration_s: float) -> float:
    before, start = sum(map(cpu_s, pids())), time.monotonic()
    time.sleep(duration_s)
    return 100 * (sum(map(cpu_s, pids())) - before) / (time.monotonic() - start)


def wait_for(condition: Callable[[], object], what: str, limit_s: float = 300) -> None:
    deadline = time.monotonic() + limit_s
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.05)
