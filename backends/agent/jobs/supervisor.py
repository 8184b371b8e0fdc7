"""Owns one node's ranks, from before they start until nothing of them is left."""

import os
import signal
import sys
import threading
import time
from typing import Sequence

from .. import protocol
from ..containers.runtimes import DOCKER
from ..environ import from_path
from ..progress.monitor import FLAG_AFTER_S, ProgressMonitor, stalled_for
from ..recording.feed import Feed
from ..request import Refusal
from ..training.watch import TrainingWatch
from . import logfile, processes
from .control import socket_name
from .family import STARTER_INPUT, Container, Descendants
from .folder import RESERVE, STACKS, JobFolder
from .leftovers import end_leftovers
from .link import JobOutcome, Link
from .logfile import Record
from .loop import Connection, Loop
from .ranks import SHIM, Rank, Ranks, describe_exit
from .spool import RESERVE_BYTES, RankFiles, Segments, Spool, StatusWriter
from .teardown import Teardown

# The culprit often exits after its victims, so ranks get this long to end by themselves.
SETTLE_S = 1.5
# After a success, for a rank's helpers. PyTorch's shared memory manager takes 2 s to leave.
LINGER_S = 3.0
# Long enough for every node to hear of a stop before any rank dies of it.
STOP_DELAY_S = 0.15
SAMPLE_INTERVAL_S = 0.5
FLUSH_LIMIT_S = 5.0
STACKS_LIMIT_S = 4.0

_WHY: "dict[protocol.Ending | None, str]" = {
    protocol.RANK_FAILED: "after a rank failed",
    protocol.PEER_FAILED: "after a failure on another node",
    protocol.STOPPED: "because the job was stopped",
    protocol.HUNG: "because the job made no progress",
    protocol.DIVERGED: "because the loss stayed NaN or infinite",
    protocol.DECIDED: "because the deciding role has succeeded",
    None: "to what the ranks left behind",
}


class Supervisor:
    def __init__(
        self,
        loop: Loop,
        folder: JobFolder,
        plan: "protocol.StoredPlan",
        environ: "dict[str, str]",
        is_slurm_step: bool,
        feed: Feed,
    ) -> None:
        self.link = Link()
        self.state: "protocol.State" = protocol.STARTING
        self.ending: "protocol.Ending | None" = None
        self.detail: "str | None" = None
        self.ended_at: "float | None" = None
        self.progress = ProgressMonitor(folder.path, plan["hook"])
        self.training = TrainingWatch()
        self.ranks = Ranks(loop, plan, self._log, self._rank_ended)
        self._feed = feed
        self._container = Container(plan, self.ranks.client, environ) if self.ranks.client else None
        self._family = self._container or Descendants()
        self._folder = folder
        self._plan = plan
        self._is_slurm_step = is_slurm_step
        own = processes.identify(os.getpid())
        assert own
        self._process, self._machine = own, processes.machine()
        self._segments = Segments(folder.path, plan["log_limit_bytes"])
        self._spools = [Spool(self._segments.take)]
        # Those of a supervisor that was killed.
        self._earlier_segment_sizes: "dict[str, int]" = {}
        self._stop_requested = False
        # Its ranks are ended because the deciding role has succeeded.
        self._is_released = False
        if plan["rank_log"]:
            self._spools.append(Spool(RankFiles(plan["rank_log"], [rank.number for rank in self.ranks.all]).take))
        self._writer = StatusWriter(folder)
        self._published: "protocol.Summary | None" = None
        self._heartbeat: "protocol.Heartbeat | None" = None
        self._stalled_s = 0.0
        self._sample_at = 0.0
        self._signal_at: "float | None" = None
        self._teardown: "Teardown | None" = None
        self._is_torn_down = False
        self._stack_taker: "threading.Thread | None" = None
        self._flush_by: "float | None" = None
        self._left_behind: "list[str]" = []
        self._has_unseen_survivor = False
        self._leftovers_ender = threading.Thread(target=end_leftovers, args=(plan.get("activation_mark"),), daemon=True)
        self._grace_s: float = plan["stop_grace_s"]
        # Grows whenever the status changes in more than the ranks' progress.
        self.revision = int(time.time() * 1000)

    @property
    def is_stored(self) -> bool:
        return self._writer.is_flushed and self._logs_are_flushed

    @property
    def _logs_are_flushed(self) -> bool:
        return all(spool.is_flushed for spool in self._spools)

    def commit(self, environ: "dict[str, str]") -> None:
        """Have the ranks started in the node's environment, unless the job has ended meanwhile."""
        if self.state != protocol.STARTING or self.ending:
            raise Refusal("the job ended before its ranks could start here")
        self.state = protocol.RUNNING
        if self._container:
            self.ranks.start_container(environ, self._folder.file(STARTER_INPUT))
        else:
            self._queue_ranks(environ, [from_path(sys.executable)])

    def container_started(
        self, starter: Connection, pid: int, environ: "dict[str, str]", python: "Sequence[str]"
    ) -> None:
        """Have the ranks started in the container's environment, unless the job has ended meanwhile."""
        assert self._container
        self._container.started(starter, pid)
        if self.state == protocol.RUNNING and not self.ending:
            self.progress.cgroup_pid = pid
            self._queue_ranks(environ, python)

    def _queue_ranks(self, environ: "dict[str, str]", python: "Sequence[str]") -> None:
        shim = [*python, "-I", "-S", from_path(self._folder.file(SHIM)), socket_name(self._folder)]
        self.ranks.queue(environ, self.progress.environment, shim)

    def end(self, ending: "protocol.Ending", detail: "str | None" = None, force: bool = False) -> None:
        """Begin to end the node job. The first reason stands, and once all ranks have succeeded none does."""
        if ending == protocol.DECIDED:
            self._release()
            return
        self._stop_requested = self._stop_requested or ending == protocol.STOPPED
        if self._signal_at is None and not self.ended_at:
            self.ending, self.detail = ending, detail
            # Under Slurm, a stop may be the launcher's answer to a TERM that is still on its way to this node.
            waits = (
                ending in (protocol.RANK_FAILED, protocol.PEER_FAILED, protocol.LAUNCHER_FAILED) or self._is_slurm_step
            )
            self._signal_at = time.monotonic() + (SETTLE_S if waits else STOP_DELAY_S)
            if ending == protocol.HUNG:
                self._signal_at += STACKS_LIMIT_S
                self._stack_taker = threading.Thread(target=self._keep_stacks, daemon=True)
                self._stack_taker.start()
        if force:
            self._grace_s, self._signal_at = 0, 0
            if self._teardown:
                self._teardown.hurry()

    def signalled(self, number: int) -> None:
        """End the node job because the supervisor got a signal.

        Slurm's TERM reaches the ranks too. A second one would cut into their saving, so ours waits for the grace.
        """
        by_slurm = self._is_slurm_step and number == signal.SIGTERM and not self._teardown and self._grace_s > 0
        # Docker's containers are outside the step, so they get none.
        by_slurm = by_slurm and not (self._container and self._container.runtime == DOCKER)
        if by_slurm and self.ending in (protocol.RANK_FAILED, protocol.PEER_FAILED, protocol.STOPPED):
            # Those who got the signal a moment sooner have brought that about.
            self._signal_at = None
        self.end(protocol.SIGNALLED, f"the supervisor got {signal.Signals(number).name}")
        if by_slurm:
            self._signal_at = time.monotonic() + self._grace_s

    def take_over(self, status: "protocol.SupervisorStatus") -> None:
        """Finish for a supervisor that was killed. Its orphans are now this process's children."""
        self._earlier_segment_sizes = status.get("segment_sizes", {})
        for rank, stored in zip(self.ranks.all, status["ranks"]):
            rank.restore(stored)
            # They lost their pipes with the supervisor, so how they end now is not their doing.
            if rank.is_running:
                rank.signalled_at = rank.signalled_at or time.time()
        self.training.restore(status.get("training"))
        if status["ended_at"]:
            self.state, self.ending, self.detail = status["state"], status["ending"], status["detail"]
            self.ended_at, self._published = status["ended_at"], self._summary()
            return
        self.state = protocol.RUNNING
        self._note(logfile.GAP, "the supervisor was killed; output from here on is lost")
        self.end(status["ending"] or protocol.SUPERVISOR_LOST, status["detail"] or "the supervisor was killed")

    def advance(self) -> None:
        """Reap, sample, wind down and publish as far as is due. Call it at every turn of the loop."""
        self.ranks.reap()
        if self.ranks.are_starting:
            self.ranks.start_some()
            self._sample_at = 0.0
        fault = self._container.fault() if self._container and not self.ranks.have_ended else None
        if fault:
            self.end(protocol.LAUNCHER_FAILED, fault)
        self._heed_the_link()
        if time.monotonic() >= self._sample_at:
            self._sample()
        if not self.ended_at:
            self._wind_down()
        self.link.tell(self._own_outcome(), bool(self.ended_at), self._heartbeat)
        summary = self._summary()
        if summary != self._published:
            self._published = summary
            self.revision += 1
            self._writer.put(self.status(), final=bool(self.ended_at))

    def status(self) -> "protocol.SupervisorStatus":
        """Describe the node job, with the latest progress of its ranks."""
        status = self._summary()
        reports = self.progress.reports()
        for rank in status["ranks"]:
            rank["progress"] = reports.get(rank["rank"], {})
        return {
            **status,
            "revision": self.revision,
            "pulse": self._heartbeat,
            "training": self.training.status(),
            "machine": self._machine,
            "supervisor": self._process.pid,
            "supervisor_start_ticks": self._process.start_ticks,
            "stop_requested": self._stop_requested,
            "segment_sizes": {**self._earlier_segment_sizes, **self._segments.sizes()},
        }

    def _heed_the_link(self) -> None:
        heard = self.link.outcome
        if heard:
            if heard.kind == protocol.FAILED:
                self.end(protocol.PEER_FAILED, protocol.PEER_FAILED_DETAIL + heard.origin)
            else:
                self.end(heard.kind)

    def _release(self) -> None:
        """Before the commit there is nothing to end yet, and the link's outcome is heard again at every turn."""
        if self._signal_at is None and self.state == protocol.RUNNING:
            self._is_released, self._signal_at = True, time.monotonic() + SETTLE_S

    def _has_decided(self) -> bool:
        return self._plan["decides"] and all(rank.exit_code == 0 and not rank.signalled_at for rank in self.ranks.all)

    def _own_outcome(self) -> "JobOutcome | None":
        if self.ending is None:
            return None
        if self.ending == protocol.STOPPED or self.ending == protocol.HUNG:
            return JobOutcome(self.ending, self._plan["node"])
        return JobOutcome(protocol.FAILED, self._plan["node"])

    def _summary(self) -> "protocol.Summary":
        ended = bool(self.ended_at)
        return {
            "state": self.state,
            "ending": self.ending,
            "detail": self.detail,
            "ended_at": self.ended_at,
            "ranks": [rank.status() for rank in self.ranks.all],
            "survivors": sorted(process.pid for process in self._teardown.left) if self._teardown and ended else [],
            "warnings": self._warnings(),
            "is_stalled": self._stalled_s >= FLAG_AFTER_S and not ended,
            "lost_links": [] if ended else self.link.lost(),
        }

    def _warnings(self) -> "list[str]":
        warnings = [f"cannot write the log: {spool.error}" for spool in self._spools if spool.error]
        if self.ended_at and not warnings and not self._logs_are_flushed:
            warnings.append("the disk has not yet taken the end of the log; `clusterconsole logs` will have it later")
        if any(spool.has_dropped for spool in self._spools):
            warnings.append("some output was dropped, because the disk was full or too slow")
        if self._left_behind:
            warnings.append(f"the ranks left processes running, which were ended: {', '.join(self._left_behind[:8])}")
        if self._has_unseen_survivor:
            warnings.append("a process of the job could not be found or ended, and may still be running")
        if self._family.warning:
            warnings.append(self._family.warning)
        link_warning = None if self.ended_at else self.link.warning()
        return [*warnings, *self.progress.warnings(), *self.training.warnings(), *filter(None, [link_warning])]

    def _sample(self) -> None:
        self._sample_at = time.monotonic() + SAMPLE_INTERVAL_S
        self.training.catch_up()
        pids = self.ranks.running_pids()
        # The reports are evidence, so they stay as they were when the first signal went out. For a hang, that is on
        # whichever node has kept its stacks first.
        if self.state == protocol.RUNNING and not self._teardown and self.ending != protocol.HUNG:
            self.progress.sample(pids, {rank.number: rank.output_bytes for rank in self.ranks.all if rank.is_running})
        self._heartbeat = self.progress.heartbeat() if pids and not self.ending else None
        self._stalled_s = 0 if self.link.outcome else stalled_for(self.link.heartbeats())
        self._record()
        limit_s = self._plan["hang_timeout_s"]
        if limit_s and self._stalled_s >= limit_s:
            self.link.tell(JobOutcome(protocol.HUNG, self._plan["node"]), bool(self.ended_at), None)
            # The other nodes begin to end their ranks now, so the stacks here cannot wait for the next turn.
            self._heed_the_link()

    def _record(self) -> None:
        if self.state == protocol.RUNNING:
            self._feed.tell(self.training.report(), self.progress.ddp_step(), self._stalled_s)

    def _rank_ended(self, rank: Rank) -> None:
        if rank is self.ranks.client:
            # A container can outlive its client, and the ranks need nothing of that.
            return
        if rank is self.ranks.launcher:
            if rank.exit_code or not self.ranks.have_ended:
                detail = f"torchrun {describe_exit(rank.exit_code or 0)}\n{rank.said}"
                self.end(protocol.LAUNCHER_FAILED, detail.strip())
        elif rank.exit_code and rank.signalled_at:
            self.end(protocol.LAUNCHER_FAILED, "torchrun ended its ranks")
        elif rank.exit_code:
            self.end(protocol.RANK_FAILED)
        elif self._has_decided():
            self.link.decide()

    def _wind_down(self) -> None:
        now = time.monotonic()
        if self._signal_at is None and self.state == protocol.RUNNING and self.ranks.have_ended:
            self._signal_at = now + LINGER_S
        if self._signal_at is None:
            return
        if self._teardown is None:
            stacks_taken = self._stack_taker is not None and not self._stack_taker.is_alive()
            # With its stacks kept, a hung job still waits as a stop does, for the other nodes to keep theirs.
            due_at = self._signal_at - STACKS_LIMIT_S if stacks_taken else self._signal_at
            if now < due_at and self._family.any_left():
                return
            self._start_teardown()
        assert self._teardown
        self._is_torn_down = self._is_torn_down or self._teardown.advance()
        if self._flush_by is None and self._is_torn_down and self._family.release():
            self._close_logs(self._teardown)
        is_tidy = self._logs_are_flushed and not self._leftovers_ender.is_alive()
        if self._flush_by is not None and (now > self._flush_by or is_tidy):
            self.ended_at = time.time()
            if self.ending == protocol.PEER_FAILED and self._has_decided():
                # Workers die when their head closes its sockets, which it does a moment before it exits.
                self.ending = self.detail = None
            if self.ending is None:
                self.state = protocol.SUCCEEDED
            else:
                self.state = protocol.STOPPED if self.ending == protocol.STOPPED else protocol.FAILED

    @property
    def _ranks_ended_by_themselves(self) -> bool:
        """Only then was a process left behind. Ranks that we end may start some as they go."""
        return self.ending is None and not self._is_released

    def _start_teardown(self) -> None:
        launcher = self.ranks.launcher
        self.ranks.start_no_more()
        for rank in self.ranks.with_launcher:
            if not rank.ended_at:
                rank.signalled_at = rank.signalled_at or time.time()
        if self._ranks_ended_by_themselves:
            # A script that put its work in the background has succeeded without doing it.
            self._left_behind = sorted(set(map(processes.name_of, self._family.find())))
        if self._family.any_left():
            why = _WHY.get(protocol.DECIDED if self._is_released else self.ending, "after a failure")
            self._note(logfile.EVENT, f"SIGTERM sent {why}")

        def helpers() -> "set[int]":
            return self.ranks.shims | {launcher.pid} if launcher and launcher.pid else set()

        self._teardown = Teardown(self._family.find, self._family.has, self._grace_s, helpers, self._family.any_left)

    def _close_logs(self, teardown: Teardown) -> None:
        self.ranks.reap()
        self.ranks.drain()
        self._record()
        self._feed.close()
        if self._ranks_ended_by_themselves and teardown.has_chased and not self._left_behind:
            self._left_behind = ["one that kept forking"]
        self._has_unseen_survivor = not teardown.left and self._family.any_left()
        self._leftovers_ender.start()
        if teardown.has_killed:
            self._note(logfile.EVENT, "SIGKILL sent")
        for process in sorted(teardown.left):
            self._note(logfile.EXIT, f"pid {process.pid} survived SIGKILL")
        if self._spools[0].error:
            self._spools[0].keep_last_words(RESERVE_BYTES // 4)
            threading.Thread(target=self._folder.remove, args=(RESERVE,), daemon=True).start()
        self._flush_by = time.monotonic() + FLUSH_LIMIT_S

    def _keep_stacks(self) -> None:
        stacks = self.progress.stacks(self.ranks.running_pids())
        try:
            self._folder.write(STACKS, {"stacks": stacks})
        except OSError as error:
            self._note(logfile.EVENT, f"cannot keep the ranks' stacks: {error.strerror}")

    def _note(self, kind: str, text: str) -> None:
        self._log(Record(time.time(), logfile.NO_RANK, kind, text.encode()))

    def _log(self, record: Record) -> None:
        self.progress.observe(record)
        for spool in self._spools:
            spool.put(record)
        self.training.observe(record)
        if self.training.has_diverged and self._plan["fails_on_nan"] and not self.ending and not self.ended_at:
            self.end(protocol.DIVERGED)
            # The last output of ranks that have all exited with 0 can be read after their end.
            self.ending = protocol.DIVERGED


def kill_descendants() -> None:
    """End every process below this one, with no grace."""
    family = Descendants()
    Teardown(family.find, family.has, 0).finish()
