"""The NVML path, through the real pynvml.py and a C stub of the library."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from clusterconsole.backends.health.result import NodeStatus
from clusterconsole.backends.telemetry.samples import decode_samples
from tests.support.hardware import Machine, cluster_of, problems, result, survey, unknowns
from tests.support.tools import need_program, need_python36
from tests.support.waiting import eventually, is_alive

NOT_SUPPORTED, NO_PERMISSION, VERSION_MISMATCH, UNKNOWN_ERROR = 3, 4, 18, 999


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml_stub.c")
    subprocess.run([need_program("cc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class StubNode(Machine):
    def __init__(self, folder, library):
        super().__init__(folder)
        self.path("/stub").mkdir()
        folders = ":".join(filter(None, [str(library), os.environ.get("LD_LIBRARY_PATH")]))
        self.environ.update(LD_LIBRARY_PATH=folders, NVML_STUB=str(self.path("/stub")))
        for address in ("0000:9a:00.0", "0000:9b:00.0"):
            self.add_pci(address, "0x10de", "0x030200", "nvidia", 1)

    def set(self, **settings):
        for name, value in settings.items():
            self.write("/stub/draft", str(value))
            self.path("/stub/draft").replace(self.path(f"/stub/{name}"))

    def events(self):
        lines = self.path("/stub/events").read_text().splitlines() if self.path("/stub/events").exists() else []
        return [(event, int(pid)) for event, pid in map(str.split, lines)]

    def is_open(self):
        return self.events()[-1][0] == "init"


@pytest.fixture
def node(tmp_path, library):
    return StubNode(tmp_path, library)


async def look(cluster):
    return (await cluster.health.survey(["n1"]))["n1"]


@pytest.mark.parametrize("python", [lambda: sys.executable, need_python36], ids=["ours", "3.6"])
async def test_healthy_gpus_are_read_in_a_child_that_ends_with_the_agent(node, python):
    async with cluster_of([node], python=python()) as cluster:
        health = await look(cluster)
        agent = (await cluster.pool.session("n1")).hello.pid
    gpu = health.facts.gpus[1]
    assert (health.status, unknowns(health)) == (NodeStatus.PASS, set())
    assert (health.facts.gpu_source, health.facts.driver_version) == ("NVML", "570.1")
    assert (gpu.name, gpu.uuid, gpu.pci_address, gpu.numa_node) == ("Stub GPU", "GPU-stub-1", "0000:9b:00.0", 1)
    assert (gpu.temperature_c, gpu.slowdown_temperature_c, gpu.power_w, gpu.clock_mhz) == (41, 90, 71.5, 1980)
    assert (gpu.memory_total_bytes, gpu.nvlinks_active, gpu.nvlinks_total, gpu.processes) == (80 << 30, 12, 12, ())
    (child,) = {pid for _, pid in node.events()}
    assert child != agent
    await eventually(lambda: not is_alive(child))


async def test_each_fault_that_nvml_reports_reaches_its_check(node):
    cases = {
        ("ecc_volatile", 2): {"gpu_ecc": "fail"},
        ("ecc_aggregate", 2): {"gpu_ecc": "warn"},
        ("remap_pending", 1): {"gpu_ecc": "fail"},
        ("remap_failed", 1): {"gpu_ecc": "fail"},
        ("sram", 1): {"gpu_ecc": "fail"},
        ("clocks", 0x88): {"gpu_clock_throttling": "fail"},
        ("clocks", 0x20): {"gpu_clock_throttling": "warn"},
        ("clocks", 0x117): {},
        ("links_down", 2): {"nvlink_status": "fail"},
        ("fabric_steps_left", 1): {"fabric_manager": "fail"},
        ("route_unhealthy", 1): {"fabric_manager": "fail"},
        ("no_partition", 1): {"fabric_manager": "fail"},
        ("repair", 1): {"gpu_ecc": "warn"},
        ("watts_less", 200): {"gpu_settings": "warn"},
        ("memory_c", 96): {"gpu_temperature": "warn"},
        ("link_recoveries", 1): {"nvlink_errors": "warn"},
        ("recovery", 2): {"nvsmi_healthmon": "fail"},
    }
    found = {}
    async with cluster_of([node]) as cluster:
        for name, value in cases:
            node.set(**{name: value})
            health = await look(cluster)
            found[name, value] = problems(health)
            assert all(result(health, check).gpus == (1,) for check in problems(health))
            node.set(**{name: 0})
        node.set(withheld=0)
        health = await look(cluster)
    assert found == cases
    assert (problems(health), [gpu.uuid for gpu in health.facts.gpus]) == ({}, ["GPU-stub-1"])


async def test_corrupt_inforom_and_mig(node):
    node.set(inforom_error=14, mig=1, links_down=12)
    health = (await survey(node))["n1"]
    assert problems(health) == {"nvsmi_healthmon": "fail"}
    assert health.facts.gpus[1].mig_uuids == ("MIG-stub-100", "MIG-stub-101")


async def test_unsupported_is_skipped_and_a_failed_call_is_unknown(node):
    optional = {"gpu_ecc", "gpu_clock_throttling", "nvlink_status", "fabric_manager", "gpu_processes"}
    async with cluster_of([node]) as cluster:
        node.set(optional_error=NOT_SUPPORTED)
        health = await look(cluster)
        assert {result(health, check).status.value for check in optional} == {"skipped"}
        assert (health.facts.gpus[0].utilization_pct, health.facts.gpus[0].processes) == (None, None)
        node.set(optional_error=UNKNOWN_ERROR)
        health = await look(cluster)
        assert optional <= unknowns(health)
        assert problems(health) == {}


@pytest.mark.parametrize("how", ["lost", "lost_in_calls"])
async def test_a_lost_gpu_keeps_its_name_and_the_other_is_still_read(node, how):
    async with cluster_of([node]) as cluster:
        await look(cluster)
        node.set(**{how: 0})
        health = await look(cluster)
    lost, other = health.facts.gpus
    assert (lost.error, lost.uuid, lost.pci_address) == ("GPU is lost", "GPU-stub-0", "0000:9a:00.0")
    assert other.temperature_c == 41
    assert problems(health) == {"gpu_count": "fail"}
    assert result(health, "gpu_count").gpus == (0,)
    assert "gpu_ecc" in unknowns(health)


@pytest.mark.parametrize(("code", "status"), [(VERSION_MISMATCH, "fail"), (NO_PERMISSION, "unknown")])
async def test_a_driver_that_will_not_open(node, code, status):
    node.set(init_error=code)
    health = (await survey(node))["n1"]
    assert health.status.value == result(health, "nvsmi_healthmon").status.value == status


async def test_a_hang_fails_the_node_starts_no_second_child_and_can_end(node, tmp_path):
    (tmp_path / "quick.yaml").write_text("limits: {deadline_s: 1}")
    async with cluster_of([node]) as cluster:
        await look(cluster)
        cluster.health.set_profile(str(tmp_path / "quick.yaml"))
        node.set(hang=1)
        for _ in range(2):
            health = await look(cluster)
            assert health.facts.gpu_hung
            assert problems(health) == {"nvsmi_healthmon": "fail"}
            assert health.facts.cpu_threads == 4
        cluster.health.set_profile(None)
        node.set(hang=0)

        async def recovered():
            return (await look(cluster)).status is NodeStatus.PASS

        await eventually(recovered)
    assert len({pid for _, pid in node.events()}) == 1


@pytest.mark.slow
async def test_a_driver_that_is_slow_to_open_is_no_hang_and_is_left_alone_until_a_program_starts(node, tmp_path):
    (tmp_path / "quick.yaml").write_text("limits: {deadline_s: 2}")
    node.set(init_ms=5500)
    node.write("/sys/module/nvidia_uvm/refcnt", "0")
    async with cluster_of([node], profile=tmp_path / "quick.yaml") as cluster:
        for _ in range(2):
            health = await look(cluster)
            assert health.status is NodeStatus.PASS
            assert "nvidia-persistenced" in result(health, "nvsmi_healthmon").advice
        assert [event for event, _ in node.events()] == ["init", "shutdown"]
        node.set(init_ms=0, pid=4242)
        node.write("/sys/module/nvidia_uvm/refcnt", "2")
        assert (await look(cluster)).facts.gpus[1].processes


@pytest.mark.slow
async def test_a_driver_that_never_opens_still_fails(node, tmp_path):
    (tmp_path / "quick.yaml").write_text("limits: {deadline_s: 0.5}")
    node.set(init_ms=600_000)
    health = (await survey(node, profile=tmp_path / "quick.yaml"))["n1"]
    assert problems(health) == {"nvsmi_healthmon": "fail"}


async def test_a_hung_child_ends_even_if_its_agent_is_killed(node):
    node.set(hang=1)
    async with cluster_of([node]) as cluster:
        session = await cluster.pool.session("n1")
        async with contextlib.aclosing(session.stream_samples(1)) as samples:
            assert decode_samples(*await anext(samples))[0].memory_total_bytes == 64 << 30
            await eventually(node.events)
            os.kill(session.hello.pid, signal.SIGKILL)
            await eventually(lambda: not is_alive(node.events()[0][1]))


async def test_nvidia_smi_serves_when_the_library_crashes(node):
    node.set(crash=1)
    node.remove("/sys/bus/pci/devices")
    health = (await survey(node.add_nvidia()))["n1"]
    assert (health.facts.gpu_source, len(health.facts.gpus)) == ("nvidia-smi -q -x", 2)


async def test_nvml_stays_open_only_while_gpus_are_at_work_and_not_released(node):
    node.add_process(4242, "python", parent=77, environ="A=b\0CLUSTERCONSOLE_JOB_ID=j1\0")
    async with cluster_of([node]) as cluster:
        await look(cluster)
        assert not node.is_open()
        node.set(busy=90, pid=4242)
        (process,) = (await look(cluster)).facts.gpus[1].processes
        assert (process.pid, process.user, process.job, process.orphaned) == (4242, "root", "j1", False)
        session = await cluster.pool.session("n1")
        async with contextlib.aclosing(session.stream_samples(0.02)) as samples:

            async def is_busy():
                return [gpu.utilization_pct for gpu in decode_samples(*await anext(samples))[0].gpus] == [0, 90]

            await eventually(is_busy)
            await eventually(node.is_open)
            await session.release_gpus(True)
            await eventually(lambda: not node.is_open())
