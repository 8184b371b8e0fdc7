"""Foreign jobs of real processes on this machine, and other users' jobs in the demo."""

import dataclasses
import os
import signal
import subprocess
import sys

import pytest

import clusterconsole
from clusterconsole.backends.api import fleet, jobs
from clusterconsole.backends.api.fleet_values import host_report
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.demo.faults import Fault
from clusterconsole.backends.diagnosis.foreign import Observation, judge_foreign
from clusterconsole.backends.diagnosis.log_evidence import LOGS_ONLY, Setting
from clusterconsole.backends.diagnosis.log_lines import Log
from clusterconsole.backends.diagnosis.signatures import load_signatures
from clusterconsole.backends.health.result import NodeHealth, NodeStatus
from clusterconsole.backends.model.facts import Gpu, KernelEvent, NodeFacts
from clusterconsole.backends.model.foreign import (
    Activity,
    ForeignJob,
    GroupProcess,
    OutputFile,
    ProcessActivity,
    ProcessGroup,
    SlurmJob,
)
from tests.support.console import open_console
from tests.support.waiting import wait_until

RANK = "import sys; print('step 1 loss 2.5', flush=True); exec(input())"
PART = ProcessGroup("slurm", "7", "", False, "ada", True, "", (), 0, (), (GroupProcess(9, 1, 0),), (0,), ("/log",))
JOB = ForeignJob("slurm-7", "train", "slurm", "ada", True, "", 100, 200, {"n1": PART})
STEPS = "step 1 loss 2.5\n"
CRASH = (
    STEPS + 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nRuntimeError: CUDA error: unknown error\n'
)


def ended(job, text, healths=None):
    seen = Observation(job, {"n1": Activity((), ())}, {}, 1000)
    setting = Setting({"n1": 0.0}, {0: "n1"}, job.started_at, healths or {})
    return judge_foreign(seen, [Log("/log", text, "n1", 300)], (), setting, load_signatures()[0], ())


@pytest.mark.parametrize(
    ("slurm_state", "text", "state"),
    [
        (None, STEPS, "unknown"),
        (None, CRASH, "failed"),
        ("COMPLETED", STEPS, "succeeded"),
        ("CANCELLED", CRASH, "stopped"),
        ("FAILED", STEPS, "failed"),
        ("TIMEOUT", STEPS, "failed"),
        ("NODE_FAIL", STEPS, "failed"),
        ("OUT_OF_MEMORY", STEPS, "failed"),
    ],
)
def test_only_slurm_can_say_that_a_job_succeeded(slurm_state, text, state):
    record = slurm_state and SlurmJob("7", "train", "ada", "", slurm_state, 0, "n1", 100, 300, ())
    assert ended(dataclasses.replace(JOB, slurm=record), text).state == state


def test_a_batch_script_that_goes_on_after_a_crash_has_not_succeeded():
    record = SlurmJob("7", "train", "ada", "", "COMPLETED", 0, "n1", 100, 300, ())
    assert ended(dataclasses.replace(JOB, slurm=record), CRASH).state != "succeeded"


@pytest.mark.parametrize(("bus", "blamed"), [("10", ("n1",)), ("20", ())])
def test_an_xid_counts_only_on_a_gpu_that_the_job_held(bus, blamed):
    gpus = tuple(Gpu(index, "nvidia", pci_address=f"0000:{index + 1}0:00.0") for index in range(2))
    text = f"NVRM: Xid (PCI:0000:{bus}:00): 79, GPU has fallen off the bus."
    event = KernelEvent(kind="xid", text=text, at=295, code=79, pci_address=f"0000:{bus}:00")
    health = NodeHealth("n1", NodeStatus.PASS, facts=NodeFacts(1000, gpus=gpus, kernel_events=(event,)))
    verdict = ended(JOB, CRASH, {"n1": health})
    assert any("Xid" in line for line in verdict.evidence) == bool(blamed)
    assert not blamed or verdict.blamed_nodes == blamed


@pytest.mark.parametrize(("quiet_s", "cause"), [(1, None), (30, "early-exit")])
def test_a_rank_that_has_left_is_blamed_only_once_the_rest_are_silent(quiet_s, cause):
    part = dataclasses.replace(PART, ranks=(*PART.ranks, GroupProcess(10, 1, 1)))
    activity = Activity((ProcessActivity(9, "RR", 1.0, 0),), (OutputFile("/log", "1", quiet_s),))
    seen = Observation(dataclasses.replace(JOB, parts={"n1": part}), {"n1": activity}, {}, 1000)
    verdict = judge_foreign(seen, [Log("/log", STEPS)], (), LOGS_ONLY, load_signatures()[0], ())
    assert (verdict.state, verdict.cause) == ("running", cause)


def test_a_job_whose_node_cannot_be_seen_has_not_ended():
    seen = Observation(JOB, {}, {"n1": "timed out"}, 1000)
    verdict = judge_foreign(seen, [], (), LOGS_ONLY, load_signatures()[0], ())
    assert (seen.has_ended, verdict.state, verdict.warnings) == (False, "unknown", ("n1: not seen: timed out",))


@pytest.fixture
def ranks(tmp_path):
    """Two ranks that were started by hand, and do what they are told on their standard input."""
    started = []
    for rank in range(2):
        env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        log = tmp_path / f"rank{rank}.log"
        with log.open("w") as file:
            pipes = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file}
            started.append(subprocess.Popen([sys.executable, "-S", "-c", RANK], env=env, text=True, **pipes))
        wait_until(log.read_text, "the rank's first step")
    yield started
    for process in started:
        with process:
            process.kill()


@pytest.mark.slow
def test_a_script_can_watch_a_job_and_cannot_harm_it(ranks, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    with clusterconsole.connect(nodes="localhost") as cluster:
        assert not cluster.jobs()
        (listed,) = cluster.jobs(all=True)
        job = cluster.job(listed.id)
        assert [each.id for each in cluster.hosts()[0].jobs] == [job.id]
        assert [line.text for line in job.logs()] == ["step 1 loss 2.5"] * 2
        for action in (job.stop, job.relaunch, job.wait, lambda: cluster.prune(job.id)):
            with pytest.raises(InputError, match="only watches it"):
                action()
        ranks[1].send_signal(signal.SIGSTOP)
        os.waitpid(ranks[1].pid, os.WUNTRACED)
        stopped = job.why()
        assert (stopped.state, stopped.rank) == ("running", 1) and f"kill -CONT {ranks[1].pid}" in stopped.advice
        ranks[1].send_signal(signal.SIGCONT)
        ranks[1].communicate("open('/no/such/data')\n")
        half = job.why()
        assert (half.state, half.cause, half.rank) == ("running", "missing-file", 1)
        ranks[0].communicate("pass\n")
    with clusterconsole.connect(nodes="localhost") as cluster:
        assert [(each.id, each.state, each.cause) for each in cluster.jobs(all=True)] == [
            (job.id, "failed", "missing-file")
        ]
        with pytest.raises(InputError, match="why --file"):
            cluster.job("torchrun-00000000")


@pytest.mark.slow
def test_stacks_says_what_is_missing(cli, tmp_path):
    python = tmp_path / "python"
    python.symlink_to(sys.executable)
    env = {**os.environ, "RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with subprocess.Popen(
        [python, "-uSc", "print(); input()"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as rank:
        rank.stdout.readline()
        result = cli("stacks", "-w", "localhost", env={"PATH": "/usr/bin:/bin"})
        assert result.returncode == 1 and "pip install py-spy" in result.stdout
        assert "not to a file" in cli("logs", "-w", "localhost").stderr
        rank.communicate(b"\n")


@pytest.mark.slow
async def test_another_users_job_shows_with_its_owner_and_gpus(make_demo):
    demo = make_demo(3)
    for name in ("gpu02", "gpu03"):
        demo.plant(name, Fault.BUSY)
    async with demo.backend() as backend:
        (job,) = await jobs.listing_of_all(backend)
        assert (job.owner, job.launcher, job.nodes, job.gpus) == ("ops", "torchrun", ("gpu02", "gpu03"), 16)
        assert job.utilization_pct > 70
        snapshot = await fleet.read_in_full(backend)
        idle, busy = (host_report(snapshot.nodes[name], snapshot) for name in ("gpu01", "gpu02"))
    assert (idle.jobs, idle.gpus[0].processes, idle.ib[0].tx_bytes_per_s) == ((), (), 0)
    assert [(each.id, each.gpus) for each in busy.jobs] == [(job.id, tuple(range(8)))]
    assert busy.gpus[0].processes[0].user == "ops" and busy.ib[0].tx_bytes_per_s > 0

    async with open_console(demo.backend) as console:
        await console.sees("ops · pretrain.py")
        assert console.app.fleet.nodes["gpu02"].job_on(5).owner == "ops"
        await console.press("4")
        await console.sees(job.id, "Its 16 ranks run")
        assert "launch anew" not in console.text
        await console.press("K")
        await console.told("only watches it")
        await console.press("enter")
        await console.sees("16 GPUs at", "only they can see where its output goes")
        await console.press("S")
        await console.sees("only ops may read its stack")
