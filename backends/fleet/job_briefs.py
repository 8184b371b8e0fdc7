"""The fleet's jobs, whoever started them, with the GPUs that each holds."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from clusterconsole.backends.fleet.state import JobBrief, NodeState
from clusterconsole.backends.jobs.tracker import JobTracker
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.backends.model.job_status import JobState
from clusterconsole.backends.model.job_summary import JobSummary

# Each listing of jobs asks this many nodes in turn, for jobs that other machines started.
NODES_PER_LISTING = 64
# And each look at the processes this many, besides those whose GPUs have changed hands.
NODES_PER_LOOK = 64


class JobBriefs:
    def __init__(self, tracker: JobTracker) -> None:
        # Newest first.
        self.all: tuple[JobBrief, ...] = ()
        # Those that have not ended.
        self.by_node: Mapping[str, tuple[JobBrief, ...]] = {}
        self._tracker = tracker
        self._foreign = tracker.foreign
        self._ours: tuple[JobSummary, ...] = ()
        # The pids on each node's GPUs, when it was last asked for its processes, and the time of those facts.
        self._holders: dict[str, frozenset[tuple[int, int]]] = {}
        self._facts_at: dict[str, float] = {}

    async def read_ours(self) -> bool:
        """List the jobs that clusterconsole started for this user, and say whether anything has changed."""
        self._ours = (await self._tracker.summaries(most_nodes=NODES_PER_LISTING)).jobs
        return self._update()

    async def read_processes(self, nodes: Mapping[str, NodeState]) -> bool:
        """Ask some of the nodes that are up for their processes, and say whether anything has changed."""
        read = {name: facts for name, node in nodes.items() if (facts := node.facts) and not node.error}
        up = {
            name: self._holders[name] if facts.at == self._facts_at.get(name) else _holders(facts)
            for name, facts in read.items()
        }
        await self._foreign.forget(self._foreign.answers.keys() - up.keys())
        due = {
            name for name, pids in up.items() if name not in self._foreign.answers or pids != self._holders.get(name)
        }
        due.update(itertools.islice(self._foreign.answers, NODES_PER_LOOK))
        self._holders, self._facts_at = up, {name: facts.at for name, facts in read.items()}
        await self._foreign.look(due, lazily=True)
        return self._update()

    async def judge_ended(self) -> bool:
        """Find out how the user's foreign jobs ended, and say whether anything has changed."""
        await self._foreign.judge_ended()
        return self._update()

    def _update(self) -> bool:
        foreign = self._foreign
        briefs = [_brief(job, {} if job.state.ended else foreign.our_gpus.get(job.id, {})) for job in self._ours]
        for job in foreign.summaries():
            if job.state is JobState.RUNNING:
                briefs.append(_brief(job, foreign.running[job.id].gpus))
            elif job.state.ended:
                briefs.append(_brief(job, {}))
        # Each node compares its jobs every second, which is quick only while they are the same objects.
        before = {job.id: job for job in self.all}
        briefs = [before[job.id] if job == before.get(job.id) else job for job in briefs]
        jobs = tuple(sorted(briefs, key=lambda job: job.created_at, reverse=True))
        if jobs == self.all:
            return False
        by_node: dict[str, list[JobBrief]] = {}
        for brief in jobs:
            for name in () if brief.state.ended else brief.nodes:
                by_node.setdefault(name, []).append(brief)
        self.all, self.by_node = jobs, {name: tuple(some) for name, some in by_node.items()}
        return True


def _holders(facts: NodeFacts) -> frozenset[tuple[int, int]]:
    return frozenset((gpu.index, process.pid) for gpu in facts.gpus for process in gpu.processes or ())


def _brief(job: JobSummary, gpus: Mapping[str, tuple[int, ...]]) -> JobBrief:
    return JobBrief(
        job.id,
        job.name,
        job.state,
        tuple(job.nodes),
        job.created_at,
        job.ended_at,
        job.cause,
        job.stalled,
        job.diverged,
        needs_adoption=job.needs_adoption,
        owner=job.owner,
        launcher=job.launcher,
        gpus=gpus,
    )
