"""The launch form hides nothing in silence."""

import pytest

from clusterconsole.backends.api import launches
from clusterconsole.backends.launch.findings import failure, on_nodes
from clusterconsole.backends.launch.preview import DeviceCell, DeviceState, NodePreview, NodeRole, Preview
from clusterconsole.backends.launch.spec.defaults import new_spec
from clusterconsole.backends.launch.spec.model import OPTIONS
from clusterconsole.console.tui.launch_form import FIELDS
from clusterconsole.widgets.base.ink import text_of
from clusterconsole.widgets.launch.preflight import failing_nodes, roles_line
from tests.support.console import open_console
from tests.support.fleets import fleet_of, healthy, showing


def previewed(name, role, count):
    return NodePreview(name, role, devices=tuple(DeviceCell(slot, DeviceState.USED, True) for slot in range(count)))


def test_a_node_that_was_not_asked_is_not_counted_as_a_spare():
    nodes = [previewed("a", NodeRole.USED, 8), previewed("b", NodeRole.SPARE, 8), previewed("c", NodeRole.SPARE, 0)]
    preview = Preview(new_spec(["x"]), None, nodes={node.name: node for node in nodes})
    assert text_of(roles_line(preview)) == "other nodes: 1 spare · 1 not checked"


@pytest.mark.parametrize(
    ("step", "lacking", "offered"), [("script", "ab", []), ("script", "a", ["a"]), ("gpu_busy", "ab", ["a", "b"])]
)
def test_nodes_are_not_blamed_for_a_script_that_none_of_them_has(step, lacking, offered):
    nodes = [previewed("a", NodeRole.USED, 8), previewed("b", NodeRole.USED, 8), previewed("c", NodeRole.SPARE, 8)]
    found = on_nodes(failure(step, "it fails"), lacking)
    assert failing_nodes(Preview(new_spec(["x"]), None, (found,), nodes={node.name: node for node in nodes})) == offered


def test_each_option_has_one_field_and_each_section_one_heading():
    labels = [field.label for field in FIELDS]
    assert len(labels) == len(set(labels))
    assert {option.label for option in OPTIONS.values()} - {None} <= set(labels)
    sections = [field.section for field in FIELDS]
    assert sections == sorted(sections, key=sections.index)


@pytest.mark.slow
async def test_every_gpu_shows_beside_a_long_name_or_the_title_says_that_it_does_not(monkeypatch):
    name = "a-rack-with-a-long-name-gpu01"

    async def plan(backend, spec, selection, **options):
        return Preview(spec, None, nodes={name: previewed(name, NodeRole.USED, selection.num_gpus or 8)})

    monkeypatch.setattr(launches, "plan", plan)
    async with open_console(showing(fleet_of(healthy(1)))) as console:
        await console.press("3")
        await console.until(lambda: getattr(console.app.screen, "preview", None))
        form = console.app.screen
        for count, size in ((8, (120, 35)), (16, (120, 35)), (8, (110, 30)), (16, (80, 24)), (8, (60, 16))):
            form.edit(form.draft.choosing(num_gpus=count))
            await console.resize(*size)
            form.query_one("#grid").focus()
            await console.until(lambda count=count: form.query_one("#grid").text.count("■") == count)
        form.edit(form.draft.choosing(num_gpus=32))
        await console.resize(120, 35)
        await console.sees("0-15 of 32 shown")
