"""The matrix of every GPU and rail, and one device's charts, on made-up snapshots."""

import dataclasses
import gc
import time

import pytest

from clusterconsole.backends.core.paths import state_dir
from clusterconsole.backends.fleet.recording import Recording
from clusterconsole.backends.history.series_store import FILE_NAME
from clusterconsole.backends.history.store import Event
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.console.tui import app as console_app
from clusterconsole.console.tui import latency
from clusterconsole.widgets.fleet import device_matrix
from tests.support.console import open_console
from tests.support.fleets import FACTS, fleet_of, healthy, job_on, node, publish, showing, watched


def training(count=12):
    """All but the last two nodes run one job. The fifth has a hot GPU, and every one a slow rail."""
    names = [one.name for one in healthy(count)]
    job = job_on(names[:-2])

    def sent(n, second):
        return 90 if n == 2 else 250

    readings = dict.fromkeys(job.nodes, watched(sent_gbps=sent))
    readings[names[4]] = watched(temp=lambda n, second: 88 if n == 6 else 65, sent_gbps=sent)
    return fleet_of([node(name, jobs=(job,) * (name in job.nodes)) for name in names], readings, jobs=(job,))


@pytest.mark.slow
async def test_the_matrix_leads_from_an_outlier_to_its_charts_with_what_another_process_recorded():
    earlier = fleet_of([node("g05")], {"g05": watched(temp=41, ago_s=300)})
    await Recording().write(earlier, is_last=True)
    async with open_console(showing(training())) as console:
        await console.call(lambda backend: backend.history.add([Event("g05", time.time() - 20, "warn", "[/slow]")]))
        await console.sees("rail 2 (mlx5_2) is slow: 90")
        await console.press("V")
        await console.sees("g01 mlx5_2  90 Gb/s, and its peers 250 Gb/s", "80 busy", "16 free", "10 outliers")
        await console.click("temp")
        await console.sees("[ ↑88]", "g05 GPU 6  88C, and its peers 65C", "TEMPERATURE  88C")
        await console.press("enter")
        await console.sees("Fleet › g05 › GPU 6", "TEMPERATURE  88C   peers 65C", "mlx5_6 ERRORS  0", "[/slow]")
        temperatures = [value for _, value in console.app.screen.charts.charts[0].points]
        assert list(dict.fromkeys(temperatures)) == [41, None, 88]
        await console.press(*["left"] * 8)
        await console.sees("TEMPERATURE  not observed")


@pytest.mark.slow
async def test_charts_open_from_a_node_and_survive_a_damaged_store():
    state_dir().mkdir(parents=True, exist_ok=True)
    (state_dir() / FILE_NAME).write_text("garbage" * 200)
    async with open_console(showing(training()), (80, 24)) as console:
        await console.press("enter")
        await console.sees("Fleet › g01", "rail 2 (mlx5_2) is slow", "▲ mlx5_2")
        await console.press("down", "enter")
        await console.sees("› GPU 1", "UTILISATION  90%", "Only the last minute is shown")
        assert console.app.screen.span == "1m"
        await console.press("z", "z", "z", "z", "m")
        await console.sees("› GPU 2", "UTILISATION  90%")
        assert console.app.screen.span == "24h"


@pytest.mark.slow
async def test_devices_that_do_not_fit_are_counted_and_can_be_reached():
    facts = dataclasses.replace(FACTS, gpus=tuple(dataclasses.replace(FACTS.gpus[0], index=n) for n in range(16)))
    fleet = fleet_of([node("wide", facts=facts), node("usual"), node("gone", error="no route")])
    async with open_console(
        showing(fleet_of(fleet.nodes.values(), {"wide": watched(facts=facts)})), (80, 24)
    ) as console:
        await console.press("V")
        await console.sees("7 more →", "not reached: no route")
        await console.press("down", *["right"] * 20)
        await console.sees("← 7 more", "wide GPU 15")


@pytest.mark.slow
async def test_a_key_at_4096_nodes_works_out_only_the_rows_in_view(monkeypatch):
    built, used_by = set(), device_matrix._used_by
    monkeypatch.setattr(device_matrix, "_used_by", lambda one, now: built.add(one.name) or used_by(one, now))
    async with open_console(showing(training(4096))) as console:
        await console.press("V")
        await console.sees("4,094 outliers")
        await console.press("G")
        await console.sees("g4096")
        assert len(built) < 60
        await console.press("tab", "enter")
        await console.sees("4,094 of 4,096 nodes")


async def test_a_redraw_right_after_a_key_does_not_take_the_cursor_back_to_the_worst(monkeypatch):
    async with open_console(showing(training())) as console:
        await console.press("V")
        await console.sees("10 outliers")
        screen = console.app.screen
        move = screen.matrix.action_move

        def move_and_redraw(by):
            move(by)
            screen.refresh_view()

        monkeypatch.setattr(screen.matrix, "action_move", move_and_redraw)
        await console.press("down", "down", "down")
        assert screen.matrix.current == screen.matrix.keys[3]


async def test_covered_screens_let_go_of_old_snapshots_and_leave_the_sampling_to_the_one_in_view(monkeypatch):
    monkeypatch.setattr(console_app, "COVERED_FRAME_S", 0.05)
    monkeypatch.setattr(latency, "IDLE_S", 0)

    def fleet_on(kernel):
        return fleet_of([node(name, facts=dataclasses.replace(FACTS, kernel=kernel)) for name in ("a", "b", "c")])

    def is_old_kept():
        gc.collect()
        return any(type(found) is NodeFacts and found.kernel == "superseded" for found in gc.get_objects())

    async with open_console(showing(fleet_on("first"))) as console:
        await publish(console, fleet_on("superseded"))
        await console.press("2", "1", "V")
        await console.sees("USED BY")
        await console.press("enter")
        await console.until(lambda: console.app.screen.NAME == "charts")
        assert is_old_kept()
        await publish(console, fleet_on("newest"))
        await console.until(lambda: not is_old_kept(), every_s=0.2)
        assert console.app._looking_at == ((), "a")
