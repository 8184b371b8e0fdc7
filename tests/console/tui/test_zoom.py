"""A zoom fills the screen, and tab takes it through every pane."""

import pytest

from clusterconsole.widgets.base.panes import Pane
from tests.support import made_up
from tests.support.console import open_console
from tests.support.fleets import showing

pytestmark = pytest.mark.slow

PANE_COUNTS = {"fleet": 4, "health": 3, "node": 6, "launch": 5, "jobs": 3, "job": 4}


@pytest.mark.parametrize(("name", "size"), [*((name, (120, 35)) for name in PANE_COUNTS), ("node", (80, 24))])
async def test_tab_takes_the_zoom_through_every_pane_and_shift_tab_back(name, size, fixed_world):
    async with open_console(showing(made_up.fleet()), first_spec=lambda: made_up.SPEC) as console:
        await console.sees("gpu06")
        for keys, text in made_up.ROUTES[name]:
            await console.type(keys)
            await console.sees(text)
        await console.resize(*size)
        screen = console.app.screen
        await console.until(lambda: sum(pane.display for pane in screen.query(Pane)) == PANE_COUNTS[name], "the panes")
        await console.press("+")
        seen = []
        while screen.maximized not in seen:
            seen.append(screen.maximized)
            await console.until(lambda: seen[-1].region.width == size[0], f"{seen[-1].title} to fill the screen")
            assert seen[-1].has_focus_within
            await console.press("tab")
        assert screen.maximized is seen[0] and len(seen) == PANE_COUNTS[name]
        await console.press("shift+tab")
        assert screen.maximized is seen[-1]
