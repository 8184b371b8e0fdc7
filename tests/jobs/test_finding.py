"""Naming jobs, seeing them from another machine, and pruning them."""

import gzip
import json
import os

import pytest

from tests.support.site import lines_of
from tests.support.tools import need_program
from tests.support.waiting import wait_until

WAITS = 'print("hello", rank); ready(); wait_for("end")'


@pytest.mark.slow
def test_a_second_machine_needs_only_the_hostfile(make_site):
    site = make_site(2)
    script, elsewhere = site.script(WAITS), site.second_machine()
    job_id = site.detach("--name", "pretrain", script)
    script.pids(2)
    job = site.job(env=elsewhere)
    assert (job["id"], job["name"], job["state"], job["exit_code"]) == (job_id, "pretrain", "running", None)
    assert wait_until(lambda: lines_of(site.run("logs", "pretrain", env=elsewhere).stdout, 1)) == ["hello 1"]
    assert site.run("stop", "pretrain", env=elsewhere).returncode == 0
    assert site.job()["state"] == "stopped"


@pytest.mark.slow
def test_the_launching_machine_needs_no_flags(make_site, cli):
    site = make_site(1)
    script = site.script(WAITS)
    job_id = site.detach(script)
    script.pids(1)
    assert [job["state"] for job in cli.json("jobs")["jobs"]] == ["running"]
    assert wait_until(lambda: cli("logs").stdout) == "node0001 r0: hello 0\n"
    assert cli("stop", job_id).returncode == 0


@pytest.mark.slow
def test_the_default_nodes_are_asked_with_the_ssh_flags_of_the_launch_on_them(make_site, cli):
    site = make_site(2)
    (cli.cwd / "hosts").write_text(site.lab.hostfile.read_text())
    assert site.run("launch", "--num-nodes", 1, "--name", "ours", site.script("pass")).returncode == 0
    site.detach("-i", "node0002", "--name", "theirs", site.script(WAITS), env=site.second_machine())
    listed = cli.json("jobs")
    assert ([job["name"] for job in listed["jobs"]], listed["unreachable"]) == (["theirs", "ours"], {})
    assert cli("prune").returncode == 0
    assert cli("stop", "theirs").returncode == 0


@pytest.mark.parametrize("command", ["jobs", "prune"])
@pytest.mark.slow
def test_the_list_that_holds_the_nodes_that_could_not_be_asked_is_named(cli, command):
    need_program("ssh")
    (cli.cwd / "hosts").write_text("n1 slots=1\n")
    (cli.cwd / "no_route").write_text("HostName 127.0.0.1\nProxyCommand false\n")
    result = cli(command, "-F", "no_route", "--json")
    assert (result.returncode, list(json.loads(result.stdout)["unreachable"])) == (1, ["n1"])
    assert "The nodes of ./hosts are asked too" in result.stderr


@pytest.mark.slow
def test_a_job_whose_nodes_are_all_gone_is_unknown_unless_its_end_was_seen(make_site):
    site = make_site(1)
    assert site.run("launch", "--name", "seen", site.script("pass")).returncode == 0
    site.detach("--name", "unseen", site.script(WAITS))
    site.lab.stop()
    listed = site.json("jobs")
    assert [(job["name"], job["state"], job["exit_code"]) for job in listed["jobs"]] == [
        ("unseen", "unknown", None),
        ("seen", "succeeded", 0),
    ]
    assert list(listed["unreachable"]) == ["node0001"]
    assert site.run("logs", "unseen").returncode == 1
    assert site.run("attach", "seen").returncode == 0


@pytest.mark.slow
def test_attach_gives_up_on_a_job_that_another_machine_pruned(make_site):
    site = make_site(1)
    job_id = site.detach(site.script("pass"))
    site.wait_until_clean()
    assert site.run("prune", job_id, env=site.second_machine()).returncode == 0
    result = site.run("attach", job_id)
    assert result.returncode == 1 and "no folder for the job" in result.stderr


@pytest.mark.slow
def test_an_attempt_that_another_machine_started_on_a_spare_is_found(make_site):
    site = make_site(2)
    script, elsewhere = site.script(f"sys.exit(3) if attempt == 0 else None; {WAITS}"), site.second_machine()
    site.run("launch", "--num-nodes", 1, script)
    job_id = site.job()["id"]
    assert "No node is to blame" in site.run("relaunch", "--dry-run", "--exclude-blamed", job_id).stderr
    site.run("exclude", "node0001", "--reason", "bad", env=elsewhere)
    assert site.run("relaunch", "-d", job_id, env=elsewhere).returncode == 0
    script.pids(1, attempt=1)
    assert "still running" in site.cli("relaunch", "--dry-run", job_id).stderr
    assert site.cli("stop", job_id).stdout == f"Job {job_id} stopped.\n"


@pytest.mark.slow
def test_stop_refuses_a_name_that_two_running_jobs_share(make_site):
    site = make_site(1)
    ids = [site.detach("--name", "sweep", site.script(WAITS)) for _ in range(2)]
    result = site.run("stop", "sweep")
    assert result.returncode == 2
    assert all(job_id in result.stderr for job_id in ids)
    assert site.run("stop", ids[1]).returncode == 0
    assert site.run("stop", "sweep").stdout == f"Job {ids[0]} stopped.\n"


@pytest.mark.slow
def test_an_unknown_job_rank_or_attempt_is_bad_usage(make_site):
    site = make_site(1)
    assert "there is no job" in site.run("logs").stderr
    site.run("launch", site.script("pass"))
    for arguments, text in [(("../x",), "no job"), (("--rank", 1), "no rank 1"), (("--attempt", 2), "1 attempt")]:
        result = site.run("logs", *arguments)
        assert result.returncode == 2 and text in result.stderr


@pytest.mark.slow
def test_a_record_from_a_node_cannot_run_commands_here(make_site, tmp_path):
    site = make_site(1)
    planted = tmp_path / "planted"
    site.run("launch", site.script("sys.exit(1)"))
    job_id = site.job()["id"]
    folder = site.job_folder("node0001", job_id)
    record = json.loads(gzip.decompress((folder / "job.json.gz").read_bytes()))
    record["transport"]["ssh_options"] = [f"ProxyCommand=touch {planted}"]
    (folder / "job.json.gz").write_bytes(gzip.compress(json.dumps(record).encode()))
    plan = json.loads((folder / "plan.json").read_text())
    plan["spec"]["on_fail"] = f"touch {planted}"
    (folder / "plan.json").write_text(json.dumps(plan))
    for environment in (site.second_machine(), {}):
        result = site.run("relaunch", job_id, env=environment)
        assert result.returncode == 1 and "started: 1 rank" in result.stderr
    assert not planted.exists()


@pytest.mark.slow
def test_prune_deletes_only_what_has_ended_and_is_old_enough(make_site):
    site = make_site(2)
    site.run("launch", site.script("pass"))
    ended_id, running_id = site.job()["id"], site.detach(site.script(WAITS))
    assert site.json("prune")["jobs"] == []
    for flags in ((), ("--dry-run",)):
        result = site.run("prune", running_id, *flags)
        assert (result.returncode, result.stdout) == (1, f"{running_id}: kept, as it has not ended\n")
    old = wait_until(lambda: site.json("prune", "--older-than", "1s", "--dry-run")["jobs"], "the job to be old")
    assert [job["id"] for job in old] == [ended_id] and site.job_folder("node0001", ended_id).exists()
    assert site.run("prune", "--older-than", "1s").returncode == 0
    assert [job["id"] for job in site.json("jobs")["jobs"]] == [running_id]
    assert not any(site.job_folder(host, ended_id).exists() for host in site.lab.hosts)


@pytest.mark.slow
def test_prune_keeps_a_job_that_may_still_run_unless_it_is_forced(make_site):
    site = make_site(1)
    site.run("launch", site.script("pass"))
    seen_id, unseen_id = site.job()["id"], site.detach(site.script(WAITS))
    site.lab.stop()
    result = site.run("prune", seen_id, unseen_id)
    assert result.returncode == 1 and f"{unseen_id}: kept, as it may still run on node0001" in result.stdout
    assert [job["id"] for job in site.json("jobs")["jobs"]] == [unseen_id]
    assert "not deleted on node0001" in site.run("prune", "--force", unseen_id).stdout
    assert site.json("jobs")["jobs"] == []


@pytest.mark.slow
def test_a_job_that_another_machine_pruned_is_pruned_here_without_force(make_site):
    site = make_site(1)
    job_id = site.detach(site.script("pass"))
    site.wait_until_clean()
    assert site.run("prune", job_id, env=site.second_machine()).returncode == 0
    assert site.run("prune", job_id).returncode == 0
    assert site.json("jobs")["jobs"] == []


def test_a_closed_stdout_is_no_error(cli):
    result = cli("launch", "-w", "localhost", "--", "echo", "unheard", preexec_fn=lambda: os.close(1))
    assert result.returncode == 0, result.stderr
