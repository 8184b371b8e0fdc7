"""Jobs whose nodes run different commands."""

import json
import sys
from pathlib import Path

import pytest

import clusterconsole
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.hosts.host import Host, Selection
from clusterconsole.backends.launch.describe import plan_record
from clusterconsole.backends.launch.spec import jobfile
from clusterconsole.backends.launch.spec.from_flags import spec_from_keywords
from clusterconsole.backends.launch.spec.model import Role
from clusterconsole.console.tui.launch_form import FIELDS, Draft
from tests.launch.flags import parsed
from tests.launch.rig import local_nodes, messages, program
from tests.support.isolation import own_network
from tests.support.site import kill, lines_of, wait_until_gone
from tests.support.waiting import is_alive

FILE = """
roles:
  head: {num_nodes: 1, command: ./head.sh 'a b', decides: true}
  workers:
    command: [train.py, $MASTER_ADDR]
"""
HEAD, WORKERS = Role("head", ("./head.sh", "a b"), 1, True), Role("workers", ("train.py", "$MASTER_ADDR"))


def test_the_file_the_keyword_and_the_form_hold_the_same_roles():
    Path("job.yaml").write_text(FILE)
    spec = parsed("launch", "--job", "job.yaml").spec
    assert (spec.roles, spec.command) == ((HEAD, WORKERS), ())
    given = {
        "head": {"num_nodes": 1, "command": "./head.sh 'a b'", "decides": True},
        "workers": {"command": ["train.py", "$MASTER_ADDR"]},
    }
    assert spec_from_keywords(None, {"roles": given})[0] == spec
    assert parsed("launch", "--job", "job.yaml", "other.py").spec.commands == (("other.py",),)

    hosts, fields = (Host("a", "a"),), {field.label: field for field in FIELDS}
    draft = Draft(spec_from_keywords("x", {})[0], Selection(hosts, "-w"), hosts).loaded(jobfile.load("job.yaml"))
    assert fields["Command"].masked(draft) == "head: ./head.sh 'a b'; workers: train.py '$MASTER_ADDR'"
    with pytest.raises(InputError, match="has roles"):
        fields["Command"].read(draft, fields["Command"].text(draft))
    jobfile.save("saved.yaml", fields["Name"].read(draft, "n").spec)
    assert jobfile.load("saved.yaml").spec().roles == spec.roles


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("command: x\nroles: {a: {command: y}}", "line 2: roles and command both"),
        ("roles: {}", "1 to 16 roles, not 0"),
        ("roles:\n  a: {num_nodes: 1}", "line 2: the role a has no command"),
        ("roles: {a: {command: x}, b: {command: y}}", "a and b have no num_nodes"),
        ("roles: {a: {command: x, decides: true}, b: {command: y, num_nodes: 1, decides: true}}", "only one role"),
        ("roles: {a: {command: x, num_nodes: 0}}", "num_nodes"),
        ("roles: {a: {command: x, decide: true}}", "decide"),
        ("roles: {a b: {command: x}}", "cannot name a role"),
        ("roles: {a: {command: x | y}}", "no shell reads it"),
    ],
)
def test_bad_roles_are_refused_with_the_cause(text, cause):
    Path("job.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        jobfile.load("job.yaml")


def test_a_secret_in_a_roles_command_is_neither_shown_nor_saved():
    spec, _ = spec_from_keywords(None, {"roles": {"a": {"command": "x --api-key hunter2hunter2"}}})
    hosts = (Host("a", "a"),)
    assert "hunter2" not in FIELDS[0].text(Draft(spec, Selection(hosts, "-w"), hosts))
    with pytest.raises(InputError, match="holds a secret"):
        jobfile.save("saved.yaml", spec)


async def test_nodes_are_given_out_in_order_and_each_needs_only_its_own_command(tmp_path):
    program(tmp_path / "bin/lead", "#!/bin/sh\n")
    head = Role("head", ("lead",), 1, True)
    async with local_nodes(tmp_path, 4, n1={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}) as nodes:
        roles = (head, Role("workers", ("train.py", "$ROLE_RANK/$ROLE_WORLD_SIZE"), 2))
        preview = await nodes.preview(roles=roles, slots=2, expand_args=True)
        plan = plan_record(preview)
        assert plan["ready"] and plan["spares"] == ("n4",)
        assert [(rank["node"], rank["env"]["ROLE_NAME"], rank["argv"][-1]) for rank in plan["ranks"]] == [
            *[("n1", "head", "lead")] * 2,
            *((node, "workers", f"{rank}/4") for rank, node in enumerate(["n2", "n2", "n3", "n3"])),
        ]
        assert "Role head: n1, which decides the result" in plan["notes"]

        moved = await nodes.preview(roles=roles, prefer=("gone", "n2", "n3"), selection={"num_nodes": 3})
        assert [node.role.name for node in moved.plan.nodes if node.node == "n1"] == ["head"]
        swapped = await nodes.preview(roles=(WORKERS, head))
        assert messages(swapped.failures)["script"].startswith("n4: lead ")
        for asked, count, cause in ((roles, 4, "take 3 nodes"), ((head, WORKERS), 1, "at least 2 nodes")):
            refused = await nodes.preview(roles=asked, selection={"num_nodes": count})
            assert cause in messages(refused.failures)["nodes"] and not refused.plan


def job_file(site, body, heads=1, workers=2, **keys):
    """The workers come first, so the deciding nodes are followers on the link."""
    script = site.script(f'role = os.environ["ROLE_NAME"]; assert role == sys.argv[1]\n{body}')
    roles = {
        "workers": {"num_nodes": workers, "command": [str(script), "workers"]},
        "head": {"num_nodes": heads, "command": [str(script), "head"], "decides": True},
    }
    Path("job.yaml").write_text(json.dumps({"roles": roles, **keys}))
    return script


@pytest.mark.slow
def test_a_detached_job_succeeds_once_all_of_the_deciding_role_has(make_site):
    site = make_site(3)
    script = job_file(site, 'ready(); wait_for(f"end{rank}")', heads=2, workers=1)
    job_id = site.detach("--job", "job.yaml")
    worker, first, second = script.pids(3)
    script.tell("end1")
    wait_until_gone([first])
    assert site.job()["state"] == "running" and is_alive(worker)
    script.tell("end2")
    wait_until_gone([worker, second])
    site.wait_until_clean()
    verdict = site.json("why", job_id)
    assert (verdict["state"], verdict["exit_code"], verdict["warnings"]) == ("succeeded", 0, [])
    assert (
        "SIGTERM sent because the deciding role has succeeded"
        in (site.job_folder("node0001", job_id) / "output-000000.log").read_text()
    )


# Told to end, it leaves a line of short-lived processes, as a launcher that shuts down its services does.
FORKS_AS_IT_ENDS = """
def shut_down(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    until = time.monotonic() + 1
    while time.monotonic() < until and not os.fork():
        pass
    os._exit(0)
signal.signal(signal.SIGTERM, shut_down)
ready(); wait_for("pid.0.0" if role == "head" else "never")
"""


@pytest.mark.slow
def test_what_a_worker_starts_as_we_end_it_was_not_left_behind(make_site):
    site = make_site(2)
    job_file(site, FORKS_AS_IT_ENDS, workers=1)
    result = site.run("launch", "--job", "job.yaml")
    assert result.returncode == 0 and "left processes" not in result.stderr, result.stderr
    site.wait_until_clean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "worker", "code"),
    [
        ("sys.exit(3)", "wait_for('never')", 3),
        ("signal.signal(15, lambda *_: sys.exit(0)); ready(); wait_for('never')", "wait_for('pid.0.1'); exit(4)", 4),
        ("wait_for('dying'); time.sleep(0.3)", "(here / 'dying').touch(); os._exit(4)", 0),
    ],
    ids=["the head fails", "a worker fails and the head leaves politely", "a worker dies as the head ends"],
)
def test_the_result(make_site, head, worker, code):
    site = make_site(2)
    job_file(site, f"if role == 'head': {head}\nelse: {worker}", workers=1)
    result = site.run("launch", "--job", "job.yaml")
    assert result.returncode == code, result.stderr
    assert site.job()["state"] == ("failed" if code else "succeeded")


@pytest.mark.slow
def test_a_spare_takes_the_role_of_the_node_that_it_replaces(make_site):
    site = make_site(4)
    body = "print(role, attempt, flush=True); ready(); wait_for('pid.1.0' if attempt and rank == 2 else 'never')"
    script = job_file(site, body, max_restarts=1, restart_on="any")
    launch = site.start("launch", "--job", "job.yaml")
    pids = script.pids(3)
    assert site.run("exclude", "node0003", "--reason", "test").returncode == 0
    kill(pids[2:])
    output, errors = launch.communicate()
    assert launch.returncode == 0, errors
    assert "node0004 r2: head 1" in output and lines_of(output, 0) == ["workers 0", "workers 1"]


@pytest.mark.slow
def test_the_api_passes_the_decision_on_where_the_nodes_cannot_reach_each_other(make_site):
    with own_network() as firewall:
        site = make_site(2)
        script = site.script("ready(); wait_for(sys.argv[1])")
        roles = {
            "head": {"num_nodes": 1, "command": [script.path, "end"], "decides": True},
            "workers": {"command": [script.path, "never"]},
        }
        with clusterconsole.connect(hostfile=site.lab.hostfile, ssh_config=site.lab.ssh_config) as cluster:
            plan = cluster.launch(roles=roles, dry_run=True)
            assert [rank.role for rank in plan.ranks] == ["head", "workers"]
            job = cluster.launch(roles=roles, python=sys.executable)
            pids = script.pids(2)
            port = site.lab.port
            for rule in (f"tcp dport {port} accept", f"tcp sport {port} accept", "meta l4proto tcp drop"):
                firewall.add(rule)
            script.tell("end")
            assert job.wait(90).state == "succeeded"
        assert not any(map(is_alive, pids))
