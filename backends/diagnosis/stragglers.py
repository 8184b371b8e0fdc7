"""Name the ranks that the others steadily wait for, and say where their time goes. Slowness never blames a node."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from clusterconsole.backends.diagnosis.ddp import ddp_ranks, ddp_warnings, late_by_ddp
from clusterconsole.backends.diagnosis.lateness import Rounds, rounds_of, typical_ms
from clusterconsole.backends.diagnosis.reports import Arrivals, Member, Profile, members
from clusterconsole.backends.diagnosis.verdict import RankDdp, SlowRank, name_ranks
from clusterconsole.backends.health.result import NodeHealth
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.model.job_status import CLOCK_ERROR_S, JobStatus

# A rank that is 20% slower is late for 17% of the time.
MIN_SHARE = 0.08
# Under NCCL, ranks' CPUs drift apart by milliseconds at no cost.
MIN_LATE_MS = {"gloo": 4.0, "nccl": 10.0}
# Of the time that is lost to late ranks, one that is always late causes at least this much.
MIN_OWN_PART = 0.75
# For a job in which a different rank is late each time. Some of that is normal.
MIN_ROAMING_SHARE, MIN_ROAMING_MS = 0.2, 25.0
# By how many standard errors a place must stand out among a rank's samples.
MIN_SIGNIFICANCE = 2.0
MAX_WARNINGS = 4
SPREAD = "no one place"
_THROTTLES = ("hw_power_brake_slowdown", "hw_thermal_slowdown", "sw_thermal_slowdown", "hw_slowdown")


@dataclass(frozen=True, slots=True)
class Pace:
    """How the ranks of a job compare in speed and settings."""

    slow_ranks: tuple[SlowRank, ...]
    ddp_ranks: tuple[RankDdp, ...]
    warnings: tuple[str, ...]
    # How much later than the median rank each one usually comes to a collective. Empty where none was timed.
    late_ms: Mapping[int, float]


@dataclass(frozen=True, slots=True)
class _Late:
    rank: int
    late_ms: float
    share: float
    # The ranks of the group in which it is late.
    group: frozenset[int]


def slow_ranks(job: JobStatus) -> tuple[SlowRank, ...]:
    """List the ranks that are steadily late for the job's latest collectives, the latest first."""
    return pace(job).slow_ranks


def pace(job: JobStatus, healths: Mapping[str, NodeHealth] | None = None) -> Pace:
    """Compare a job's ranks. With fresh `healths` of their nodes, a throttled GPU is named as where the time goes."""
    hooked = {member.rank: member for member in members(job) if member.process}
    late, roaming_ms, usual_ms = _late_ranks(job, hooked)
    late_ms = {each.rank: each.late_ms for each in sorted(late, key=lambda each: each.late_ms)}
    # DDP times the GPU's own work, which arrivals do not show.
    late_ms = late_ms or late_by_ddp(list(hooked.values()))
    usual = _pooled([member for rank, member in hooked.items() if rank not in late_ms]) if late_ms else Profile()
    slow = tuple(
        SlowRank(
            rank, hooked[rank].node, round(ms, 1), _throttle(job, hooked[rank], healths) or _where(hooked[rank], usual)
        )
        for rank, ms in sorted(late_ms.items(), key=lambda item: -item[1])
    )
    warnings = _slow_warnings(slow)
    if roaming_ms and not slow:
        warnings.append(_roaming_warning(roaming_ms, _pooled(list(hooked.values()))))
    described = ddp_ranks(job, late_ms.keys())
    return Pace(slow, described, (*warnings, *ddp_warnings(described)), {**usual_ms, **late_ms})


def _late_ranks(job: JobStatus, hooked: Mapping[int, Member]) -> tuple[list[_Late], float, dict[int, float]]:
    """Also gives how late the last rank is where that is a different one each time, or 0, and each rank's median."""
    groups: dict[tuple[str, str], dict[int, Arrivals]] = defaultdict(dict)
    for rank, member in hooked.items():
        for arrivals in member.process.arrivals if member.process else ():
            groups[arrivals.group, arrivals.backend][rank] = arrivals
    trusted, measured = _clock_offsets(job, hooked)
    late, roaming_ms = [], 0.0
    usual_ms: dict[int, float] = {}
    for (_, backend), group in groups.items():
        rounds = rounds_of(group, trusted)
        if rounds is None:
            continue
        for rank, late_ms in rounds.late_ms.items():
            usual_ms[rank] = max(usual_ms.get(rank, 0.0), statistics.median(late_ms))
        found = list(_steadily_late(rounds, backend))
        if found:
            remeasured = rounds_of(group, measured)
            confirmed = {each.rank for each in _steadily_late(remeasured, backend)} if remeasured else set()
            late += [each for each in found if each.rank in confirmed]
        else:
            roaming_ms = max(roaming_ms, _roaming_ms(rounds))
    return [each for each in late if not _is_victim(each, late)], roaming_ms, usual_ms


def _clock_offsets(job: JobStatus, hooked: Mapping[int, Member]) -> tuple[dict[int, float], dict[int, float]]:
    """Each rank's offset with clocks that seem to agree taken as equal, and as measured.

    A small difference may be real or an error of measurement, so a rank must be late by both.
    """
    by_node = {node_job.node: node_job.clock_offset_s for node_job in job.node_jobs}
    usual = statistics.median_low(by_node.values()) if by_node else 0.0
    measured = {rank: by_node[member.node] - usual for rank, member in hooked.items()}
    return {rank: offset if abs(offset) > CLOCK_ERROR_S else 0.0 for rank, offset in measured.items()}, measured


def _steadily_late(rounds: Rounds, backend: str) -> Iterator[_Late]:
    worst, group = rounds.worst_ms(), frozenset(rounds.late_ms)
    for rank, late_ms in rounds.late_ms.items():
        share = rounds.share(late_ms)
        if share < MIN_SHARE:
            continue
        usual_ms = typical_ms(late_ms)
        # Each round counts for no more than the rank's usual lateness, so that another's one long pause hides nothing.
        lost = [(own, last) for own, last in zip(late_ms, worst, strict=True) if last >= usual_ms / 2]
        own_part = sum(min(own, usual_ms) for own, _ in lost) / sum(min(last, usual_ms) for _, last in lost)
        if usual_ms >= MIN_LATE_MS.get(backend, math.inf) and own_part >= MIN_OWN_PART:
            yield _Late(rank, usual_ms, share, group)


def _is_victim(one: _Late, late: Sequence[_Late]) -> bool:
    """A rank that waits for a straggler in one group comes late to its other groups."""
    late_there = {each.group for each in late if each.rank == one.rank}
    return any(one.rank in each.group and each.group not in late_there and each.share >= one.share / 2 for each in late)


def _roaming_ms(rounds: Rounds) -> float:
    worst = rounds.worst_ms()
    if rounds.share(worst) < MIN_ROAMING_SHARE or typical_ms(worst) < MIN_ROAMING_MS:
        return 0.0
    return typical_ms(worst)


def _pooled(some: Sequence[Member]) -> Profile:
    places: Counter[str] = Counter()
    profiles = [member.process.profile for member in some if member.process and member.process.profile]
    for profile in profiles:
        places.update(profile.places)
    return Profile(sum(profile.samples for profile in profiles), places)


def _where(member: Member, usual: Profile) -> str:
    """The place at which its main thread is found more often than the other ranks' are."""
    own = _pooled([member])
    if not own.samples or not usual.samples:
        return SPREAD
    excesses = {}
    for place, count in own.places.items():
        others = usual.places.get(place, 0)
        share = (count + others) / (own.samples + usual.samples)
        error = math.sqrt(share * (1 - share) * (1 / own.samples + 1 / usual.samples))
        excess = count / own.samples - others / usual.samples
        if excess > max(MIN_SIGNIFICANCE * error, MIN_SHARE / 2):
            excesses[place] = excess
    return max(excesses, key=excesses.__getitem__, default=SPREAD)


def _throttle(job: JobStatus, member: Member, healths: Mapping[str, NodeHealth] | None) -> str | None:
    facts = healths[member.node].facts if healths and member.node in healths else None
    if facts is None:
        return None
    statuses = (rank for node_job in job.node_jobs for rank in node_job.ranks)
    index = next(status.gpu_index for status in statuses if status.rank == member.slot)
    for gpu in facts.gpus:
        reasons = [reason for reason in _THROTTLES if reason in (gpu.clock_reasons or ())]
        if reasons and index in (None, gpu.index):
            return f"GPU {gpu.index}, which is throttled ({reasons[0]})"
    return None


def _slow_warnings(slow: Sequence[SlowRank]) -> list[str]:
    by_place = defaultdict(list)
    for rank in slow:
        by_place[rank.where].append(rank)
    return [
        f"{name_ranks(each.rank for each in some)} on {fold({each.node for each in some})}: steadily slower than the "
        f"others, which wait {some[0].late_ms:.0f} ms for it each time; "
        + ("no place in its code stands out" if where == SPREAD else f"the time goes to {where}")
        for where, some in list(by_place.items())[:MAX_WARNINGS]
    ]


def _roaming_warning(late_ms: float, profile: Profile) -> str:
    text = f"a different rank is late each time, by about {late_ms:.0f} ms, so no one rank or node is slow"
    for activity in ("garbage collection", "data loading"):
        count = sum(count for place, count in profile.places.items() if place.startswith(activity))
        if count > profile.samples * MIN_SHARE / 4:
            text += f"; {activity} takes {count / profile.samples:.0%} of the ranks' time"
    return text
