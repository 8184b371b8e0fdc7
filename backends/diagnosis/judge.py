"""From evidence to a verdict: what happened, and whom to blame. It does no I/O."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from clusterconsole.backends.agent.progress.monitor import FLAG_AFTER_S
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.diagnosis.circumstances import in_its_circumstances
from clusterconsole.backends.diagnosis.ddp import ddp_data
from clusterconsole.backends.diagnosis.divergence import ended_for_divergence, with_divergence
from clusterconsole.backends.diagnosis.evidence import Conclusion, JobEvidence, NodeLogs, analyze_rank, who
from clusterconsole.backends.diagnosis.hangs import awaited, doing, hung, is_held_up, with_mismatch
from clusterconsole.backends.diagnosis.headway import furthest_step
from clusterconsole.backends.diagnosis.node_failures import lost_nodes
from clusterconsole.backends.diagnosis.nodes import corroborate
from clusterconsole.backends.diagnosis.ranking import rank_failure
from clusterconsole.backends.diagnosis.reports import members
from clusterconsole.backends.diagnosis.signatures import Blame, Signatures
from clusterconsole.backends.diagnosis.stragglers import pace
from clusterconsole.backends.diagnosis.verdict import Confidence, Verdict
from clusterconsole.backends.health.result import NodeHealth
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.model.job_status import (
    CLOCK_ERROR_S,
    Ending,
    JobState,
    JobStatus,
    NodeJobStatus,
    RankStatus,
)

# Before a job is flagged, `why` names an awaited rank once the pause is this long, and twice any pause before it.
SHORTEST_STALL_S = 3.0
MAX_EVIDENCE_LINES = 8
MAX_EVIDENCE_CHARS = 320
MAX_WARNINGS = 12
# In a signature's advice, this stands for the command that shows the failed rank's log.
_LOGS_PLACEHOLDER = "logs --rank N"


def is_failing(job: JobStatus) -> bool:
    """Whether the job has failed, or has begun to end without being asked to stop."""
    if job.state.ended:
        return job.state is JobState.FAILED
    endings = {node_job.ending for node_job in job.node_jobs} - {None}
    return bool(endings) and Ending.STOPPED not in endings and not job.is_decided


def is_stalled(job: JobStatus) -> bool:
    """Whether a running job has paused for long enough, or oddly enough, to be diagnosed as hung."""
    if job.state is not JobState.RUNNING:
        return False
    stalled_s = job.stalled_s
    if stalled_s < SHORTEST_STALL_S:
        return False
    unusual = stalled_s > 2 * max(_heartbeat_values(job, "longest_pause_s"), default=0)
    everyone = list(members(job))
    stopped = any(member.state == "stopped" for member in everyone)
    return stalled_s >= FLAG_AFTER_S or stopped or (unusual and is_held_up(everyone))


def untroubled(job: JobStatus, healths: Mapping[str, NodeHealth] | None = None) -> Verdict:
    """Give the verdict on a job that neither fails nor stalls, as far as it can be seen."""
    count = sum(len(node_job.ranks) for node_job in job.node_jobs)
    unseen = [node_job.node for node_job in job.node_jobs if node_job.error]
    if job.is_decided:
        summary = f"The deciding role, on {fold(job.deciders)}, exited with 0."
        if failed := [node_job.node for node_job in job.node_jobs if node_job.ending is Ending.RANK_FAILED]:
            summary += f" As it ended, a rank failed on {fold(failed)}."
    elif job.state is JobState.SUCCEEDED:
        summary = "Its rank exited with 0." if count == 1 else f"All {count} ranks exited with 0."
    elif job.state is JobState.STOPPED or any(node_job.ending is Ending.STOPPED for node_job in job.node_jobs):
        summary = "It was asked to stop."
    elif unseen:
        summary = f"{fold(unseen)} cannot be seen, which does not mean that the job has failed."
    elif job.state is JobState.RUNNING:
        summary = _running(job)
    else:
        summary = "Its ranks have not started yet."
    verdict = with_divergence(plain_verdict(job, summary, (), healths), job)
    well = job.state in (JobState.SUCCEEDED, JobState.RUNNING, JobState.STARTING)
    return dataclasses.replace(verdict, exit_code=0 if well else 1)


def _running(job: JobStatus) -> str:
    """A rank that still prints or computes is not called hung, but the user should know who waits for it."""
    everyone = list(members(job))
    if stopped := [member for member in everyone if member.state == "stopped"]:
        return f"Nothing has failed. {who(stopped)} is stopped by a signal or a debugger."
    waited_s = min((each.process.unmoved_s for each in everyone if each.process and each.waiting), default=0)
    late = awaited(everyone) if waited_s >= SHORTEST_STALL_S else []
    if 0 < len(late) < len(everyone):
        what = f"{who(late)} is {doing(late[0])}" if len(late) == 1 else f"{who(late)} is behind"
        return f"Nothing has failed. {what}, and the others have waited {waited_s:.0f} s."
    if job.stalled_s >= SHORTEST_STALL_S:
        return f"Nothing has failed. Its last sign of progress was {job.stalled_s:.0f} s ago."
    idle_s = min(_heartbeat_values(job, "idle_s"), default=0)
    if idle_s >= FLAG_AFTER_S:
        return f"Nothing has failed. Its ranks use the CPU, but have shown no other progress for {idle_s:.0f} s."
    return "Nothing has failed, and it is making progress."


def _heartbeat_values(job: JobStatus, name: str) -> list[float]:
    values = (node_job.heartbeat.get(name) for node_job in job.node_jobs if node_job.heartbeat)
    return [value for value in values if isinstance(value, int | float)]


def judge(job_evidence: JobEvidence, warnings: Iterable[str] = ()) -> Verdict:
    """Choose the best explanation, check it against the nodes' health, and make it a verdict."""
    job = job_evidence.job
    if not is_failing(job):
        conclusion = lost_nodes(job_evidence) or hung(job_evidence, job.stalled_s)
    elif any(node_job.ending is Ending.HUNG for node_job in job.node_jobs) and not job_evidence.first_failure:
        conclusion = lost_nodes(job_evidence) or hung(job_evidence, None)
    else:
        conclusion = ended_for_divergence(job_evidence) or with_mismatch(job_evidence, rank_failure(job_evidence))
    conclusion = in_its_circumstances(job_evidence, corroborate(job_evidence, conclusion))
    signature = conclusion.signature
    blamed = _blamed(job_evidence, conclusion)
    advice = conclusion.advice or (signature.advice if signature else None)
    return dataclasses.replace(
        plain_verdict(job, conclusion.summary, (*conclusion.warnings, *warnings)),
        cause=conclusion.cause,
        cause_class=signature.cause_class if signature else None,
        rank=conclusion.rank,
        node=conclusion.node,
        confidence=conclusion.confidence,
        evidence=tuple(map(_shortened, conclusion.evidence[:MAX_EVIDENCE_LINES])),
        advice=advice and _filled(advice, job_evidence, conclusion),
        victims=_victims(job_evidence, conclusion),
        exit_code=_exit_code(conclusion) if is_failing(job) else 0,
        blamed_nodes=blamed,
        everywhere=conclusion.everywhere,
        timed_out=any(node_job.ending is Ending.HUNG for node_job in job.node_jobs) and not job_evidence.first_failure,
        step=furthest_step(job_evidence),
        ran_s=(job.ended_at or job_evidence.now) - job.started_at,
        is_passing=signature.passing if signature else None,
    )


def plain_verdict(
    job: JobStatus, summary: str, warnings: Iterable[str], healths: Mapping[str, NodeHealth] | None = None
) -> Verdict:
    """Give a verdict with no cause, to which the nodes' own warnings and the slow ranks are added."""
    nodes_by_warning: dict[str, list[str]] = {}
    for node_job in job.node_jobs:
        node_warnings = list(node_job.warnings)
        if node_job.survivors:
            node_warnings.append("processes of the job were left, and may still hold a GPU")
        if node_job.error:
            node_warnings.append(f"not seen: {node_job.error}")
        for text in node_warnings:
            nodes_by_warning.setdefault(text, []).append(node_job.node)
    compared = pace(job, healths)
    texts = [*warnings, *compared.warnings, *(f"{fold(nodes)}: {text}" for text, nodes in nodes_by_warning.items())]
    if len(texts) > MAX_WARNINGS:
        texts = [*texts[:MAX_WARNINGS], f"and {len(texts) - MAX_WARNINGS} more"]
    shown = tuple(map(_shortened, texts))
    return Verdict(
        job.id,
        job.state,
        one_line(summary),
        job.attempt,
        ddp=ddp_data(job),
        ddp_ranks=compared.ddp_ranks,
        slow_ranks=compared.slow_ranks,
        warnings=shown,
    )


def _shortened(text: str) -> str:
    """Cut the middle out of a long line, since the end of an error often says most."""
    text, half = one_line(text), MAX_EVIDENCE_CHARS // 2
    return text if len(text) <= MAX_EVIDENCE_CHARS + 5 else f"{text[:half]} ... {text[-half:]}"


def _filled(advice: str, job_evidence: JobEvidence, conclusion: Conclusion) -> str:
    rank = conclusion.culprits[0].status.rank if conclusion.culprits else 0
    if not job_evidence.job.id:
        return advice.replace(f"`clusterconsole {_LOGS_PLACEHOLDER}`", "The log")
    return advice.replace(_LOGS_PLACEHOLDER, f"logs {job_evidence.job.id} --rank {rank}")


def _victims(job_evidence: JobEvidence, conclusion: Conclusion) -> tuple[int, ...]:
    if not conclusion.culprits or conclusion.everywhere:
        return ()
    at_fault = {each.status.rank for each in conclusion.culprits}
    victims: list[int] = []
    for rank_evidence in job_evidence.ranks:
        ranks = [member.rank for member in rank_evidence.members]
        if rank_evidence.status.rank in at_fault:
            # Of the ranks that one process runs, the others are victims too.
            if conclusion.rank in ranks:
                victims += [rank for rank in ranks if rank != conclusion.rank]
        elif rank_evidence.exit_code != 0 and not rank_evidence.has_own_fault:
            victims += ranks
    return tuple(victims)


def _exit_code(conclusion: Conclusion) -> int:
    code = conclusion.culprits[0].exit_code if conclusion.culprits else None
    if not code:
        return 1
    # As a shell does, report signal n as 128+n.
    return 128 - code if code < 0 else code


def _blamed(job_evidence: JobEvidence, conclusion: Conclusion) -> tuple[str, ...]:
    if conclusion.faulty_nodes or conclusion.signature is None or conclusion.confidence is Confidence.LOW:
        return tuple(dict.fromkeys(conclusion.faulty_nodes))
    blame, node = conclusion.signature.blame, conclusion.node
    if blame is Blame.ALONE:
        nodes = tuple(dict.fromkeys(each.node for each in conclusion.culprits))
        return nodes if len(nodes) < len(job_evidence.job.nodes) else ()
    if node and (blame is Blame.ALWAYS or (blame is Blame.REPEAT and _is_repeat(conclusion, job_evidence.earlier))):
        return (node,)
    return ()


def _is_repeat(conclusion: Conclusion, earlier: Sequence[Verdict]) -> bool:
    """Whether the same rank failed on the same node, for the same cause, in an earlier attempt."""
    if conclusion.everywhere:
        return False
    same = (conclusion.cause, conclusion.node, conclusion.rank)
    return any((verdict.cause, verdict.node, verdict.rank) == same for verdict in earlier)


def weigh(
    job: JobStatus,
    node_logs: Mapping[str, NodeLogs],
    healths: Mapping[str, NodeHealth],
    signatures: Signatures,
    earlier: Sequence[Verdict] = (),
    warnings: Sequence[str] = (),
) -> Verdict:
    """Give the verdict on a failed or stalled job, from what its nodes gave. It reads no file and asks no node."""
    timed_out_at = job.first_signalled_at(Ending.HUNG)
    ranks = tuple(
        analyze_rank(node_job.node, _as_seen(node_job, rank, timed_out_at), node_logs[node_job.node], signatures)
        for node_job in job.node_jobs
        for rank in node_job.ranks
    )
    return judge(JobEvidence(job, signatures, ranks, node_logs, healths, earlier, time.time()), warnings)


def _as_seen(node_job: NodeJobStatus, rank: RankStatus, timed_out_at: float) -> RankStatus:
    """Take away an exit that says nothing of the rank."""
    # Each node ends a hung job once it has kept its stacks, and ranks on the later ones may die of their peers' end.
    if rank.ended_at and rank.ended_at >= timed_out_at - CLOCK_ERROR_S:
        rank = dataclasses.replace(rank, signalled_at=min(timed_out_at, rank.signalled_at or math.inf))
    # A node that goes down may kill its ranks first, so the last that we saw of a silent one proves nothing.
    return dataclasses.replace(rank, exit_code=None) if node_job.error and rank.exit_code else rank
