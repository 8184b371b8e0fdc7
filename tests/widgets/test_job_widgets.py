"""What the job screens make of a status, and the launch form of an edit, without a terminal."""

import dataclasses
import math

import pytest

from clusterconsole.backends.diagnosis.verdict import Verdict
from clusterconsole.backends.hosts.host import Host, Selection
from clusterconsole.backends.launch.env.files import parse_env
from clusterconsole.backends.launch.spec.defaults import new_spec
from clusterconsole.backends.launch.spec.model import EnvAction, EnvEdit
from clusterconsole.backends.logs.metrics import MAX_POINTS
from clusterconsole.backends.model.job_report import (
    Activity,
    AttemptReport,
    JobReport,
    Metric,
    Phase,
    Progress,
    TimeSplit,
)
from clusterconsole.backends.model.job_status import Ending, JobState, JobStatus, NodeJobStatus, RankStatus, Training
from clusterconsole.console.tui.launch_form import FIELDS, YOU, Draft
from clusterconsole.widgets.base.ink import text_of
from clusterconsole.widgets.job.plot import run_charts
from clusterconsole.widgets.job.ranks import rank_states
from clusterconsole.widgets.job.run import RunBar, bar_cells, progress_parts
from clusterconsole.widgets.job.verdict import evidence_lines, job_headline
from clusterconsole.widgets.launch.variable_names import completions
from tests.support import made_up


def running(idle_s=0.0, ending=None):
    heartbeat = {"idle_s": idle_s, "waiting": 1, "stopped": 0, "cpu_idle_s": [], "unsure_at": []}
    node_jobs = (
        NodeJobStatus(f"g{rank}", JobState.RUNNING, (RankStatus(rank, 0, started_at=1.0),), ending, heartbeat=heartbeat)
        for rank in range(3)
    )
    return JobStatus("id", "job", 0, 0.0, 0.0, "train.py", tuple(node_jobs))


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (running(59.0), "▪ RUNNING for 5m"),
        (running(60.0), "▲ STALLED after 5m"),
        (running(60.0, Ending.STOPPED), "▲ STOPPING after 5m"),
    ],
)
def test_the_headline_never_calls_a_stalled_job_running(job, words):
    assert words in text_of(job_headline(job, 300.0, [], brief=True))


@pytest.mark.parametrize(("state", "word"), [(JobState.RUNNING, "DIVERGED"), (JobState.SUCCEEDED, "SUCCEEDED")])
def test_the_headline_tells_of_a_loss_that_stays_nan(state, word):
    job = JobStatus("id", "job", 0, 0.0, 0.0, "t.py", (NodeJobStatus("g0", state, training=Training(diverged=True)),))
    assert f"{word} after 5m   loss is NaN" in text_of(job_headline(job, 300.0, [], brief=True))


@pytest.mark.parametrize(
    ("state", "cpu_idle_s", "quiet_s"),
    [(JobState.RUNNING, 30.0, 30), (JobState.RUNNING, 0.0, 0), (JobState.SUCCEEDED, 30.0, 0)],
)
def test_a_node_that_computes_or_has_ended_is_not_quiet(state, cpu_idle_s, quiet_s):
    heartbeat = {"idle_s": 40.0, "waiting": 0, "stopped": 0, "cpu_idle_s": [cpu_idle_s], "unsure_at": []}
    assert NodeJobStatus("g1", state, heartbeat=heartbeat).quiet_s == quiet_s


@pytest.mark.parametrize(
    ("advice", "shown"),
    [
        ("Read it: `clusterconsole logs ab2 --rank 3`.", "Read it: the log of rank 3 (#, then enter, on the job's"),
        ("Read it with `clusterconsole logs`.", "Read it with the log on the job's screen."),
        ("Wait. `clusterconsole stacks ab2` has it.", "Wait. The stacks view (S on the job's screen) has it."),
        ("`clusterconsole stop ab2` ends them.", "Stopping the job (K) ends them."),
        ("Some is left out; `clusterconsole logs` has it", "Some is left out; H reads it"),
        ("Run `clusterconsole why ab2` again.", "Open the job again."),
        ("Run `clusterconsole check --pairs`.", "Run Health's deep check (D) of bandwidth to peers."),
        ("Run `clusterconsole exec -- ls \\1`.", "Run `ls \\1` with ! on Fleet."),
        ("`clusterconsole check --list` names them.", "`clusterconsole check --list` names them."),
    ],
)
def test_advice_names_a_key_in_place_of_a_command(advice, shown):
    (line,) = evidence_lines(Verdict("id", JobState.FAILED, advice=advice))
    assert shown in text_of(line)


def test_the_rank_that_stalls_a_job_is_told_from_those_that_wait():
    verdict = Verdict("id", JobState.RUNNING, rank=1, victims=(2,))
    assert rank_states(running(60.0), verdict) == {0: "running", 1: "stuck", 2: "waiting"}


@pytest.mark.parametrize(
    ("typed", "first"),
    [("GLOO_SO", ["GLOO_SOCKET_IFNAME"]), ("ib_hc", ["NCCL_IB_HCA"]), ("LOG_LEVEL", []), ("HOME", []), ("", [])],
)
def test_capitals_are_completed_only_from_the_start(typed, first):
    assert completions(typed)[:1] == first


def test_forwarded_variables_and_a_file_read_twice_stay_below_the_users_own(monkeypatch):
    monkeypatch.setenv("RUN_TAG", "shell")
    hosts = (Host("g1", "g1"),)
    draft = Draft(new_spec(["x"], env=[EnvEdit("RUN_TAG", EnvAction.SET, "own", YOU)]), Selection(hosts, "-w"), hosts)
    forward = next(field for field in FIELDS if field.label == "Forward")

    def values(draft):
        return [edit.value for edit in draft.spec.env if edit.name == "RUN_TAG"]

    draft = forward.read(draft, "RUN_*").with_env_file("run.env", parse_env("RUN_TAG=old", "run.env"))
    draft = draft.with_env_file("run.env", parse_env("\nRUN_TAG=new", "run.env"))
    assert values(draft) == ["shell", "new", "own"]
    assert values(forward.read(draft, "")) == ["new", "own"]


def test_the_headline_counts_from_the_launch_as_the_list_of_jobs_does():
    second_attempt = JobStatus(
        "id", "job", 1, 0.0, 67.0, "t.py", (NodeJobStatus("g0", JobState.FAILED, ended_at=120.0),)
    )
    assert "FAILED after 2m" in text_of(job_headline(second_attempt, 300.0, [], brief=True))


def test_the_bar_of_a_run_shows_a_short_loss_of_time_and_names_each_earlier_failure():
    parts = [("startup", 0, 10), ("training", 10, 50), ("recovery", 50, 63), ("training", 63, 97), ("stalled", 97, 100)]
    phases = tuple(Phase(Activity(name), start, end) for name, start, end in parts)
    failed = AttemptReport(1, ("g0",), JobState.FAILED, "gpu-lost", failed_at=50.0, node="g0")
    attempts = (failed, AttemptReport(2, ("g1",), JobState.RUNNING))
    split, progress = TimeSplit(10, 74, 3, 13, 0), Progress(760, 1000, 2.0, 480.0)
    report = JobReport("id", "job", JobState.RUNNING, 0.0, 100.0, 0.74, split, 0.0, progress, attempts, phases, (), ())
    assert text_of(bar_cells(report, 10)) == "─████✖░██▒"
    bar = RunBar()
    bar._report = report
    first, cells, causes = map(text_of, bar.draw(118, 3))
    assert first.startswith("76% of 1,000 steps · 8m left · goodput 74.0%") and first.endswith("recovery 13s")
    assert causes.index("gpu-lost on g0") == cells.index("✖")


def test_a_long_runs_curve_keeps_its_lowest_and_highest_loss_a_nan_and_a_gap():
    rare = {1234: 0.5, 1235: 9.0, 7001: math.nan, 9002: None}
    metrics = tuple(Metric(1, float(step), step, rare.get(step, 2.0), None, None) for step in range(20_000))
    (chart,) = run_charts(dataclasses.replace(made_up.overview(made_up.status()), metrics=metrics))
    assert {(float(step), loss) for step, loss in rare.items()} < set(chart.points)
    assert len(chart.points) <= MAX_POINTS + 2


def test_the_share_of_a_running_job_agrees_with_the_step_that_its_log_shows():
    ended = made_up.overview(made_up.status())
    running = dataclasses.replace(ended, state=JobState.RUNNING)

    def share(report, logged_step):
        return text_of(progress_parts(report, logged_step)[0])

    assert share(running, 570) == "57% of 1,000 steps"
    assert {share(running, None), share(running, 10), share(running, 5000), share(ended, 570)} == {"30% of 1,000 steps"}
