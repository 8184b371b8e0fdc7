"""Leave the console open while jobs come and go and agents die, and see whether anything piles up."""

from __future__ import annotations

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import BenchmarkError, Figure
from benchmarks.rig import RANKS, Rig
from benchmarks.terminal import Terminal, on, simulated
from benchmarks.usage import open_files, resident_mb
from clusterconsole.backends.demo.cluster import DemoCluster

NODES = 16
ROUND_S = 20


def soak(rig: Rig) -> Iterator[Figure]:
    """Each round runs a job, visits every screen, and kills one node's agent. Another agent lives throughout."""
    readings = []
    with simulated(rig, NODES) as demo, Terminal(rig, demo) as console:
        console.wait_until("checked", NODES)
        pids = {"console": console.process.pid, "agent": _agent(demo, demo.names[0])}
        end = time.monotonic() + rig.size(20 * 60, 4 * ROUND_S)
        while (start := time.monotonic()) < end:
            _round(rig, demo, console, len(readings))
            time.sleep(max(0, start + ROUND_S - time.monotonic()))
            readings.append({name: (resident_mb(pid), open_files(pid)) for name, pid in pids.items()})
    quarter = len(readings) // 4
    for name in pids:
        for index, (what, unit) in enumerate((("memory", "MB"), ("open files", ""))):
            for part in range(4):
                values = [reading[name][index] for reading in readings[part * quarter : (part + 1) * quarter]]
                yield Figure(f"soak: {name}'s {what}, quarter {part + 1}", unit, statistics.median(values))


def _round(rig: Rig, demo: DemoCluster, console: Terminal, number: int) -> None:
    options = ("-d", "--name", f"round{number}x", "--num-nodes", 2, "--num-gpus", 2)
    rig.run(on(demo, "launch", *options, RANKS / "chatter.py", 5000, 1000))
    console.press("4", f"round{number}x")
    console.press("g\r", " line ")
    for keys in "4231\r1":
        time.sleep(1)
        console.press(keys)
    os.kill(_agent(demo, demo.names[-1]), signal.SIGKILL)


def _agent(demo: DemoCluster, name: str) -> int:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            argv = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if b"clusterconsole.backends.demo.agents" in argv and bytes(demo.layout.hardware(name)) in argv:
                return int(pid)
    raise BenchmarkError(f"{name} has no agent")
