"""What is said once, what a zoom keeps in view, and where the cursor is after a job."""

import re

import pytest

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.fleet.matrix import RowFolding
from clusterconsole.backends.health.catalog import BY_ID, describe
from clusterconsole.backends.history.store import Event
from clusterconsole.widgets.fleet.health_columns import choose_headings, width_needed
from tests.support import made_up
from tests.support.console import open_console
from tests.support.fleets import fleet_of, healthy, node, problem, reading, showing


@pytest.mark.parametrize("keys", ["\r", "2"], ids=["node", "health"])
async def test_a_fault_is_stated_once_and_a_zoom_does_not_hide_it(keys, fixed_world):
    fault = "GPU 2: uncorrectable memory error (Xid 48)"
    async with open_console(showing(made_up.fleet()), (200, 55)) as console:
        await console.call(
            lambda backend: backend.history.add([Event("gpu06", made_up.NOW, "fail", f"gpu_xid: {fault}")])
        )
        await console.sees("gpu06")
        await console.type(keys)
        await console.sees("gpu_xid: the fault above began" if keys == "\r" else "see the evidence")
        assert console.text.count(fault) == 1
        console.app.screen.checks.focus()
        await console.pilot.pause()
        await console.press("+")
        await console.until(lambda: "EVIDENCE" not in console.text and console.text.count(fault) == 1, "the zoom")


async def test_back_from_a_job_the_cursor_is_on_it_and_no_other_jobs_run_stays_in_view(fixed_world):
    async with open_console(showing(made_up.fleet())) as console:
        await console.press("4")
        await console.sees("goodput", "TRAINING")
        await console.type("/finetune\r")
        await console.sees("/finetune")
        console.app.call_later(console.app.open_job, "slurm-4711")
        await console.sees("end of log")
        await console.press("escape")
        await console.sees("› ▪ running    eval-sweep", "Every rank is making progress")
        assert "goodput" not in console.text and "TRAINING" not in console.text


@pytest.mark.parametrize(
    ("route", "keys", "title"),
    [
        ("node", ["shift+tab", "+", "]"], "gpu09 › TIMELINE"),
        ("jobs", ["tab", "+"], "finetune › VERDICT"),
        ("job", ["+"], "finetune › LOGS"),
        ("foreign_job", ["+"], "eval-sweep › LOGS"),
        ("logfile", ["+"], "train.log › LOGS"),
    ],
)
async def test_a_pane_says_whose_it_is_for_as_long_as_it_is_zoomed(route, keys, title, fixed_world):
    async with open_console(showing(made_up.fleet())) as console:
        await console.sees("gpu06")
        for typed, text in made_up.ROUTES[route]:
            await console.type(typed)
            await console.sees(text)
        await console.press(*keys)
        await console.sees(title)
        await console.press("+")
        await console.until(lambda: f"› {title.split()[-1]}" not in console.text, "the name to go")


async def test_a_hot_nodes_small_card_gives_its_temperature():
    nodes = [node("g00", problem("gpu_temperature", "GPU 6 is hot", "warn", gpus=(6,))), *healthy(7)]
    async with open_console(showing(fleet_of(nodes, {"g00": reading(90, 88)})), (80, 24)) as console:
        await console.type("mmm")
        await console.until(lambda: re.search("▲ g00 +88C", console.text), "the temperature")


async def test_as_many_checks_in_trouble_as_fit_have_a_column():
    ids = [check_id for check_id in BY_ID if describe(check_id).group == describe("gpu_xid").group]
    rows = RowFolding().rows([node("g01", *(problem(check_id, "bad") for check_id in ids))], folded=True)
    headings = choose_headings(rows, 60, (), compact=False)
    assert 5 < sum(len(heading.check_ids) == 1 for heading in headings) < len(ids) and width_needed(headings) <= 60


async def test_a_foreign_job_without_a_log_offers_none_of_the_logs_keys(fixed_world, monkeypatch):
    def no_log(job_id, **options):
        raise ClusterConsoleError("it belongs to ops")

    monkeypatch.setitem(made_up.ANSWERS, "logs", no_log)
    async with open_console(showing(made_up.fleet())) as console:
        await console.sees("gpu06")
        await console.press("4")
        await console.sees("finetune")
        await console.type("j\r")
        await console.sees("No log: it belongs to ops.", "S stacks")
        await console.until(lambda: "search" not in console.text and "follow" not in console.text, "the keys to go")
        await console.press("+")
        await console.sees("eval-sweep › VERDICT")
        await console.press("escape", "escape")
        assert console.app.screen.NAME == "jobs"
