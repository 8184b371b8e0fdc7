"""Against a real Slurm. No sshd runs in its namespaces, so whatever works here works through srun."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from tests.support.tools import need_module
from tests.support.waiting import wait_until
from tests.transport.slurm_cluster import running_slurm

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
SRUN = ("--transport", "srun")


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory(prefix="slurm") as folder, running_slurm(Path(folder)) as slurm:
        yield slurm


def test_the_example_script_checks_and_trains_on_three_nodes(slurm, tmp_path):
    need_module("torch")
    options = ("--parsable", "--gpus-per-node=1", f"--output={tmp_path}/out")
    script = ("examples/check_and_train.sbatch", "--steps", 10)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    job = slurm.run("sbatch", *options, *script, cwd=REPOSITORY, env=env, check=True).stdout.strip()
    # sbatch --wait looks ever more seldom.
    wait_until(lambda: not slurm.run("squeue", "-h").stdout, "the job's end")
    output = (tmp_path / "out").read_text()
    assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job).stdout, output
    weights = dict(re.findall(r"^(n\d r\d): .*weights (\w+)$", output, re.MULTILINE))
    assert sorted(weights) == ["n1 r0", "n2 r1", "n3 r2"], output
    assert len(set(weights.values())) == 1
    assert "ends with its allocation" in output


def test_exec_and_copy_see_the_allocations_gpus_and_no_others(slurm, tmp_path, own_home):
    (tmp_path / "data").write_bytes(bytes(range(256)) * 4000)
    with slurm.allocation("--nodes=2", "--ntasks=3", "--gpus-per-task=1") as inside:
        inside |= {"SLURM_NTASKS": "3", "SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "7"}
        command = "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_PROCID $SLURM_NODEID"
        result = slurm.run("clusterconsole", "exec", *SRUN, "-w", "n[1-3]", command, env=inside)
        assert sorted(result.stdout.splitlines()) == ["n1: n1 0,1", "n2: n2 0"]
        assert "srun" not in result.stderr
        assert "n3: the node is not in the Slurm allocation" in result.stderr

        slurm.run("clusterconsole", "copy", *SRUN, tmp_path / "data", "copied", env=inside, check=True)
        assert (own_home / "copied").read_bytes() == (tmp_path / "data").read_bytes()

        result = slurm.run("clusterconsole", "exec", *SRUN, "-u", 0.2, "sleep 100; sleep 100", env=inside)
        assert "n[1-2]: timed out after 0.2 s; the command was ended" in result.stderr
        wait_until(lambda: not slurm.steps(), "the steps to end")

    result = slurm.run("clusterconsole", "doctor", *SRUN, env=inside)
    assert f"the Slurm allocation {inside['SLURM_JOB_ID']} is not running" in result.stdout


@pytest.mark.parametrize(
    ("request_", "masks"), [("--gpus=3", ["0", "0,1"]), ("--gres=gpu:1", ["0", "0"]), ("--ntasks=2", ["", ""])]
)
def test_a_step_has_the_jobs_share_however_it_was_asked_for(slurm, request_, masks):
    with slurm.allocation("--nodes=2", request_) as inside:
        command = "echo $SLURM_JOB_NODELIST:$CUDA_VISIBLE_DEVICES"
        result = slurm.run("clusterconsole", "exec", *SRUN, "-N", command, env=inside, check=True)
    assert sorted(result.stdout.split()) == [f"{inside['SLURM_JOB_NODELIST']}:{mask}" for mask in masks]


def test_a_detached_job_has_steps_of_its_own_that_end_with_it(slurm, tmp_path):
    script = f"echo on $CUDA_VISIBLE_DEVICES; until test -e {tmp_path}/go; do sleep 0.05; done; echo finished"
    with slurm.allocation("--nodes=3", "--gpus-per-node=2") as inside:
        launch = ("clusterconsole", "launch", *SRUN, "--detach", "--", "sh", "-c", script)
        job = slurm.run(*launch, env=inside, check=True).stdout.strip()
        wait_until(lambda: sorted(slurm.steps()) == ["n1", "n2", "n3"], "one step on each node")
        (listed,) = json.loads(slurm.run("clusterconsole", "jobs", "--json", *SRUN, env=inside).stdout)["jobs"]
        assert listed["state"] == "running"

        (tmp_path / "go").touch()
        output = slurm.run("clusterconsole", "attach", job, env=inside, check=True).stdout
        assert output.count("on 0,1") == output.count("finished") == 6
        wait_until(lambda: not slurm.steps(), "the steps to end")


def test_slurms_drain_reasons_are_shown_beside_ours(slurm):
    slurm.run("scontrol", "update", "nodename=n2", "state=drain", "reason=fan 3 | ticket 4711", check=True)
    try:
        slurm.run("clusterconsole", "exclude", "-w", "n[1-3]", "n3", "--reason", "slow link", check=True)
        result = slurm.run("clusterconsole", "exclusions", "-w", "n[1-3]", check=True)
    finally:
        slurm.run("scontrol", "update", "nodename=n2", "state=resume", check=True)
    assert re.search(r"n2.*fan 3 \| ticket 4711", result.stdout + result.stderr)
    assert re.search("n3.*slow link", result.stdout)


def test_the_documented_on_fail_command_drains_a_failed_node(slurm, tmp_path):
    (command,) = re.findall(r"'(scontrol update .*)'", (REPOSITORY / "docs/slurm.md").read_text())
    (tmp_path / "site.conf").write_text("* || check_gpu_count 64\n")
    with slurm.allocation("--nodelist=n3") as inside:
        flags = ("--profile", tmp_path / "site.conf", "--on-fail", command)
        result = slurm.run("clusterconsole", "check", *SRUN, *flags, env=inside)
    reason = slurm.run("sinfo", "-hN", "-n", "n3", "-o", "%E").stdout
    slurm.run("scontrol", "update", "nodename=n3", "state=resume")
    assert "gpu_count" in reason, result.stdout + result.stderr


SAVES_ON_TERM = """
import os, signal, sys, time
def save(*_):
    print("saving", flush=True)
    time.sleep(2.5)
    print("saved", flush=True)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("training", flush=True)
    time.sleep(600)
"""


def test_a_cancelled_job_saves_in_peace_and_a_new_allocation_reads_and_resumes_it(slurm, tmp_path):
    (tmp_path / "train.py").write_text(SAVES_ON_TERM)
    output = tmp_path / "out"
    launch = f"exec clusterconsole launch --transport srun --name saver {tmp_path}/train.py"
    options = ("--parsable", "--nodes=3", "--gpus-per-node=1", f"--output={output}")
    job = slurm.run("sbatch", *options, "--wrap", launch, cwd=tmp_path, check=True).stdout.strip()
    wait_until(lambda: output.exists() and output.read_text().count("training") == 3, "the ranks")
    slurm.run("scancel", job, check=True)
    wait_until(lambda: not slurm.run("squeue", "-h").stdout, "the job's end")
    said = output.read_text()
    assert (said.count(": saving"), said.count(": saved")) == (3, 3), said
    assert "may still be running" not in said
    assert "time limit" in said, said

    with slurm.allocation("--nodes=3", "--gpus-per-node=1") as inside:
        logs = slurm.run("clusterconsole", "logs", "saver", env=inside, check=True)
        assert logs.stdout.count("saved") == 3
        again = slurm.run("clusterconsole", "relaunch", "saver", env=inside, cwd=tmp_path, check=True)
        assert "succeeded" in again.stderr
        # The new attempt belongs to this allocation, so it is found from outside too.
        slurm.run("clusterconsole", "logs", "saver", check=True)
