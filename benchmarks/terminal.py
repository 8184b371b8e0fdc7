"""The console in a real pseudo-terminal, on a simulated cluster."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator

from benchmarks.figures import require
from benchmarks.rig import OURS, RANKS, Rig
from benchmarks.usage import wait_for
from clusterconsole.backends.demo.cluster import DemoCluster

COLUMNS, ROWS = 160, 50
ESCAPE = "\x1b"

_CODES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


@contextlib.contextmanager
def simulated(rig: Rig, count: int) -> Iterator[DemoCluster]:
    """On the last core, so that the nodes' work does not pass for the console's."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        with DemoCluster(count, rig.folder, faults=False) as demo:
            os.sched_setaffinity(0, cores)
            yield demo
    finally:
        os.sched_setaffinity(0, cores)


def on(demo: DemoCluster, command: str, *arguments: object) -> list[object]:
    return [OURS, command, "-H", demo.layout.hostfile, "-F", demo.layout.ssh_config, *arguments]


class Terminal:
    def __init__(self, rig: Rig, demo: DemoCluster) -> None:
        self._report = rig.folder / "report.json"
        self._report.unlink(missing_ok=True)
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
        argv = [sys.executable, RANKS.with_name("observed_console.py"), self._report]
        self.process = subprocess.Popen(
            list(map(str, [*argv, *on(demo, "hosts")[1:]])),
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env={**rig.environment(), "TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "C.UTF-8"},
            cwd=rig.folder,
            start_new_session=True,
        )
        os.close(slave)
        self._painted = b""
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> Terminal:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def report(self) -> dict[str, float]:
        require(self.process.poll() is None, f"the console ended:\n{self._painted[-2000:].decode(errors='replace')}")
        return json.loads(self._report.read_text()) if self._report.exists() else {}

    def wait_until(self, key: str, value: float) -> None:
        wait_for(lambda: self.report().get(key, 0) >= value, f"{key} to reach {value:,}", 900)

    def press(self, keys: str, painted: str = "", limit_s: float = 120) -> float:
        """The seconds from writing the keys until `painted` appears in what the console writes."""
        with self._changed:
            self._painted = b""
            start = time.perf_counter()
            os.write(self._master, keys.encode())
            seen = self._changed.wait_for(lambda: painted.encode() in self._painted, limit_s)
            require(seen, f"{keys!r} did not paint {painted!r}:\n{self._painted[-2000:].decode(errors='replace')}")
            return time.perf_counter() - start

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._master, 1 << 20):
                with self._changed:
                    self._painted = self._painted[-200_000:] + _CODES.sub(b"", data)
                    self._changed.notify()
