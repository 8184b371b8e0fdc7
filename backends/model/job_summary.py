"""A job in one line."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from clusterconsole.backends.core.codec import TextEnum
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.model.job_status import JobState

# A job that failed longer ago has been given up, and would surprise its owner by starting again.
ADOPTABLE_FOR_S = 24 * 3600.0
CONTROLLERS_GONE = "its controllers are gone, so nothing restarts it or tells you of it"
OUR_LAUNCHER = "clusterconsole"
LAUNCHERS = (OUR_LAUNCHER, "torchrun", "deepspeed", "slurm", "mpi", "ray", "other")

# The ids of our own jobs have no hyphen.
_FOREIGN_ID = re.compile(rf"({'|'.join(LAUNCHERS)})-[a-z0-9]{{1,20}}")


@dataclass(frozen=True, slots=True)
class JobSummary:
    """A job as of its latest attempt. Between two attempts of a controller, the state is `starting`."""

    id: str
    name: str
    state: JobState
    nodes: tuple[str, ...]
    attempts: int
    created_at: float
    command: str
    exit_code: int | None = None
    ended_at: float | None = None
    cause: str | None = None
    # None if no controller was meant to restart it or to report on it, or if that is done.
    controller: ControllerState | None = None
    # It runs, and has made no progress for a minute.
    stalled: bool = False
    # Where it has failed already, while it still runs elsewhere.
    failed_nodes: tuple[str, ...] = ()
    # Its loss stays NaN or infinite, or did so at its end.
    diverged: bool = False
    # Its controllers are gone, and it still has use for one.
    needs_adoption: bool = False
    # What it waits for, or why it never started.
    not_started: str | None = None
    # The user that it runs as on the nodes.
    owner: str | None = None
    # One of `LAUNCHERS`.
    launcher: str = OUR_LAUNCHER
    # How many GPUs its processes hold, and their mean load. They are known only in a listing of all jobs.
    gpus: int | None = None
    utilization_pct: float | None = None


def is_foreign_id(text: str) -> bool:
    """Say whether this is the id of a job that is known only by its processes, such as slurm-4711."""
    return _FOREIGN_ID.fullmatch(text) is not None


def refuse_foreign(job_id: str) -> None:
    """Raise `InputError` for a job that can only be watched."""
    if is_foreign_id(job_id):
        launcher, _, number = job_id.partition("-")
        way = f"`scancel {number}`" if launcher == "slurm" else "what started it"
        raise InputError(
            f"job {job_id} was started some other way or by another user, so clusterconsole only watches it",
            f"`why` works on it, and `logs` and `stacks` if it is yours. It has no recording, and is ended with {way}.",
        )


def wants_controller(state: JobState, ended_at: float | None, max_restarts: int) -> bool:
    """Say whether a job in this state has anything to gain from a controller."""
    if state is JobState.FAILED:
        return max_restarts > 0 and ended_at is not None and time.time() - ended_at < ADOPTABLE_FOR_S
    return state.is_live


def adoption_advice(job_id: str) -> str:
    """Say how a job gets a controller again."""
    return f"To adopt it: clusterconsole attach {job_id}"


class ControllerState(TextEnum):
    """Whether any controller of a job still runs."""

    ALIVE = "alive"
    # They are gone, so the job will not be restarted.
    DEAD = "dead"


@dataclass(frozen=True, slots=True)
class JobList:
    # Newest first.
    jobs: tuple[JobSummary, ...]
    # The nodes that did not answer, with the reasons. Their jobs may be missing.
    unreachable: Mapping[str, str]

    def __iter__(self) -> Iterator[JobSummary]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)
