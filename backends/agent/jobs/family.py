"""The processes of a node job: those below the supervisor, or those in the job's container."""

import json
import os
import signal
import threading
import time

from .. import protocol
from ..containers import runtimes
from ..containers.removal import remove
from ..loader import payload
from . import processes
from .control import socket_name
from .folder import JobFolder
from .loop import Connection
from .ranks import MARK_VARIABLE, Rank

STARTER_INPUT = "container-input"
# Podman may first have to copy the whole image for the user's id, and apptainer to unpack it.
START_LIMIT_S = 900.0
# For the runtime to remove the container by itself, once that is empty.
EXIT_LIMIT_S = 10.0


class Descendants:
    """The supervisor adopts orphans, so nothing leaves this family."""

    warning: "str | None" = None

    def find(self) -> "set[processes.Process]":
        """Find those that are left."""
        # A scan reads every process of the node.
        return processes.descendants([os.getpid()]) if processes.has_children() else set()

    def has(self, pid: int) -> bool:
        """Say whether a process is one of them."""
        return processes.is_below(pid, os.getpid())

    def any_left(self) -> bool:
        """Say for sure whether one is left, which a scan cannot."""
        return processes.has_children()

    def release(self) -> bool:
        """Take the next step in letting go of what held them, once they have ended. True when there is none."""
        return True


class Container(Descendants):
    """They descend from the starter. The runtime's own processes are not among them, and serve them to the end."""

    def __init__(self, plan: "protocol.StoredPlan", client: Rank, environ: "dict[str, str]") -> None:
        self.name, self.runtime = plan["container_name"], plan["container"]["runtime"]
        self._container = plan["container"]
        self._client = client
        self._environ = environ
        self._mark = f"{MARK_VARIABLE}={plan['mark']}".encode()
        self._starter: "processes.Process | None" = None
        self._connection: "Connection | None" = None
        self._remove_at: "float | None" = None
        self._remover: "threading.Thread | None" = None

    def started(self, connection: Connection, pid: int) -> None:
        """Note the starter, which keeps this connection open for as long as it lives."""
        self._connection, self._starter = connection, processes.identify(pid)

    def fault(self) -> "str | None":
        """Say why the ranks will not start, or why their ends will not be heard of."""
        if self._connection:
            return None if self._connection.is_open else f"the container {self.name} ended before its ranks did"
        if self._client.ended_at:
            return f"{self.runtime} did not start the container: {runtimes.complaint(self._client.said)}"
        if self._client.started_at and time.time() > self._client.started_at + START_LIMIT_S:
            return f"{self.runtime} did not start the container within {START_LIMIT_S:g} s"
        return None

    def find(self) -> "set[processes.Process]":
        """Find those that are left. If the starter was killed, only their mark tells them."""
        if self._starter and processes.is_alive(self._starter):
            return processes.descendants([self._starter.pid])
        marked = processes.carrying(self._mark)
        return marked | processes.descendants(process.pid for process in marked)

    def has(self, pid: int) -> bool:
        """Say whether a process is one of them."""
        if self._starter and processes.is_alive(self._starter):
            return processes.is_below(pid, self._starter.pid)
        return processes.carries(pid, self._mark)

    def any_left(self) -> bool:
        """The starter ends with the last of them, and its connection after its last report."""
        return bool(self._connection and self._connection.is_open) or bool(self.find())

    def release(self) -> bool:
        """Give the runtime's client time to end, and then remove the container by its name."""
        self._remove_at = self._remove_at or time.monotonic() + EXIT_LIMIT_S
        if not self._remover:
            client = processes.identify(self._client.pid) if self._client.pid and self._client.is_running else None
            if client and time.monotonic() < self._remove_at:
                return False
            processes.send(filter(None, [client, self._starter]), signal.SIGKILL)
            self._remover = threading.Thread(target=self._remove, daemon=True)
            self._remover.start()
        return not self._remover.is_alive()

    def _remove(self) -> None:
        self.warning = remove(self._container, self.name, self._environ)


def prepare_container(folder: JobFolder, plan: "protocol.StoredPlan", is_slurm_step: bool) -> None:
    """Name the plan's container, add the command that starts it, and store what that command is to read."""
    code = payload("containers.starter:main")
    order: "protocol.StarterOrder" = {
        "socket_name": socket_name(folder),
        "cwd": plan["cwd"],
        "env": plan["container"]["env"],
        "stop_grace_s": plan["stop_grace_s"],
        "is_slurm_step": is_slurm_step,
    }
    folder.write_bytes(STARTER_INPUT, code + json.dumps(order).encode() + b"\n")
    plan["container_name"] = runtimes.new_name(folder.job, folder.attempt + 1, plan["node"])
    plan["container_command"] = runtimes.run_command(plan["container"], plan["container_name"], len(code), folder.path)
