"""`--sync` and `--setup` on real OpenSSH. Each node has a home of its own, and none has any code."""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

import clusterconsole
from tests.support.site import lines_of, wait_until_gone
from tests.support.trees import names_in, write_tree
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PRINTING = """
    import os, sys, model
    print(model.VERSION + os.environ.get("SUFFIX", ""), os.getcwd(), os.path.dirname(model.__file__), *sys.argv[1:])
"""
# The first attempt waits for the test, and each leaves word of what it ran.
WAITING = """
    import os, sys, time, model
    from pathlib import Path
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    Path(f"draft.{os.getpid()}").write_text(model.VERSION)
    os.rename(f"draft.{os.getpid()}", f"ran.{attempt}")
    while attempt == "0" and not os.path.exists("fail"):
        time.sleep(0.02)
    if attempt == "0":
        raise RuntimeError(Path("fail").read_text())
"""


@pytest.fixture
def project(tmp_path):
    top = write_tree(tmp_path / "project", "notes/old.txt", "data/ignored.bin", ".env")
    (top / ".gitignore").write_text("data/\n.env\n__pycache__\n.venv\n")
    (top / "weights.bin").write_bytes(os.urandom(1_200_000))
    write(top, "train.py", PRINTING)
    write(top, "model.py", "VERSION = 'v1'")
    subprocess.run(["git", "init", "-q", top], check=True)
    return top


def write(top, name, text):
    (top / name).write_text(textwrap.dedent(text))


def work(site, host, job_id):
    return site.lab.home(host) / "clusterconsole-work" / job_id


def stored(site, host):
    return set(os.listdir(site.lab.home(host) / ".local/state/clusterconsole/snapshots/objects"))


def sent_kib(result):
    amount, unit = re.search(r"Sent ([\d,.]+) (B|KiB|MiB)", result.stderr).groups()
    return float(amount.replace(",", "")) * {"B": 1 / 1024, "KiB": 1, "MiB": 1024}[unit]


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result


def test_each_launch_runs_its_own_code_and_a_second_one_sends_only_the_change(make_site, project):
    site = make_site(2)
    first = succeeded(site.run("launch", "--sync", project / "train.py", cwd=project, env={"PYTHONPATH": str(project)}))
    job_id = site.job()["id"]
    for rank, host in enumerate(site.lab.hosts):
        directory = work(site, host, job_id)
        assert lines_of(first.stdout, rank) == [f"v1 {directory} {directory}"]
        sent = [name for name in names_in(directory) if "__pycache__" not in name]
        assert sent == [".gitignore", "model.py", "notes", "notes/old.txt", "train.py", "weights.bin"]
    assert sent_kib(first) > 2 * 1100

    write(project, "model.py", "VERSION = 'v2'")
    second = succeeded(site.run("launch", "--sync", "train.py", cwd=project))
    assert lines_of(second.stdout, 1)[0].startswith("v2 ") and sent_kib(second) < 3

    # One job's objects go, and those that the other needs stay.
    before = stored(site, "node0001")
    pruned = succeeded(site.run("prune", job_id))
    assert f"stays: ~/clusterconsole-work/{job_id} on node[0001-0002]" in pruned.stdout
    assert len(before - stored(site, "node0001")) == 3
    assert (work(site, "node0001", job_id) / "model.py").read_text() == "VERSION = 'v1'"
    succeeded(site.run("prune", site.job()["id"]))
    assert not stored(site, "node0002")


def test_a_relaunch_runs_the_old_code_until_it_syncs_and_then_sends_only_the_change(make_site, project):
    site = make_site(2)
    succeeded(site.run("launch", "--sync", "train.py", "first", cwd=project))
    job_id = site.job()["id"]
    directory = work(site, "node0002", job_id)
    (directory / "checkpoint.pt").write_text("step 100")
    write(project, "model.py", "VERSION = 'v2'")
    (project / "notes/old.txt").unlink()
    same = succeeded(site.run("relaunch", "train", "--", "--lr", "2", cwd=project))
    assert lines_of(same.stdout, 1) == [f"v1 {directory} {directory} --lr 2"] and sent_kib(same) == 0

    new = succeeded(site.run("relaunch", "train", "--sync", "--env", "SUFFIX=!", cwd=project))
    assert [lines_of(new.stdout, rank)[0].split()[0] for rank in (0, 1)] == ["v2!", "v2!"]
    assert "1 file written and 1 removed on node[0001-0002]" in new.stderr and sent_kib(new) < 3
    assert (directory / "checkpoint.pt").exists() and not (directory / "notes").exists()

    with clusterconsole.connect(site.lab.hostfile, ssh_config=site.lab.ssh_config) as cluster:
        write(project, "other.py", PRINTING)
        job = cluster.job("train").relaunch(["other.py", "last"], sync=True, cwd=project, max_restarts=0)
        assert (job.wait().state, job.id) == ("succeeded", job_id)
        assert [line.text for line in job.logs(rank=1)] == [f"v2! {directory} {directory} last"]
    stray = site.run("relaunch", "train", "other")
    assert stray.returncode == 2 and "go after --" in stray.stderr


def test_a_spare_gets_the_launchs_code_with_the_launching_machine_and_its_own_nodes_copy_gone(make_site, project):
    site = make_site(4)
    write(project, "train.py", WAITING)
    flags = ("--num-nodes", 1, "--max-restarts", 1, "--controller", "node0003", "--setup", "echo $LAB_NODE >> set-up")
    launch = succeeded(site.run("launch", "-d", "--sync", *flags, "train.py", cwd=project))
    job_id = launch.stdout.strip()
    assert "so a spare would find no checkpoint in it [unshared]" in launch.stderr
    wait_until((work(site, "node0001", job_id) / "ran.0").exists, "the first attempt")
    shutil.rmtree(project)
    shutil.rmtree(os.environ["XDG_STATE_HOME"])
    assert set(site.controllers()) <= set(site.processes())
    shutil.rmtree(site.lab.home("node0001") / ".local/state/clusterconsole/snapshots")
    fault = write_tree(project, "fail") / "fail"
    fault.write_text("CUDA error: uncorrectable ECC error encountered")
    shutil.move(fault, work(site, "node0001", job_id))
    spare = work(site, "node0002", job_id)
    wait_until((spare / "ran.1").exists, "the restart")
    assert (spare / "ran.1").read_text() == "v1" and (spare / "set-up").read_text() == "node0002\n"


def test_nodes_that_share_a_home_get_it_once_and_a_restart_repeats_no_setup(make_site, project, tmp_path):
    home = tmp_path / "shared"
    home.mkdir()
    site = make_site(3, node_env={f"node000{n}": {"HOME": str(home)} for n in (1, 2, 3)})
    write(project, "train.py", WAITING)
    flags = ("--num-nodes", 2, "--max-restarts", 1, "--setup", "echo $LAB_NODE >> set-up; touch fail")
    result = succeeded(site.run("launch", "--sync", "--restart-on", "any", *flags, "train.py", cwd=project))
    assert 1100 < sent_kib(result) < 1200 and "Warning" not in result.stderr
    directory = home / "clusterconsole-work" / site.job()["id"]
    assert (directory / "ran.1").read_text() == "v1"
    assert (directory / "set-up").read_text() == "node0001\nnode0002\n"
    assert not list(home.rglob(".clusterconsole-*"))


def test_setup_may_make_the_interpreter_and_its_failure_stops_the_launch_with_its_output(make_site, project):
    site = make_site(2)
    failing = 'sleep 1000 & echo "no such \033[31mpackage"; test $LAB_NODE = node0001 || exit 7'
    result = site.run("launch", "--sync", "--setup", failing, "train.py", cwd=project)
    assert result.returncode == 1 and "node0002: --setup ended with code 7" in result.stderr
    assert result.stderr.endswith("on node0002:\n  no such package\n")
    assert not any(os.listdir(site.lab.home(host) / "clusterconsole-work") for host in site.lab.hosts)
    site.wait_until_clean()

    write(project, "train.py", "import sys; print(sys.prefix)")
    flags = ("--sync", "--setup", "python3 -m venv --without-pip .venv", "--python", ".venv/bin/python", "train.py")
    succeeded(site.run("launch", "--dry-run", *flags, cwd=project))
    assert not os.listdir(site.lab.home("node0001") / "clusterconsole-work")
    result = succeeded(site.run("launch", *flags, cwd=project))
    assert lines_of(result.stdout, 1) == [f"{work(site, 'node0002', site.job()['id'])}/.venv"]


def test_setup_finds_the_environment_that_it_made_before_the_one_that_is_being_worked_in(make_site, project):
    site = make_site(1)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    write(project, "train.py", "print(open('found').read())")
    which = "python -c 'import sys; print(sys.prefix, end=str())' > found"
    flags = ("--sync", "--python", ".venv/bin/python", "train.py")
    making = ("--setup", f"{sys.executable} -m venv --without-pip .venv && {which}")
    planned = succeeded(site.run("launch", "--dry-run", *making, *flags, cwd=project))
    assert "--setup runs before the ranks. If it makes .venv/bin/python, they use that one." in planned.stderr
    result = succeeded(site.run("launch", *making, *flags, cwd=project))
    assert lines_of(result.stdout, 0) == [f"{work(site, 'node0001', site.job()['id'])}/.venv"]
    assert "Running --setup on 1 node." in result.stderr
    result = succeeded(site.run("launch", "--setup", which, *flags, cwd=project))
    assert lines_of(result.stdout, 0) == [f"{project}/.venv"]
    lacking = site.run("launch", "--setup", "no-such-installer sync", *flags, cwd=project)
    assert lacking.returncode == 1 and "--expand-env 'PATH=$HOME/.local/bin:$PATH'" in lacking.stderr


def test_ctrl_c_ends_a_setup_and_starts_nothing(make_site):
    site = make_site(1)
    script = site.script("ready()")
    launch = site.start("launch", "--setup", "setsid sleep 1001; true", script)
    pids = list(wait_until(lambda: site.processes(label="sleep 1001"), "the setup"))
    launch.send_signal(signal.SIGINT)
    assert launch.wait(30) == 130
    wait_until_gone(pids)
    assert not script.has_started() and not site.job()


def test_under_sync_a_restart_says_that_a_script_outside_the_snapshot_has_changed(make_site, tmp_path_factory):
    site = make_site(1)
    outside = tmp_path_factory.mktemp("tools") / "config.py"
    outside.write_text("")
    project = tmp_path_factory.mktemp("project")
    (project / "train.py").write_text(
        "import os, sys\nis_first = not os.path.getsize(sys.argv[1])\n"
        "open(sys.argv[1], 'w').write('# edited')\nsys.exit(is_first)"
    )
    restarts = ("--max-restarts", 1, "--restart-on", "any")
    result = succeeded(site.run("launch", "--sync", "--cwd", project, *restarts, project / "train.py", outside))
    assert f"{outside} has changed since attempt 1 started" in result.stderr


def test_without_sync_a_restart_says_that_the_script_has_changed(make_site):
    site = make_site(1)
    script = site.script("""
        if attempt == 0:
            Path(__file__).write_text(Path(__file__).read_text() + "# edited")
        sys.exit(attempt < 2)
    """)
    result = succeeded(site.run("launch", "--max-restarts", 2, "--restart-on", "any", script))
    assert f"{script} has changed since attempt 1 started" in result.stderr
    assert "as attempt 2. Its script was edited meanwhile." in result.stderr
    assert result.stderr.count("has changed") == result.stderr.count("was edited") == 1
