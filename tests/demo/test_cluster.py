"""The simulated cluster: what its nodes answer, and that it leaves nothing behind."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clusterconsole.backends.api import devices, launches
from clusterconsole.backends.demo.cluster import DemoCluster
from clusterconsole.backends.demo.faults import Fault
from clusterconsole.backends.demo.hardware import Hardware
from clusterconsole.backends.demo.layout import demo_nodes
from clusterconsole.backends.fleet import slow_ports
from clusterconsole.backends.telemetry.series import Metric
from tests.support.demo import ENDLESS_JOB, SHORT_JOB
from tests.support.waiting import eventually, is_alive, wait_until

HOLD_A_JOB = f"""
import asyncio, pathlib, sys
from clusterconsole.backends.api import launches
from clusterconsole.backends.demo.cluster import DemoCluster

async def main(demo):
    async with demo.backend(num_gpus=1) as cluster:
        job = await launches.start(cluster, await launches.plan(cluster, demo.job(*{ENDLESS_JOB})))
        while not (pid := (await cluster.jobs.status(job.id)).node_jobs[0].ranks[0].pid):
            await asyncio.sleep(0.05)
        print(pid, flush=True)
        sys.stdin.read()

with DemoCluster(1, pathlib.Path(sys.argv[1]), faults=False) as demo:
    asyncio.run(main(demo))
"""


def test_logins_to_one_node_do_not_count_against_another(make_demo):
    demo = make_demo(32)
    port = int(re.search(r"Port (\d+)", demo.layout.ssh_config.read_text())[1])
    with contextlib.ExitStack() as stack:
        for node in demo_nodes(32) * 4:
            waiting = stack.enter_context(socket.create_connection((node.address, port), timeout=60))
            assert waiting.recv(4) == b"SSH-"


async def test_the_real_checks_find_the_opening_faults_and_nothing_else(make_demo):
    demo = make_demo(8, faults=True)
    async with demo.backend() as cluster:
        healths = await cluster.health.survey(demo.names)
    found = {
        (name, check.id, str(check.status))
        for name, health in healths.items()
        for check in health.checks
        if check.status not in ("pass", "skipped")
    }
    assert found == {
        ("gpu03", "hw_ib", "fail"),
        ("gpu07", "pcie_width", "warn"),
        ("gpu08", "driver_version", "warn"),
        ("gpu08", "gpu_clock_throttling", "warn"),
        ("gpu08", "gpu_temperature", "warn"),
    }


@pytest.mark.slow
async def test_the_monitor_finds_the_slow_rail_and_the_hot_gpu(make_demo, monkeypatch):
    monkeypatch.setattr(slow_ports, "WINDOW_S", 2)
    async with make_demo(8, faults=True).backend() as backend:
        backend.monitor.start()

        def whole_rails():
            return [(slow.rail, slow.nodes) for slow in backend.monitor.fleet.slow_ports if slow.is_whole_rail]

        assert await eventually(whole_rails) == [(2, ("gpu07", "gpu08"))]
        assert list((await devices.ranking(backend, Metric.TEMP)).outliers["gpu08"]) == [6]
        await eventually(
            lambda: [(user.name, user.gpus) for user in backend.monitor.fleet.usage.users] == [("ops", 16)]
        )


async def test_a_planted_fault_fails_its_check(make_demo):
    demo = make_demo(2)
    demo.plant("gpu01", Fault.GPU_LOST, 2)
    demo.plant("gpu02", Fault.GPU_ECC, 2)
    async with demo.backend() as cluster:
        lost, worn = (await cluster.health.survey(demo.names)).values()
    assert {"gpu_xid", "gpu_count"} <= {check.id for check in lost.failed}
    assert "gpu_ecc" in {check.id for check in worn.failed}


@pytest.mark.slow
async def test_a_job_of_the_demo_is_found_from_its_nodes(make_demo, cli):
    demo = make_demo(1)
    async with demo.backend(num_gpus=1) as cluster:
        job = await launches.start(cluster, await launches.plan(cluster, demo.job(*SHORT_JOB)))
    elsewhere = {"XDG_STATE_HOME": str(demo.layout.top / "elsewhere")}
    assert job.id in cli("jobs", "-H", demo.layout.hostfile, "-F", demo.layout.ssh_config, env=elsewhere).stdout


def test_two_threads_may_look_at_the_hardware_while_a_rank_starts(tmp_path):
    hardware, pid = Hardware(demo_nodes(1)[0], tmp_path), str(os.getpid())
    os.mkfifo(tmp_path / "load.0")
    with ThreadPoolExecutor() as pool:
        slow_look = pool.submit(hardware.look)
        # This opens once that look has listed the folder, and holds it there.
        with (tmp_path / "load.0").open("w") as load:
            (tmp_path / "load.0").unlink()
            (tmp_path / "load.3").write_text(pid)
            hardware.look()
            load.write(pid)
        slow_look.result()
    hardware.look()
    assert [process["pid"] for process in hardware.gpu(3)["processes"]] == [os.getpid()]


async def test_a_command_on_a_simulated_node_never_reaches_this_machine(make_demo, tmp_path):
    demo = make_demo(1)
    async with demo.backend() as cluster:
        commands = ("hostname", f"touch {tmp_path}/a", f"echo x > {tmp_path}/a")
        name, touch, redirection = [(await cluster.shell.run(command, demo.names))["gpu01"] for command in commands]
    assert (name.stdout, touch.exit_code, redirection.exit_code) == (b"gpu01\n", 127, 2)
    assert not (tmp_path / "a").exists()


def test_the_users_home_and_variables_are_set_aside_and_come_back(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mine")
    before = dict(os.environ), Path.cwd()
    with DemoCluster(1, tmp_path) as demo:
        assert Path.home() == Path.cwd() == demo.layout.home
        assert not {"HF_TOKEN", "XDG_STATE_HOME"} & os.environ.keys()
    assert (dict(os.environ), Path.cwd()) == before
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_killing_the_console_ends_the_demos_jobs_and_removes_its_folder(tmp_path):
    argv = [sys.executable, "-c", HOLD_A_JOB, tmp_path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as console:
        rank = int(console.stdout.readline())
        assert is_alive(rank)
        console.kill()
    wait_until(lambda: not is_alive(rank) and not list(tmp_path.iterdir()), "the keeper to clean up")


def test_without_a_terminal_the_demo_says_so(cli):
    result = cli("demo")
    assert result.returncode == 2
    assert "needs a terminal" in result.stderr
