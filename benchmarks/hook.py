"""What the hook costs a training step."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Iterator

from benchmarks.figures import Figure, require
from benchmarks.rig import RANKS, Rig, ours

NODES = 2


def hook(rig: Rig) -> Iterator[Figure]:
    """Real DDP with gloo, with the hook at work and idle by turns.

    Step times vary by more than 1%, so the target is judged on the CPU time that the hook itself uses, in its thread
    and in the call that it wraps. The step times stand beside it as a check.
    """
    rig.need("torchrun")
    with rig.lab(NODES) as lab:
        run = rig.run(ours("launch", lab, "--env", "GLOO_SOCKET_IFNAME=lo", RANKS / "timed_ddp.py", rig.size(100, 2)))
    ranks = [json.loads(text) for text in re.findall(r'\{"hooked".*\}', run.output.read_text())]
    require(len(ranks) == NODES, f"{len(ranks)} of {NODES} ranks reported")
    (steps_s, watching_s), (idle_steps_s, logging_s) = (zip(*ranks[0][key], strict=True) for key in ("hooked", "idle"))
    step_s, cost_s = statistics.mean(idle_steps_s), statistics.mean(watching_s) - statistics.mean(logging_s)
    more_pct = [100 * (hooked - idle) / step_s for hooked, idle in zip(steps_s, idle_steps_s, strict=True)]
    yield Figure(f"DDP step, {NODES} ranks", "ms", step_s * 1e3)
    yield Figure("longer with the hook", "%", statistics.mean(more_pct))
    yield Figure("longer with the hook: standard error", "%", statistics.stdev(more_pct) / math.sqrt(len(more_pct)))
    yield Figure("the hook's CPU time for each step", "us", cost_s * 1e6)
    yield Figure("the hook's share of a step", "%", 100 * cost_s / step_s, at_most=1)
