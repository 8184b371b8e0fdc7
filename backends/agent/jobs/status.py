"""What an agent can tell of a node job, from its supervisor while that lives and from its folder afterwards."""

import contextlib
import os
import time
from typing import Any, Mapping

from .. import disk, protocol
from ..containers.removal import remove
from ..protocol import ENDED
from ..request import Refusal
from . import control, processes
from .folder import STOP_REQUESTED, JobFolder
from .processes import Process
from .ranks import MARK_VARIABLE
from .teardown import Teardown

# A folder with no status and no supervisor is taken for one that is being prepared until it is this old.
PREPARE_LIMIT_S = 60.0

# What every stored status has, of any release.
_STATUS_KEYS: "dict[str, type | tuple[type, ...]]" = {
    "state": str,
    "ending": (str, type(None)),
    "detail": (str, type(None)),
    "ended_at": (int, float, type(None)),
    "ranks": list,
    "survivors": list,
    "warnings": list,
    "is_stalled": bool,
    "lost_links": list,
    "revision": int,
    "pulse": (dict, type(None)),
}


def node_job_status(folder: JobFolder) -> "protocol.Status":
    """Say how a node job is, or refuse if that cannot be known from here."""
    status = changed_status(folder, None)
    assert status
    return status


def changed_status(folder: JobFolder, revision: "int | None") -> "protocol.Status | None":
    """Say how a node job is, or return None if a live supervisor still has `revision`."""
    try:
        status = control.ask(folder, protocol.status_command(revision=revision))
    except control.NoSupervisor:
        status = _stored_status(folder)
        if status is None:
            return _unreported_status(folder)
    return None if status is None else _for_console(folder, status)


def segment_sizes(folder: JobFolder) -> "dict[str, int]":
    """Say how much the supervisor wrote to each segment of the log that it keeps. Empty if that is not known."""
    with contextlib.suppress(Refusal):
        try:
            status = control.ask(folder, protocol.status_command(revision=None), disk.SHORT_LIMIT_S)
        except control.NoSupervisor:
            status = _stored_status(folder)
        if status:
            return status.get("segment_sizes", {})
    return {}


def is_committed(status: "protocol.Status") -> bool:
    """Say whether a node job got as far as starting its ranks, and was not only prepared."""
    if status["state"] == protocol.STARTING:
        return False
    ranks_ended_it = status["ending"] in (None, protocol.RANK_FAILED, protocol.LAUNCHER_FAILED, protocol.HUNG)
    return ranks_ended_it or any(rank.get("pid") for rank in status["ranks"])


def _for_console(folder: JobFolder, status: "protocol.SupervisorStatus") -> "protocol.Status":
    return {
        "state": status["state"],
        "ending": status["ending"],
        "detail": status["detail"],
        "ended_at": status["ended_at"],
        "ranks": status["ranks"],
        "survivors": status["survivors"],
        "warnings": status["warnings"],
        "is_stalled": status["is_stalled"],
        "lost_links": status["lost_links"],
        "revision": status["revision"],
        "heartbeat": status["pulse"],
        "training": status.get("training"),
        "stop_requested": status.get("stop_requested", False) or folder.is_seen_to_have(STOP_REQUESTED),
    }


def _unreported_status(folder: JobFolder) -> "protocol.Status":
    """A supervisor stores its status before it starts any rank, so without one there are no processes."""
    made_at = os.stat(folder.path).st_mtime
    is_young = time.time() - made_at < PREPARE_LIMIT_S
    return {
        "state": protocol.STARTING if is_young else protocol.FAILED,
        "ending": None if is_young else protocol.NEVER_STARTED,
        "detail": None,
        "ended_at": None if is_young else made_at,
        "ranks": [],
        "survivors": [],
        "warnings": [],
        "is_stalled": False,
        "lost_links": [],
        "revision": None,
        "heartbeat": None,
        "training": None,
        "stop_requested": folder.is_seen_to_have(STOP_REQUESTED),
    }


def _stored_status(folder: JobFolder) -> "protocol.SupervisorStatus | None":
    """What a supervisor that has gone left behind, brought to an end if it could not do so. None if it left nothing."""
    if not disk.bounded(folder.path, lambda: os.path.isdir(folder.path)):
        raise Refusal("this node has no folder for the job", protocol.NO_FOLDER)
    try:
        status = folder.read_status()
    except FileNotFoundError:
        return None
    # Without `survivors`, say, nobody can tell that its processes are gone.
    try:
        _check(status)
        return status if status["state"] in ENDED else _brought_to_an_end(folder, status)
    except KeyError as error:
        raise Refusal(f"the job's status in {folder.path} is damaged: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise Refusal(f"the job's status in {folder.path} is damaged: {error}") from None


def _check(status: "Mapping[str, Any]") -> None:
    for key, kind in _STATUS_KEYS.items():
        if not isinstance(status[key], kind):
            raise TypeError(f"its {key} is of the wrong type")
    if status["state"] not in (protocol.STARTING, protocol.RUNNING, *ENDED):
        raise ValueError("its state is unknown")
    if not all(isinstance(rank, dict) for rank in status["ranks"]):
        raise TypeError("a rank is of the wrong type")
    training = status.get("training")
    if training is not None and not isinstance(training["diverged"], bool):
        raise TypeError("its training is of the wrong type")


def _brought_to_an_end(folder: JobFolder, status: "protocol.SupervisorStatus") -> "protocol.SupervisorStatus":
    ending, detail = _why_supervisor_is_gone(status)
    return {
        **status,
        "state": protocol.STOPPED if status["ending"] == protocol.STOPPED else protocol.FAILED,
        "ending": status["ending"] or ending,
        "detail": status["detail"] or detail,
        "ended_at": max(entry.stat().st_mtime for entry in os.scandir(folder.path)),
        "pulse": None,
        "survivors": sorted(process.pid for process in _orphans(folder, status)),
    }


def _why_supervisor_is_gone(status: "protocol.SupervisorStatus") -> "tuple[protocol.Ending, str]":
    """Refuses if it may only be out of sight."""
    there, here = status["machine"], processes.machine()
    if there["hostname"] != here["hostname"] and there != dict(here, hostname=there["hostname"]):
        # Homes are shared, and `localhost` names another machine on each login node.
        raise Refusal(f"the job was started on {there['hostname']}, and this is {here['hostname']}")
    if there["boot_id"] != here["boot_id"]:
        return protocol.REBOOTED, "the node has rebooted since the job started"
    if there["pid_namespace"] != here["pid_namespace"]:
        raise Refusal("the job was started in another container, so its processes cannot be seen from this one")
    if processes.is_alive(Process(status["supervisor"], status.get("supervisor_start_ticks", -1))):
        # Taking it for dead would have its ranks ended as orphans.
        raise Refusal("the job's supervisor runs, but not as this user, or not in this network or mount namespace")
    return protocol.SUPERVISOR_LOST, "the supervisor was killed"


def end_orphans(folder: JobFolder, force: bool, environ: "dict[str, str]") -> None:
    """End what a killed supervisor and watchdog left running."""
    status = _stored_status(folder)
    # A process that keeps forking may be there without having been seen.
    if status is None or not (status["survivors"] or status["ending"] == protocol.SUPERVISOR_LOST):
        return
    plan = folder.read_plan()
    mark = f"{MARK_VARIABLE}={plan['mark']}".encode()
    known: "set[Process]" = set()

    def find() -> "set[Process]":
        found = _orphans(folder, status)
        known.update(found)
        # One that has ended since this scan saw it may have left a successor, so it counts until the next.
        return found | set(filter(processes.is_alive, known))

    teardown = Teardown(find, lambda pid: processes.carries(pid, mark), 0 if force else plan["stop_grace_s"])
    teardown.finish()
    ended: "protocol.SupervisorStatus" = {**status, "survivors": sorted(process.pid for process in teardown.left)}
    if "container" in plan:
        ended["warnings"] = [
            *ended["warnings"],
            *filter(None, [remove(plan["container"], plan["container_name"], environ)]),
        ]
    with contextlib.suppress(OSError):
        disk.bounded(folder.path, lambda: folder.write_status(ended))


def _orphans(folder: JobFolder, status: "protocol.SupervisorStatus") -> "set[Process]":
    if status["machine"]["boot_id"] != processes.machine()["boot_id"]:
        return set()
    # A rank has no start time if it had ended before that could be read.
    recorded = (
        Process(rank["pid"], rank["start_ticks"])
        for rank in status["ranks"]
        if rank["pid"] and rank["start_ticks"] is not None
    )
    found = set(filter(processes.is_alive, recorded))
    found |= processes.carrying(f"{MARK_VARIABLE}={folder.read_plan()['mark']}".encode())
    return found | processes.descendants(process.pid for process in found)
