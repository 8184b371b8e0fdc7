"""A job's state, worked out from what its nodes say. Times are by this machine's clock."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from clusterconsole.backends.agent import protocol
from clusterconsole.backends.agent.progress.monitor import FLAG_AFTER_S, stalled_for
from clusterconsole.backends.core.codec import TextEnum

# How far two nodes' corrected clocks may still differ.
CLOCK_ERROR_S = 0.05


class JobState(TextEnum):
    # For `--wait` or `--after`. It is on no node yet.
    WAITING = "waiting"
    STARTING = protocol.STARTING
    RUNNING = protocol.RUNNING
    SUCCEEDED = protocol.SUCCEEDED
    FAILED = protocol.FAILED
    STOPPED = protocol.STOPPED
    UNKNOWN = protocol.UNKNOWN

    @property
    def ended(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.STOPPED)

    @property
    def is_live(self) -> bool:
        """A waiting job and an unknown state are neither this nor `ended`."""
        return self in (JobState.STARTING, JobState.RUNNING)


class Ending(TextEnum):
    """Why a node job ended other than by all of its ranks exiting with 0."""

    RANK_FAILED = protocol.RANK_FAILED
    PEER_FAILED = protocol.PEER_FAILED
    STOPPED = protocol.STOPPED
    # Something other than clusterconsole signalled the supervisor: a scheduler, a shutdown or a person.
    SIGNALLED = protocol.SIGNALLED
    HUNG = protocol.HUNG
    # Its loss stayed NaN or infinite, under `--on-nan fail`.
    DIVERGED = protocol.DIVERGED
    NEVER_STARTED = protocol.NEVER_STARTED
    LAUNCHER_FAILED = protocol.LAUNCHER_FAILED
    SUPERVISOR_LOST = protocol.SUPERVISOR_LOST
    REBOOTED = protocol.REBOOTED
    # The deciding role has succeeded. A node that is told so ends its ranks, and then has no ending: it has succeeded.
    DECIDED = protocol.DECIDED


@dataclass(frozen=True, slots=True)
class RankStatus:
    rank: int
    local_rank: int
    pid: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    # Negative for a signal. None while it runs, and if its end was not seen.
    exit_code: int | None = None
    # When we, or torchrun, first told it to end. How it ended after that is not its fault.
    signalled_at: float | None = None
    gpu_index: int | None = None
    gpu_pci_address: str | None = None
    # What the node's `ProgressMonitor` reports of it. Times in here are by the node's clock.
    progress: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Training:
    """What a node's output has said of the training. Nothing is known under a supervisor that does not read it."""

    step: int | None = None
    furthest_step: int | None = None
    loss: float | None = None
    # The loss has stayed NaN or infinite, and no finite one has followed.
    diverged: bool = False
    nan_since_step: int | None = None
    # The step at which the output says that the training will end.
    total_steps: int | None = None
    # The last step that each rank's own output reported.
    rank_steps: Mapping[int, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class NodeJobStatus:
    """One attempt of a job on one node."""

    node: str
    state: JobState
    ranks: tuple[RankStatus, ...] = ()
    # Set as soon as the node job starts to end, while `state` is still running.
    ending: Ending | None = None
    detail: str | None = None
    ended_at: float | None = None
    # Processes that outlived SIGKILL, or their supervisor.
    survivors: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()
    # The node's `ProgressMonitor.heartbeat`, while it runs.
    heartbeat: Mapping[str, Any] | None = None
    # The first node sees every heartbeat over the link, and says here that the whole job makes no progress.
    is_stalled: bool = False
    # The nodes with which this one had a link that has gone silent.
    lost_links: tuple[str, ...] = ()
    stop_requested: bool = False
    # Why the node could not be asked. Its state is then unknown, and `ranks` is the last that we saw.
    error: str | None = None
    # The error is that the node answers, and has no folder for the job: nothing of it will ever be seen there.
    lacks_folder: bool = False
    training: Training = Training()
    # The node's clock minus ours, for the times in its ranks' `progress`. It is measured anew now and then.
    clock_offset_s: float = field(default=0.0, compare=False)

    @property
    def failed_peer(self) -> str | None:
        """The node whose failure ended this one, if that is known."""
        if self.ending is Ending.PEER_FAILED and self.detail and self.detail.startswith(protocol.PEER_FAILED_DETAIL):
            return self.detail.removeprefix(protocol.PEER_FAILED_DETAIL)
        return None

    @property
    def quiet_s(self) -> float:
        """For how long this node alone has made no progress."""
        return stalled_for([dict(self.heartbeat)]) if self.heartbeat and not self.state.ended else 0.0


@dataclass(frozen=True, slots=True)
class JobStatus:
    """One attempt of a job; the latest, unless another was asked for."""

    id: str
    name: str
    attempt: int
    created_at: float
    started_at: float
    # For display, with secrets masked.
    command: str
    # In node rank order.
    node_jobs: tuple[NodeJobStatus, ...]
    # After following it: the nodes whose log could not be read whole.
    unread: tuple[str, ...] = ()
    # While following it: all that had been written when that began has been given.
    is_caught_up: bool = False
    # The nodes of the role that decides the result.
    deciders: tuple[str, ...] = ()
    # The state of a job that has not started, and so has no nodes.
    queued: JobState | None = None

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node_job.node for node_job in self.node_jobs)

    @property
    def state(self) -> JobState:
        if self.queued:
            return self.queued
        states = {node_job.state for node_job in self.node_jobs}
        for state in (JobState.RUNNING, JobState.STARTING):
            if state in states:
                return state
        if self.is_decided:
            return JobState.SUCCEEDED
        endings = {node_job.ending for node_job in self.node_jobs}
        if JobState.FAILED in states and not (Ending.STOPPED in endings and self._failed_only_after_stop()):
            return JobState.FAILED
        if JobState.UNKNOWN in states:
            return JobState.UNKNOWN
        return JobState.SUCCEEDED if states == {JobState.SUCCEEDED} else JobState.STOPPED

    @property
    def is_decided(self) -> bool:
        """Whether the deciding role has succeeded. The others may well have died of its leaving."""
        succeeded = (node_job.node for node_job in self.node_jobs if node_job.state is JobState.SUCCEEDED)
        return bool(self.deciders) and set(succeeded).issuperset(self.deciders)

    @property
    def nodes_with_survivors(self) -> tuple[str, ...]:
        return tuple(node_job.node for node_job in self.node_jobs if node_job.survivors)

    @property
    def has_started(self) -> bool:
        return any(node_job.state is JobState.RUNNING or node_job.state.ended for node_job in self.node_jobs)

    @property
    def ended_at(self) -> float | None:
        if not self.state.ended:
            return None
        return max((node_job.ended_at for node_job in self.node_jobs if node_job.ended_at), default=None)

    @property
    def stalled_s(self) -> float:
        """For how long the job has made no progress; 0 unless every node that may be working was seen."""
        lost = {node for node_job in self.node_jobs for node in node_job.lost_links}
        # A node that neither we nor its peers can reach does not keep the others going.
        working = [
            node_job
            for node_job in self.node_jobs
            if node_job.state is not JobState.SUCCEEDED and not (node_job.error and node_job.node in lost)
        ]
        heartbeats = [dict(node_job.heartbeat) for node_job in working if node_job.heartbeat]
        return stalled_for(heartbeats) if len(heartbeats) == len(working) else 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether it has made no progress for long enough to tell the user."""
        return self.stalled_s >= FLAG_AFTER_S

    @property
    def furthest_step(self) -> int | None:
        """The highest step that the attempt's output has reported."""
        steps = (node_job.training.furthest_step for node_job in self.node_jobs)
        return max((step for step in steps if step is not None), default=None)

    @property
    def diverged(self) -> Training | None:
        """The training as a node sees it on which the loss stays NaN or infinite; None if there is no such node."""
        return next((node_job.training for node_job in self.node_jobs if node_job.training.diverged), None)

    def first_signalled_at(self, ending: Ending) -> float:
        """When a rank was first told to end on the nodes with this ending. Infinite if none was."""
        ranks = (rank for node_job in self.node_jobs if node_job.ending is ending for rank in node_job.ranks)
        return min((rank.signalled_at for rank in ranks if rank.signalled_at), default=math.inf)

    def _failed_only_after_stop(self) -> bool:
        """A stop reaches the nodes one by one, and ranks on the later ones may die of their peers' end first."""
        failed = [node_job for node_job in self.node_jobs if node_job.state is JobState.FAILED]
        if any(node_job.ending not in (Ending.RANK_FAILED, Ending.PEER_FAILED) for node_job in failed):
            return False
        failures = [rank.ended_at or 0 for node_job in failed for rank in node_job.ranks if rank.exit_code]
        return bool(failures) and min(failures) >= self.first_signalled_at(Ending.STOPPED) - CLOCK_ERROR_S


def unconfirmed(status: JobStatus) -> Collection[str]:
    """List what may still be running after an end, one line for each node."""
    return [
        f"{node_job.node}: {node_job.error}; its ranks may still be running"
        if node_job.error
        else f"{node_job.node}: pid {', '.join(map(str, node_job.survivors))} survived SIGKILL"
        for node_job in status.node_jobs
        if node_job.error or node_job.survivors
    ]
