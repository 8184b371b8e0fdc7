"""Starting, failing and stopping, on real OpenSSH."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support.lab import free_port
from tests.support.site import Script, kill, lines_of, wait_until_gone
from tests.support.tools import need_python36
from tests.support.waiting import is_alive, wait_until

WAITS = 'ready(); wait_for("end")'


def test_a_job_streams_every_rank_and_leaves_nothing(make_site):
    site = make_site(2, slots=2)
    result = site.run("launch", site.script('print("out", rank, node); print("err", rank, file=sys.stderr)'))
    assert result.returncode == 0, result.stderr
    nodes = ["node0001", "node0001", "node0002", "node0002"]
    assert sorted(result.stdout.splitlines()) == sorted(
        f"{node} r{rank}: {text}" for rank, node in enumerate(nodes) for text in (f"out {rank} {node}", f"err {rank}")
    )
    job = site.job()
    assert (job["state"], job["exit_code"], job["attempts"], job["nodes"]) == ("succeeded", 0, 1, site.lab.hosts)
    site.wait_until_clean()


@pytest.mark.slow
def test_one_node_that_refuses_ssh_starts_no_rank_anywhere(make_site):
    site = make_site(2)
    site.lab.ssh_config.write_text(f"Host node0002\n  Port {free_port()}\n{site.lab.ssh_config.read_text()}")
    script = site.script("ready()")
    result = site.run("launch", script)
    assert result.returncode == 1
    assert any("node0002" in line and "refused" in line.lower() for line in result.stderr.splitlines()), result.stderr
    site.wait_until_clean()
    assert not script.has_started()
    assert site.json("jobs")["jobs"] == []


def test_a_node_that_cannot_prepare_rolls_the_others_back(make_site, tmp_path):
    (tmp_path / "state/clusterconsole").mkdir(parents=True)
    (tmp_path / "state/clusterconsole/jobs").write_text("a file where the folder should be")
    site = make_site(2, node_env={"node0002": {"XDG_STATE_HOME": tmp_path / "state"}})
    script = site.script("ready()")
    result = site.run("launch", script)
    assert result.returncode == 1
    assert "node0002" in result.stderr
    site.wait_until_clean()
    assert not script.has_started()
    assert site.json("jobs")["jobs"] == []


@pytest.mark.parametrize(("death", "code"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_a_failed_rank_ends_idle_peers_and_gives_the_exit_code(make_site, death, code):
    site = make_site(2)
    result = site.run("launch", site.script(f'ready(); wait_for("pid.0.0" if rank else "never"); {death}'))
    assert result.returncode == code
    assert "rank 1 on node0002" in result.stderr.lower()
    site.wait_until_clean()


@pytest.mark.slow
def test_a_failure_ends_the_job_with_no_console_attached(make_site):
    site = make_site(3)
    script = site.script('ready(); wait_for("end" if rank == 2 else "never"); sys.exit(3)')
    job_id = site.detach(script)
    script.pids(3)
    wait_until(lambda: not site.processes(label="clusterconsole-agent"), "the agents to leave")
    script.tell("end")
    site.wait_until_clean()
    assert (site.job(job_id)["state"], site.job(job_id)["exit_code"]) == ("failed", 3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_term_stop_the_job_and_show_its_last_words(make_site, number):
    site = make_site(2)
    script = site.script(f'signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(0))); {WAITS}')
    launch = site.start("launch", script)
    pids = script.pids(2)
    launch.send_signal(number)
    output, _ = launch.communicate()
    assert launch.returncode == 128 + number
    assert lines_of(output, 0) == lines_of(output, 1) == ["saved"]
    assert not any(map(is_alive, pids))
    assert site.job()["state"] == "stopped"


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_out_the_grace(make_site):
    site = make_site(1)
    script = site.script(f'signal.signal(signal.SIGTERM, lambda *_: print("staying")); {WAITS}')
    launch = site.start("launch", "--stop-grace", 3000, script)
    pids = script.pids(1)
    launch.send_signal(signal.SIGINT)
    assert "staying" in launch.stdout.readline()
    launch.send_signal(signal.SIGINT)
    assert launch.wait() == 130
    assert not is_alive(pids[0])


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGHUP, ()), (signal.SIGKILL, ()), (signal.SIGTERM, ("--on-term", "detach"))]
)
@pytest.mark.slow
def test_a_job_outlives_its_launcher(make_site, number, options):
    site = make_site(2)
    script = site.script(f'print("before"); {WAITS}; print("after"); sys.exit(4 * rank)')
    launch = site.start("launch", *options, script)
    pids = script.pids(2)
    launch.send_signal(number)
    launch.wait()
    assert site.job()["state"] == "running"
    assert all(map(is_alive, pids))
    script.tell("end")
    attached = site.run("attach")
    assert attached.returncode == 4
    assert lines_of(attached.stdout, 1) == ["before", "after"]


def test_under_nohup_a_hangup_is_ignored(make_site):
    site = make_site(1)
    script = site.script(f'{WAITS}; print("done")')
    launch = site.start("launch", script, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    script.pids(1)
    launch.send_signal(signal.SIGHUP)
    script.tell("end")
    assert launch.communicate()[0] == "node0001 r0: done\n"
    assert launch.returncode == 0


@pytest.mark.slow
def test_a_closed_pipe_and_ctrl_c_in_attach_only_detach(make_site):
    site = make_site(1)
    script = site.script('ready()\nwhile True: print("tick"); time.sleep(0.05)')
    launch = site.start("launch", script)
    launch.stdout.readline()
    launch.stdout.close()
    assert launch.wait() == 141
    for command in (("attach",), ("logs", "-f")):
        watcher = site.start(*command)
        watcher.stdout.readline()
        watcher.send_signal(signal.SIGINT)
        said = watcher.communicate()[1]
        assert watcher.returncode == 130
        assert ("which was not stopped" in said) == (command == ("attach",))
    assert site.job()["state"] == "running"


def test_stop_leaves_nothing_and_touches_nothing_else(make_site):
    site = make_site(2)
    unruly = site.script("""
        subprocess.Popen(["sleep", "1001"], start_new_session=True)
        subprocess.run("(env -i HOME=$HOME setsid sleep 1002 &); (trap '' TERM; exec sleep 1003) &", shell=True)
        subprocess.Popen(["sleep", "1004"]).send_signal(signal.SIGSTOP)
        ready()
        os.kill(os.getpid(), signal.SIGSTOP) if rank else wait_for("never")
    """)
    other = site.script(WAITS)
    job_id, other_id = site.detach("--stop-grace", 0.5, unruly), site.detach(other)
    pids, other_pids = unruly.pids(2), other.pids(2)
    wait_until(lambda: len(site.processes(label="sleep 100")) >= 8, "the ranks' children")
    with subprocess.Popen(["sleep", "1001"]) as bystander:
        result = site.run("stop", job_id[:6])
        survived = bystander.poll() is None
        bystander.kill()
    assert (result.returncode, result.stdout) == (0, f"Job {job_id} stopped.\n")
    assert not any(map(is_alive, pids)) and not site.processes(label="sleep 100")
    assert survived and all(map(is_alive, other_pids))
    other.tell("end")
    assert site.ended(other_id)["state"] == "succeeded"


@pytest.mark.slow
def test_a_child_that_keeps_the_pipe_open_does_not_hold_the_job(make_site):
    site = make_site(1)
    result = site.run("launch", site.script('subprocess.Popen(["sleep", "1000"])'))
    assert result.returncode == 0
    assert "node0001: the ranks left processes running, which were ended: sleep" in result.stderr
    site.wait_until_clean()


@pytest.mark.slow
def test_stop_does_not_claim_a_node_that_it_cannot_reach(make_site):
    site = make_site(2)
    script = site.script(WAITS)
    job_id = site.detach(script)
    pids = script.pids(2)
    site.lab.ssh_config.write_text(f"Host node0002\n  Port {free_port()}\n{site.lab.ssh_config.read_text()}")
    result = site.run("stop", job_id)
    assert result.returncode == 1
    assert "node0002" in result.stderr and "may still be running" in result.stderr
    # The supervisors' link carries the stop where SSH cannot.
    wait_until_gone(pids)


@pytest.mark.slow
def test_a_killed_supervisor_fails_the_job_and_its_ranks_are_ended(make_site):
    site = make_site(2)
    script = site.script(WAITS)
    job_id = site.detach(script)
    script.pids(2)
    kill([site.supervisor("node0002", job_id)])
    site.wait_until_clean()
    assert site.job(job_id)["state"] == "failed"


@pytest.mark.slow
def test_ranks_whose_supervisor_and_watchdog_were_both_killed_can_still_be_stopped(make_site):
    site = make_site(1)
    script = site.script(f'subprocess.Popen(["sleep", "1000"], start_new_session=True); {WAITS}')
    job_id = site.detach(script)
    script.pids(1)
    doomed = list(site.processes(label="clusterconsole-supervisor"))
    kill(doomed, signal.SIGSTOP)
    kill(doomed)
    wait_until_gone(doomed)
    assert site.job(job_id)["state"] == "failed"
    assert site.run("stop", job_id).returncode == 0
    site.wait_until_clean()


@pytest.mark.slow
def test_a_job_runs_under_an_agent_on_python_36(make_site, own_home):
    settings = own_home / "config/clusterconsole/settings.yaml"
    settings.parent.mkdir(parents=True)
    settings.write_text(f"nodes:\n  node[0001-0002]:\n    python: {need_python36()}\n")
    site = make_site(2)
    script = site.script(f'print(os.readlink(f"/proc/{{os.getppid()}}/exe"), sys.argv[1]); {WAITS}; sys.exit(5 * rank)')
    launch = site.start("launch", script, "grüße")
    script.pids(2)
    assert site.run("stacks").returncode == 0
    script.tell("end")
    output, errors = launch.communicate()
    assert launch.returncode == 5, errors
    assert lines_of(output, 0) == [f"{os.path.realpath(need_python36())} grüße"]
    site.wait_until_clean()


@pytest.mark.parametrize("spelling", ["link", "copy"])
def test_a_supervisor_that_is_not_found_under_its_name_is_not_taken_for_dead(cli, tmp_path, own_home, spelling):
    """A copy stands for a bind mount or another network namespace: the folder is there, and the socket is not."""
    script = Script(tmp_path / "script", WAITS)
    job_id = cli("launch", "-d", "-w", "localhost", "--num-gpus", 1, "--env", "LAB_NODE=", script).stdout.strip()
    try:
        (pid,) = script.pids(1)
        if spelling == "link":
            (tmp_path / "state").symlink_to(own_home / "state")
        else:
            shutil.copytree(own_home / "state", tmp_path / "state", ignore=shutil.ignore_patterns(".*"))
        (job,) = cli.json("jobs", env={"XDG_STATE_HOME": str(tmp_path / "state")})["jobs"]
        assert (job["id"], job["state"]) == (job_id, "running" if spelling == "link" else "unknown")
    finally:
        script.tell("end")
    wait_until_gone([pid])
