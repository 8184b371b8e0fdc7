"""Weigh what the nodes themselves show: their kernel logs, and a fresh health check."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator

from clusterconsole.backends.facts import KernelEvent
from clusterconsole.backends.health.result import CheckResult
from clusterconsole.backends.jobs.diagnosis.reading import SIGKILL, fatal_signal
from clusterconsole.backends.jobs.diagnosis.scene import Conclusion, Scene, Witness, earliest, testimony, who
from clusterconsole.backends.jobs.diagnosis.signatures import Blame, Role, Signature
from clusterconsole.backends.jobs.diagnosis.verdict import CauseClass, Confidence

# The watchdog fires up to 30 minutes after the fault that began the wait.
LOOK_BACK_S = 35 * 60.0
# The kernel log's clock drifts from the wall clock.
SLACK_S = 5.0
OOM_LOOK_BACK_S = 30.0

# Errors that a broken GPU also gives.
_GPU_SYMPTOMS = ("illegal-memory-access", "segfault", "nan-loss", "gpu-busy", "invalid-device-ordinal", "rank-stalled")
_GPU_WORDS = re.compile(r"cuda|cublas|cudnn|nccl|nvml|\bhip\b|\bgpu", re.IGNORECASE)
# The checks whose failure bears on a cause that a healthy node can also have.
_CHECKS_OF = {
    "disk-full": "disk|fs_|mount",
    "shm-exhausted": "shm",
    "stale-file-handle": "fs_|mount",
    "memlock-limit": "memlock",
    "host-oom": "mem$|physmem",
}
_IB_CHECK = r"(^|_)ib(_|$)|eth"


def corroborate(scene: Scene, conclusion: Conclusion) -> Conclusion:
    if conclusion.cause == "node-lost":
        return conclusion
    for step in (_with_gpu_fault, _with_oom_kill, _with_fabric, _with_health):
        conclusion = step(scene, conclusion)
    return conclusion


def _events(scene: Scene, node: str, kinds: tuple[str, ...], since: float) -> Iterator[tuple[float, KernelEvent]]:
    """Those between `since` and the job's end, with their times by our clock."""
    facts = health.facts if (health := scene.healths.get(node)) else None
    start, end = max(since, scene.job.started_at - SLACK_S), (scene.job.ended_at or scene.now) + SLACK_S
    for event in (facts and facts.kernel_events) or ():
        if event.kind in kinds and event.at is not None:
            at = event.at - scene.contacts[node].clock_offset_s
            if start <= at <= end:
                yield at, event


def _since(scene: Scene) -> float:
    return (scene.first_failure.failed_at if scene.first_failure else scene.job.ended_at or scene.now) - LOOK_BACK_S


def _is_weak(conclusion: Conclusion) -> bool:
    """Whether it may be only the symptom of a fault in a node."""
    signature = conclusion.signature
    if signature is None or signature.role is not Role.ROOT or conclusion.confidence is Confidence.LOW:
        return conclusion.cause != "launcher-teardown" or conclusion.confidence is Confidence.LOW
    if signature.is_generic:
        return bool(_GPU_WORDS.search(conclusion.evidence[0]))
    return signature.cause_class is CauseClass.HARDWARE or signature.cause in _GPU_SYMPTOMS


def _same_device(one: str, other: str) -> bool:
    """An Xid line leaves out the function, and NVML pads the domain."""
    first, second = ([part.lstrip("0") for part in text.lower().split(".")[0].split(":")] for text in (one, other))
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _gpu_faults(scene: Scene) -> list[tuple[float, str, KernelEvent, list[Witness]]]:
    """The hardware faults of GPUs that the job used, oldest first, each with the ranks on that GPU."""
    by_node: dict[str, list[Witness]] = {}
    for witness in scene.witnesses:
        by_node.setdefault(witness.node, []).append(witness)
    since, faults = _since(scene), []
    for node, here in by_node.items():
        for at, event in _events(scene, node, ("xid", "sxid"), since):
            if not is_fatal(event):
                continue
            placed = event.kind == "xid" and event.pci_address and all(each.status.gpu_pci_address for each in here)
            users = [
                each
                for each in here
                if not placed or _same_device(event.pci_address or "", each.status.gpu_pci_address or "")
            ]
            faults += [(at, node, event, users)] if users else []
    return sorted(faults, key=lambda fault: fault[0])


def is_fatal(event: KernelEvent) -> bool:
    return event.code in (48, 74, 79, 94, 95, 119, 120)


def _with_gpu_fault(scene: Scene, conclusion: Conclusion) -> Conclusion:
    if not (faults := _gpu_faults(scene)):
        return conclusion
    unspecified = scene.signatures["gpu-fault-unspecified"]

    def named(event: KernelEvent) -> Signature:
        signature = scene.signatures.match(event.text)
        return signature if signature and signature.cause_class is CauseClass.HARDWARE else unspecified

    # One fault logs several codes, and the first need not be the one that says most.
    node = conclusion.node if any(fault[1] == conclusion.node for fault in faults) else faults[0][1]
    _, _, event, users = min(
        (each for each in faults if each[1] == node), key=lambda each: named(each[2]) is unspecified
    )
    line = f"kernel log of {node}: {event.text}"
    if not _is_weak(conclusion):
        return dataclasses.replace(conclusion, warnings=(*conclusion.warnings, line))
    signature = named(event)
    if conclusion.signature and conclusion.signature.blame is Blame.ALWAYS and conclusion.node == node:
        return dataclasses.replace(conclusion, evidence=(*conclusion.evidence, line), condemned=(node,))
    suspects = [each for each in users if each.rank == conclusion.rank] or users
    witness = earliest(suspects)
    assert witness
    said = testimony(witness)[:1] if witness.finding else conclusion.evidence[:1]
    single = len(suspects) == 1
    return Conclusion(
        f"{who([witness]) if single else node} {signature.title}.",
        signature,
        Confidence.HIGH if conclusion.node == node or witness.exit_code else Confidence.PROBABLE,
        (witness,),
        witness.rank if single else None,
        node,
        (line, *said),
        "Exclude the node, and have its GPU reset or serviced." if signature is unspecified else None,
        condemned=(node,),
    )


def _with_oom_kill(scene: Scene, conclusion: Conclusion) -> Conclusion:
    """A SIGKILL is only probably for lack of memory until the kernel says so."""
    witness = conclusion.culprits[0] if conclusion.culprits else None
    if witness is None or not (conclusion.cause == "host-oom" or (conclusion.cause is None and witness.exit_code)):
        return conclusion
    pids = {witness.status.pid, *(process.pid for process in witness.report.processes)}
    events = [event for _, event in _events(scene, witness.node, ("oom",), witness.failed_at - OOM_LOOK_BACK_S)]
    # The kernel's pids are not a container's, so another pid is evidence too where the rank is known to be killed.
    ours = [event for event in events if event.pid in pids] or (events if conclusion.cause else [])
    if ours:
        line = f"kernel log of {witness.node}: {ours[-1].text}"
    elif witness.report.oom_killed and conclusion.cause:
        line = f"the count of OOM kills on {witness.node} rose as it ended"
    elif conclusion.confidence is not Confidence.HIGH and fatal_signal(witness.exit_code) == SIGKILL:
        doubt = "no OOM kill was found to confirm it, so a person or a scheduler may have sent the signal"
        return dataclasses.replace(conclusion, evidence=(*conclusion.evidence, doubt))
    else:
        return conclusion
    return dataclasses.replace(
        conclusion,
        summary=f"{who(conclusion.culprits if conclusion.everywhere else [witness])} ran out of host memory.",
        signature=scene.signatures["host-oom"],
        confidence=Confidence.HIGH,
        evidence=(*conclusion.evidence, line),
        advice=None,
    )


def _failed_checks(scene: Scene, node: str, pattern: str) -> list[CheckResult]:
    health = scene.healths.get(node)
    return [check for check in (health.failed if health else ()) if re.search(pattern, check.id)]


def _with_fabric(scene: Scene, conclusion: Conclusion) -> Conclusion:
    """Either end of a link may be at fault, and so may any node's adapter when every rank waits."""
    signature = conclusion.signature
    nobody = not conclusion.culprits and conclusion.confidence is Confidence.LOW
    if not nobody and not (signature and signature.cause_class is CauseClass.NETWORK):
        return conclusion
    words = set(re.findall(r"[\w.-]+", " ".join(conclusion.evidence[:1]))) if signature else set()
    peers = [node for node, contact in scene.contacts.items() if node != conclusion.node and words & {*contact.aliases}]
    evidence = [f"the peer that it names is {peers[0]}"] if len(peers) == 1 and signature and conclusion.node else []
    since, broken = _since(scene), []
    for node in scene.job.nodes:
        if failed := _failed_checks(scene, node, _IB_CHECK):
            broken.append(node)
            evidence.append(f"{node} fails {failed[0].id}: {failed[0].summary}")
        elif events := list(_events(scene, node, ("link",), since)):
            evidence.append(f"kernel log of {node}: {events[0][1].text}")
    for node in filter(None, [conclusion.node, *peers[:1]]):
        facts = health.facts if (health := scene.healths.get(node)) else None
        for port in [port for port in (facts.ib if facts else ()) if port.errors][:1]:
            counts = ", ".join(f"{name} {count}" for name, count in (port.errors or {}).items())
            evidence.append(f"{node} {port.name} has counted errors since it started: {counts}")
    # A check that fails everywhere condemns no node.
    condemned = tuple(broken) if len(broken) < len(scene.job.nodes) else ()
    return dataclasses.replace(
        conclusion,
        node=conclusion.node or (condemned[0] if len(condemned) == 1 else None),
        evidence=(*conclusion.evidence, *evidence[:4]),
        condemned=conclusion.condemned + condemned,
    )


def _with_health(scene: Scene, conclusion: Conclusion) -> Conclusion:
    """A failed check condemns a node only where it could explain the failure."""
    signature = conclusion.signature
    pattern = _CHECKS_OF.get(conclusion.cause or "")
    if pattern is None and (_is_weak(conclusion) or (signature and signature.blame is not Blame.NEVER)):
        pattern = "" if conclusion.cause == "rank-stalled" else "gpu|nvlink|nvswitch|fabric|nvsmi"
    nodes = [conclusion.node] if conclusion.node else [] if conclusion.culprits else scene.job.nodes
    bearing: Callable[[str], list[CheckResult]] = lambda node: _failed_checks(scene, node, pattern or "")  # noqa: E731
    sick = {node: found[0] for node in nodes if pattern is not None and (found := bearing(node))}
    if len(sick) == len(scene.job.nodes) > 1 or not sick or conclusion.condemned:
        return conclusion
    evidence = tuple(f"{node} fails {check.id}: {check.summary}" for node, check in list(sick.items())[:3])
    return dataclasses.replace(
        conclusion,
        node=conclusion.node or (next(iter(sick)) if len(sick) == 1 else None),
        evidence=(*conclusion.evidence, *evidence),
        condemned=tuple(sick),
    )
