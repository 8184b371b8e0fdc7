"""End a set of processes: TERM and CONT, a grace period, then KILL."""

import signal
import time
from typing import Callable

from . import processes
from .processes import Process

SCAN_INTERVAL_S = 0.05
CHASE_S = 0.05
# A process stuck in a driver outlives SIGKILL. It is then reported, and not waited for.
KILL_LIMIT_S = 10.0


class Teardown:
    """`find` gives the processes that are left, and `is_ours` says the same of one pid.

    `helpers` gives the pids among them that must see the others out. `any_left` is for a caller that can tell for sure.
    """

    def __init__(
        self,
        find: "Callable[[], set[Process]]",
        is_ours: "Callable[[int], bool]",
        grace_s: float,
        helpers: "Callable[[], set[int]]" = set,
        any_left: "Callable[[], bool] | None" = None,
    ) -> None:
        self.left: "set[Process]" = set()
        self.has_killed = False
        # Whether some process was too short-lived for a scan.
        self.has_chased = False
        self._find = find
        self._is_ours = is_ours
        self._helpers = helpers
        self._any_left = any_left
        self._kill_at = time.monotonic() + grace_s
        self._scan_at = 0.0
        self._asked: "set[Process]" = set()

    def hurry(self) -> None:
        """Cut the grace period short."""
        self._kill_at = min(self._kill_at, time.monotonic())

    def advance(self) -> bool:
        """Take the next step; True when there is none."""
        now = time.monotonic()
        if now < self._scan_at:
            return False
        self._scan_at = now + SCAN_INTERVAL_S
        # One scan can miss a process that is in the middle of an exec, when it shows no environment.
        self.left = self._find() or self._find()
        helpers = self._helpers()
        workers = {process for process in self.left if process.pid not in helpers}
        is_fleeting = not any(map(processes.is_alive, workers))
        number = signal.SIGKILL if now >= self._kill_at else signal.SIGTERM
        if workers and not self._asked & workers and (not self._asked or now < self._kill_at):
            # What a rank starts while it handles TERM, to save a checkpoint say, is left alone until that rank ends.
            processes.send(workers, signal.SIGTERM, signal.SIGCONT)
            self._asked |= workers
        elif now >= self._kill_at:
            self.has_killed = self.has_killed or bool(workers)
            processes.send(workers or self.left, signal.SIGKILL)
        elif not workers:
            processes.send(self.left, signal.SIGKILL)
        if (is_fleeting or self.has_killed) and (self._any_left is None or self._any_left()):
            caught = processes.chase(self._is_ours, number, CHASE_S, helpers)
            self.has_chased = self.has_chased or bool(caught)
            self._asked |= caught
            self.left |= caught
        is_clear = not self.left and not (self._any_left and self._any_left())
        return is_clear or now > self._kill_at + KILL_LIMIT_S

    def finish(self) -> None:
        """Take every step."""
        while not self.advance():
            time.sleep(SCAN_INTERVAL_S)


def kill_carrying(variable: bytes) -> None:
    """End this user's processes that inherited `NAME=value`, with no grace."""
    Teardown(lambda: processes.carrying(variable), lambda pid: processes.carries(pid, variable), 0).finish()
