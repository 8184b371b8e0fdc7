"""The fleet screen on made-up snapshots."""

import dataclasses
import re
import time

import pytest

from clusterconsole.backends.fleet.state import NodeState
from clusterconsole.backends.health.result import NodeHealth, NodeStatus
from clusterconsole.backends.hosts.host import Exclusion
from clusterconsole.backends.model.facts import Gpu, IbPort, NodeFacts
from clusterconsole.backends.telemetry.samples import next_telemetry
from clusterconsole.console.tui import latency
from clusterconsole.widgets.base.ink import spans, text_of
from clusterconsole.widgets.fleet import tables
from clusterconsole.widgets.fleet.map_cards import fitting_cards
from clusterconsole.widgets.fleet.map_cells import Cells
from clusterconsole.widgets.fleet.map_data import MapData
from tests.support.console import open_console
from tests.support.fleets import FACTS, changed, fleet_of, healthy, node, problem, publish, reading, sample, showing

PORT_DOWN = problem("hw_ib", "mlx5_4 is down")


def troubled(count=100):
    fleet = fleet_of(healthy(count))
    names = list(fleet.nodes)
    broken = [
        node(names[40], PORT_DOWN),
        node(names[41], PORT_DOWN),
        node(names[7], problem("gpu_ecc", "remap", "warn")),
    ]
    return changed(fleet, *broken, readings={names[20]: reading(90, 85), names[30]: reading(95, 88)})


async def test_it_opens_on_the_worst_issue_and_all_panes_share_the_cursor():
    async with open_console(showing(troubled())) as console:
        screen = console.app.screen
        await console.sees("100 nodes", "97 ok", "1 warn", "2 fail", "g[041-042]  mlx5_4 is down")
        assert (screen.targets(), screen.current, screen.table.current) == (("g041", "g042"), "g041", "g041")
        await console.press("down")
        await console.until(lambda: (screen.current, screen.table.current) == ("g008", "g008"))
        await console.press("shift+tab", "right")
        await console.until(lambda: (screen.targets(), screen.table.current) == (["g009"], "g009"))
        await console.press("enter")
        await console.sees("Fleet › g009")
        await console.press("]", "escape")
        await console.until(lambda: screen.is_active and screen.current == "g010")


async def test_filter_then_mark_all_chooses_the_targets():
    async with open_console(showing(troubled())) as console:
        screen = console.app.screen
        await console.press("/", *"temp>")
        await console.sees("temp> needs a number")
        await console.press(*"80", "enter", "a")
        await console.sees("2 of 100", "2 marked")
        await console.press("escape")
        assert (len(screen.table.keys), screen.targets()) == (100, ["g021", "g031"])
        await console.press("y")
        assert console.app.clipboard == "g[021,031]"
        await console.press("escape", "g", "space", "down", "down", "v")
        assert screen.targets() == ["g001", "g008", "g041", "g042"]


async def test_a_large_fleet_follows_its_filter_at_a_pause_and_at_enter(monkeypatch):
    async with open_console(showing(troubled(1200))) as console:
        await console.press("/", *"g11")
        await console.sees("100 of 1,200")
        monkeypatch.setattr(latency, "TYPING_PAUSE_S", 3600)
        await console.press("9", "enter", "a")
        assert console.app.screen.targets() == [f"g119{digit}" for digit in range(10)]


async def test_a_filter_that_matches_nothing_leaves_no_target():
    async with open_console(showing(troubled())) as console:
        await console.press("/", *"zz", "enter", "x", "!", "enter")
        await console.sees("No node matches")
        assert len(console.app.screen_stack) == 1


async def test_health_follows_its_filter_and_names_no_node_that_it_has_left_out():
    async with open_console(showing(troubled())) as console:
        await console.press("2", "/", *"g008")
        await console.sees("gpu_ecc on g008")
        await console.press("z", "enter")
        await console.until(lambda: "No node matches" in console.text and console.text.count("g008") == 1)
        await console.press("escape")
        await console.sees("g[041-042]", "all others")
        assert console.app.focused is console.app.screen.matrix


async def test_rows_do_not_move_under_the_cursor():
    fleet = fleet_of(healthy(40))
    async with open_console(showing(fleet)) as console:
        screen = console.app.screen
        await console.sees("Nothing needs attention")
        await console.press("down", "down")
        await publish(console, changed(fleet, node("g30", PORT_DOWN)))
        await console.sees("mlx5_4 is down")
        assert (screen.table.keys[:3], screen.targets()) == (["g01", "g02", "g03"], ["g03"])
        await console.press("shift+tab")
        await console.until(lambda: screen.table.keys[0] == "g30")
        assert screen.table.current == "g03"


async def test_the_mouse_sorts_picks_a_metric_and_opens_a_node():
    async with open_console(showing(troubled())) as console:
        screen = console.app.screen
        await console.click("TEMP")
        await console.until(lambda: screen.table.keys[:2] == ["g031", "g021"])
        await console.click("util")
        await console.until(lambda: "▇" in screen.map_pane.map.text)
        assert screen.map_pane.metric == "util" and screen.map_pane.map.text.count("✖") == 2
        await console.click("▲▁", times=2, inside=screen.map_pane.map)
        await console.sees("Fleet › g008")


async def test_stale_values_fade_and_show_their_age():
    fleet = fleet_of(healthy(2), {"g1": reading(77, age_s=125), "g2": reading(66)})
    async with open_console(showing(fleet)) as console:
        await console.sees("last seen 2m ago")
        table = console.app.screen.table
        drawn = [span for line in table.draw(*table.size) for span in spans(line)]
        roles = {word: role for text, role in drawn for word in text.split()}
        assert "dim" in roles["77%"] and "dim" not in roles["66%"]
        assert "77%" not in console.app.screen.map_pane.map.text
        await publish(console, dataclasses.replace(fleet, at=time.time() - 70))
        await console.sees("stale for 1m")


async def test_a_key_at_4096_nodes_builds_only_the_rows_in_view(monkeypatch):
    built, note = [], tables._note
    monkeypatch.setattr(tables, "_note", lambda entry, fleet: built.append(entry.name) or note(entry, fleet))
    async with open_console(showing(troubled(4096))) as console:
        screen = console.app.screen
        await console.sees("4,096 nodes", "in a cell")
        assert "✖" in screen.map_pane.map.text and "▲" in screen.map_pane.map.text
        await console.press("shift+tab", "shift+tab", "G")
        await console.sees("g4096")
        assert len(set(built)) < 35


async def test_text_from_a_node_is_only_text():
    nasty = "[rank3]: x [/data] \x1b]0;title\x07\x1b[2J\x07end"
    fleet = fleet_of([node("g1", problem("hw_ib", nasty, found=nasty, advice=nasty))])
    async with open_console(showing(fleet)) as console:
        for keys in ((), ("enter",), ("x",), ("escape", "2")):
            await console.press(*keys)
            await console.sees("[rank3]: x [/data] ␇end")
            assert not re.search("[\x00-\x09\x0b-\x1f]", console.text)


@pytest.mark.slow
async def test_nodes_that_tell_little_or_nothing_draw_on_every_screen():
    blank = NodeFacts(0.0, gpus=(Gpu(0, "amd"), Gpu(1, "amd", error="gone")), ib=(IbPort("efa0", 2),))
    unread = sample(gpus=[[None] * 5] * 3, ports=[("other", 1, None, None, None, None)])
    nodes = [
        node("blank", facts=blank),
        node("cpu-only", facts=NodeFacts(0.0)),
        NodeState("waiting"),
        NodeState("never-reached", error="no route"),
        NodeState("unread", NodeHealth("unread", NodeStatus.UNKNOWN, facts=NodeFacts(0.0, gpu_error="no driver"))),
    ]
    readings = {name: next_telemetry(None, [unread], blank, time.time(), 3600) for name in ("blank", "unread")}
    fleet = fleet_of(nodes, {**readings, "cpu-only": next_telemetry(None, [sample()], None, time.time(), 3600)})
    async with open_console(showing(fleet)) as console:
        await console.sees("1 unknown", "1 connecting", "1 down", "1 node is free")
        await console.type("mmmmmmoooooooba\r")
        for _ in nodes:
            await console.type("]\t")
            assert ("No fault found" in console.text) == (console.app.screen.node_name in ("blank", "cpu-only"))
        await console.type("2bjjjj")
        await console.sees("not reached: no route", "connecting")


@pytest.mark.slow
async def test_every_size_draws_and_a_tiny_one_says_so():
    async with open_console(showing(troubled())) as console:
        for keys in ((), ("enter",), ("2",)):
            await console.press(*keys)
            for size in ((60, 16), (109, 40), (250, 70)):
                await console.resize(*size)
                await console.sees("mlx5_4 is down", "? help")
        await console.resize(40, 12)
        await console.sees("100 nodes", "2 fail", "Enlarge the terminal")


@pytest.mark.parametrize("count", [1, 7, 32, 33, 200, 1000, 9000])
@pytest.mark.parametrize(("width", "height"), [(58, 6), (118, 14), (198, 56)])
def test_the_map_has_every_node_once_and_fits(count, width, height):
    names = [f"r{number // 18}n{number % 18}.example.org" for number in range(count)]
    plans = [Cells(names, width, height, by_rack=by_rack) for by_rack in (False, True)]
    plans.append(Cells(names, width, height, by_rack=False, fills=True))
    for plan in filter(
        None, [*plans, fitting_cards(names, 8, width, height, fills=True), fitting_cards(names, 8, width, height)]
    ):
        assert [name for row in plan.rows for spot in row for name in spot.names] == names
        assert plan.height <= height
        assert max(spot.x + spot.width for row in plan.rows for spot in row) <= width


@pytest.mark.parametrize("count", [200, 1000])
@pytest.mark.parametrize(("width", "height"), [(78, 20), (118, 31), (198, 51)])
def test_a_zoomed_map_uses_its_room(count, width, height):
    assert Cells([one.name for one in healthy(count)], width, height, by_rack=False, fills=True).height > height / 2


@pytest.mark.parametrize(("width", "height"), [(78, 20), (118, 31), (198, 51)])
def test_zoomed_cards_use_their_room_and_no_more(width, height):
    for count in range(10, 33 if height < 30 else 65):
        fleet = fleet_of(healthy(count))
        cards = fitting_cards(list(fleet.nodes), 8, width, height, fills=True)
        assert height * 0.6 < len(cards.draw(MapData(fleet), None, False)) == cards.height <= height


@pytest.mark.parametrize("height", [2, 4, 10, 40])
def test_neither_the_cursor_nor_a_fault_changes_what_a_cell_says(height):
    fleet = changed(fleet_of(healthy(200)), node("g002", PORT_DOWN), readings={"g002": reading(100, 88)})
    plan = Cells(list(fleet.nodes), 118, height, by_rack=False, fills=True)
    on_it, elsewhere = (plan.draw(MapData(fleet, "util"), cursor, True)[0] for cursor in ((0, 0), None))
    assert text_of(on_it).replace("[", " ").replace("]", " ") == text_of(elsewhere)
    assert on_it != elsewhere and not any("reverse" in role for _, role in spans(on_it))
    hot = MapData(fleet, "temp")
    assert (hot.highest, hot.figure("g002")) == ("g002", "88C")
    assert [text_of(hot.cell(("g002",), width)) for width in (1, 2, 4, 13)] == ["✖", "✖▇", "✖ 88", "✖g002    88C "]


async def test_a_fault_is_stated_once_and_the_cursor_stays_on_a_node_that_is_excluded():
    fleet = changed(fleet_of(healthy(4)), node("g2", PORT_DOWN), node("g3", error="no route"))
    async with open_console(showing(fleet)) as console:
        screen = console.app.screen
        await console.sees("mlx5_4 is down")
        assert (console.text.count("mlx5_4 is down"), console.text.count("no route")) == (1, 1)
        await console.press("a")
        assert screen.focused is screen.issues and screen.targets() == ["g1", "g2", "g3", "g4"]
        await console.press("U")
        await publish(console, changed(fleet, node("g2", PORT_DOWN, exclusions=(Exclusion("g2", "cable", "me", 0),))))
        await console.until(lambda: screen.focused is screen.table)
        assert screen.targets() == ["g2"]


@pytest.mark.slow
async def test_a_node_shows_every_port_and_keeps_its_name_when_zoomed():
    facts = dataclasses.replace(FACTS, ib=(*FACTS.ib, IbPort("mlx5_eth", 1, "ACTIVE", link_layer="Ethernet")))
    fault = problem("hw_ib", "mlx5_4 is down", found="7 of 8", advice="Reseat the cable.")
    async with open_console(showing(fleet_of([node("only", fault, facts=facts)]))) as console:
        await console.press("enter")
        await console.sees("7 of 8")
        assert console.text.count("Reseat the cable.") == 1
        for size in ((120, 35), (80, 24)):
            await console.resize(*size)
            await console.sees(*(f" {port.device} " for port in facts.ib))
        await console.press("tab", "tab", "+")
        await console.sees("only › CHECKS")
        await console.press("+", "shift+tab", "down", "enter")
        await console.sees("Fleet › only › mlx5_1", "SENT Gb/s")
