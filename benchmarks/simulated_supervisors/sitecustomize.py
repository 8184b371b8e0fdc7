"""On the PYTHONPATH of the demo's simulator, this replaces supervisors and ranks: 1,000 nodes of them do not fit.

The agents, their folders and their votes stay real. A file `fault` in the working folder of the job kills a rank of the
first attempt. Each node of a later attempt adds a line to `restarted` there.
"""

import os
import sys
import time


class SimulatedSupervisor:
    def __init__(self, folder):
        from clusterconsole.backends.agent.jobs.ranks import Rank

        self.attempt, self.plan = folder.attempt, folder.read_plan()
        self.ranks = [Rank(rank) for rank in self.plan["ranks"]]
        self.state, self.ending, self.ended_at, self.revision = "starting", None, None, 1

    def status(self, revision=None):
        if self.attempt == 0 and self.state == "running" and os.path.exists(f"{self.plan['cwd']}/fault"):
            is_culprit = self.plan["node_rank"] == self.plan["node_count"] - 1
            self.end("rank-failed" if is_culprit else "peer-failed")
        if revision == self.revision:
            return None
        return {
            "state": self.state,
            "ending": self.ending,
            "detail": None,
            "ended_at": self.ended_at,
            "ranks": [rank.status() for rank in self.ranks],
            "survivors": [],
            "warnings": [],
            "is_stalled": False,
            "lost_links": [],
            "revision": self.revision,
            "pulse": None,
        }

    def join(self, link_port):
        pass

    def commit(self):
        self.state, self.revision = "running", self.revision + 1
        for rank in self.ranks:
            rank.pid, rank.started_at = 2**22 + rank.number, time.time()
        if self.attempt:
            with open(f"{self.plan['cwd']}/restarted", "a") as file:
                file.write("\n")

    def end(self, ending, **_):
        if self.ended_at:
            return
        self.state, self.ending, self.ended_at, self.revision = "failed", ending, time.time(), self.revision + 1
        for rank in self.ranks:
            rank.exit_code, rank.signalled_at, rank.ended_at = -15, self.ended_at, self.ended_at
        if ending == "rank-failed":
            self.ranks[-1].exit_code, self.ranks[-1].signalled_at = -9, None


def install():
    from clusterconsole.backends.agent.jobs import control, starting

    supervisors = {}

    def start(request, folder, *_):
        supervisor = supervisors[folder.path] = SimulatedSupervisor(folder)
        return None if supervisor.plan["node_rank"] else 1

    def ask(folder, command, limit_s=None):
        answer = getattr(supervisors.get(folder.path), command.name, None)
        if not answer:
            raise control.NoSupervisor("the job's supervisor has ended")
        return answer(**command.arguments)

    starting._start_supervisor, control.ask = start, ask


if "clusterconsole.backends.demo.simulator" in sys.orig_argv:
    install()
