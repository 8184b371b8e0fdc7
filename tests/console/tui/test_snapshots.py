"""Each screen looks as it did, on made-up data at a fixed time. `make snapshots` retakes the files.

A file holds the screen's text, and after each line a checksum of its colours.
"""

import os
import time
import zlib
from pathlib import Path

import pytest

from tests.support import made_up
from tests.support.console import open_console
from tests.support.fleets import showing
from tests.support.screens import all_screens

FOLDER = Path(__file__).parent / "snapshots"
SIZES = [(120, 35), (80, 24)]
# A screen that has all its data and has not changed for this long will not change any more.
STILL_S = 3.0


def picture(console):
    lines = []
    for strip in console.app.screen._compositor.render_strips():
        styles = [(segment.style, len(segment.text)) for segment in strip]
        cells = (
            f"{style.color and style.color.name}{style.bgcolor and style.bgcolor.name}"
            f"{bool(style.bold)}{bool(style.underline)}{bool(style.reverse)}" * length
            for style, length in styles
            if style
        )
        lines.append(f"{strip.text} {zlib.crc32(''.join(cells).encode()) % 0x10000:04x}\n")
    return "".join(lines)


async def settled_picture(console, expected):
    last, since = None, time.monotonic()

    def has_settled():
        nonlocal last, since
        if (now := picture(console)) != last or "Asking" in now:
            last, since = now, time.monotonic()
        return last == expected or time.monotonic() - since > STILL_S

    await console.until(has_settled, "the screen to settle", every_s=0.1)
    return last


def test_every_screen_has_a_snapshot():
    names = {kind.NAME for kind in all_screens()}
    assert set(made_up.ROUTES) == names
    assert {path.name for path in FOLDER.iterdir()} == {f"{name}-{w}x{h}.txt" for name in names for w, h in SIZES}


@pytest.mark.slow
@pytest.mark.parametrize("name", made_up.ROUTES)
async def test_the_screen_looks_as_it_did(name, fixed_world):
    async with open_console(showing(made_up.fleet()), SIZES[0], first_spec=lambda: made_up.SPEC) as console:
        await console.sees("gpu06")
        for keys, text in made_up.ROUTES[name]:
            await console.type(keys)
            await console.sees(text)
        assert name == console.app.screen.NAME
        for width, height in SIZES:
            await console.resize(width, height)
            path = FOLDER / f"{name}-{width}x{height}.txt"
            if os.environ.get("CLUSTERCONSOLE_RETAKE"):
                path.write_text(await settled_picture(console, None), "utf-8")
            expected = path.read_text("utf-8")
            assert await settled_picture(console, expected) == expected, "if that is meant, run `make snapshots`"
