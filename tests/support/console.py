"""Drive the console by keys, read its screen, and take its picture."""

import contextlib
import re
import subprocess
from pathlib import Path

from clusterconsole.console.app import make_app
from tests.support.waiting import eventually


class Console:
    def __init__(self, app, pilot):
        self.app = app
        self.pilot = pilot

    @property
    def text(self):
        """What is on the terminal, dialogs and messages included."""
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        await self.pilot.press(*text)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.text for text in texts), f"{texts} on the screen")

    async def until(self, condition, what="the condition"):
        try:
            return await eventually(lambda: self._check_running() or condition(), what)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.text}") from None

    def _check_running(self):
        if self.app._exception:
            raise RuntimeError("the console crashed") from self.app._exception

    async def call(self, work):
        """Run `work(cluster)` on the cluster's thread."""
        return await self.app.backend.call(work)

    async def resize(self, width, height):
        await self.pilot.resize_terminal(width, height)
        await self.pilot.pause()

    async def png(self, path):
        await self.pilot.pause()
        svg = re.sub(r"@font-face \{.*?\}", "", self.app.export_screenshot(), flags=re.DOTALL)
        svg = svg.replace("Fira Code", "DejaVu Sans Mono").replace("<svg ", '<svg xml:space="preserve" ', 1)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["rsvg-convert", "-o", str(path)], input=svg.encode(), check=True)


@contextlib.asynccontextmanager
async def open_console(open_cluster, size=(120, 35), **options):
    """`async with open_console(lambda: Cluster(...)) as console`. The options are those of `make_app`."""
    app = make_app(open_cluster, **options)
    async with app.run_test(size=size, notifications=True) as pilot:
        console = Console(app, pilot)
        await console.until(lambda: app.fleet.nodes or app.failure, "the first snapshot")
        yield console
