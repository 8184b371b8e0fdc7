"""Whom the others wait for, and when a job counts as making no progress."""

import pytest

from clusterconsole.backends.agent.progress.monitor import stalled_for
from clusterconsole.backends.diagnosis.judge import is_stalled
from clusterconsole.backends.jobs.evidence import explain
from clusterconsole.backends.model.job_status import Ending, JobState
from tests.diagnosis.evidence import PEER_CLOSED, TEARDOWN_AT, Rank, hooked, make_job, traceback, verdict_on, watchdog

WAITING = Rank(exit=None, progress=hooked(21, waiting=True, line=60))


def live(*arguments, **options):
    return Rank(exit=None, progress=hooked(*arguments, **options))


def heartbeat(idle_s, waiting=0, cpu_idle_s=(), stopped=0, unsure_at=(), longest_pause_s=0):
    return {**locals(), "cpu_idle_s": list(cpu_idle_s)}


def heartbeats(idle_s, ranks, **more):
    waits = [rank is WAITING for rank in ranks]
    return {
        f"n{n}": {"heartbeat": heartbeat(idle_s, int(w), [] if w else [idle_s], **more)} for n, w in enumerate(waits)
    }


def hanging(*ranks):
    return verdict_on(*ranks, running=True, node_jobs=heartbeats(70, ranks))


@pytest.mark.parametrize(("state", "word"), [("sleeping", "sleeping"), ("running", "spinning"), ("stopped", "stopped")])
def test_the_awaited_rank_is_named_with_its_state_and_line(state, word):
    verdict = hanging(WAITING, live(20, state), WAITING)
    assert (verdict.state, verdict.cause, verdict.rank, verdict.victims) == ("running", "rank-stalled", 1, (0, 2))
    assert f"is {word} at /job/train.py:40 in step" in verdict.summary
    assert (verdict.exit_code, verdict.blamed_nodes) == (0, ())


@pytest.mark.parametrize(
    ("ranks", "rank", "cause"),
    [
        ([WAITING, live(21, "stopped", waiting=True)], 1, "rank-stalled"),
        ([WAITING, Rank(exit=None, progress={"state": "sleeping"})], 1, "rank-stalled"),
        ([WAITING, live(21), live(20)], 2, "rank-stalled"),
        ([live(21), live(20)], 1, "rank-stalled"),
        ([WAITING, WAITING, live(19, waiting=True)], None, None),
        ([WAITING, Rank(exit=0, progress=hooked(20))], 1, "early-exit"),
        ([WAITING, Rank(traceback("KeyError: 1"), None, progress=hooked(20, left=True))], 1, "python-exception"),
        ([WAITING, Rank(traceback("KeyError: 1"), None, progress=hooked(20))], 1, "rank-stalled"),
        ([WAITING, WAITING], None, None),
        ([live(20), live(20)], None, None),
        ([Rank(exit=None, progress={"state": "sleeping"})] * 2, None, None),
    ],
)
def test_who_stands_out(ranks, rank, cause):
    verdict = hanging(*ranks)
    assert (verdict.rank, verdict.cause) == (rank, cause)


@pytest.mark.parametrize(
    ("ranks", "rank", "cause"),
    [
        ([WAITING, live(20)], 1, "rank-stalled"),
        ([live(20), live(20)], None, "rank-stalled"),
        ([WAITING, WAITING], None, "collective-timeout"),
    ],
)
def test_a_job_ended_for_hanging_has_the_cause_that_the_watchdog_would_give(ranks, rank, cause):
    verdict = verdict_on(*ranks, node_jobs={node: {"ending": Ending.HUNG} for node in ("n0", "n1")})
    assert (verdict.state, verdict.cause, verdict.rank, verdict.exit_code) == ("failed", cause, rank, 1)


@pytest.mark.parametrize("ending", [Ending.HUNG, Ending.RANK_FAILED], ids=["keeping its stacks", "not yet told"])
def test_a_rank_that_dies_of_the_end_of_a_hung_job_on_another_node_does_not_hide_the_hang(ending):
    endings = {"n0": {"ending": ending}, "n1": {"ending": Ending.HUNG}}
    victim = Rank(PEER_CLOSED, at=TEARDOWN_AT + 0.3, progress=WAITING.progress)
    verdict = verdict_on(victim, live(20), node_jobs=endings)
    assert (verdict.cause, verdict.rank, verdict.timed_out) == ("rank-stalled", 1, True)

    earlier = Rank(traceback("ValueError: bad batch"), at=TEARDOWN_AT - 1)
    verdict = verdict_on(earlier, live(20), node_jobs=endings)
    assert (verdict.cause, verdict.rank, verdict.timed_out) == ("python-exception", 0, False)


@pytest.mark.parametrize(
    ("ranks", "idle_s", "longest_pause_s", "expected"),
    [
        ([WAITING, live(20)], 1, 0, False),
        ([WAITING, live(20)], 5, 0, True),
        ([WAITING, live(20)], 25, 20, False),
        ([WAITING, live(20)], 61, 59, True),
        ([live(20), live(20)], 59, 0, False),
        ([live(20), live(20)], 60, 0, True),
        ([live(20)], 30, 0, False),
    ],
)
def test_a_pause_is_a_stall_when_it_is_long_or_unusual(ranks, idle_s, longest_pause_s, expected):
    job = make_job(ranks, running=True, node_jobs=heartbeats(idle_s, ranks, longest_pause_s=longest_pause_s))
    assert is_stalled(job) == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([heartbeat(90, 3), heartbeat(80, 0, [0])], 80),
        ([heartbeat(90, 3), heartbeat(0, 0, [0])], 0),
        ([heartbeat(90, 0, [0, 0]), heartbeat(90, 0, [0, 0])], 0),
        ([heartbeat(90, 1), heartbeat(90, 0, [0, 0])], 0),
        ([heartbeat(90, 0, [0, 0, 90], stopped=1)], 90),
        ([heartbeat(90, 0, [0, 0, 0], unsure_at=[7, 8, 8])], 90),
        ([heartbeat(90, 2), {}], 0),
        ([], 0),
    ],
)
def test_computing_is_progress_unless_most_ranks_wait(nodes, expected):
    assert stalled_for(nodes) == expected


@pytest.mark.parametrize(
    ("state", "ending", "code"),
    [(JobState.SUCCEEDED, None, 0), (JobState.STOPPED, Ending.STOPPED, 1), (JobState.UNKNOWN, None, 1)],
)
async def test_a_job_that_did_not_fail_is_explained_without_asking_a_node(state, ending, code):
    job = make_job([Rank(exit=0)], node_jobs={"n0": {"state": state, "ending": ending}})
    verdict = await explain(job, pool=None, survey=None)
    assert (verdict.state, verdict.cause, verdict.rank, verdict.exit_code) == (state, None, None, code)


async def test_a_rank_that_still_works_while_others_wait_is_named_but_not_blamed():
    ranks = [live(21, waiting=True, unmoved_s=400), live(20)]
    verdict = await explain(make_job(ranks, running=True, node_jobs=heartbeats(0, ranks)), pool=None, survey=None)
    assert (verdict.cause, verdict.rank) == (None, None)
    assert "Rank 1 on n1 is sleeping at /job/train.py:40 in step, and the others have waited 400 s" in verdict.summary


def timed_out(rank, number, enqueued, operation="ALLREDUCE"):
    output = watchdog(rank, number).replace(f"enqueued work: {number}", f"enqueued work: {enqueued}")
    return Rank(output.replace("BROADCAST", operation), -6)


def told_to_dump(enqueued):
    return Rank(
        f"[PG ID 0 PG GUID 0(default_pg) Rank 2] Received a dump signal. Last enqueued NCCL work: {enqueued}\n", -6, 2
    )


@pytest.mark.parametrize(
    ("ranks", "rank", "cause"),
    [
        ([timed_out(0, 21, 24), timed_out(1, 21, 32), timed_out(2, 21, 32)], None, "collective-timeout"),
        ([timed_out(0, 21, 32), timed_out(1, 21, 32), told_to_dump(24)], None, "collective-timeout"),
        ([timed_out(0, 21, 32), timed_out(1, 21, 32), told_to_dump(20)], 2, "rank-stalled"),
        (
            [timed_out(0, 9, 9, "SEND"), timed_out(1, 18, 18, "RECV"), timed_out(2, 18, 18, "COALESCED")],
            None,
            "collective-timeout",
        ),
        ([timed_out(0, 3, 3, "RECV"), timed_out(1, 21, 21), told_to_dump(20), told_to_dump(21)], 2, "rank-stalled"),
    ],
    ids=["the one that logs", "it had arrived", "it had not", "pipeline stages", "a receive among collectives"],
)
def test_after_the_watchdog_a_rank_is_behind_only_if_it_never_enqueued_what_timed_out(ranks, rank, cause):
    verdict = verdict_on(*ranks)
    assert (verdict.rank, verdict.cause) == (rank, cause)


def test_without_a_recorder_a_rank_that_is_ahead_in_any_group_counts_as_waiting():
    groups = [{"default": 0, "1@0": 9}, {"default": 0, "1@0": 8}]
    assert stalled_for([{**heartbeat(90, 0, [0, 90], unsure_at=[0, 0]), "unsure_groups": groups}]) == 90
    groups[1] = {"default": 0, "1@1": 8}
    assert stalled_for([{**heartbeat(90, 0, [0, 90], unsure_at=[0, 0]), "unsure_groups": groups}]) == 0
