"""Whether time and memory grow in proportion to the nodes."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.commands import checked
from benchmarks.figures import Figure
from benchmarks.rig import Rig, Run
from benchmarks.terminal import on, simulated

# What one more node costs between the last two sizes, over what it costs between the first two.
MOST_GROWTH = 1.5


def scale(rig: Rig) -> Iterator[Figure]:
    """Cold commands on simulated nodes of 8 GPUs."""
    sizes = rig.size((100, 400, 1000), (40, 60, 80))
    runs: dict[str, list[Run]] = {"exec": [], "check": [], "launch --dry-run": []}
    for count in sizes:
        with simulated(rig, count) as demo:
            runs["exec"].append(rig.run(on(demo, "exec", "--", "true")))
            runs["check"].append(checked(rig, on(demo, "check", "--json"), count))
            runs["launch --dry-run"].append(rig.run(on(demo, "launch", "--dry-run", "--", "true")))
    for command, measured in runs.items():
        for what, unit, field in (("client CPU", "s", "cpu_s"), ("memory", "MB", "peak_mb")):
            values = [getattr(run, field) for run in measured]
            for count, value in zip(sizes, values, strict=True):
                yield Figure(f"{command}, {count:,} nodes: {what}", unit, value)
            early, late = ((values[at + 1] - values[at]) / (sizes[at + 1] - sizes[at]) for at in (0, 1))
            yield Figure(f"{command}: {what} of one more node, late over early", "x", late / early, at_most=MOST_GROWTH)
