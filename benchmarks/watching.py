"""Watching a busy fleet with everything on: other users' jobs, the matrix, the charts' history and Prometheus."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, percentile, require
from benchmarks.rig import Rig
from benchmarks.terminal import ESCAPE, Terminal, on, simulated
from benchmarks.usage import core_share_pct, cpu_s, resident_mb, wait_for
from clusterconsole.backends.demo.cluster import DemoCluster
from clusterconsole.backends.demo.faults import Fault
from clusterconsole.backends.history.series_store import FILE_NAME, STEP_S, TIERS, SeriesStore
from clusterconsole.backends.telemetry.samples import next_telemetry
from tests.support.fleets import FACTS, watched
from tests.support.lab import free_port

SCRAPE_INTERVAL_S = 15
DAY_S = 86_400
# What docs/monitoring.md promises for a node of 8 GPUs and 8 ports.
BOUND_KB = 100


def watching(rig: Rig) -> Iterator[Figure]:
    """The console's three live views, and then `monitor`, each for a minute while old history is being thinned."""
    count, duration_s = rig.size((1024, 60), (16, 3))
    with _busy(rig, count) as demo:
        _record_the_last_hour(rig, demo)
        with Terminal(rig, demo) as console:
            console.wait_until("checked", count)
            # Until every node has its last minute.
            time.sleep(duration_s)
            for view, keys, painted in (("fleet", "", ""), ("matrix", "V", "USED BY"), ("charts", "\r", "peers")):
                console.press(keys, painted)
                before = console.report()
                share = core_share_pct(lambda: [console.process.pid], duration_s)
                after = console.report()
                rate = (after["samples"] - before["samples"]) / (after["at"] - before["at"])
                require(rig.quick or rate > 0.95 * count, f"the simulated nodes gave only {rate:,.0f} samples a second")
                yield Figure(f"{count:,} busy nodes, {view}: CPU", "% of a core", share, at_most=30)
            peak_mb = resident_mb(console.process.pid, peak=True)
            yield Figure(f"{count:,} busy nodes, console: memory", "MB", peak_mb, at_most=300)
        yield from _monitor(rig, demo, duration_s)


def matrix_keys(rig: Rig) -> Iterator[Figure]:
    """The cursor's keys on the matrix, at a typist's pace, while it is ranked and drawn anew."""
    count, rounds = rig.size((4096, 200), (16, 10))
    with _busy(rig, count) as demo, Terminal(rig, demo) as console:
        console.wait_until("checked", count)
        console.press("V", "USED BY")
        pauses, delays = random.Random(0), []
        for key in itertools.islice(itertools.cycle("jk"), rounds):
            # Only the cursor's cell has brackets.
            delays.append(console.press(key, "["))
            time.sleep(pauses.uniform(0.1, 0.3))
        console.press(ESCAPE)
        work = f"key to paint, matrix of {count:,} nodes"
        yield Figure(f"{work}: p50", "ms", 1000 * percentile(delays, 0.5))
        yield Figure(f"{work}: p95", "ms", 1000 * percentile(delays, 0.95), at_most=25)


def week(rig: Rig) -> Iterator[Figure]:
    """A week of the fleet's history on a simulated clock, through the real samples and the real store."""
    count, days = rig.size((8, 7), (2, 1.1))
    store, sample = SeriesStore(rig.folder / FILE_NAME), watched(1).sample
    readings = dict.fromkeys(f"gpu{number:04}" for number in range(count))
    start, largest_bytes, first_day_mb = int(time.time()), 0, 0.0
    # Each write takes the steps of a minute, as one does that makes up for failed ones.
    for minute in range(start, start + int(days * DAY_S), 60):
        for at, name in itertools.product(range(minute, minute + 60, STEP_S), readings):
            readings[name] = next_telemetry(readings[name], [sample], FACTS, at, 2 * STEP_S)
        store.add({name: reading.history for name, reading in readings.items()}, minute + 60)
        largest_bytes = max(largest_bytes, store.path.stat().st_size)
        if minute - start <= DAY_S:
            first_day_mb = resident_mb(os.getpid())
    grown_mb, began = resident_mb(os.getpid()) - first_day_mb, time.process_time()
    points = store.read(["gpu0000"], minute - DAY_S, minute)["gpu0000"]
    read_s = time.process_time() - began
    require(points[-1].at - points[0].since > DAY_S - 2 * TIERS[-1].step_s, "less than a day was kept")
    work = f"fleet history, {days:g} simulated days"
    yield Figure(f"{work}: disk", "kB a node", largest_bytes / count / 1000, at_most=BOUND_KB)
    yield Figure(f"{work}: more memory after day 1", "MB", grown_mb, at_most=1)
    yield Figure(f"{work}: reading a node's day", "ms", 1000 * read_s)


@contextlib.contextmanager
def _busy(rig: Rig, count: int) -> Iterator[DemoCluster]:
    with simulated(rig, count) as demo:
        for name in demo.names:
            demo.plant(name, Fault.BUSY)
        yield demo


def _record_the_last_hour(rig: Rig, demo: DemoCluster) -> None:
    store = SeriesStore(Path(rig.environment()["HOME"], ".local/state/clusterconsole", FILE_NAME))
    (point,), now = watched(1).history, time.time()
    for age_s in range(TIERS[1].kept_s, 0, -60):
        minute = [point._replace(since=now - age - STEP_S, at=now - age) for age in range(age_s, age_s - 60, -STEP_S)]
        store.add(dict.fromkeys(demo.names, minute), now)


def _monitor(rig: Rig, demo: DemoCluster, duration_s: float) -> Iterator[Figure]:
    port, count = free_port(), len(demo.names)

    def gpus_scraped() -> int:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            return reply.read().count(b"\nclusterconsole_gpu_temperature_celsius{")
        return 0

    def is_ready() -> bool:
        time.sleep(1)
        return gpus_scraped() == 8 * count

    argv = list(map(str, on(demo, "monitor", "--listen", port)))
    with subprocess.Popen(argv, env=rig.environment(), cwd=rig.folder, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(is_ready, "every GPU's metrics", 900)
            time.sleep(duration_s)
            before_s, began = cpu_s(process.pid), time.monotonic()
            while time.monotonic() - began < duration_s:
                require(gpus_scraped() == 8 * count, "a scrape lacked some GPUs")
                time.sleep(min(SCRAPE_INTERVAL_S, duration_s))
            share = 100 * (cpu_s(process.pid) - before_s) / (time.monotonic() - began)
            work = f"{count:,} busy nodes, monitor with Prometheus"
            yield Figure(f"{work}: CPU", "% of a core", share, at_most=30)
            yield Figure(f"{work}: memory", "MB", resident_mb(process.pid, peak=True), at_most=300)
        finally:
            process.terminate()
