"""Restart when it helps, and only then: on real processes and real OpenSSH."""

import asyncio
import json
from dataclasses import replace

import pytest

from clusterconsole.backends.api import launches
from clusterconsole.backends.jobs.start import Start
from clusterconsole.backends.jobs.store import LocalJobStore
from clusterconsole.backends.launch.spec.defaults import new_spec
from clusterconsole.backends.model.facts import Gpu, GpuProcess
from clusterconsole.backends.model.notice import Notice
from tests.recovery.outages import bring_back, cut_off, power_off
from tests.recovery.test_restarts import ECC, excluded
from tests.support.site import kill
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_one_ranks_io_error_is_restarted_until_it_returns_without_progress(make_site):
    site = make_site(2)
    script = site.script("""
        if rank == 0:
            wait_for("never")
        print(f"step {min(attempt, 1) + 10} loss 2.5")
        raise OSError(5, "Input/output error", "/data/7.tar")
    """)
    result = site.run("launch", "--max-restarts", 5, script)
    assert "the same failure has come back" in result.stderr
    assert (result.returncode, site.job()["attempts"], excluded(site)) == (1, 3, [])
    assert [site.json("why", "--attempt", number)["restartable"] for number in (2, 3)] == [True, False]


def test_a_hang_that_the_limit_ended_is_restarted(make_site):
    site = make_site(2)
    script = site.script("print('up'); attempt or time.sleep(3600)")
    result = site.run("launch", "--hang-timeout", 2, "--max-restarts", 1, script)
    assert (result.returncode, site.job()["attempts"], excluded(site)) == (0, 2, []), result.stderr


def test_restart_on_restarts_what_it_names_and_refuses_a_misspelling(make_site):
    site = make_site(1)
    script = site.script("attempt or {}['lr']")
    refused = site.run("launch", "--max-restarts", 1, "--restart-on", "hardware,cdoe", script)
    assert refused.returncode == 2 and "no cause or class 'cdoe'" in refused.stderr
    assert site.run("launch", "--max-restarts", 1, "--restart-on", "any", script).returncode == 0


def test_a_node_that_is_named_twice_is_replaced_although_it_is_well(make_site):
    site = make_site(3)
    script = site.script("""
        if node == "node0002":
            os.kill(os.getpid(), signal.SIGKILL)
        ready() if rank else wait_for(f"pid.{attempt}.1")
    """)
    result = site.run("launch", "--num-nodes", 2, "--max-restarts", 5, script)
    assert result.returncode == 0, result.stderr
    assert (site.job()["attempts"], site.job()["nodes"], excluded(site)) == (3, ["node0001", "node0003"], [])
    assert "fewer than three nodes to vote" not in result.stderr


async def launch_attached(backend, script, num_nodes):
    spec = replace(new_spec([str(script)], cwd=str(script.folder)), max_restarts=1)
    planned = await launches.plan(backend, spec, replace(backend.selection, num_nodes=num_nodes))
    return await launches.start(backend, planned, attached=True)


@pytest.mark.parametrize(("phase", "tells_its_peer"), [("join", False), ("commit", False), ("commit", True)])
async def test_a_spare_that_dies_while_it_is_prepared_costs_only_that_spare(
    make_site, backend_of, monkeypatch, phase, tells_its_peer
):
    site = make_site(4)
    script = site.script(f"""
        if node == "node0002":
            {ECC}
        ready() if rank else wait_for(f"pid.{{attempt}}.1")
    """)
    backend = await backend_of(site)
    job = await launch_attached(backend, script, 2)
    on_all, phases = Start._on_all, iter(["prepare", "join", "commit"])

    def shut_down():
        kill([site.supervisor("node0003", job.id, 1)])
        status = site.job_folder("node0001", job.id, 1) / "status.json"
        wait_until(lambda: json.loads(status.read_text())["ended_at"], "the peer to hear of it")

    async def with_power_cut(start, work):
        if next(phases, None) == phase:
            if tells_its_peer:
                await asyncio.to_thread(shut_down)
            await asyncio.to_thread(power_off, site, "node0003")
        return await on_all(start, work)

    monkeypatch.setattr(Start, "_on_all", with_power_cut)
    notices = [event.text async for event in launches.control(backend, job.id) if isinstance(event, Notice)]
    bring_back(site, "node0003")
    assert site.job_folder("node0003", job.id, 1).exists()
    for machine in ({}, site.second_machine()):
        summary = site.job(env=machine)
        assert (summary["state"], summary["nodes"]) == ("succeeded", ["node0001", "node0004"]), notices
    assert site.json("why", env=site.second_machine())["state"] == "succeeded"


async def test_what_a_dead_spare_left_is_not_taken_for_an_attempt(make_site, backend_of):
    site = make_site(3)
    script = site.script("print('attempt', attempt); sys.exit(0 if attempt else 3)")
    job_id = site.detach("--num-nodes", 1, script)
    site.ended(job_id)
    backend = await backend_of(site)
    spare = replace(backend.selection, hosts=backend.selection.hosts[2:])

    async def power_cut():
        await asyncio.to_thread(power_off, site, "node0003")
        return True

    with pytest.raises(launches.StartCancelled):
        await backend.jobs.start(await launches.plan_relaunch(backend, job_id, selection=spare), power_cut)
    bring_back(site, "node0003")
    assert site.job_folder("node0003", job_id, 1).exists()
    other = site.second_machine()
    assert (site.json("why", env=other)["attempt"], "attempt 0" in site.run("logs", env=other).stdout) == (1, True)
    result = site.run("relaunch", "--include", "node0003", job_id)
    assert "node0003 r0: attempt 1" in result.stdout, result.stderr


async def test_the_old_attempts_gpu_memory_is_waited_for(make_site, backend_of):
    """The GPUs are simulated."""
    site = make_site(2)
    backend = await backend_of(site)
    survey, lingering = backend.health.survey, {}

    async def with_gpus(names):
        healths = await survey(names)
        for name, health in healths.items():
            gpu = Gpu(index=0, vendor="nvidia", uuid=f"GPU-{name}", processes=lingering.get(name, ()))
            healths[name] = replace(health, facts=replace(health.facts, gpus=(gpu,)))
        return healths

    backend.health.survey = with_gpus
    job = await launch_attached(backend, site.script("sys.exit(0 if attempt else 3)"), 1)
    lingering["node0001"] = (GpuProcess(9),)
    async for event in launches.control(backend, job.id):
        if isinstance(event, Notice) and "the GPUs of node0001 are not free yet" in event.text:
            lingering.clear()
    assert (lingering, site.job()["state"], site.job()["nodes"]) == ({}, "succeeded", ["node0001"])


def test_after_an_outage_of_every_node_the_job_comes_back_on_them(make_site):
    site = make_site(3)
    script = site.script("ready(); attempt or wait_for('never')")
    job_id = site.detach("--max-restarts", 1, script)
    script.pids(3)
    cut_off(site, *site.lab.hosts)
    power_off(site, *site.lab.hosts)
    bring_back(site, "node0001")
    log = LocalJobStore().controller_log(job_id)
    wait_until(lambda: "Waiting to restart" in log.read_text(), "the controller to wait")
    bring_back(site, "node0002", "node0003")
    wait_until(lambda: not site.controllers(), "the controller to end")
    assert (site.job()["state"], excluded(site)) == ("succeeded", []), log.read_text()


async def test_a_failure_that_two_watchers_judge_at_once_is_in_the_history_once(make_site, backend_of):
    site = make_site(1)
    script = site.script(f"ready(); {ECC}")
    site.detach(script)
    script.pids(1)
    site.wait_until_clean()
    watchers = [await backend_of(site), await backend_of(site)]
    await asyncio.gather(*(watcher.jobs.summaries() for watcher in watchers))
    events = (await watchers[0].history.timelines(["node0001"], 10))["node0001"]
    assert [event.kind for event in events if event.kind in ("blamed", "job")] == ["blamed"]
