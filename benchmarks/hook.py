"""What the hook costs a training step."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Iterator

from benchmarks.figures import Figure, require
from benchmarks.rig import RANKS, Rig, in_turn, ours
from tests.support.lab import Lab

NODES = 2


def hook(rig: Rig) -> Iterator[Figure]:
    """Real DDP with gloo, with the hook and with --no-hook.

    Two runs of one program differ by more than 1%, so the target is judged on the CPU time that the hook itself
    uses, in its thread and in the call that it wraps. The step times stand beside it as a check.
    """
    rig.need("torchrun")
    with rig.lab(NODES) as lab:
        contenders = {"hook": lambda: _train(rig, lab, hooked=True), "none": lambda: _train(rig, lab, hooked=False)}
        runs = in_turn(contenders, rig.size(5, 1))
    (step_s, watching_s), (bare_step_s, logging_s) = (
        [statistics.median(column) for column in zip(*results, strict=True)] for results in runs.values()
    )
    cost_s = watching_s - logging_s
    yield Figure(f"DDP step, {NODES} ranks", "ms", step_s * 1e3, "--no-hook", bare_step_s * 1e3)
    yield Figure("the hook's CPU time for each step", "us", cost_s * 1e6)
    yield Figure("the hook's share of a step", "%", 100 * cost_s / bare_step_s, at_most=1)


def _train(rig: Rig, lab: Lab, hooked: bool) -> tuple[float, float]:
    """The seconds for each step, and those spent in watching it, on the rank where each is greatest."""
    options = ["--env", "GLOO_SOCKET_IFNAME=lo", *([] if hooked else ["--no-hook"])]
    run = rig.run(ours("launch", lab, *options, RANKS / "timed_ddp.py", rig.size(2000, 200)))
    ranks = [json.loads(text) for text in re.findall(r'\{"hooked".*\}', run.output.read_text())]
    require([rank["hooked"] for rank in ranks] == [hooked] * NODES, f"expected hooked={hooked} twice, found {ranks}")
    return max(rank["step_s"] for rank in ranks), max(rank["watching_s"] for rank in ranks)
