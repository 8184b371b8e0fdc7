"""The fleet, node and health screens on the demo's nodes: what a key does must really happen."""

import contextlib
import time
from pathlib import Path

import pytest

from clusterconsole.backends.api import jobs
from clusterconsole.backends.core.paths import state_dir
from clusterconsole.backends.demo.faults import Fault
from tests.support.console import open_console
from tests.support.demo import ENDLESS_JOB, make_demo  # noqa: F401


@pytest.fixture
def demo(make_demo):  # noqa: F811
    return make_demo(4)


@contextlib.asynccontextmanager
async def connected(demo, size=(120, 35)):
    async with open_console(demo.backend, size) as console:
        await console.until(lambda: not console.app.fleet.counts["connecting"], "every node to answer")
        await console.pilot.pause()
        yield console


async def exclusions(console):
    return await console.call(lambda backend: backend.exclusions.in_force())


@pytest.mark.slow
async def test_a_fault_appears_and_the_node_is_excluded_repaired_and_included(demo):
    async with connected(demo) as console:
        await console.sees("4 ok", "Nothing needs attention")
        demo.plant("gpu02", Fault.IB_DOWN, 4)
        await console.sees("1 fail", "gpu02  mlx5_4:1 is DOWN")
        await console.press("enter")
        await console.sees("Fleet › gpu02", "Next:", "Expected", "hw_ib: the fault above began")
        await console.press("x", "tab", "tab", *"2x", "enter")
        await console.sees("'2x' is not a length of time")
        assert not await exclusions(console)
        await console.press("backspace", "h", "enter")
        await console.sees("EXCLUDED")
        (entry,) = await exclusions(console)
        assert (entry.node, entry.gpu_index) == ("gpu02", None) and entry.reason.startswith("hw_ib: mlx5_4:1 is DOWN")
        assert entry.expires_at == pytest.approx(entry.at + 7200, abs=90)

        await console.press("u")
        await console.sees("A check still fails on gpu02")
        await console.press("enter")
        demo.repair("gpu02", Fault.IB_DOWN, 4)
        await console.press("r")
        await console.told("Checked gpu02: ok")
        assert await exclusions(console), "enter means Cancel"
        await console.press("u", "y")
        await console.until(lambda: "No fault found" in console.text and "EXCLUDED" not in console.text)
        assert not await exclusions(console)
        await console.press("y")
        await console.until(lambda: "gpu02" in console.app.clipboard and "included by" in console.app.clipboard)


@pytest.mark.slow
async def test_one_gpu_is_excluded_by_its_uuid_and_owners_of_processes_show(demo):
    demo.plant("gpu01", Fault.BUSY)
    demo.plant("gpu03", Fault.PCIE_NARROW, 5)
    async with connected(demo) as console:
        await console.sees("gpu03  GPU 5 is on PCIe x8", "ops · pretrai")
        await console.press("enter", "X")
        await console.sees("Exclude GPU 5 of gpu03")
        await console.press("enter")
        await console.sees("GPU 5 of gpu03 is excluded")
        (entry,) = await exclusions(console)
        assert entry.gpu_uuid == console.app.fleet.nodes["gpu03"].facts.gpus[5].uuid
        await console.press("u", "y")
        await console.told("Included GPU 5 of gpu03")
        await console.press("]", "]")
        await console.sees("Fleet › gpu01", "ops", "python pretrain.py")


@pytest.mark.slow
async def test_a_problems_age_outlasts_the_console(demo):
    demo.plant("gpu02", Fault.IB_DOWN, 4)
    async with demo.backend() as backend:
        await backend.health.survey(demo.names)
    first_seen_by = time.time()
    async with connected(demo) as console:
        await console.until(lambda: console.app.fleet.nodes["gpu02"].since["hw_ib"] <= first_seen_by)


@pytest.mark.slow
async def test_health_folds_equal_nodes_and_excludes_and_exports_a_row(demo):
    for name in ("gpu02", "gpu03"):
        demo.plant(name, Fault.IB_DOWN, 4)
    async with connected(demo, (80, 24)) as console:
        await console.press("2")
        await console.sees("gpu[02-03]      2", "all others      2", "hw_ib on gpu[02-03]", "Found")
        assert "flap" not in console.text
        await console.press("enter", "right")
        await console.sees("flap", "ib_link_flapping on gpu[02-03]")
        await console.press("ctrl+s", "enter")
        await console.told("Saved the report")
        assert "mlx5_4" in Path("health-report.md").read_text()
        await console.press("x", "enter")
        await console.sees("2 excluded")
        assert [entry.node for entry in await exclusions(console)] == ["gpu02", "gpu03"]
        await console.press("b")
        assert len(console.app.screen.matrix.keys) == 4


@pytest.mark.slow
async def test_a_running_job_is_named_before_an_exclusion_and_outlives_it_and_the_console(demo):
    async with connected(demo) as console:
        job = await console.start_job(demo.job(*ENDLESS_JOB))
        await console.sees("running")
        await console.type("xloose cable")
        await console.sees("tiny-llm is running on gpu01")
        await console.press("enter")
        await console.sees("1 excluded")
        await console.press("l")
        await console.sees("Jobs › tiny-llm")
        await console.type("q/gpu[03-04]\raL")
        await console.sees("PREFLIGHT", "gpu[03-04]")
        await console.press("ctrl+c")
    async with demo.backend() as backend:
        assert (await jobs.status(backend, job.id)).state == "running"


@pytest.mark.slow
async def test_the_burn_in_is_on_offer_and_names_a_slow_gpu(demo):
    demo.plant("gpu02", Fault.GPU_HOT, 5)
    async with connected(demo, (80, 24)) as console:
        await console.press("2", "a", "D")
        await console.sees("[ ] burn-in, until hot", "Start")
        await console.press(*["space", "down"] * 6, "down", "space", "y")
        await console.told("Deep checks", "7 pass, 1 warn")
        await console.until(lambda: console.app.fleet.nodes["gpu02"].health.checks[-2].id == "gpu_compute")
        assert console.app.fleet.nodes["gpu02"].health.checks[-2].gpus == (5,)


@pytest.mark.slow
async def test_deep_checks_ask_first_and_a_profile_changes_the_verdict(demo):
    demo.plant("gpu02", Fault.PCIE_NARROW, 5)
    async with connected(demo, (200, 50)) as console:
        await console.press("2", "a", "D")
        await console.sees("Run deep checks on 4 nodes: gpu[01-04]?")
        await console.press("enter", "escape")
        assert not console.app.deep.worker
        await console.press("D", "space", "down", *["down", "space"] * 4, "y")
        await console.told("Deep checks", "3 pass")
        await console.sees("DEEP", "GPU bandwidth")
        await console.until(
            lambda: all(node.health.checks[-1].id == "gpu_bw" for node in console.app.fleet.nodes.values())
        )
        results = {node.name: node.health.checks[-1] for node in console.app.fleet.nodes.values()}
        assert [name for name, check in results.items() if check.status != "pass"] == ["gpu02"]

        await console.press("p", "?", "enter")
        await console.told("Could not use the profile")
        Path("site.conf").write_text("* || check_gpu_count 16\n")
        await console.press("p")
        await console.paste("./site.conf")
        await console.press("enter")
        await console.sees("site.conf", "4 fail")


@pytest.mark.slow
async def test_a_node_that_goes_down_comes_back_and_a_damaged_file_is_a_message(demo):
    async with connected(demo) as console:
        await console.until(lambda: console.app.fleet.live("gpu04"))
        demo.plant("gpu04", Fault.UNREACHABLE)
        await console.sees("1 down", "last seen")
        assert not console.app.fleet.live("gpu04") and not console.app.fleet.nodes["gpu04"].is_free
        began = time.time()
        demo.repair("gpu04", Fault.UNREACHABLE)
        await console.sees("4 ok")
        await console.until(lambda: (reading := console.app.fleet.live("gpu04")) and reading.at > began)

        (state_dir() / "exclusions.yaml").write_text("[")
        await console.sees("▲ Cannot read the exclusions")
        await console.press("x", "a", "enter")
        await console.told("Could not exclude")
        assert (state_dir() / "exclusions.yaml").read_text() == "["
